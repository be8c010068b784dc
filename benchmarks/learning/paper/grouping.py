"""Sorts results into the report's sections, tables and cells, keeping unlike settings apart."""

from collections import defaultdict
from collections.abc import Container, Iterable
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


type Cells = dict[tuple[str, float], list[Result]]  # By method and learning rate.


class Table(NamedTuple):
    """One network on one data set. The runs of a cell differ in their seed alone."""

    number: int
    data: str
    cells: Cells

    @property
    def title(self) -> str:
        return published.TABLE_TITLES[self.number]

    def get_finite_cells(self) -> Cells:
        """The runs that did not diverge, for each cell that has any."""
        finite = {key: [r for r in runs if not r.diverged] for key, runs in self.cells.items()}
        return {key: runs for key, runs in finite.items() if runs}


def group_sections(
    results: Iterable[Result], learning_rates: Container[float]
) -> dict[Configuration, list[Table]]:
    """Runs without BatchNorm join every section that differs only in its use of BatchNorm."""
    groups = defaultdict(list)
    for result in results:
        if result.settings.learning_rate in learning_rates:
            groups[_get_configuration(result)].append(result)
    shared_keys = {key: key._replace(norm=None) for key in groups if key.norm}
    for key, shared_key in shared_keys.items():
        groups[key] += groups[shared_key]
    keys = groups.keys() - shared_keys.values()
    order = sorted(keys, key=lambda key: (-key.epochs, -len(groups[key]), str(key)))
    return {key: _group_tables(groups[key]) for key in order}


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
        row_index = published.METHODS.index(run.method)
        return published.get_table_number(run), row_index, run.learning_rate, run.seed

    tables: dict[tuple[int, str], Cells] = defaultdict(dict)
    for result in sorted(results, key=get_sort_key):
        run = result.settings
        cells = tables[published.get_table_number(run), run.data]
        cells.setdefault((run.method, run.learning_rate), []).append(result)
    return [Table(number, data, cells) for (number, data), cells in tables.items()]
