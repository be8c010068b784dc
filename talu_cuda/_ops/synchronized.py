"""The BatchNorm kernels in stages, with SyncBatchNorm's collectives between them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .chain import TALU_FIRST, decode_chain
from .collectives import merge_moments
from .double_backward import differentiate_normalization


class SyncBatchNormTaLU(torch.autograd.Function):
    """Takes the arguments of ``batch_norm_talu``, with a process group in place of the moments.

    As in ``nn.SyncBatchNorm``, a parameter's gradient is this rank's term: DDP or FSDP sums them.
    ``input_bias`` requires `TALU_FIRST`, since a rank's term is not zero in the other order.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        ops, tensors = torch.ops.talu_cuda, arguments[:6]
        ctx.options, (*_, ctx.eps, ctx.group) = arguments[6:9], arguments
        moments = merge_moments(ops.batch_norm_stats(*tensors, *ctx.options), ctx.group)
        output, stats = ops.batch_norm_talu(*arguments[:-1], moments)
        ctx.save_for_backward(*tensors, stats)
        ctx.mark_non_differentiable(stats)
        return output, stats

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, stats = ctx.saved_tensors
        arguments = (*tensors, *ctx.options)
        if torch.is_grad_enabled():
            grads = differentiate_normalization(grad_output, arguments, stats, ctx.eps, ctx.group)
        else:
            grads = _run_backward_stages(grad_output, arguments, stats, ctx.group)
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def _run_backward_stages(
    grad_output: Tensor, arguments: tuple[Any, ...], stats: Tensor, group: Any
) -> list[Tensor | None]:
    ops, (input, chain, _, _) = torch.ops.talu_cuda, decode_chain(arguments)
    sums, grad_pre, *grads = ops.batch_norm_backward_reduce(*arguments, grad_output, stats)
    grad_input, is_talu_first = None, chain.order == TALU_FIRST
    # An unfused rank enters the collective only if its BatchNorm's input requires grad.
    upstream = (input, chain.alpha, chain.input_bias) if is_talu_first else (input,)
    if any(isinstance(each, Tensor) and each.requires_grad for each in upstream):
        dist.all_reduce(sums, group=group)
        grad = grad_output if grad_pre is None else grad_pre
        grad_input, *activation_grads = ops.batch_norm_backward_elemt(*arguments, grad, stats, sums)
        if is_talu_first:
            grads[2:] = activation_grads
    return [grad_input, None if chain.residual is None else grad_pre, *grads]
