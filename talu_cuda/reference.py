"""Every op in PyTorch's own operators: the fallback, and the definition of what the kernels do.

Each takes the same arguments as the function in `talu_cuda.functional`, and is as accurate.
"""

from torch import Tensor
from torch.distributed import ProcessGroup

from ._ops.chain import GROUP, TALU_FIRST, Chain, Norm
from ._ops.chain_checks import check_chain, check_forward_backward, check_talu_inplace
from ._ops.checks import check_strided
from ._ops.fallback import run_reference
from ._ops.formula import activate, compute_activation_gradients, to_opmath
from ._ops.jagged import is_jagged, run_on_jagged
from ._ops.normalization import bind_batch_norm
from ._torch_compat import is_onnx_exporting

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
    """``input`` where it is positive, else ``alpha * tanh(input)``."""
    if is_jagged(input):
        return run_on_jagged(talu, input, alpha, inplace, dim)
    if inplace:
        check_talu_inplace(input, alpha, dim)
    else:
        check_chain(input, Chain(alpha, dim))
    # Backward reads the input, so an in-place call must save a copy that is still in the graph.
    x = input.clone() if inplace else input
    # An ONNX graph computes in the input's dtype, without two Cast nodes.
    output = activate(x if is_onnx_exporting() else to_opmath(x), alpha, dim).to(input.dtype)
    return input.copy_(output) if inplace else output


def forward_backward(
    input: Tensor, grad_output: Tensor, alpha: Tensor | float = 1.0, dim: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """``(output, grad_input, grad_alpha)``, outside autograd."""
    check_forward_backward(input, grad_output, alpha, dim)
    x, grad = to_opmath(input.detach()), to_opmath(grad_output.detach())
    alpha = alpha.detach() if isinstance(alpha, Tensor) else x.new_full((), alpha)
    grad_input, grad_alpha = compute_activation_gradients(x, grad, alpha, dim)
    return activate(x, alpha, dim).to(input.dtype), grad_input.to(input.dtype), grad_alpha


def bias_talu(input: Tensor, bias: Tensor, alpha: Tensor | float = 1.0, dim: int = 1) -> Tensor:
    """``talu(input + bias)``, with one bias per channel along ``dim``."""
    check_strided("bias", bias)
    return run_reference(input, Chain(alpha, dim, input_bias=bias))


def add_talu(input: Tensor, other: Tensor, alpha: Tensor | float = 1.0, dim: int = 1) -> Tensor:
    """``talu(input + other)``."""
    check_strided("other", other)
    return run_reference(input, Chain(alpha, dim, residual=other))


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
    """``talu(batch_norm(input) + residual)``."""
    arguments = running_mean, running_var, weight, bias, training, momentum, eps
    norm = bind_batch_norm(arguments, num_batches_tracked, process_group)
    return run_reference(input, Chain(alpha, norm=norm, residual=residual))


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
    """``F.batch_norm(talu(input, alpha), ...)``."""
    arguments = running_mean, running_var, weight, bias, training, momentum, eps
    norm = bind_batch_norm(arguments, num_batches_tracked, process_group)
    return run_reference(input, Chain(alpha, norm=norm, order=TALU_FIRST))


def group_norm_talu(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    alpha: Tensor | float = 1.0,
) -> Tensor:
    """``talu(F.group_norm(input, ...), alpha)``."""
    norm = Norm(GROUP, weight, bias, eps, group_count=num_groups)
    return run_reference(input, Chain(alpha, norm=norm))


def gated_talu(gate: Tensor, up: Tensor, alpha: Tensor | float = 1.0, dim: int = 1) -> Tensor:
    """``talu(gate) * up``."""
    check_strided("up", up)
    return run_reference(gate, Chain(alpha, dim, gate=up))
