"""The one description of the layers that run as one op, and its form as operator arguments.

    talu(norm(input + input_bias) + residual) * gate    or, in the order `TALU_FIRST`,
    norm(talu(input + input_bias)),

followed by ``max_pool2d(2, 2)`` if ``pool`` is set. Absent steps are None. The arithmetic is in at
least float32, and only the result is rounded.
"""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The source of a norm's mean and variance: NormKind in csrc/torch/ops/chain.h. `GROUP` includes
# InstanceNorm, and `AFFINE` is a scale and a shift alone.
BATCH, RUNNING, GROUP, AFFINE = 0, 1, 2, 3
# The orders, and the other flags of that file.
NORM_FIRST, TALU_FIRST = 0, 4
_KIND_MASK, _POOL = 3, 8
# What the pointwise operator's second operand is: OperandRole in csrc/torch/ops/pointwise.h.
ABSENT, AS_BIAS, AS_ADDEND, AS_FACTOR = 0, 1, 2, 3


@dataclass(eq=False, slots=True)
class Norm:
    """A normalization along dim 1. It keeps its input's dtype.

    Only `BATCH` updates the running statistics and the counter, and uses ``process_group``.
    """

    kind: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    momentum: float | None = 0.0
    _: KW_ONLY
    process_group: "ProcessGroup | None" = None
    group_count: int = 0


@dataclass(eq=False, slots=True)
class Chain:
    """The steps of one op.

    ``dim`` is the channel dimension of ``alpha`` and ``input_bias``. It is 1 unless the chain is
    pointwise: TaLU with at most one of ``input_bias``, ``residual`` and ``gate``. Only such a chain
    has a ``gate``. ``residual`` excludes ``pool`` and `TALU_FIRST`, ``pool`` needs a 4D input with
    a whole window, and a `GROUP` norm allows only ``residual``.
    """

    alpha: Tensor | float
    dim: int = 1
    input_bias: Tensor | None = None
    norm: Norm | None = None
    residual: Tensor | None = None
    gate: Tensor | None = None
    order: int = NORM_FIRST
    pool: bool = False


def encode_chain(input: Tensor, chain: Chain, norm: Norm) -> tuple[Any, ...]:
    """The leading arguments of every normalization operator: Chain::kSchema."""
    alpha, flags = chain.alpha, norm.kind + chain.order + (_POOL if chain.pool else 0)
    tensor, value = (alpha, 0.0) if isinstance(alpha, Tensor) else (None, alpha)
    return (
        input, chain.residual, norm.weight, norm.bias, tensor, chain.input_bias,
        value, flags, norm.group_count,
    )  # fmt: skip


def decode_chain(arguments: tuple[Any, ...]) -> tuple[Tensor, Chain, Norm, tuple[Any, ...]]:
    """The inverse of `encode_chain`, followed by the operator's other arguments."""
    input, residual, weight, bias, alpha, input_bias, value, flags, group_count = arguments[:9]
    norm = Norm(flags & _KIND_MASK, weight, bias, group_count=group_count)
    chain = Chain(value if alpha is None else alpha, 1, input_bias, norm, residual)
    chain.order, chain.pool = flags & TALU_FIRST, bool(flags & _POOL)
    return input, chain, norm, arguments[9:]


def decode_pointwise(other: Tensor | None, role: int, alpha: Tensor | float, dim: int) -> Chain:
    """The chain that the pointwise operator's arguments describe."""
    bias, addend, factor = (
        other if role == each else None for each in range(AS_BIAS, AS_FACTOR + 1)
    )
    return Chain(alpha, dim, bias, None, addend, factor)
