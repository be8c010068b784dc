"""The ops as functions. Each runs the native kernels if it can, and else `talu_cuda.reference`.

``alpha`` is always a number, or a tensor of one element or of one per channel along ``dim``.

Python dominates the time of a small call, so arguments are checked only after a kernel raises.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup
from torch.fx import Proxy

from . import reference
from ._ops.chain import ABSENT, GROUP, TALU_FIRST, Chain, Norm
from ._ops.chain_checks import (
    ARGUMENT_ERRORS,
    check_forward_backward,
    check_talu_inplace,
    explain_error,
)
from ._ops.dispatch import select_backend
from ._ops.jagged import is_jagged, run_on_jagged
from ._ops.normalization import bind_batch_norm
from ._ops.runner import call_pointwise, run_kernels

__all__ = [
    "add_talu",
    "batch_norm_talu",
    "bias_talu",
    "forward_backward",
    "gated_talu",
    "group_norm_talu",
    "talu",
    "talu_batch_norm",
]


def talu(input: Tensor, alpha: Tensor | float = 1.0, inplace: bool = False, dim: int = 1) -> Tensor:
    """``input`` where it is positive, else ``alpha * tanh(input)``.

    With ``inplace=True`` the result overwrites ``input``, which is returned.
    """
    native = select_backend(input, alpha, ())
    if native is None:
        if is_jagged(input):
            return run_on_jagged(talu, input, alpha, inplace, dim)
        return _run_reference(talu, input, alpha, inplace, dim)
    if not inplace:
        return call_pointwise(native, input, None, ABSENT, alpha, dim)
    if is_dynamo_compiling():
        return input.copy_(talu(input.clone(), alpha, False, dim))
    return _call_kernel(native.talu_, check_talu_inplace, (input,), alpha, dim)


def forward_backward(
    input: Tensor, grad_output: Tensor, alpha: Tensor | float = 1.0, dim: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """``(output, grad_input, grad_alpha)`` of `talu` in one pass, outside autograd.

    ``grad_alpha`` has alpha's shape and dtype. For a number it is 0-dim and at least float32.
    """
    native = select_backend(input, alpha, (grad_output,))
    if native is None:
        return _run_reference(forward_backward, input, grad_output, alpha, dim)
    return _call_kernel(
        native.forward_backward, check_forward_backward, (input, grad_output), alpha, dim
    )


def bias_talu(input: Tensor, bias: Tensor, alpha: Tensor | float = 1.0, dim: int = 1) -> Tensor:
    """``talu(input + bias)``, with one bias per channel along ``dim``, in ``input``'s dtype."""
    output = None if bias is None else run_kernels(input, Chain(alpha, dim, bias))
    if output is not None:
        return output
    return _run_reference(bias_talu, input, bias, alpha, dim)


def add_talu(input: Tensor, other: Tensor, alpha: Tensor | float = 1.0, dim: int = 1) -> Tensor:
    """``talu(input + other)``. The two tensors broadcast and promote as they do under ``+``."""
    output = None if other is None else run_kernels(input, Chain(alpha, dim, None, None, other))
    if output is not None:
        return output
    return _run_reference(add_talu, input, other, alpha, dim)


def batch_norm_talu(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    alpha: Tensor | float = 1.0,
    residual: Tensor | None = None,
    num_batches_tracked: Tensor | None = None,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """``talu(F.batch_norm(input, ...) + residual, alpha)``.

    In training, ``num_batches_tracked`` goes up by one, ``momentum=None`` makes the running
    statistics a cumulative average over that count, and the batch statistics are those of all
    the ranks in ``process_group``.
    """
    arguments = running_mean, running_var, weight, bias, training, momentum, eps
    norm = bind_batch_norm(arguments, num_batches_tracked, process_group)
    output = run_kernels(input, Chain(alpha, 1, None, norm, residual))
    if output is not None:
        return output
    keywords = {"num_batches_tracked": num_batches_tracked, "process_group": process_group}
    return _run_reference(
        batch_norm_talu, input, *arguments, alpha=alpha, residual=residual, **keywords
    )


def talu_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    alpha: Tensor | float = 1.0,
    num_batches_tracked: Tensor | None = None,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """``F.batch_norm(talu(input, alpha), ...)``. The arguments are as in `batch_norm_talu`."""
    arguments = running_mean, running_var, weight, bias, training, momentum, eps
    norm = bind_batch_norm(arguments, num_batches_tracked, process_group)
    output = run_kernels(input, Chain(alpha, norm=norm, order=TALU_FIRST))
    if output is not None:
        return output
    keywords = {"num_batches_tracked": num_batches_tracked, "process_group": process_group}
    return _run_reference(talu_batch_norm, input, *arguments, alpha=alpha, **keywords)


def group_norm_talu(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    alpha: Tensor | float = 1.0,
) -> Tensor:
    """``talu(F.group_norm(input, ...), alpha)``. With a group per channel it is InstanceNorm.

    The result has ``input``'s dtype and, if each sample is dense in memory, its layout.
    """
    if type(num_groups) is not bool:
        norm = Norm(GROUP, weight, bias, eps, group_count=num_groups)
        if (output := run_kernels(input, Chain(alpha, 1, None, norm))) is not None:
            return output
    return _run_reference(group_norm_talu, input, num_groups, weight, bias, eps, alpha=alpha)


def gated_talu(gate: Tensor, up: Tensor, alpha: Tensor | float = 1.0, dim: int = 1) -> Tensor:
    """``talu(gate) * up``. The two tensors broadcast and promote as they do under ``*``.

    ``dim`` is a dimension of ``gate``. The two halves of one packed tensor are not copied.
    """
    output = None if up is None else run_kernels(gate, Chain(alpha, dim, None, None, None, up))
    if output is not None:
        return output
    return _run_reference(gated_talu, gate, up, alpha, dim)


def _call_kernel(
    kernel: Any,
    check: Callable[..., None],
    tensors: tuple[Tensor, ...],
    alpha: Tensor | float,
    dim: int,
) -> Any:
    """Call an operator that is no step of a chain. ``check`` supplies an error's message."""
    tensor, value = (alpha, 0.0) if isinstance(alpha, Tensor) else (None, alpha)
    try:
        return kernel(*tensors, tensor, value, dim)
    except ARGUMENT_ERRORS:
        explain_error(check, *tensors, alpha, dim)
        raise


def _run_reference(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function of the same name in `reference`.

    Under ``torch.fx``, record ``function`` instead, so that the graph runs the kernels.
    """
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Proxy):
            return argument.tracer.create_proxy("call_function", function, args, kwargs)
    return getattr(reference, function.__name__)(*args, **kwargs)
