"""The Markdown report, which needs nothing but the saved results."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from ...machine import format_environment
from ...markdown import escape_markdown, format_markdown_table
from ..display import format_mean_and_std
from ..figures import embed_figure
from ..settings import ACTIVATIONS
from . import plots, published
from .grouping import Configuration, Table, group_sections
from .results import Result

MEASURED_COLUMNS = ("Train", "Test", "Seeds", "Seconds per epoch")
INTRODUCTION = """\
Accuracies are percentages after the last epoch, as mean ± sample standard deviation over the seeds
that did not diverge. Training accuracy is the running mean of that epoch. Seconds per epoch are a
median and include the test pass. The paper's figures (arXiv 2305.04402) are one seed, 25 epochs."""


def write_report(results: list[Result], directory: Path) -> Path:
    tables = group_sections(results, published.LEARNING_RATES)
    machines = sorted({format_environment(result.environment) for result in results})
    blocks = [
        "# The TaLU paper, reproduced",
        INTRODUCTION,
        "\n".join(f"- {escape_markdown(machine)}" for machine in machines),
        "## Agreement with the paper",
        _format_agreement(tables) if tables else "Tables 3 to 6: not run.",
    ]
    for number, (configuration, section) in enumerate(tables.items(), 1):
        blocks += [f"## {configuration}", *_format_section(section, directory, number)]
    blocks += ["## Figures 3 and 4", *_format_curves(results, directory)]
    path = directory / "report.md"
    path.write_text("\n\n".join(filter(None, blocks)) + "\n", encoding="utf-8")
    return path


def _format_agreement(tables: dict[Configuration, list[Table]]) -> str:
    """How well each configuration matches. A cell diverges when most of its seeds do."""
    rows = []
    for configuration, section in tables.items():
        agrees, gaps = [], []
        for table in section:
            for (method, learning_rate), results in table.cells.items():
                paper = published.get_cell(table.number, method, learning_rate)
                tests = [run.test_accuracy for run in results if not run.diverged]
                agrees.append((2 * len(tests) < len(results)) == (paper.train is None))
                if tests and paper.train is not None and configuration.epochs == published.EPOCHS:
                    gaps.append(abs(statistics.fmean(tests) - paper.test))
        gap = f"{statistics.fmean(gaps):.2f} (n = {len(gaps)})" if gaps else "-"
        rows.append([configuration, f"{sum(agrees)} of {len(agrees)}", gap])
    header = ["Settings", "Cells that agree on divergence", "Mean gap in test accuracy"]
    return format_markdown_table(header, rows)


def _format_section(tables: list[Table], directory: Path, number: int) -> Iterator[str]:
    if finite_tables := [table for table in tables if table.get_finite_cells()]:
        figure, caption = plots.plot_accuracies(finite_tables), "Test accuracy beside the paper's"
        yield embed_figure(figure, directory / f"accuracy-{number}.png", caption)
    for table_number, title in published.TABLE_TITLES.items():
        yield f"### Table {table_number}: {title}"
        matching = [table for table in tables if table.number == table_number]
        for table in matching:
            yield f"Data: {escape_markdown(table.data)}."
            yield _format_comparison(table)
        if not matching:
            yield "Not run."

    learned = {}
    for table in tables:
        for (method, learning_rate), runs in table.get_finite_cells().items():
            if layers := list(zip(*(run.alphas for run in runs), strict=True)):
                learned[f"Table {table.number}, {method}, learning rate {learning_rate}"] = layers
    if learned:
        yield "### Learned alphas"
        rows = [[name, ", ".join(map(format_mean_and_std, learned[name]))] for name in learned]
        yield format_markdown_table(["Run", "From the first layer to the last"], rows)
        figure = plots.plot_alphas(learned)
        yield embed_figure(figure, directory / f"alphas-{number}.png", "Learned alphas")


def _format_comparison(table: Table) -> str:
    rows = []
    for learning_rate, method in product(published.LEARNING_RATES, published.METHODS):
        paper = published.get_cell(table.number, method, learning_rate)
        paper_train = "diverged" if paper.train is None else f"{paper.train:.2f}"
        measured = _format_measured(table.cells.get((method, learning_rate), []))
        rows.append([method, learning_rate, paper_train, f"{paper.test:.2f}", *measured])
    return format_markdown_table(
        ["Method", "Learning rate", "Paper train", "Paper test", *MEASURED_COLUMNS], rows
    )


def _format_measured(results: list[Result]) -> list[str]:
    if not results:
        return ["not run", "not run", "0", "-"]
    finished = [result for result in results if not result.diverged]
    if not finished:
        return ["diverged", "diverged", str(len(results)), "-"]
    diverged_count = len(results) - len(finished)
    return [
        format_mean_and_std([result.epochs[-1].train_accuracy for result in finished]),
        format_mean_and_std([result.test_accuracy for result in finished]),
        f"{len(results)} ({diverged_count} diverged)" if diverged_count else str(len(results)),
        _format_seconds_per_epoch(finished),
    ]


def _format_seconds_per_epoch(results: list[Result]) -> str:
    by_device: dict[str, list[float]] = defaultdict(list)
    for result in results:
        by_device[result.environment["device"]] += [epoch.seconds for epoch in result.epochs]
    return ", ".join(
        f"{statistics.median(seconds):.3f}" + (f" ({device})" if len(by_device) > 1 else "")
        for device, seconds in by_device.items()
    )


def _format_curves(results: list[Result], directory: Path) -> Iterator[str]:
    learning_rate = published.CURVE_LEARNING_RATE
    sections = group_sections(results, [learning_rate])
    tables = [(key, table) for key, section in sections.items() for table in section]
    for number, (configuration, table) in enumerate(tables, 1):
        yield (
            f"The {table.title} at learning rate {learning_rate}: "
            f"{configuration}. Data: {escape_markdown(table.data)}."
        )
        rows = [
            [method, *_format_measured(table.cells.get((method, learning_rate), []))]
            for method in ACTIVATIONS
        ]
        yield format_markdown_table(["Method", *MEASURED_COLUMNS], rows)
        if table.get_finite_cells():
            figure = plots.plot_curves(table)
            yield embed_figure(figure, directory / f"curves-{number}.png", "Learning curves")
    if not tables:
        yield "Not run."
