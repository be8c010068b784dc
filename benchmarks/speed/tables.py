"""Tables of single cases, and how any table is printed: for a terminal or as Markdown."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..markdown import escape_markdown, format_markdown_table
from .comparison import NOT_MEASURED, SWEEP_RANDOM, Comparison, Ratio, format_spread
from .implementations import BASELINE_TITLES
from .results import MAX_STABLE_SPREAD, Record, Results

MAX_BASELINE_COLUMNS = 4
MAX_SWEEP_ROWS = 20
TEXT_WIDTH = 100
SPEEDUP_NOTE = "(above 1x, talu_cuda is faster)"
_LEGENDS = {
    "±": f"± gives a spread above {MAX_STABLE_SPREAD:.0%}: rerun on an idle machine.",
    "one-liner": "The one-liner is torch.where(x > 0, x, alpha * torch.tanh(x)).",
    "copy": "copy moves the same bytes with no arithmetic or autograd: the upper bound on speed.",
}


class TableData(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def print_report(results: Results, tables: Iterable[TableData], *, markdown: bool = False) -> None:
    """Omits tables without rows, and ends with a legend of the terms that were printed."""
    format_text = escape_markdown if markdown else lambda text: textwrap.fill(text, TEXT_WIDTH)
    format_table = format_markdown_table if markdown else _format_text_table
    case_count = f"{len(results.records)} of {results.planned} cases"
    blocks = [format_text(f"{results.command} on {results.describe_machine()}: {case_count}.")]
    for title, header, rows in tables:
        blocks += [format_text(title), format_table(header, rows)] if rows else []
    legends = [legend for term, legend in _LEGENDS.items() if term in "".join(blocks[1:])]
    print(*blocks, *[format_text(" ".join(legends))] * bool(legends), sep="\n\n", end="\n\n")


def format_duration(microseconds: float) -> str:
    """Three significant digits in the unit that keeps them below 1,000."""
    value = float(f"{microseconds:.3g}")
    for unit in ("µs", "ms"):
        if value < 1000:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.4g} s"


def format_size(byte_count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1024
    return f"{byte_count:.3g} GiB"


def format_time(record: Record, name: str, timer: str) -> str:
    time, spread = record.get_time(name, timer), record.get_spread(timer, name)
    return format_duration(time) + format_spread(spread) if time else NOT_MEASURED


def get_speedups(record: Record) -> dict[str, Ratio]:
    """talu_cuda's speedup by baseline title. Of baselines with one title, the fastest counts."""
    titles = {name: title.format(record.activation) for name, title in BASELINE_TITLES.items()}
    speedups = {}
    for title in titles.values():
        names = [name for name in titles if titles[name] == title]
        if ratio := Comparison("", names, "").compute_ratio(record):
            speedups[title] = ratio
    return speedups


def make_case_tables(records: Iterable[Record]) -> Iterator[TableData]:
    """One row per timed case. Further baselines continue in another table."""
    timed = [(record, get_speedups(record)) for record in records if record.subject]
    titles = list(dict.fromkeys(title for _, speedups in timed for title in speedups))
    timer_note = ", layers in device time" * any(r.main_timer == "device" for r, _ in timed)
    for index, columns in enumerate(list(batched(titles, MAX_BASELINE_COLUMNS)) or [()]):
        rows = [
            [str(record.case), format_time(record, record.subject, record.main_timer)]
            + [str(speedups.get(title, NOT_MEASURED)) for title in columns]
            for record, speedups in timed
            if speedups.keys() & columns or not (speedups or index)
        ]
        title = f"Time per step{timer_note}, and speedup over each baseline {SPEEDUP_NOTE}:"
        yield TableData(title, ("Case", "talu_cuda", *columns), rows)


def make_sweep_table(records: Iterable[Record]) -> TableData:
    cases = [(x, str(r.case), r.subject) for r in records if (x := SWEEP_RANDOM.compute_ratio(r))]
    rows = [list(map(str, row)) for row in sorted(cases)[:MAX_SWEEP_ROWS]]
    title = f"Speedup over the faster one-liner, eager or compiled, worst first {SPEEDUP_NOTE}:"
    return TableData(title, ("Speedup", "Case", "Interface"), rows)


def make_error_table(records: Iterable[Record]) -> TableData:
    rows = [(str(r.case), name, error) for r in records for name, error in r.errors.items()]
    return TableData("Not measured:", ("Case", "Implementation", "Error"), rows)


def make_detail_tables(records: Iterable[Record], passes: Sequence[str]) -> Iterator[TableData]:
    """Every figure of every implementation, in a table per case and timer."""
    header = ("Implementation", "Pass", "Time", "Spread", "Speedup", "GB/s", "Peak memory")
    for record in records:
        for timer, times in record.microseconds.items():
            rows = (_make_detail_row(record, name, timer, p) for p in passes for name in times)
            title = f"{record.case}: {timer} time, and the speedup of {record.subject or 'none'}"
            yield TableData(title, header, list(filter(None, rows)))


def _make_detail_row(record: Record, name: str, timer: str, pass_name: str) -> list[str]:
    if not (time := record.get_time(name, timer, pass_name)):
        return []
    subject_time = record.get_time(record.subject, timer, pass_name)
    spread, peak_bytes = record.spread.get(timer, {}).get(name), record.peak_bytes.get(name)
    bandwidth = record.get_bandwidth(name, timer, pass_name)
    return [
        *(name.replace("original", record.activation), pass_name, format_duration(time)),
        NOT_MEASURED if spread is None else f"{spread:.0%}",
        f"{time / subject_time:.2f}x" if subject_time else NOT_MEASURED,
        f"{bandwidth:,.1f}" if bandwidth else NOT_MEASURED,
        NOT_MEASURED if peak_bytes is None else format_size(peak_bytes),
    ]


def _format_text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Wraps the widest cells to fit TEXT_WIDTH."""
    columns = (Column(name, overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(width=TEXT_WIDTH, color_system=None, markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
