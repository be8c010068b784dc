"""The ops' argument checks, with the messages of both backends.

The reference implementation runs them first. The kernels reject the same calls in C++ before they
write anything, so the native backend runs them only after such an error.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import get_view_base
from .chain import BATCH, GROUP, RUNNING, Chain, Norm
from .checks import (
    check_alpha,
    check_broadcast,
    check_floating_point,
    check_not_inference,
    check_same_device,
    check_strided,
    get_channel_count,
    is_integer,
    may_overlap,
)
from .normalization import count_values_per_channel

# What pybind11, the dispatcher and the C++ checks raise for an invalid argument.
ARGUMENT_ERRORS = (RuntimeError, TypeError, ValueError, IndexError)


def explain_error(check: Callable[..., None], *arguments: Any) -> None:
    """While a kernel's error is handled, raise the one that ``check`` finds in its place."""
    try:
        check(*arguments)
    except ARGUMENT_ERRORS as error:
        raise error from None


def check_chain(input: Tensor, chain: Chain) -> None:
    """The errors name the arguments as the public functions do."""
    check_floating_point("input" if chain.gate is None else "gate", input)
    shape: Any = input.shape
    if chain.norm is not None:
        check_norm(input, chain.norm)
        _check_per_channel("input_bias", chain.input_bias, input)
    elif chain.input_bias is not None:
        _check_bias(input, chain.input_bias, chain.dim)
    if chain.residual is not None:
        shape = check_broadcast("residual" if chain.norm else "other", chain.residual, input)
    if chain.gate is not None:
        check_broadcast("up", chain.gate, input)
    check_alpha(chain.alpha, input, shape, chain.dim)


def check_norm(input: Tensor, norm: Norm) -> None:
    """Where ``nn.BatchNorm`` raises too, the exception has the same type and key words."""
    if input.dim() < 2:
        raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
    for name in ("running_mean", "running_var", "weight", "bias"):
        _check_per_channel(name, getattr(norm, name), input)
    training, eps, momentum = norm.kind == BATCH, norm.eps, norm.momentum
    if norm.kind == GROUP:
        _check_group_count(norm.group_count, input)
    if training and norm.process_group is None and count_values_per_channel(input) == 1:
        raise ValueError(
            "Expected more than 1 value per channel when training, "
            f"got input size {tuple(input.shape)}"
        )
    if not _is_scalar(eps):
        raise TypeError(f"eps must be a number, but got {type(eps).__name__}")
    if eps < 0 or (training and eps == 0):
        expected = "positive during training" if training else "non-negative"
        raise ValueError(f"eps must be {expected}, but got {eps}")
    if training or norm.kind == RUNNING:
        _check_running_stats(norm.running_mean, norm.running_var, training)
    if momentum is not None and not _is_scalar(momentum):
        raise TypeError(f"momentum must be a number or None, but got {type(momentum).__name__}")
    if (counter := norm.num_batches_tracked) is not None:
        check_strided("num_batches_tracked", counter)
        check_same_device("num_batches_tracked", counter, input)
        if counter.dtype != torch.int64 or counter.numel() != 1:
            raise TypeError("num_batches_tracked must be an int64 tensor of one element")
        if training:
            check_not_inference("num_batches_tracked", counter)
    elif training and momentum is None and norm.running_mean is not None:
        raise ValueError("momentum=None, the cumulative average, needs num_batches_tracked")


def check_talu_inplace(input: Tensor, alpha: Tensor | float, dim: int) -> None:
    check_chain(input, Chain(alpha, dim))
    if torch.compiler.is_compiling():
        return
    check_not_inference("input", input)
    if input.requires_grad and torch.is_grad_enabled():
        base = get_view_base(input)
        if input.is_leaf or (base.is_leaf and base.requires_grad):
            raise RuntimeError(
                "inplace=True cannot overwrite input: it is a leaf tensor that requires grad, or "
                "a view of one. Use inplace=False"
            )
    if may_overlap(input):
        raise RuntimeError(
            f"inplace=True cannot overwrite input: its elements overlap in memory (shape "
            f"{tuple(input.shape)}, strides {input.stride()}). Clone it, or use inplace=False"
        )


def check_forward_backward(
    input: Tensor, grad_output: Tensor, alpha: Tensor | float, dim: int
) -> None:
    check_chain(input, Chain(alpha, dim))
    check_floating_point("grad_output", grad_output)
    check_same_device("grad_output", grad_output, input)
    if grad_output.dtype != input.dtype:
        raise TypeError(
            f"grad_output must have the input's dtype, {input.dtype}, but has {grad_output.dtype}"
        )
    if grad_output.shape != input.shape:
        raise ValueError(
            f"grad_output must have the input's shape, {tuple(input.shape)}, "
            f"but has {tuple(grad_output.shape)}"
        )


def _check_bias(input: Tensor, bias: Tensor, dim: int) -> None:
    check_floating_point("bias", bias)
    check_same_device("bias", bias, input)
    channel_count = get_channel_count("bias", input.shape, dim)
    if bias.numel() != channel_count:
        raise ValueError(
            f"bias must have one element per channel ({channel_count} along dim {dim} of an input "
            f"of shape {tuple(input.shape)}), but has shape {tuple(bias.shape)}"
        )


def _check_group_count(group_count: int, input: Tensor) -> None:
    if not is_integer(group_count):
        raise TypeError(f"num_groups must be an integer, but got {group_count!r}")
    if group_count < 1 or input.shape[1] % group_count != 0:
        raise ValueError(
            f"num_groups must be positive and divide the {input.shape[1]} channels of an input of "
            f"shape {tuple(input.shape)}, but got {group_count}"
        )


def _check_per_channel(name: str, tensor: Tensor | None, input: Tensor) -> None:
    if tensor is None:
        return
    check_floating_point(name, tensor)
    check_same_device(name, tensor, input)
    if tensor.numel() != input.shape[1]:
        raise RuntimeError(
            f"{name} should contain {input.shape[1]} elements not {tensor.numel()}: "
            f"one per channel of an input of shape {tuple(input.shape)}"
        )


def _check_running_stats(mean: Tensor | None, var: Tensor | None, training: bool) -> None:
    if mean is None or var is None:
        if not training:
            raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
        if mean is not None or var is not None:
            raise ValueError(
                "running_mean and running_var must either both be None or neither be None"
            )
        return
    for name, statistic in (("running_mean", mean), ("running_var", var)):
        if statistic.dim() != 1:
            raise ValueError(f"{name} must be 1D, but has shape {tuple(statistic.shape)}")
        if statistic.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"BatchNorm is not differentiable with respect to argument '{name}'. "
                "This input cannot have requires_grad True."
            )
        if training:
            check_not_inference(name, statistic)
            if may_overlap(statistic):
                raise RuntimeError(f"{name} cannot be updated: its elements overlap in memory")


def _is_scalar(value: object) -> bool:
    """Whether PyTorch's ops, and so ``nn.BatchNorm``, accept ``value`` as a float."""
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, (float, int, Real))
