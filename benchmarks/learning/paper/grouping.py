"""Sorts results into the report's sections, tables and cells, keeping unlike settings apart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from . import published
from .results import Result


class Configuration(NamedTuple):
    """The settings that a whole section shares. `norm` describes its BatchNorm rows, if any."""

    epochs: int
    batch_size: int
    limit: int | None
    pixels: str
    weight_init: str
    precision: str
    norm: str | None = None

    def __str__(self) -> str:
        parts = [
            f"{self.epochs} epoch{'s' * (self.epochs > 1)}",
            self.limit and f"first {self.limit} images",
            f"batch {self.batch_size}",
            f"{self.pixels} pixels",
            f"{self.weight_init.capitalize()} weights",
            self.norm,
            self.precision,
        ]
        return ", ".join(str(part) for part in parts if part)


@dataclass
class Table:
    """One network on one data set. The runs of a cell differ in their seed alone."""

    number: int
    title: str
    data: str
    cells: dict[tuple[str, float], list[Result]] = field(default_factory=dict)

    def get_finite_cells(self) -> Iterator[tuple[str, float, list[Result]]]:
        """Method, learning rate and the runs that did not diverge, for each cell that has any."""
        for (method, learning_rate), results in self.cells.items():
            if finished := [result for result in results if not result.diverged]:
                yield method, learning_rate, finished


def format_title(dataset: str, network: str) -> str:
    return f"{network} CNN on {'MNIST' if dataset == 'mnist' else 'CIFAR-10'}"


def group_sections(results: Iterable[Result]) -> dict[Configuration, list[Table]]:
    """Runs without BatchNorm join every section that differs only in its use of BatchNorm."""
    by_configuration = defaultdict(list)
    for result in results:
        by_configuration[_get_configuration(result)].append(result)
    shared = {
        configuration._replace(norm=None)
        for configuration in by_configuration
        if configuration.norm
    }
    grouped = {
        configuration: members + by_configuration.get(configuration._replace(norm=None), [])
        if configuration.norm
        else members
        for configuration, members in by_configuration.items()
        if configuration not in shared
    }
    order = sorted(grouped, key=lambda key: (-key.epochs, -len(grouped[key]), str(key)))
    return {configuration: _group_tables(grouped[configuration]) for configuration in order}


def _get_configuration(result: Result) -> Configuration:
    run, norm = result.settings, None
    if run.batch_norm:
        layers = "every activation" if run.dense_norm else "the convolutions' activations"
        norm = f"BatchNorm {run.batch_norm} {layers}"
    return Configuration(
        run.epochs, run.batch_size, run.limit, run.pixels, run.weight_init, run.precision, norm
    )


def _group_tables(results: list[Result]) -> list[Table]:
    def get_sort_key(result: Result) -> tuple[float, ...]:
        run = result.settings
        return (
            published.get_table_number(run),
            published.METHODS.index(run.method),
            run.learning_rate,
            run.seed,
        )

    tables: dict[tuple[int, str], Table] = {}
    for result in sorted(results, key=get_sort_key):
        run = result.settings
        empty = Table(
            published.get_table_number(run), format_title(run.dataset, run.network), run.data
        )
        table = tables.setdefault((empty.number, run.data), empty)
        table.cells.setdefault((run.method, run.learning_rate), []).append(result)
    return list(tables.values())
