"""The project's speed and memory targets, and their evaluation against results."""

from collections.abc import Iterator
from typing import NamedTuple

from .comparison import ORIGINAL, RELU, SWEEP_GROWTH, SWEEP_RANDOM, Comparison, Ratio, compute_mean
from .results import Results
from .tables import TableData, format_duration

MAX_IMPORT_MICROSECONDS = 30_000
MIN_FUSED_FRACTION = 0.95


class Target(NamedTuple):
    """A goal is the lowest acceptable `Ratio.value`, so that of a size is 1 / its fraction."""

    comparison: Comparison
    cpu: float = 0  # The goal for the mean on each device type. 0 sets none.
    cuda: float = 0
    worst: float = 0  # The goal for every case, on both.


RESNETS, PAPER_CNN, TRAINING = "resnet18|resnet50 train", "paper-cnn-after train", "network train"
DIFFUSION = "diffusers-unet|diffusers-vae"

SWEEP_TARGETS = [Target(SWEEP_RANDOM, worst=0.9), Target(SWEEP_GROWTH, worst=1)]
TARGETS = [
    Target(Comparison("talu 2^4|2^10|2^16", ["prelu"], metric="wall"), cpu=0.87, cuda=0.87),
    Target(Comparison("talu 2^10|2^16", ["compiled one-liner"], metric="wall"), cuda=2),
    Target(Comparison("talu 2^17|2^20|2^22", ["elu"]), cpu=3),
    Target(Comparison("talu 2^17|2^20|2^22", RELU), cpu=0.7),
    Target(Comparison("talu 2^17|2^20|2^22", ["compiled one-liner"]), cpu=5),
    Target(Comparison("talu 2^24|2^27", RELU), cuda=0.95),
    Target(Comparison("talu 2^24|2^27", ["compiled one-liner"]), cuda=1.1),
    Target(Comparison("norm", RELU), cpu=1.35, cuda=2, worst=1),
    Target(Comparison("norm", ["compiled relu"]), cuda=1.15),
    Target(Comparison("norm", ["compiled one-liner"]), cpu=4, cuda=1.3),
    Target(Comparison("talu-norm", RELU), cpu=1.1, cuda=2),
    Target(Comparison("norm-pool|talu-norm-pool", RELU), cpu=1.5, cuda=3),
    Target(Comparison("group-norm contiguous", ["silu"]), cpu=1.5, cuda=1.5),
    Target(Comparison("group-norm channels-last", ["silu"]), cpu=2, cuda=2.5),
    Target(Comparison("instance-norm", ["leaky relu"]), cpu=2.5, cuda=2),
    Target(Comparison("gated|gated-packed", ["silu"]), cpu=1.2, cuda=1.5),
    Target(Comparison("frozen|frozen-add", RELU), cpu=1.3, cuda=2),
    Target(Comparison("bias", RELU), cuda=1.5),
    Target(Comparison("add", RELU), cpu=1, cuda=1),
    Target(Comparison("frozen 2x8x4x4 train", ["relu module"], "fused"), cpu=0.9),
    Target(Comparison("norm|norm-add 2x8x4x4 train", ["relu module"], "fused"), cpu=1.2),
    Target(Comparison("norm|norm-add 2x8x4x4 no-grad", ["relu module"], "fused"), cpu=1.1),
    Target(Comparison(RESNETS, RELU), cuda=1.5),
    Target(Comparison(RESNETS, ["compiled relu"]), cuda=1),
    Target(Comparison(PAPER_CNN, RELU), cuda=2),
    Target(Comparison(PAPER_CNN, ["compiled relu"]), cuda=1.15),
    Target(Comparison(f"{TRAINING} contiguous", RELU), cpu=1.1),
    Target(Comparison(f"{TRAINING} channels-last", RELU), cpu=1, cuda=1.3),
    Target(Comparison(TRAINING, ["one-liner"]), cpu=1.3, cuda=2),
    Target(Comparison(TRAINING, ["talu"], "recompute"), 1 / 1.1, 1 / 1.1),
    Target(Comparison(TRAINING, RELU, metric="peak_bytes"), 1 / 1.1, 1 / 1.1),
    Target(Comparison("memory", ORIGINAL, "talu", "saved_bytes"), 1 / 0.95, 1 / 0.95),
    Target(Comparison("memory", ORIGINAL, "recompute", "saved_bytes"), 1 / 0.6, 1 / 0.6),
    Target(Comparison(DIFFUSION, ORIGINAL, "talu", "saved_bytes"), 1 / 0.8, 1 / 0.8),
    Target(Comparison(DIFFUSION, ORIGINAL, "recompute", "saved_bytes"), 1 / 0.55, 1 / 0.55),
]


def make_target_table(results: Results) -> TableData:
    """Empty for a user's own shapes and networks, which the targets do not cover."""
    rows = [] if "inputs" in results.environment else list(_evaluate_targets(results))
    return TableData("Targets:", ("Cases", "Baseline", "Measured", "Target", "Verdict"), rows)


def _evaluate_targets(results: Results) -> Iterator[tuple[str, ...]]:
    for target in SWEEP_TARGETS if results.command == "sweep" else TARGETS:
        comparison, mean_goal = target.comparison, getattr(target, results.device_type)
        if not (ratios := comparison.compute_ratios(results.records)):
            continue
        title = comparison.keywords or ("growth" if comparison.is_growth else "random")
        title += f" ({comparison.subject})" * (comparison.subject not in ("talu", ""))
        figures = (("", compute_mean(ratios), mean_goal), (", worst", ratios[0], target.worst))
        for suffix, ratio, goal in figures:
            if goal:
                verdict = _get_verdict(ratio.value >= goal) if ratio.is_stable else "unstable"
                cells = (comparison.baselines[0], ratio, Ratio(goal, ratio.metric), verdict)
                yield title + suffix, *map(str, cells)
    if fusable_count := sum(record.sites.get("fusable", 0) for record in results.records):
        fraction = sum(record.sites.get("fused", 0) for record in results.records) / fusable_count
        verdict = _get_verdict(fraction >= MIN_FUSED_FRACTION)
        yield "coverage", "fusable sites", f"{fraction:.1%}", f"{MIN_FUSED_FRACTION:.0%}", verdict
    if time := results.import_microseconds:
        durations = map(format_duration, (time, MAX_IMPORT_MICROSECONDS))
        yield "import talu_cuda", "", *durations, _get_verdict(time <= MAX_IMPORT_MICROSECONDS)


def _get_verdict(is_met: bool) -> str:
    return "met" if is_met else "missed"
