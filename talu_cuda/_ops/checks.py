"""Checks of single arguments."""

from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_number(value: object) -> bool:
    """Whether ``value`` is a real number. A bool is not: it is a flag in the wrong position."""
    return isinstance(value, (float, int, Real)) and not isinstance(value, bool)


def is_integer(value: object) -> bool:
    """Whether ``value`` is an integer and not a bool."""
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def check_strided(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(tensor).__name__}")
    if tensor.is_nested:
        raise TypeError(f"{name} must be a dense (strided) tensor, but is nested")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense (strided) tensor, but has layout {tensor.layout}")


def check_floating_point(name: str, tensor: Tensor) -> None:
    check_strided(name, tensor)
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be a floating-point tensor (float64, float32, float16 or bfloat16), "
            f"but has dtype {tensor.dtype}"
        )


def check_same_device(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise RuntimeError(
            f"{name} must be on the same device as the input, {input.device}, "
            f"but is on {tensor.device}"
        )


def _check_dim_type(dim: int) -> None:
    if not isinstance(dim, (int, Integral)):
        raise TypeError(f"dim must be an integer, but got {type(dim).__name__}")


def get_channel_count(name: str, shape: Sequence[int], dim: int) -> int:
    _check_dim_type(dim)
    if not -len(shape) <= dim < len(shape):
        expected = f"from {-len(shape)} to {len(shape) - 1}" if shape else "at least 1D input"
        raise IndexError(
            f"dim {dim} is out of range for a per-channel {name} and an input of shape "
            f"{tuple(shape)}: expected {expected}"
        )
    return shape[dim]


def check_alpha(alpha: Tensor | float, input: Tensor, shape: Sequence[int], dim: int) -> None:
    """``shape`` is that of the pre-activation, which may be ``input`` broadcast."""
    _check_dim_type(dim)
    if not isinstance(alpha, Tensor):
        if not is_number(alpha):
            raise TypeError(f"alpha must be a number or a tensor, but got {type(alpha).__name__}")
        return
    check_floating_point("alpha", alpha)
    check_same_device("alpha", alpha, input)
    if alpha.numel() != 1 and alpha.numel() != get_channel_count("alpha", shape, dim):
        raise ValueError(
            f"alpha must have 1 element or one per channel ({shape[dim]} along dim {dim} of an "
            f"input of shape {tuple(shape)}), but has shape {tuple(alpha.shape)}"
        )


def check_broadcast(name: str, other: Tensor, input: Tensor) -> Sequence[int]:
    """Check the second operand of ``+`` or ``*``, and return the result's shape."""
    check_strided(name, other)
    if other.is_floating_point() or other.is_complex():
        check_floating_point(name, other)
    if not (other.dim() == 0 and other.is_cpu):  # A CPU scalar is valid on any device.
        check_same_device(name, other, input)
    if other.shape == input.shape:
        return input.shape
    for size, other_size in zip(reversed(input.shape), reversed(other.shape), strict=False):
        if size != other_size and size != 1 and other_size != 1:
            raise ValueError(
                f"{name} must broadcast with the input's shape, {tuple(input.shape)}, "
                f"but has shape {tuple(other.shape)}"
            )
    return torch.broadcast_tensors(input, other)[0].shape


def check_not_inference(name: str, tensor: Tensor) -> None:
    """For a tensor to be modified. PyTorch's in-place ops check this only after they write."""
    if torch.compiler.is_compiling():
        return
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{name} is an inference tensor, and cannot be modified in place outside inference "
            "mode. Clone it first"
        )


def may_overlap(tensor: Tensor) -> bool:
    """Whether some stride is within the extent that the smaller strides span."""
    if tensor.is_contiguous():
        return False
    span = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= span:
            return True
        span += stride * (size - 1)
    return False
