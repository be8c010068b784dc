"""`python -m benchmarks paper`: the experiments of the TaLU paper, over several seeds."""

import math
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from dataclasses import replace

from ... import UserError
from ...machine import format_environment, get_environment
from ...options import parse_count, parse_positive_float
from ...storage import load_results
from ..arguments import add_experiment_arguments, add_image_arguments, choose_precision
from ..display import create_progress_bar
from ..images import READERS, Images, load_images
from ..loop import build_model, get_alphas, get_batch_sizes, train_model
from ..networks import NETWORKS, WEIGHT_INITS
from ..ranks import Ranks, join_ranks
from ..settings import ACTIVATIONS, PIXEL_SCALES, Settings
from . import published
from .report import write_report
from .results import Result
from .selection import select_runs


class _TimeLimitExceeded(Exception):
    pass


def add_arguments(parser: ArgumentParser) -> None:
    def add_multiple_choice[Choice](
        option: str, choices: Collection[Choice], purpose: str, default: Choice | None = None
    ) -> None:
        choices_by_lower_case = {str(choice).lower(): choice for choice in choices}
        parser.add_argument(
            option,
            nargs="+",
            type=lambda text: choices_by_lower_case.get(text.lower(), text),
            choices=list(choices),
            default=list(choices) if default is None else [default],
            help=f"{purpose} (default: {default or 'each of them'})",
        )

    add_multiple_choice("--parts", ["tables", "curves"], "Tables 3 to 6, or Figures 3 and 4")
    add_multiple_choice("--datasets", READERS, "data sets")
    add_multiple_choice("--networks", NETWORKS, "Table 1's or Table 2's")
    add_multiple_choice("--activations", ACTIVATIONS, "activations")
    add_multiple_choice("--batch-norm", ["with", "without"], "rows with or without BatchNorm")
    add_multiple_choice("--rates", published.LEARNING_RATES, "learning rates of the tables")
    add_multiple_choice("--pixels", PIXEL_SCALES, "0 to 255, or 0 to 1", "raw")
    add_multiple_choice("--weights", WEIGHT_INITS, "uniform initialization", "glorot")
    add_multiple_choice("--norm-side", ["before", "after"], "BatchNorm's position", "after")
    add_multiple_choice("--norm-layers", ["all", "conv"], "hidden layers that get BatchNorm", "all")
    parser.add_argument("--epochs", type=parse_count, help="(default: 25, and 50 for the curves)")
    seconds_help = "stop after this long and write the report; run again to resume"
    parser.add_argument("--seconds", type=parse_positive_float, default=math.inf, help=seconds_help)
    add_image_arguments(parser, batch_size=512)
    add_experiment_arguments(parser, "paper", seed_count=3)


def run_command(options: Namespace) -> None:
    ranks = join_ranks()
    if not options.report_only:
        _run_sweep(options, ranks)
    if ranks.is_last_to_finish():
        results = load_results(options.output, Result.from_json)
        print(f"Report of {len(results)} runs: {write_report(results, options.output)}")


def _run_sweep(options: Namespace, ranks: Ranks) -> None:
    deadline = time.monotonic() + options.seconds
    device = options.device
    runs = select_runs(options, choose_precision(options.precision, device))
    if not runs:
        raise UserError(
            "these options select no run; --parts curves needs "
            "--datasets cifar10 --networks simple --batch-norm without"
        )
    images = {
        dataset: load_images(dataset, options.data, device, options.limit)
        for dataset in dict.fromkeys(run.dataset for run in runs)
    }
    runs = [replace(run, data=images[run.dataset].fingerprint) for run in runs]
    saved = {result.settings for result in load_results(options.output, Result.from_json)}
    step_counts = [0 if run in saved else _count_steps(run, images[run.dataset]) for run in runs]
    machine = get_environment(device) | {"ranks": str(ranks.world_size)}

    with create_progress_bar(visible=ranks.rank == 0) as progress:
        log = progress.console.print
        if ranks.rank == 0:
            log(f"{len(runs)} runs, {step_counts.count(0)} of them already saved")
            log(format_environment(machine))
        task = progress.add_task("Training", total=sum(step_counts))

        def on_step() -> None:
            progress.advance(task)
            if time.monotonic() > deadline:
                raise _TimeLimitExceeded

        # Indices cover saved runs too, so that the ranks agree on them whenever they start.
        for index in ranks.claim_indices(len(runs)):
            run = runs[index]
            if run in saved:
                continue
            progress.update(task, completed=sum(step_counts[:index]), description=_format_run(run))
            data = images[run.dataset]
            model = build_model(run, data)
            try:
                epochs = train_model(model, run, data, graphs=options.graphs, on_step=on_step)
            except _TimeLimitExceeded:
                log(f"Time limit reached at run {index + 1} of {len(runs)}; run again to resume.")
                break
            result = Result(run, machine, epochs, get_alphas(model))
            result.save(options.output)
            log(f"[{index + 1}/{len(runs)}] {_format_run(run)}: {_format_outcome(result)}")


def _count_steps(run: Settings, images: Images) -> int:
    return run.epochs * len(get_batch_sizes(len(images.train.labels), run.batch_size))


def _format_run(run: Settings) -> str:
    return f"{run.dataset} {run.network} {run.method} lr {run.learning_rate} seed {run.seed}"


def _format_outcome(result: Result) -> str:
    run, last = result.settings, result.epochs[-1]
    score = f"train {last.train_accuracy:.2f}%, test {last.test_accuracy:.2f}%"
    if result.diverged:
        score = f"diverged in epoch {len(result.epochs)}"
    configuration = filter(None, (run.pixels, run.weight_init, run.batch_norm))
    seconds = sum(epoch.seconds for epoch in result.epochs)
    return f"{score} ({', '.join(configuration)}; {seconds:.1f} s)"
