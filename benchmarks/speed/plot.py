"""Results as a figure: for each op, talu_cuda's speedup over each baseline."""

import math
import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from .cases import LAYER_OPS, Case
from .implementations import uses_talu_cuda
from .results import Results

FASTER_COLOR, SLOWER_COLOR = "#2a9d8f", "#e76f51"


def collect_speedups(results: Results) -> dict[str, dict[str, list[float]]]:
    """The stable cases' speedups, by panel title and baseline."""
    speedups: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for record in results.records:
        timer = record.main_timer
        for name in record.microseconds.get(timer, {}):
            is_baseline = name in ("unfused", "unfolded") or not uses_talu_cuda(name)
            is_stable = record.is_stable(timer, name, record.get_subject(timer))
            if is_baseline and is_stable and (speedup := record.get_speedup(name, timer)):
                speedups[_get_panel_title(record.case)][name].append(speedup)
    return speedups


def save_plot(results: Results, path: Path) -> None:
    if not (speedups := collect_speedups(results)):
        return
    heights = [len(baselines) + 1 for baselines in speedups.values()]
    figure = Figure(figsize=(9, 1.3 + 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(speedups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, baselines) in zip(panels, speedups.items(), strict=True):
        _draw_panel(axes, baselines)
        axes.set_title(title, loc="left", fontweight="bold", parse_math=False)
    low, high = panels[-1].get_xlim()
    ticks = [2.0**k for k in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)]
    panels[-1].set_xticks(ticks, [f"{tick:.3g}x" for tick in ticks])
    panels[-1].xaxis.set_minor_locator(NullLocator())
    panels[-1].set_xlabel(
        "talu_cuda's speedup: above 1x, talu_cuda is faster (bar: geometric mean, dots: cases)"
    )
    figure.suptitle(results.describe_machine(), fontsize=9, wrap=True, parse_math=False)
    figure.savefig(path, dpi=120)


def _get_panel_title(case: Case) -> str:
    if case.is_network:
        return f"{case.op}, {'training' if case.mode == 'train' else 'inference'}"
    if case.op == "talu":  # Small inputs measure the call's overhead instead of the kernel.
        return f"TaLU, {'up to' if case.element_count <= 2**16 else 'over'} 2^16 elements"
    return LAYER_OPS[case.op].title


def _draw_panel(axes: Axes, baselines: dict[str, list[float]]) -> None:
    for row, speedups in enumerate(baselines.values()):
        mean = statistics.geometric_mean(speedups)
        color = FASTER_COLOR if mean >= 1 else SLOWER_COLOR
        axes.barh(row, mean - 1, left=1, color=color, alpha=0.7)
        axes.plot(speedups, [row] * len(speedups), ".", color="black", alpha=0.4)
        axes.text(1.01, row, f"{mean:.2f}x", va="center", transform=axes.get_yaxis_transform())
    axes.set_xscale("log")
    labels = [f"speedup over {name}" for name in baselines]
    axes.set_yticks(range(len(baselines)), labels, parse_math=False)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
