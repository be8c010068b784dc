"""Every op in PyTorch's own operators: the fallback, and the definition of what the kernels do.

Each takes the same arguments as the function in `talu_cuda.functional`, and is as accurate.
"""

from typing import TYPE_CHECKING

from torch import Tensor

from ._ops import batch_norm, pointwise
from ._ops.formula import (
    activate,
    add_bias,
    compute_activation_gradients,
    get_result_dtype,
    to_opmath,
)
from ._ops.jagged import is_jagged, run_on_jagged
from ._torch_compat import is_onnx_exporting

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = [
    "add_talu",
    "batch_norm_talu",
    "bias_talu",
    "forward_backward",
    "gated_talu",
    "talu",
    "talu_batch_norm",
]


def talu(input: Tensor, alpha: Tensor | float = 1.0, inplace: bool = False, dim: int = 1) -> Tensor:
    """``input`` where it is positive, else ``alpha * tanh(input)``."""
    if is_jagged(input):
        return run_on_jagged(talu, input, alpha, inplace, dim)
    (pointwise.check_talu_inplace if inplace else pointwise.check_talu)(input, alpha, dim)
    # Backward reads the input, so an in-place call must save a copy that is still in the graph.
    x = input.clone() if inplace else input
    # An ONNX graph computes in the input's dtype, without two Cast nodes.
    output = activate(x if is_onnx_exporting() else to_opmath(x), alpha, dim).to(input.dtype)
    return input.copy_(output) if inplace else output


def forward_backward(
    input: Tensor, grad_output: Tensor, alpha: Tensor | float = 1.0, dim: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """``(output, grad_input, grad_alpha)``, outside autograd."""
    pointwise.check_forward_backward(input, grad_output, alpha, dim)
    x, grad = to_opmath(input.detach()), to_opmath(grad_output.detach())
    alpha = alpha.detach() if isinstance(alpha, Tensor) else x.new_full((), alpha)
    grad_input, grad_alpha = compute_activation_gradients(x, grad, alpha, dim)
    return activate(x, alpha, dim).to(input.dtype), grad_input.to(input.dtype), grad_alpha


def bias_talu(input: Tensor, bias: Tensor, alpha: Tensor | float = 1.0, dim: int = 1) -> Tensor:
    """``talu(input + bias)``, with one bias per channel along ``dim``."""
    pointwise.check_bias_talu(input, bias, alpha, dim)
    return activate(add_bias(to_opmath(input), bias, dim), alpha, dim).to(input.dtype)


def add_talu(input: Tensor, other: Tensor, alpha: Tensor | float = 1.0, dim: int = 1) -> Tensor:
    """``talu(input + other)``."""
    pointwise.check_add_talu(input, other, alpha, dim)
    dtype = get_result_dtype(input, other)
    return activate(to_opmath(input.to(dtype)) + to_opmath(other.to(dtype)), alpha, dim).to(dtype)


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
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """``talu(batch_norm(input) + residual)``."""
    state = (weight, bias, running_mean, running_var, num_batches_tracked)
    settings = (training, momentum, eps, process_group)
    return batch_norm.run_reference(input, residual, *state, alpha, *settings)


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
    process_group: "ProcessGroup | None" = None,
) -> Tensor:
    """``F.batch_norm(talu(input, alpha), ...)``."""
    state = (weight, bias, running_mean, running_var, num_batches_tracked)
    settings = (training, momentum, eps, process_group)
    return batch_norm.run_reference(input, None, *state, alpha, *settings, talu_first=True)


def gated_talu(gate: Tensor, up: Tensor, alpha: Tensor | float = 1.0, dim: int = 1) -> Tensor:
    """``talu(gate) * up``."""
    pointwise.check_gated_talu(gate, up, alpha, dim)
    dtype = get_result_dtype(gate, up)
    return (activate(to_opmath(gate.to(dtype)), alpha, dim) * to_opmath(up.to(dtype))).to(dtype)
