"""TaLU and per-channel arithmetic in differentiable PyTorch ops, without argument checks.

The reference implementation and the kernels' double backward are both built from these.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch_compat import constant_under_compile, is_exporting, is_onnx_exporting, is_transformed


def to_opmath(tensor: Tensor) -> Tensor:
    """``tensor`` in the dtype of the arithmetic: at least float32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def get_result_dtype(input: Tensor, other: Tensor) -> torch.dtype:
    """``torch.result_type`` for a floating-point ``input``, in a form that Dynamo can trace."""
    if not other.is_floating_point() or (other.dim() == 0 and input.dim() > 0):
        return input.dtype
    if input.dim() == 0 and other.dim() > 0:
        return other.dtype
    return torch.promote_types(input.dtype, other.dtype)


def broadcast_per_channel(parameter: Tensor, like: Tensor, dim: int = 1) -> Tensor:
    """A shared or per-channel parameter in ``like``'s dtype, shaped to broadcast along ``dim``."""
    parameter = parameter.to(like.dtype)
    if parameter.numel() == 1:
        return parameter.reshape(())
    shape = [1] * like.dim()
    shape[dim] = parameter.numel()
    parameter = parameter.reshape(shape)
    if like.is_cpu and not torch.compiler.is_compiling():
        # Makes autograd sum its gradient in the two steps of `sum_per_channel`.
        return parameter.expand(like.shape[0], *shape[1:])
    return parameter


def add_bias(x: Tensor, bias: Tensor | None, dim: int = 1) -> Tensor:
    return x if bias is None else x + broadcast_per_channel(bias, x, dim)


def apply_affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    return add_bias(x if scale is None else x * broadcast_per_channel(scale, x), shift)


def sum_per_channel(x: Tensor, dim: int = 1) -> Tensor:
    """The sum over every dimension but ``dim``.

    The CPU sums pairwise only over adjacent dimensions, so the batch dimension is a second step.
    """
    dim %= x.dim()
    if other_dims := [d for d in range(1, x.dim()) if d != dim]:
        x = x.sum(other_dims)
    return x if dim == 0 else x.sum(0)


def activate(x: Tensor, alpha: Tensor | float, dim: int, positive: Tensor | None = None) -> Tensor:
    """TaLU of ``x``, in its dtype. ``positive`` overrides ``x > 0``."""
    if positive is None:
        positive = x > 0
    if is_onnx_exporting():
        tanh = x.tanh()
    elif is_dynamo_compiling() and not is_transformed() and _prepare_for_dynamo():
        tanh = _apply_tanh(x)
    else:
        tanh = _compute_tanh(torch.where(positive, 0.0, x))
    alpha = broadcast_per_channel(alpha, x, dim) if isinstance(alpha, Tensor) else alpha
    return torch.where(positive, x, tanh * alpha)


def _compute_sech(x: Tensor) -> Tensor:
    decay = (-x.abs()).exp()
    return 2 * decay / (1 + decay * decay)


class _Tanh(torch.autograd.Function):
    """`_compute_tanh` for the compiler, with one tanh as the whole of forward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        sech = _compute_sech(ctx.saved_tensors[0])
        return grad * sech * sech


def _apply_tanh(x: Tensor) -> Tensor:
    return _Tanh.apply(x)


@constant_under_compile
def _prepare_for_dynamo() -> bool:
    """Whether `_Tanh` may be used. If Dynamo traced its backward, double backward would give 0."""
    torch.compiler.allow_in_graph(_apply_tanh)
    return not is_exporting()


def _compute_tanh(x: Tensor) -> Tensor:
    """``tanh(x)`` for ``x <= 0``, with an accurate derivative, which an ONNX model never needs."""
    # Autograd differentiates tanh as 1 - tanh², which cancels to 0 for large negative x. The same
    # value as 2e / (1 + e) - 1, with e = exp(2x), differentiates to 4e / (1 + e)², which does not.
    # Computing 2e from exp(x) lets a huge alpha multiply in without overflow or underflow.
    exp_x = x.exp()
    twice_e = exp_x * (2 * exp_x)
    return torch.where(x < -1.5, twice_e / (1 + 0.5 * twice_e) - 1, x.tanh())


def compute_activation_gradients(
    x: Tensor, grad: Tensor, alpha: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    """The gradients of `activate` for ``x`` and ``alpha``, without autograd."""
    positive, sech = x > 0, _compute_sech(x)
    grad_x = torch.where(positive, grad, sech * broadcast_per_channel(alpha, x, dim) * sech * grad)
    terms = torch.where(positive, 0.0, x.tanh() * grad)
    grad_alpha = terms.sum() if alpha.numel() == 1 else sum_per_channel(terms, dim)
    return grad_x, grad_alpha.reshape(alpha.shape).to(alpha.dtype)
