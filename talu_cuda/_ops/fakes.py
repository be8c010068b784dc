"""What the fake kernels share. They give each result's shape, dtype and layout to the compiler.

Those of the forward operators check their arguments, so that a compiled call fails as an eager one
does. A call with one operand on the meta device also reaches them, and must raise.
"""

import torch
from torch import Tensor


def merge_alpha(alpha: Tensor | None, alpha_value: float) -> Tensor | float:
    """The one alpha that an operator's two arguments represent."""
    return alpha_value if alpha is None else alpha


def get_opmath_dtype(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def allocate_grads(*parameters: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.new_empty(each.shape) for each in parameters]
