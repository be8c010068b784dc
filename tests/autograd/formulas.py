"""The ops as plain formulas, which share no code with the package or the built-in norms.

Each clones what autograd would save, so it stays differentiable if an operand is overwritten later.
"""

import torch


def align_channels(vector, input, dim=1):
    """Reshape one value, or one per channel along ``dim``, to broadcast against ``input``."""
    if not torch.is_tensor(vector):
        return vector
    if vector.numel() == 1:
        return vector.clone().reshape(())
    return vector.clone().reshape(-1, *[1] * (input.dim() - 1 - dim % input.dim()))


def compute_talu(input, alpha, dim=1):
    return torch.where(input > 0, input, align_channels(alpha, input, dim) * input.tanh())


def apply_affine(input, weight, bias):
    if weight is not None:
        input = input * align_channels(weight, input)
    return input if bias is None else input + align_channels(bias, input)


def compute_batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps):
    mean, var = running_mean, running_var
    if training:
        dims = [0, *range(2, input.dim())]
        mean = input.mean(dims)
        var = (input - align_channels(mean, input)).square().mean(dims)
        if running_mean is not None:
            count = input.numel() / input.size(1)
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(var.detach() * count / (count - 1), momentum)
    normalized = (input - align_channels(mean, input)) / align_channels((var + eps).sqrt(), input)
    return apply_affine(normalized, weight, bias)


def compute_group_norm(input, num_groups, weight, bias, eps):
    groups = input.unflatten(1, (num_groups, -1))
    dims = list(range(2, groups.dim()))
    centered = groups - groups.mean(dims, keepdim=True)
    normalized = centered / (centered.square().mean(dims, keepdim=True) + eps).sqrt()
    return apply_affine(normalized.flatten(1, 2), weight, bias).clone()
