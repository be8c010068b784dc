"""Backward in PyTorch ops, for a gradient that is batched or must itself be differentiated."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def differentiate(
    forward: Callable[..., Tensor], tensors: Sequence[Tensor | None], grad_output: Tensor
) -> list[Tensor | None]:
    """The gradient of ``forward(*tensors)`` for each tensor that requires one, and else None."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # New aliases make these partial derivatives, even if one tensor derives from another.
        aliases = {
            index: tensor.view_as(tensor)
            for index, tensor in enumerate(tensors)
            if tensor is not None and tensor.requires_grad
        }
        output = forward(*(aliases.get(index, tensor) for index, tensor in enumerate(tensors)))
    grads = torch.autograd.grad(
        output, list(aliases.values()), grad_output, create_graph=create_graph
    )
    grads_by_index = dict(zip(aliases, grads, strict=True))
    return [grads_by_index.get(index) for index in range(len(tensors))]
