"""The fake kernels, which give each result's shape, dtype and layout to the compiler.

Those of the forward operators check their arguments, so that a compiled call fails as an eager one
does. A call with one operand on the meta device also reaches them, and must raise.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import suggest_memory_format
from .chain import (
    AS_BIAS,
    AS_FACTOR,
    GROUP,
    TALU_FIRST,
    Chain,
    Norm,
    decode_chain,
    decode_pointwise,
)
from .chain_checks import check_chain, check_forward_backward

# kInputBiasRow, which only TaLU -> BatchNorm has, and kSyncBufferRows in csrc/core/kernel_params.h.
_STATS_ROW_COUNT, _SYNC_BUFFER_ROW_COUNT = 5, 3

type Results = tuple[Tensor | None, ...]


def _get_opmath_dtype(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def _allocate_grads(*parameters: Any) -> list[Tensor | None]:
    return [each.new_empty(each.shape) if isinstance(each, Tensor) else None for each in parameters]


def _fake_talu(
    input: Tensor, other: Any, role: int, alpha: Any, alpha_value: float, dim: int
) -> Tensor:
    check_chain(input, decode_pointwise(other, role, alpha_value if alpha is None else alpha, dim))
    return torch.empty_like(input)


def _fake_talu_inplace(input: Tensor, *arguments: Any) -> Tensor:
    _fake_talu(input, None, 0, *arguments)
    return input


def _fake_talu_save_input(input: Tensor, saved: Tensor, *arguments: Any) -> None:
    _fake_talu_inplace(input, *arguments)


def _fake_forward_backward(
    input: Tensor, grad_output: Tensor, alpha: Tensor | None, alpha_value: float, dim: int
) -> Results:
    check_forward_backward(input, grad_output, alpha_value if alpha is None else alpha, dim)
    if alpha is None:
        alpha = input.new_empty((), dtype=_get_opmath_dtype(input))
    return torch.empty_like(input), torch.empty_like(input), *_allocate_grads(alpha)


def _fake_talu_backward(grad_output: Tensor, input: Tensor, *arguments: Any) -> Results:
    other, role, alpha, _, _, alpha_requires_grad = arguments
    grad_bias, grad_alpha = _allocate_grads(
        role == AS_BIAS and other, alpha_requires_grad and alpha
    )
    grad_other = torch.empty_like(input) if role == AS_FACTOR else grad_bias
    return torch.empty_like(input), grad_other, grad_alpha


def _allocate_like(input: Tensor, chain: Chain, norm: Norm) -> Tensor:
    """A tensor in the layout of to_kernel_layout in csrc/torch/ops/chain.h."""
    if chain.pool:
        return torch.empty_like(input, memory_format=suggest_memory_format(input))
    dense = torch.empty_like(input)
    if norm.kind != GROUP or dense.size(0) < 2 or dense.size(0) * dense.stride(0) == dense.numel():
        return dense
    return input.new_empty(input.shape)


def _fake_elemt(*arguments: Any) -> Tensor:
    input, chain, norm, _ = decode_chain(arguments)
    if not chain.pool:
        return _allocate_like(input, chain, norm)
    shape = (*input.shape[:2], input.size(2) // 2, input.size(3) // 2)
    memory_format = suggest_memory_format(input)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=memory_format)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    input, chain, norm, rest = decode_chain(arguments)
    norm.running_mean, norm.running_var, norm.num_batches_tracked, *settings = rest
    # The moments stand for the group: both allow one value per channel.
    norm.momentum, norm.eps, norm.process_group = settings
    check_chain(input, chain)
    row_count = _STATS_ROW_COUNT + (chain.order == TALU_FIRST)
    column_count = input.size(1) * (input.size(0) if norm.kind == GROUP else 1)
    stats = input.new_empty((row_count, column_count), dtype=_get_opmath_dtype(input))
    return _fake_elemt(*arguments), stats


def _fake_backward(*arguments: Any) -> Results:
    input, chain, norm, _ = decode_chain(arguments)
    grad_residual = None if chain.residual is None else _allocate_like(input, chain, norm)
    grads = _allocate_grads(norm.weight, norm.bias, chain.alpha, chain.input_bias)
    return _allocate_like(input, chain, norm), grad_residual, *grads


def _fake_sync_buffer(input: Tensor, *_: Any) -> Tensor:
    return input.new_empty((_SYNC_BUFFER_ROW_COUNT, input.size(1)), dtype=torch.float64)


def _fake_backward_reduce(*arguments: Any) -> Results:
    input, chain, _, _ = decode_chain(arguments)
    grad_pre, _, *grads = _fake_backward(*arguments)
    if chain.order == TALU_FIRST:
        grad_pre, grads = grad_pre if chain.pool else None, [*grads[:2], None, None]
    return _fake_sync_buffer(input), grad_pre, *grads


def _fake_backward_elemt(*arguments: Any) -> Results:
    grad_input, *grads = _fake_backward(*arguments)
    is_talu_first = decode_chain(arguments)[1].order == TALU_FIRST
    return grad_input, *(grads[-2:] if is_talu_first else (None, None))


FAKE_KERNELS: dict[str, Callable[..., Any]] = {
    "talu": _fake_talu,
    "talu_": _fake_talu_inplace,
    "talu_save_input_": _fake_talu_save_input,
    "forward_backward": _fake_forward_backward,
    "talu_backward": _fake_talu_backward,
    "batch_norm_talu": _fake_forward,
    "norm_talu": _fake_forward,
    "norm_talu_elemt": _fake_elemt,
    "norm_talu_backward": _fake_backward,
    "batch_norm_stats": _fake_sync_buffer,
    "batch_norm_backward_reduce": _fake_backward_reduce,
    "batch_norm_backward_elemt": _fake_backward_elemt,
}
