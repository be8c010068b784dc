"""TaLU of a jagged nested tensor, computed on its packed values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import get_ragged_dim, replace_jagged_values
from .checks import check_alpha


def is_jagged(input: Any) -> bool:
    return isinstance(input, Tensor) and input.layout == torch.jagged


def run_on_jagged(
    talu_fn: Callable[..., Tensor], input: Tensor, alpha: Tensor | float, inplace: bool, dim: int
) -> Tensor:
    """``talu_fn(input, alpha, inplace, dim)``, where ``talu_fn`` takes only strided tensors."""
    if isinstance(alpha, Tensor) and alpha.numel() != 1:
        if dim in (0, -input.dim(), get_ragged_dim(input), get_ragged_dim(input) - input.dim()):
            raise ValueError(
                f"dim {dim} of a jagged input of shape {tuple(input.shape)} is its batch or its "
                "ragged dimension, so alpha must have 1 element"
            )
        check_alpha(alpha, input, input.shape, dim)
        dim = dim % input.dim() - 1  # The values have no batch dimension.
    # Backward reads the input, so an in-place call must save a copy.
    values = (input.clone() if inplace else input).values()
    output = replace_jagged_values(input, talu_fn(values, alpha, False, dim))
    return input.copy_(output) if inplace else output
