"""A chain in PyTorch's own operators."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import max_pool2d

from .chain import TALU_FIRST, Chain
from .chain_checks import check_chain
from .formula import activate, add_bias, get_result_dtype, to_opmath
from .normalization import run_norm


def run_reference(input: Tensor, chain: Chain) -> Tensor:
    """Check the arguments, and return the chain's result."""
    check_chain(input, chain)
    dtype, norm = input.dtype, chain.norm
    other = chain.gate if chain.residual is None else chain.residual
    if other is not None:
        dtype = get_result_dtype(input, other)
    normalize = to_opmath if norm is None else lambda x: run_norm(x, norm)
    output = apply_steps(input.to(dtype), chain, normalize).to(dtype)
    return max_pool2d(output, 2) if chain.pool else output


def apply_steps(
    input: Tensor,
    chain: Chain,
    normalize: Callable[[Tensor], Tensor],
    positive: Tensor | None = None,
) -> Tensor:
    """The steps before pooling, in at least float32. ``positive`` overrides TaLU's condition."""
    x = input
    if chain.input_bias is not None:
        x = add_bias(to_opmath(x), chain.input_bias, chain.dim)
    if chain.order == TALU_FIRST:
        return normalize(activate(to_opmath(x), chain.alpha, chain.dim))
    x = normalize(x)
    if chain.residual is not None:
        x = x + to_opmath(chain.residual.to(input.dtype))
    x = activate(x, chain.alpha, chain.dim, positive)
    return x if chain.gate is None else x * to_opmath(chain.gate.to(input.dtype))
