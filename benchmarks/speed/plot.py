"""Results as a figure: for each op, talu_cuda's speedup over each baseline."""

import math
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from .cases import LAYER_OPS, Case
from .comparison import Ratio, compute_mean
from .results import Record, Results
from .tables import get_speedups

FASTER_COLOR, SLOWER_COLOR = "#2a9d8f", "#e76f51"


def collect_speedups(results: Results) -> dict[str, dict[str, list[Ratio]]]:
    """The cases' speedups, by panel title and baseline."""
    panels: dict[str, list[Record]] = defaultdict(list)
    for record in filter(get_speedups, results.records):
        panels[_get_panel_name(record.case)].append(record)
    speedups: dict[str, dict[str, list[Ratio]]] = {}
    for name, records in panels.items():
        cases = sorted((record.case for record in records), key=lambda case: case.element_count)
        shapes = list(dict.fromkeys("x".join(map(str, case.shape)) for case in cases))
        shapes = shapes if len(shapes) <= 2 else [f"{shapes[0]} to {shapes[-1]}"]
        title = f"{name}: {', '.join([*shapes, *sorted({case.dtype for case in cases})])}"
        baselines = speedups[title] = defaultdict(list)
        for baseline, ratio in (item for r in records for item in get_speedups(r).items()):
            baselines[baseline].append(ratio)
    return speedups


def save_plot(results: Results, path: Path) -> None:
    if not (speedups := collect_speedups(results)):
        return
    heights = [len(baselines) + 1 for baselines in speedups.values()]
    figure = Figure(figsize=(9, 1.3 + 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(speedups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, baselines) in zip(panels, speedups.items(), strict=True):
        _draw_panel(axes, baselines)
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold", parse_math=False)
    low, high = panels[-1].get_xlim()
    ticks = [2.0**k for k in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)]
    panels[-1].set_xticks(ticks, [f"{tick:.3g}x" for tick in ticks])
    panels[-1].xaxis.set_minor_locator(NullLocator())
    panels[-1].set_xlabel(
        "talu_cuda's speedup: above 1x, talu_cuda is faster (bar: geometric mean, dots: cases)"
    )
    figure.suptitle(results.describe_machine(), fontsize=9, wrap=True, parse_math=False)
    figure.savefig(path, dpi=120)
    print(f"Saved {path}")


def _get_panel_name(case: Case) -> str:
    if case.is_network:
        return f"{case.op}, {'training' if case.mode == 'train' else 'inference'}"
    if case.op == "talu":  # Small inputs measure the call's overhead instead of the kernel.
        return "TaLU, small input" if case.element_count <= 2**16 else "TaLU"
    return LAYER_OPS[case.op].title


def _draw_panel(axes: Axes, baselines: dict[str, list[Ratio]]) -> None:
    for row, ratios in enumerate(baselines.values()):
        mean = compute_mean(ratios)
        color = FASTER_COLOR if mean.value >= 1 else SLOWER_COLOR
        axes.barh(row, mean.value - 1, left=1, color=color, alpha=0.7)
        axes.plot([r.value for r in ratios], [row] * len(ratios), ".", color="black", alpha=0.4)
        axes.text(1.01, row, str(mean), va="center", transform=axes.get_yaxis_transform())
    axes.set_xscale("log")
    labels = [f"speedup over {name}" for name in baselines]
    axes.set_yticks(range(len(baselines)), labels, parse_math=False)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
