"""The Markdown report, which needs nothing but the saved experiments."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ...machine import format_environment
from ...markdown import escape_markdown, format_markdown_table
from ..display import compute_error_bars, format_mean_and_std
from ..figures import create_figure, embed_figure
from .dataset import PAPER_FILE
from .results import SPLITS, Experiment, Score

MODELS = {"tanh": "Model I (tanh)", "sigmoid": "Model II (sigmoid)", "TaLU": "TaLU", "ReLU": "ReLU"}
PAPER_STEPS = 10_000
# By activation, hidden units and rate: all the accuracies that the paper's text gives.
PAPER_ACCURACIES = {("tanh", 2, 1.2): 57.21, ("tanh", 20, 1.2): 71.72, ("tanh", 50, 0.1): 73.11}


def format_experiment(experiment: Experiment) -> Iterator[str]:
    """The experiment's Markdown blocks, apart from its plot."""
    suffix = "" if experiment.duration else ", without duration"
    yield f"## {escape_markdown(experiment.data)}{suffix}"
    seed_count = len({score.seed for score in experiment.scores})
    yield (
        f"{experiment.rows:,} rows, {experiment.inputs} inputs, {experiment.steps:,} steps. "
        f"Seeds: {seed_count}. Test accuracy (%) and ROC AUC, as mean ± sample standard deviation."
    )
    if experiment.duration:
        yield (
            "`duration` is known only after the call, so these models cannot choose whom to call; "
            "`--drop-duration` omits it."
        )
    is_comparable = (
        experiment.data == PAPER_FILE and experiment.duration and experiment.steps == PAPER_STEPS
    )
    baseline = ['Always "no"', "-", "-", "-"]
    for split in SPLITS:
        baseline += [f"{experiment.baselines[split]:.2f}", "0.500"]
    rows: list[list[Any]] = [baseline]
    for key, splits in experiment.group_cells().items():
        row = [MODELS[key[0]], *key[1:], PAPER_ACCURACIES.get(key, "-") if is_comparable else "-"]
        for split in SPLITS:
            row += _format_metrics(splits[split])
        rows.append(row)
    metric_names = [name for split in SPLITS for name in (split.capitalize(), "AUC")]
    yield format_markdown_table(["Model", "Units", "Learning rate", "Paper", *metric_names], rows)


def write_report(experiments: list[Experiment], directory: Path) -> Path:
    blocks = ["# The bank telemarketing paper, reproduced"]
    for number, experiment in enumerate(experiments, 1):
        figure, path = _plot_accuracies(experiment), directory / f"accuracy-{number}.png"
        blocks += [*format_experiment(experiment), embed_figure(figure, path, "Test accuracy")]
        blocks.append(f"Run with: {escape_markdown(format_environment(experiment.environment))}.")
    path = directory / "report.md"
    path.write_text("\n\n".join(blocks if experiments else [*blocks, "Not run."]) + "\n", "utf-8")
    return path


def _get_accuracies(scores: list[Score]) -> list[float]:
    return [score.accuracy for score in scores if score.accuracy is not None]


def _format_metrics(scores: list[Score]) -> list[str]:
    accuracies = _get_accuracies(scores)
    if not accuracies:
        return ["diverged", "-"]
    aucs = [score.auc for score in scores if score.auc is not None]
    diverged_count = len(scores) - len(accuracies)
    suffix = f" ({diverged_count} diverged)" if diverged_count else ""
    return [format_mean_and_std(accuracies) + suffix, format_mean_and_std(aucs, 3) if aucs else "-"]


def _plot_accuracies(experiment: Experiment) -> Figure:
    learning_rates = dict.fromkeys(score.learning_rate for score in experiment.scores)
    views = [(learning_rate, split) for learning_rate in learning_rates for split in SPLITS]
    cells, figure = experiment.group_cells(), create_figure(len(views), size=(4.5, 3))
    for panel, (learning_rate, split) in zip(figure.axes, views, strict=True):
        lines: dict[str, dict[int, list[float]]] = defaultdict(dict)
        for (activation, hidden_size, rate), splits in cells.items():
            if rate == learning_rate and (accuracies := _get_accuracies(splits[split])):
                lines[MODELS[activation]][hidden_size] = accuracies
        for model, points in lines.items():
            means, errors = compute_error_bars(points.values())
            panel.errorbar(list(points), means, errors, marker=".", capsize=3, label=model)
        panel.axhline(experiment.baselines[split], color="grey", ls=":", label='Always "no"')
        title = f"{split}, learning rate {learning_rate}"
        panel.set(title=title, xlabel="Hidden units", ylabel="Accuracy (%)")
    figure.axes[0].legend(fontsize="small")
    return figure
