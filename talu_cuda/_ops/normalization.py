"""The norms alone, in differentiable PyTorch ops and without argument checks.

With a process group BatchNorm issues the same collectives as the kernels' stages do: the moments in
forward, and the gradient's sums in backward. Ranks therefore issue matching collectives when one
has no kernels, or has a hook that prevents fusion.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._torch_compat import copy_without_version_bump
from .chain import BATCH, GROUP, RUNNING, Norm
from .collectives import all_reduce_sum, merge_moments
from .composite import differentiate
from .formula import apply_affine, broadcast_per_channel, sum_per_channel, to_opmath


class _Statistics(NamedTuple):
    """Per-channel statistics. The mean is hi + lo, for more precision than one float has."""

    mean_hi: Tensor
    mean_lo: Tensor
    var: Tensor
    value_count: Tensor  # Per channel; 0-dim.


def count_values_per_channel(x: Tensor) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def bind_batch_norm(
    arguments: tuple[Any, ...], counter: Tensor | None, group: ProcessGroup | None
) -> Norm:
    """The `Norm` of ``F.batch_norm(input, *arguments)``."""
    mean, var, weight, bias, training, momentum, eps = arguments
    norm = Norm(BATCH if training else RUNNING, weight, bias, eps, mean, var, counter, momentum)
    norm.process_group = group
    return norm


def run_norm(input: Tensor, norm: Norm) -> Tensor:
    """The norm's output in at least float32. `BATCH` updates the running statistics."""
    weight, bias, eps, group = norm.weight, norm.bias, norm.eps, norm.process_group
    if norm.kind == BATCH and group is not None:
        output, batch = _normalize_across_ranks(input, weight, bias, eps, group)
    elif norm.kind == BATCH:
        output, batch = normalize_batch(to_opmath(input), weight, bias, eps, None)
    elif norm.kind == RUNNING:
        assert norm.running_mean is not None and norm.running_var is not None
        x = to_opmath(input)
        inv_std = (norm.running_var.to(x.dtype) + eps).rsqrt()
        centered = x - broadcast_per_channel(norm.running_mean, x)
        return _scale_and_shift(centered, inv_std, weight, bias)
    else:
        x = to_opmath(input)
        x = normalize_groups(x, norm.group_count, eps) if norm.kind == GROUP else x
        return apply_affine(x, weight, bias)
    _update_running_stats(batch, norm)
    return output


def normalize_groups(x: Tensor, group_count: int, eps: float) -> Tensor:
    """GroupNorm without its parameters, in ``x``'s layout."""
    groups = x.unflatten(1, (group_count, x.shape[1] // group_count))
    dims = list(range(2, groups.dim()))
    # The second subtraction removes the rounding error of the first mean.
    centered = groups - groups.detach().mean(dims, keepdim=True)
    centered = centered - centered.mean(dims, keepdim=True)
    return (centered * (centered.square().mean(dims, keepdim=True) + eps).rsqrt()).flatten(1, 2)


def normalize_batch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, group: ProcessGroup | None
) -> tuple[Tensor, _Statistics]:
    """BatchNorm in training, differentiable any number of times, and the batch's statistics."""
    batch = _compute_statistics(x, group)
    centered = _center(x, batch.mean_hi, batch.mean_lo)
    return _scale_and_shift(centered, (batch.var + eps).rsqrt(), weight, bias), batch


def normalize_with_stats(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor
) -> Tensor:
    """BatchNorm with constant ``stats``, whose first rows are mean_hi, mean_lo and 1 / std."""
    return _scale_and_shift(_center(x, stats[0], stats[1]), stats[2], weight, bias)


def _compute_statistics(x: Tensor, group: ProcessGroup | None) -> _Statistics:
    """The statistics of a batch, or of all the batches in ``group``.

    A first pass finds the mean to rounding error. Sums shifted by it avoid catastrophic
    cancellation when the mean is much larger than the std, and add up across ranks.
    """
    count = torch.full((), count_values_per_channel(x), dtype=torch.int64, device=x.device)
    count = all_reduce_sum(count, group)
    divisor = count.clamp(min=1)
    mean_hi = all_reduce_sum(sum_per_channel(x.detach()), group) / divisor
    centered = x - broadcast_per_channel(mean_hi, x)
    sums = torch.stack([sum_per_channel(centered), sum_per_channel(centered * centered)])
    mean_lo, mean_square = (all_reduce_sum(sums, group) / divisor).unbind()
    return _Statistics(mean_hi, mean_lo, (mean_square - mean_lo * mean_lo).relu(), count)


def _center(x: Tensor, mean_hi: Tensor, mean_lo: Tensor) -> Tensor:
    return x - broadcast_per_channel(mean_hi, x) - broadcast_per_channel(mean_lo, x)


def _scale_and_shift(
    centered: Tensor, inv_std: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    return apply_affine(centered, inv_std if weight is None else inv_std * weight.flatten(), bias)


def _update_running_stats(batch: _Statistics, norm: Norm) -> None:
    """A batch with fewer than two values per channel only increments the counter."""
    running_mean, running_var = norm.running_mean, norm.running_var
    counter, momentum = norm.num_batches_tracked, norm.momentum
    if counter is not None:
        counter.add_(1)
    if running_mean is None or running_var is None:
        return
    mean = (batch.mean_hi + batch.mean_lo).detach()
    count = batch.value_count.to(mean.dtype)
    unbiased_var = batch.var.detach() * (count / (count - 1))
    factor: Tensor | float
    if momentum is None:
        assert counter is not None
        factor = counter.to(mean.dtype).reciprocal()
    else:
        factor = momentum.item() if isinstance(momentum, Tensor) else momentum
    for running, current in ((running_mean, mean), (running_var, unbiased_var)):
        old = running.detach().to(torch.promote_types(running.dtype, mean.dtype))
        new = old * (1 - factor) + current * factor
        # The built-in BatchNorm saves its running statistics, and relies on a constant version.
        copy_without_version_bump(running.detach(), torch.where(count > 1, new, old))


def _normalize_across_ranks(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, group: ProcessGroup
) -> tuple[Tensor, _Statistics]:
    x = to_opmath(input.detach())
    local = _compute_statistics(x, None)
    count = local.value_count.double().expand(x.shape[1])
    moments = torch.stack([count, local.mean_hi.double() + local.mean_lo, local.var * count])
    count, mean, m2 = merge_moments(moments, group).unbind()
    mean_hi, var = mean.to(x.dtype), m2 / count.clamp(min=1)
    stats = torch.stack([mean_hi.double(), mean - mean_hi, (var + eps).rsqrt()]).to(x.dtype)
    bias = None if bias is None else bias.clone()  # The built-in op does not save it.
    output = _SyncBatchNorm.apply(input, weight, bias, stats, eps, group)
    return output, _Statistics(stats[0], stats[1], var.to(x.dtype), count[0])


class _SyncBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        stats: Tensor,
        eps: float,
        group: ProcessGroup,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, bias, stats)
        ctx.eps, ctx.group = eps, group
        return normalize_with_stats(to_opmath(input), weight, bias, stats)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, bias, stats = ctx.saved_tensors
        if torch.is_grad_enabled():

            def forward(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
                return normalize_batch(to_opmath(input), weight, bias, ctx.eps, ctx.group)[0]

            return *differentiate(forward, (input, weight, bias), grad), None, None, None
        normalized = normalize_with_stats(to_opmath(input), None, None, stats)
        grad_bias, grad_weight = sum_per_channel(grad), sum_per_channel(grad * normalized)
        grad_input = None
        if ctx.needs_input_grad[0]:
            count = torch.full_like(grad_bias, count_values_per_channel(input), dtype=torch.float64)
            sums = torch.stack([count, grad_bias.double(), grad_weight.double()])
            dist.all_reduce(sums, group=ctx.group)
            grad_mean, grad_scale = (
                broadcast_per_channel(sums[row] / sums[0].clamp(min=1), grad) for row in (1, 2)
            )
            projected = grad - grad_mean - normalized * grad_scale
            grad_input = _scale_and_shift(projected, stats[2], weight, None)
        return (
            grad_input,
            None if weight is None else grad_weight.reshape(weight.shape),
            None if bias is None else grad_bias.reshape(bias.shape),
            *(None, None, None),
        )
