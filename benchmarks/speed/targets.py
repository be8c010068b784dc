"""The project's speed and memory targets, and their evaluation against results."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .cases import LAYER_OPS, TIMERS, Case
from .results import Record, Results

GROWTH_FACTOR = 10  # The sweep repeats some cases at this multiple of their batch size.
LINEAR_GROWTH = "linear growth"
HOST_BOUND_ELEMENTS = 256  # A block of at most this size measures host time.
# With a larger fraction of unstable cases, the machine was busy and the rest are suspect too.
MAX_UNSTABLE_FRACTION = 0.25


class Scope(NamedTuple):
    title: str
    contains: Callable[[Case], bool]


@dataclass(frozen=True)
class Target:
    """A time gives talu_cuda's speedup. A size gives talu_cuda's bytes over the baseline's."""

    scope: Scope
    baselines: tuple[str, ...]  # The best counts. With none, linear growth is the baseline.
    goal: float | None = None  # None for a comparison without a verdict.
    metric: str = "wall"  # A timer, "peak_bytes" or "saved_bytes".
    subjects: tuple[str, ...] = ("talu",)  # talu_cuda's implementations. A case has one of them.
    worst_goal: float | None = None  # For every case, where `goal` is for the geometric mean.

    @property
    def is_time(self) -> bool:
        return self.metric in TIMERS


class Ratio(NamedTuple):
    value: float
    case: Case
    subject: str
    baseline: str
    is_stable: bool


class TargetResult(NamedTuple):
    target: Target
    ratios: list[Ratio]  # Of the stable cases, worst first.
    unstable_count: int

    @property
    def geometric_mean(self) -> float:
        return statistics.geometric_mean(ratio.value for ratio in self.ratios)

    @property
    def is_stable(self) -> bool:
        case_count = len(self.ratios) + self.unstable_count
        return self.unstable_count <= MAX_UNSTABLE_FRACTION * case_count

    @property
    def is_met(self) -> bool | None:
        """None without a goal, or where unstable cases leave it open."""
        target = self.target
        if not (self.is_stable and (target.goal or target.worst_goal)):
            return None
        figures = ((self.geometric_mean, target.goal), (self.ratios[0].value, target.worst_goal))
        for value, goal in figures:
            if goal and (value < goal if target.is_time else value > goal):
                return False
        return None if target.worst_goal and self.unstable_count else True


def _scope_sizes(title: str, min_count: float, max_count: float) -> Scope:
    return Scope(
        f"TaLU, {title}",
        lambda case: case.op == "talu" and min_count <= case.element_count <= max_count,
    )


def _scope_ops(*ops: str, title: str = "", keyword: str = "") -> Scope:
    def contains(case: Case) -> bool:
        is_host_bound = case.element_count <= HOST_BOUND_ELEMENTS
        return case.op in ops and not is_host_bound and case.has_keywords(keyword.split())

    return Scope(", ".join(filter(None, (title or LAYER_OPS[ops[0]].title, keyword))), contains)


def _scope_networks(title: str, *keywords: str) -> Scope:
    return Scope(title, lambda case: case.is_network and case.has_keywords(keywords))


RELU = ("relu", "native relu", "original")
SILU, ELU, UNFUSED = ("silu",), ("elu",), ("unfused",)
ONE_LINER, COMPILED_ONE_LINER = ("one-liner",), ("compiled one-liner",)
COMPILED_RELU, COMPILED_TALU, RECOMPUTE = ("compiled relu",), ("compiled talu",), ("recompute",)
EAGER_INTERFACES = ("talu", "module", "fused", "one pass")
WITHIN_10_PERCENT, WITHIN_15_PERCENT = 1 / 1.1, 1 / 1.15

TINY = _scope_sizes("16 elements", 16, 16)
SMALL = _scope_sizes("up to 2^16 elements", 0, 2**16)
MEDIUM = _scope_sizes("2^17 to 2^22 elements", 2**17, 2**22)
LARGE = _scope_sizes("2^24 elements and up", 2**24, math.inf)
NORM, NORM_ADD, TALU_NORM = _scope_ops("norm"), _scope_ops("norm-add"), _scope_ops("talu-norm")
BIAS, ADD, TALU_POOL = _scope_ops("bias"), _scope_ops("add"), _scope_ops("talu-pool")
_POOLED_OPS, _POOLED_TITLE = ("norm-pool", "talu-norm-pool"), "either BatchNorm order → pool"
NORM_POOL = _scope_ops(*_POOLED_OPS, title=_POOLED_TITLE)
CONTIGUOUS_NORM_POOL = _scope_ops(*_POOLED_OPS, title=_POOLED_TITLE, keyword="contiguous")
GATED, FROZEN = _scope_ops("gated", "gated-packed"), _scope_ops("frozen", "frozen-add")
TINY_BLOCK = Scope(
    "tiny block (host time)",
    lambda case: "norm" in case.stages and case.element_count <= HOST_BOUND_ELEMENTS,
)
TRAINING = _scope_networks("training step", "train")
RESNETS = _scope_ops("resnet18", "resnet50", title="ResNet-18 and -50", keyword="train")
PAPER_CNN = _scope_ops("paper-cnn-after", title="the paper's CNN", keyword="train")
ACTIVATION_MEMORY = _scope_networks("whole networks", "memory")

GPU_TARGETS = [
    Target(LARGE, RELU, 0.95, "device"),
    Target(LARGE, COMPILED_ONE_LINER, 1.1, "device"),
    Target(LARGE, ONE_LINER, 4, "device"),
    Target(SMALL, COMPILED_ONE_LINER, 2),
    Target(SMALL, ("prelu",), WITHIN_15_PERCENT),
    Target(SMALL, ("prelu module",), WITHIN_15_PERCENT, subjects=("module",)),
    Target(NORM, RELU, 2, "device", worst_goal=1),
    Target(_scope_ops("norm", keyword="fp16"), RELU, metric="device"),
    Target(NORM, COMPILED_RELU, 1.15, "device"),
    Target(NORM, COMPILED_ONE_LINER, 1.3, "device"),
    Target(NORM, ONE_LINER, 4, "device"),
    Target(NORM_ADD, RELU, metric="device", worst_goal=1),
    Target(NORM_ADD, COMPILED_RELU, metric="device"),
    Target(TALU_NORM, RELU, 2, "device"),
    Target(TALU_NORM, COMPILED_RELU, metric="device"),
    Target(NORM_POOL, RELU, 3, "device"),
    Target(NORM_POOL, COMPILED_RELU, metric="device"),
    Target(TALU_POOL, RELU, metric="device"),
    Target(GATED, SILU, 1.5, "device"),
    Target(GATED, ("compiled silu",), 1, "device"),
    Target(FROZEN, RELU, 2, "device"),
    Target(BIAS, RELU, 1.5, "device"),
    Target(ADD, RELU, 1, "device"),
    Target(RESNETS, RELU, 1.5),
    Target(RESNETS, COMPILED_RELU, 1),
    Target(PAPER_CNN, RELU, 2),
    Target(PAPER_CNN, COMPILED_RELU, 1.15),
    Target(PAPER_CNN, RELU, metric="device"),
    Target(PAPER_CNN, COMPILED_RELU, metric="device"),
    Target(TRAINING, RELU, 1.3),
    Target(TRAINING, ONE_LINER, 2),
]
CPU_TARGETS = [
    Target(MEDIUM, ELU, 3),
    Target(MEDIUM, RELU, 0.7),
    Target(MEDIUM, COMPILED_ONE_LINER, 5),
    Target(MEDIUM, ONE_LINER, 6),
    Target(TINY, ("prelu",), WITHIN_15_PERCENT),
    Target(TINY, ("prelu module",), WITHIN_15_PERCENT, subjects=("module",)),
    Target(LARGE, RELU, 2),
    Target(NORM, RELU, 1.25, worst_goal=1),
    Target(NORM, COMPILED_RELU),
    Target(NORM, COMPILED_ONE_LINER, 4),
    Target(NORM, ONE_LINER, 4),
    Target(NORM_ADD, RELU),
    Target(TALU_NORM, RELU, 1.1),
    Target(NORM_POOL, RELU, 1.5),
    Target(CONTIGUOUS_NORM_POOL, RELU, 2),
    Target(TALU_POOL, RELU),
    Target(GATED, SILU, 1.2),
    Target(GATED, ("compiled silu",)),
    Target(FROZEN, RELU, 1.5),
    Target(BIAS, RELU),
    Target(BIAS, ONE_LINER, 4),
    Target(ADD, RELU),
    Target(ADD, ONE_LINER, 4),
    Target(_scope_networks("training step, contiguous", "train", "contiguous"), RELU, 1.1),
    Target(_scope_networks("training step, channels-last", "train", "channels-last"), RELU, 1),
    Target(TRAINING, ONE_LINER, 1.3),
]


def get_targets(command: str, device_type: str) -> list[Target]:
    timers = TIMERS if device_type == "cuda" else ("wall",)
    if command == "sweep":
        return _get_sweep_targets(timers)
    kernel_timer, reference = timers[0], ("compiled twin",)
    matmul_ops = [op for op in LAYER_OPS if Case(op, ()).has_matmul]
    return [
        *(GPU_TARGETS if device_type == "cuda" else CPU_TARGETS),
        Target(TRAINING, UNFUSED),
        Target(TRAINING, ("talu",), WITHIN_10_PERCENT, subjects=RECOMPUTE),
        Target(TRAINING, COMPILED_RELU, subjects=COMPILED_TALU),
        Target(TRAINING, COMPILED_ONE_LINER, subjects=COMPILED_TALU),
        Target(TRAINING, reference, subjects=COMPILED_TALU),
        Target(_scope_networks("inference, batch of 1", "no-grad"), UNFUSED, 1),
        Target(TINY_BLOCK, ("relu module",), subjects=("fused",)),
        *(Target(_scope_ops(op), ("unfolded",), metric=kernel_timer) for op in matmul_ops),
        *(
            Target(_scope_ops(op), reference, None, kernel_timer, ("compiled op",))
            for op in LAYER_OPS
        ),
        # ReLU holds its output and the input's gradient, so a third such tensor would give 1.5.
        Target(
            _scope_sizes("2^20 elements and up", 2**20, math.inf),
            RELU,
            None,
            "peak_bytes",
            worst_goal=1.1,
        ),
        Target(NORM, RELU, metric="peak_bytes"),
        Target(TRAINING, RELU, 1.1, "peak_bytes"),
        Target(ACTIVATION_MEMORY, RELU, 0.95, "saved_bytes"),
        # The margin allows for the per-channel statistics.
        Target(ACTIVATION_MEMORY, UNFUSED, metric="saved_bytes", worst_goal=1.005),
        Target(ACTIVATION_MEMORY, RELU, 0.6, "saved_bytes", RECOMPUTE),
    ]


def _get_sweep_targets(timers: Sequence[str]) -> list[Target]:
    eager, compiled, growth = (
        Scope(title, lambda _: True)
        for title in ("random, eager", "random", f"{GROWTH_FACTOR}x the batch size")
    )
    baselines = ONE_LINER + COMPILED_ONE_LINER
    return [
        *(Target(eager, baselines, None, timer, EAGER_INTERFACES, 0.9) for timer in timers),
        *(Target(compiled, COMPILED_ONE_LINER, None, t, COMPILED_TALU, 0.9) for t in timers),
        Target(growth, (), metric=timers[0], worst_goal=0.8),
        Target(growth, (), metric="peak_bytes", worst_goal=1.01),
    ]


def evaluate_targets(results: Results) -> list[TargetResult]:
    """Every target for which the results have a case."""
    evaluated = []
    for target in get_targets(results.command, results.device_type):
        if ratios := list(_compute_ratios(target, results.records)):
            stable = [ratio for ratio in ratios if ratio.is_stable]
            stable.sort(key=lambda ratio: ratio.value, reverse=not target.is_time)
            evaluated.append(TargetResult(target, stable, len(ratios) - len(stable)))
    return evaluated


def scale_batch_size(case: Case) -> Case:
    return dataclasses.replace(case, shape=(GROWTH_FACTOR * case.shape[0], *case.shape[1:]))


def find_best(record: Record, names: Sequence[str], metric: str) -> tuple[float, str] | None:
    """The lowest cost among the implementations that the record has, and its name."""
    costs = [(cost, name) for name in names if (cost := record.get_cost(name, metric))]
    return min(costs, default=None)


def _compute_ratios(target: Target, records: Sequence[Record]) -> Iterator[Ratio]:
    metric = target.metric
    unscaled_records = {scale_batch_size(record.case): record for record in records}
    for record in records:
        baseline_record = record if target.baselines else unscaled_records.get(record.case)
        if not (baseline_record and target.scope.contains(record.case)):
            continue
        subject = find_best(record, target.subjects, metric)
        baseline = find_best(baseline_record, target.baselines or target.subjects, metric)
        if subject and baseline:
            speedup = baseline[0] / subject[0] * (1 if target.baselines else GROWTH_FACTOR)
            yield Ratio(
                speedup if target.is_time else 1 / speedup,
                record.case,
                subject[1],
                baseline[1] if target.baselines else LINEAR_GROWTH,
                record.is_stable(metric, subject[1])
                and baseline_record.is_stable(metric, baseline[1]),
            )
