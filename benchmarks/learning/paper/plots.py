"""The report's plots. Each is saved at `path`, which is returned."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.ticker import MaxNLocator

from ..display import compute_sample_std
from ..figures import open_figure
from . import published
from .grouping import Table


def plot_accuracies(tables: Sequence[Table], path: Path) -> Path:
    with open_figure(path, len(tables), size=(5, 6)) as axes:
        for panel, table in zip(axes, tables, strict=True):
            cells = sorted(table.get_finite_cells(), key=lambda cell: cell[1])
            tests = [[run.epochs[-1].test_accuracy for run in runs] for _, _, runs in cells]
            rows = range(len(cells))
            means, errors = list(map(fmean, tests)), list(map(compute_sample_std, tests))
            panel.errorbar(means, rows, xerr=errors, fmt="o", capsize=3, label="measured")
            papers = [
                published.get_cell(table.number, method, learning_rate)
                for method, learning_rate, _ in cells
            ]
            scores = [float("nan") if paper.train is None else paper.test for paper in papers]
            panel.plot(scores, rows, "x", label="paper")
            panel.set_yticks(
                rows,
                [f"{method}, {learning_rate}" for method, learning_rate, _ in cells],
                fontsize=8,
            )
            panel.invert_yaxis()
            panel.set(title=f"Table {table.number}: {table.title}", xlabel="Test accuracy (%)")
            panel.legend()
    return path


def plot_alphas(learned: Mapping[str, Sequence[Sequence[float]]], path: Path) -> Path:
    """`learned` gives, for each kind of run, each layer's alpha under each seed."""
    with open_figure(path, 1, size=(8, 4)) as (panel,):
        for name, layers in learned.items():
            means, errors = list(map(fmean, layers)), list(map(compute_sample_std, layers))
            panel.errorbar(range(1, len(layers) + 1), means, errors, capsize=3, label=name)
        panel.set(xlabel="Layer", ylabel="Learned alpha (1 at the start)")
        panel.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return path


def plot_curves(table: Table, path: Path) -> Path:
    """Figures 3 and 4, which do not log whether they show training or testing: here both."""
    metrics = ["train_accuracy", "test_accuracy", "train_loss", "test_loss"]
    with open_figure(path, len(metrics), size=(5, 3.5)) as axes:
        for panel, metric in zip(axes, metrics, strict=True):
            for method, _, runs in table.get_finite_cells():
                values = [
                    [getattr(epoch, metric) for epoch in seeds]
                    for seeds in zip(*(run.epochs for run in runs), strict=True)
                ]
                means, errors = list(map(fmean, values)), list(map(compute_sample_std, values))
                panel.errorbar(range(1, len(values) + 1), means, errors, label=method)
            panel.set(title=metric.replace("_", " ").capitalize(), xlabel="Epoch")
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes[0].legend(fontsize="small")
    return path
