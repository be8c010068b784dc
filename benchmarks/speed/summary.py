"""Markdown tables and plots from the JSON that the speed commands save."""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from .. import UserError
from .arguments import add_report_arguments, make_requested_tables
from .results import Results
from .summary_tables import make_summary_tables
from .tables import print_report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    add_report_arguments(parser)
    parser.add_argument("--plot", action="store_true", help="draw each file's plot beside it")


def run_command(options: Namespace) -> None:
    loaded = {path: Results.load(path) for path in options.files}
    for results in merge_results(loaded.values()):
        tables = [*make_summary_tables(results), *make_requested_tables(results, options)]
        print_report(results, tables, markdown=True)
    if options.plot:
        from .plot import save_plot  # matplotlib is slow to import.

        for path, results in loaded.items():
            try:
                save_plot(results, path.with_suffix(".png"))
            except OSError as error:
                raise UserError(f"--plot: cannot write beside {path}: {error.strerror}") from error


def merge_results(runs: Iterable[Results]) -> list[Results]:
    """One result per environment, and another for that environment's sweeps."""
    groups = defaultdict(list)
    for run in runs:
        environment = frozenset(item for item in run.environment.items() if item[0] != "seed")
        groups[run.command == "sweep", run.device_type, environment].append(run)
    merged = []
    for group in groups.values():
        seeds = [run.environment["seed"] for run in group if "seed" in run.environment]
        merged.append(
            dataclasses.replace(
                group[0],
                command=", ".join(dict.fromkeys(run.command for run in group)),
                environment=group[0].environment | ({"seed": " ".join(seeds)} if seeds else {}),
                planned=sum(run.planned for run in group),
                records=[record for run in group for record in run.records],
                import_microseconds=max(run.import_microseconds for run in group),
            )
        )
    return merged
