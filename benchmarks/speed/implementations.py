"""Implementation names. The prefix "compiled " runs the base implementation under torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

COMPILED_PREFIX = "compiled "
_INTERFACES = ("talu", "module", "fused", "one pass")
TALU_CUDA_NAMES = (*_INTERFACES, "recompute", "unfused", "unfolded", "op", "twin")
# What tables and plots call each baseline. {} is a network's own activation.
BASELINE_TITLES = {
    **dict.fromkeys(("relu", "native relu", "relu module"), "ReLU"),
    "original": "{}",
    **{name.lower(): name for name in ("ELU", "SiLU", "one-liner", "compiled one-liner", "PReLU")},
    "leaky relu": "LeakyReLU",
    **{name.lower(): name for name in ("compiled ReLU", "compiled SiLU", "unfused", "unfolded")},
    "compiled original": "compiled {}",
}
# The native operator, which "compiled talu" takes, and the reference implementation.
COMPILE_ROUTES = ("compiled op", "compiled twin")


def is_compiled(name: str) -> bool:
    return name.startswith(COMPILED_PREFIX)


def get_base_name(name: str) -> str:
    return name.removeprefix(COMPILED_PREFIX)


def uses_talu_cuda(name: str) -> bool:
    return get_base_name(name) in TALU_CUDA_NAMES


def computes_talu(name: str) -> bool:
    return uses_talu_cuda(name) or get_base_name(name) == "one-liner"


def apply_one_liner(input: Tensor, alpha: Tensor) -> Tensor:
    """TaLU as it is usually written in built-in ops."""
    return torch.where(input > 0, input, alpha * torch.tanh(input))


def compile_if_prefixed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # With fullgraph, a graph break or Dynamo's recompile limit raises instead of running eagerly.
    return torch.compile(function, fullgraph=True, dynamic=False) if is_compiled(name) else function
