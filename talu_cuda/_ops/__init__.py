"""The operators: backend selection, argument checks, fake kernels and differentiable backward."""
