"""What is measured: an op, and the shape, dtype, layout and values of its input."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .implementations import is_compiled

type Shape = tuple[int, ...]

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
LAYOUTS = ("contiguous", "channels-last", "transposed", "sliced", "misaligned")
VALUES = ("normal", "negative", "tail", "denormal")
MODES = ("train", "eval", "no-grad")
TIMERS = ("device", "wall")
# With fewer elements per statistic, a normalization's gradient is too ill-conditioned to check.
MIN_NORM_COUNT = 8
PER_SAMPLE_NORMS = {"group-norm", "instance-norm"}


class LayerOp(NamedTuple):
    title: str
    stages: tuple[str, ...]
    # The minimum number of full-size tensors that forward and backward read or write, for GB/s.
    traffic: tuple[float, float] | None = None
    baseline: str = "relu"  # The implementation with the activation that is usual here.


LAYER_OPS = {
    "talu": LayerOp("TaLU", ("act",), (2, 3)),
    "bias": LayerOp("bias → TaLU", ("bias", "act"), (2, 3)),
    "add": LayerOp("add → TaLU", ("add", "act"), (3, 4)),
    "norm": LayerOp("BatchNorm → TaLU", ("norm", "act"), (2, 3)),
    "norm-add": LayerOp("BatchNorm → add → TaLU", ("norm", "add", "act"), (3, 5)),
    "talu-norm": LayerOp("TaLU → BatchNorm", ("act", "norm"), (2, 3)),
    "talu-pool": LayerOp("TaLU → max-pool", ("act", "pool"), (1.25, 2.25)),
    "norm-pool": LayerOp("BatchNorm → TaLU → max-pool", ("norm", "act", "pool"), (1.25, 2.25)),
    "talu-norm-pool": LayerOp("TaLU → BatchNorm → max-pool", ("act", "norm", "pool"), (1.25, 2.25)),
    "group-norm": LayerOp("GroupNorm → TaLU", ("group-norm", "act"), (2, 3), "silu"),
    "instance-norm": LayerOp("InstanceNorm → TaLU", ("instance-norm", "act"), (2, 3), "leaky relu"),
    "gated": LayerOp("gated TaLU", ("act", "mul"), (3, 5), "silu"),
    "gated-packed": LayerOp("gated TaLU, packed", ("chunk", "act", "mul"), (3, 5), "silu"),
    "frozen": LayerOp("frozen BatchNorm → TaLU", ("frozen", "act")),
    "frozen-add": LayerOp("frozen BatchNorm → add → TaLU", ("frozen", "add", "act")),
    "linear": LayerOp("linear → TaLU", ("linear", "act")),
    "conv": LayerOp("conv → TaLU", ("conv", "act")),
    "conv-norm": LayerOp("conv → BatchNorm → TaLU", ("conv", "norm", "act")),
    "conv-talu-norm": LayerOp("conv → TaLU → BatchNorm", ("conv", "act", "norm")),
    "conv-pool": LayerOp("conv → TaLU → max-pool", ("conv", "act", "pool")),
}


@dataclass(frozen=True)
class Case:
    op: str  # A key of LAYER_OPS, or a network's name.
    shape: Shape  # Channels are dimension 1.
    dtype: str = "fp32"
    layout: str = "contiguous"
    alpha: str = "shared"  # Or "per-channel".
    mode: str = "train"  # One of MODES, or for a network "memory" or "coverage".
    values: str = "normal"
    inplace: bool = False
    threads: int | None = None  # None keeps torch's setting.

    @property
    def is_network(self) -> bool:
        return self.op not in LAYER_OPS

    @property
    def stages(self) -> tuple[str, ...]:
        return () if self.is_network else LAYER_OPS[self.op].stages

    @property
    def has_matmul(self) -> bool:
        """Whether convolutions or matrix products take most of the time."""
        return self.is_network or self.stages[0] in ("conv", "linear")

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.element_count * DTYPES[self.dtype].itemsize

    def has_valid_shape(self) -> bool:
        stages, rank = set(self.stages), len(self.shape)
        return not (
            (stages & {"conv", "pool", "frozen"} and rank != 4)
            or ("linear" in stages and rank != 2)
            or ("pool" in stages and min(self.shape[2:]) < 2)
            or ("norm" in stages and self.element_count < MIN_NORM_COUNT * self.shape[1])
            or (stages & PER_SAMPLE_NORMS and math.prod(self.shape[2:]) < MIN_NORM_COUNT)
        )

    def replace_stages(self, stages: tuple[str, ...]) -> Self:
        (op,) = (name for name, layer_op in LAYER_OPS.items() if layer_op.stages == stages)
        return dataclasses.replace(self, op=op)

    def scale_batch_size(self, factor: int) -> Self:
        return dataclasses.replace(self, shape=(factor * self.shape[0], *self.shape[1:]))

    @property
    def size_name(self) -> str:
        exponent = self.element_count.bit_length() - 1
        is_standard = self.op == "talu" and self.shape == get_standard_shape(exponent)
        return f"2^{exponent}" if is_standard else "x".join(map(str, self.shape))

    def get_keywords(self) -> list[str]:
        """Every property of the case, as the keyword by which `--only` selects it."""
        keywords = [self.op, self.size_name, self.dtype, self.layout, self.alpha, self.mode]
        keywords += [self.values, *["in-place"] * self.inplace]
        return keywords + [f"{self.threads}-thread"] * bool(self.threads)

    def has_keywords(self, keywords: Iterable[str]) -> bool:
        """A keyword `a|b` matches either. All networks have the keyword `network`."""
        own_keywords = {*self.get_keywords(), "network" if self.is_network else "layer"}
        return all(own_keywords.intersection(keyword.split("|")) for keyword in keywords)

    def __str__(self) -> str:
        defaults = (Case.layout, Case.alpha, Case.mode, Case.values)
        return " ".join(keyword for keyword in self.get_keywords() if keyword not in defaults)

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return dataclasses.replace(cls(**fields), shape=tuple(map(int, fields["shape"])))


class Priority(IntEnum):
    """The order in which jobs run, which decides what a run with `--seconds` omits."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


@dataclass(frozen=True)
class Job:
    """A case, and the implementations to measure on it."""

    case: Case
    implementations: tuple[str, ...]
    priority: Priority = Priority.NORMAL

    def replace_implementations(self, names: Iterable[str]) -> Self:
        return dataclasses.replace(self, implementations=tuple(names))

    def remove_compiled(self) -> Self:
        return self.replace_implementations(n for n in self.implementations if not is_compiled(n))


def get_standard_shape(exponent: int) -> Shape:
    """An NCHW shape with 2**exponent elements: 64 channels of 16x16 where they fit."""
    log2_side, log2_channels = min(exponent // 4, 4), min(exponent // 2, 6)
    log2_batch = exponent - log2_channels - 2 * log2_side
    return (2**log2_batch, 2**log2_channels, 2**log2_side, 2**log2_side)


def make_empty_input(case: Case, device: torch.device) -> Tensor:
    """An uninitialized tensor with the case's shape, dtype and layout."""
    allocate = partial(torch.empty, dtype=DTYPES[case.dtype], device=device)
    shape = case.shape
    match case.layout:
        case "contiguous":
            return allocate(*shape)
        case "channels-last":
            return allocate(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        case "transposed":
            return allocate(*shape[:-2], shape[-1], shape[-2]).transpose(-1, -2)
        case "sliced":
            return allocate(*shape[:-1], 2 * shape[-1])[..., ::2]
        case "misaligned":
            return allocate(case.element_count + 1)[1:].view(shape)
    raise ValueError(f"layout must be one of {LAYOUTS}, not {case.layout!r}")


def make_random_input(case: Case, generator: torch.Generator) -> Tensor:
    """A leaf tensor with the case's shape, dtype, layout and distribution."""
    input = make_empty_input(case, generator.device)
    match case.values:
        case "normal":
            input.normal_(generator=generator)
        case "negative":
            input.uniform_(-4, -0.01, generator=generator)
        case "tail":
            input.uniform_(-60, -10, generator=generator)
        case "denormal":
            input.uniform_(-1, 1, generator=generator).mul_(torch.finfo(input.dtype).tiny)
        case _:
            raise ValueError(f"values must be one of {VALUES}, not {case.values!r}")
    return input.detach()
