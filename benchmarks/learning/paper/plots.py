"""The report's plots."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..display import compute_error_bars
from ..figures import create_figure
from . import published
from .grouping import Table


def plot_accuracies(tables: Sequence[Table]) -> Figure:
    figure = create_figure(len(tables), size=(5, 6))
    for panel, table in zip(figure.axes, tables, strict=True):
        cells = table.get_finite_cells()
        keys, rows = sorted(cells, key=lambda key: key[1]), range(len(cells))
        means, errors = compute_error_bars([[run.test_accuracy for run in cells[k]] for k in keys])
        panel.errorbar(means, rows, xerr=errors, fmt="o", capsize=3, label="measured")
        papers = [published.get_cell(table.number, *key) for key in keys]
        scores = [math.nan if paper.train is None else paper.test for paper in papers]
        panel.plot(scores, rows, "x", label="paper")
        panel.set_yticks(rows, [f"{method}, {rate}" for method, rate in keys], fontsize=8)
        panel.invert_yaxis()
        panel.set(title=f"Table {table.number}: {table.title}", xlabel="Test accuracy (%)")
        panel.legend()
    return figure


def plot_alphas(learned: Mapping[str, Sequence[Sequence[float]]]) -> Figure:
    """`learned` gives, for each kind of run, each layer's alpha under each seed."""
    figure = create_figure(1, size=(8, 4))
    (panel,) = figure.axes
    for name, alphas in learned.items():
        means, errors = compute_error_bars(alphas)
        panel.errorbar(range(1, len(means) + 1), means, errors, capsize=3, label=name)
    panel.set(xlabel="Layer", ylabel="Learned alpha (1 at the start)")
    panel.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_curves(table: Table) -> Figure:
    """Figures 3 and 4, which do not say whether they show training or testing: here both."""
    metrics = ["train_accuracy", "test_accuracy", "train_loss", "test_loss"]
    figure = create_figure(len(metrics), size=(5, 3.5))
    for panel, metric in zip(figure.axes, metrics, strict=True):
        for (method, _), runs in table.get_finite_cells().items():
            epochs = zip(*(run.epochs for run in runs), strict=True)
            values = [[getattr(epoch, metric) for epoch in seeds] for seeds in epochs]
            panel.errorbar(range(1, len(values) + 1), *compute_error_bars(values), label=method)
        panel.set(title=metric.replace("_", " ").capitalize(), xlabel="Epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.axes[0].legend(fontsize="small")
    return figure
