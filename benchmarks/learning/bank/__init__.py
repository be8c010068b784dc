"""`python -m benchmarks bank FILE`: the bank telemarketing paper, with TaLU and ReLU added."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from itertools import batched, product
from pathlib import Path

from rich.markdown import Markdown
from sklearn.metrics import roc_auc_score
from torch import Tensor

from ... import UserError
from ...machine import get_environment
from ...options import parse_count, parse_positive_float
from ...storage import get_result_path, load_results, round_for_json, save_json
from ..arguments import add_experiment_arguments
from ..display import create_progress_bar
from .dataset import read_clients
from .report import PAPER_STEPS, format_experiment, write_report
from .results import SPLITS, Experiment, Score
from .training import ACTIVATIONS, Network, split_rows, train_networks

# Networks per batched product: enough to fill a GPU, and few enough to stay in a CPU's cache.
GROUP_SIZES = {"cuda": 12, "cpu": 1}
PAPER_HIDDEN_SIZES = [2, 3, 15, 20, 44, 50]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="any UCI Bank Marketing .csv file")
    add("--activations", nargs="+", choices=ACTIVATIONS, default=list(ACTIVATIONS))
    add("--hidden", nargs="+", type=parse_count, default=PAPER_HIDDEN_SIZES, help="hidden units")
    add("--rates", nargs="+", type=parse_positive_float, default=[1.2, 0.1])
    add("--steps", type=parse_count, default=PAPER_STEPS)
    add("--drop-duration", action="store_true", help="omit this input, known only after the call")
    add("--decimal", choices=[".", ","], default=".", metavar="MARK", help="'.' (default) or ','")
    add_experiment_arguments(parser, "bank", seed_count=1)


def run_command(options: Namespace) -> None:
    if not options.report_only:
        _run_experiment(options)
    experiments = load_results(options.output, Experiment.from_json)
    print(f"Report: {write_report(experiments, options.output)}")


def _run_experiment(options: Namespace) -> None:
    if options.file is None:
        raise UserError("FILE is missing; name one of the UCI Bank Marketing .csv files")
    device = options.device
    clients = read_clients(options.file, options.decimal)
    name = clients.name
    if options.drop_duration:
        clients = replace(clients, inputs=clients.inputs.drop(columns="duration"))
    row_count, input_count = clients.inputs.shape
    if row_count < 2:
        raise UserError(f"{options.file} has one row, too few to split; download it again")
    load_results(options.output, Experiment.from_json)  # Rejects a bad --output before training.

    splits = {split: split_rows(clients, split) for split in SPLITS}
    activations = list(dict.fromkeys(options.activations))
    grid = product(range(options.seeds), dict.fromkeys(options.rates), sorted(set(options.hidden)))
    networks = [Network(hidden_size, rate, seed) for seed, rate, hidden_size in grid]
    machine, scores = get_environment(device), []
    with create_progress_bar() as progress:
        total = len(SPLITS) * len(activations) * len(networks) * options.steps
        task = progress.add_task("Training", total=total)
        groups = batched(networks, GROUP_SIZES[device.type])
        for activation, split, group in product(activations, SPLITS, groups):
            progress.update(task, description=f"{activation}, {split}")
            train, test = splits[split]
            outcomes = train_networks(
                group,
                activation,
                train,
                test,
                steps=options.steps,
                device=device,
                graphs=options.graphs,
                on_step=lambda count: progress.advance(task, count),
            )
            for (hidden_size, rate, seed), (logits, alpha) in zip(group, outcomes, strict=True):
                learned_alpha = round_for_json(alpha) if activation == "TaLU" else None
                metrics = (*_compute_accuracy_and_auc(logits, test.labels), learned_alpha)
                scores.append(Score(split, activation, hidden_size, rate, seed, *metrics))

    baselines = {split: _compute_percentage(splits[split][1].labels == 0) for split in SPLITS}
    duration = not options.drop_duration
    experiment = Experiment(
        name, row_count, input_count, options.steps, duration, machine, baselines, scores
    )
    settings = {"data": name, "steps": options.steps, "duration": duration}
    settings |= {"activations": activations, "networks": networks}
    save_json(get_result_path(options.output, "bank", settings), asdict(experiment))
    progress.console.print(Markdown("\n\n".join(format_experiment(experiment))), soft_wrap=False)


def _compute_accuracy_and_auc(logits: Tensor, labels: Tensor) -> tuple[float | None, float | None]:
    if not logits.isfinite().all():
        return None, None
    has_both_classes = labels.min() < labels.max()
    auc = round_for_json(roc_auc_score(labels, logits)) if has_both_classes else None
    return _compute_percentage((logits > 0) == labels.bool()), auc


def _compute_percentage(mask: Tensor) -> float:
    return round(100 * mask.double().mean().item(), 4)
