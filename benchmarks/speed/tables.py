"""Results as tables, for a terminal or as Markdown."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tabulate import tabulate

from ..markdown import escape_markdown, format_markdown_table
from .results import MAX_STABLE_SPREAD, Record, Results
from .targets import LINEAR_GROWTH, RELU, Target, TargetResult, evaluate_targets, find_best

MAX_SWEEP_ROWS = 20
TEXT_WIDTH = 100
NOT_MEASURED = "-"
MAIN_BASELINES = {
    "relu": ("relu", "native relu"),
    **{
        name: (name,)
        for name in (
            *("original", "relu module", "elu", "silu", "unfused", "unfolded", "one-liner"),
            *("compiled relu", "compiled original", "compiled silu", "compiled one-liner"),
        )
    },
}
_METRIC_TITLES = {
    "wall": "wall time",
    "device": "device time",
    "peak_bytes": "peak",
    "saved_bytes": "saved for backward",
}
_LEGENDS = {
    NOT_MEASURED: "A dash means not measured for this case.",
    "?": f"? marks a spread above {MAX_STABLE_SPREAD:.0%} in every attempt: the machine was busy.",
    "one-liner": "The one-liner is torch.where(x > 0, x, alpha * torch.tanh(x)).",
    "copy": "copy moves the same bytes with no arithmetic or autograd: the upper bound on speed.",
    "unstable": "Unstable cases are excluded from the figures. Rerun them on an idle machine.",
}


class TableData(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def print_heading(results: Results, *, markdown: bool = False) -> None:
    case_count = f"{len(results.records)} of {results.planned} cases"
    _print_paragraph(f"{results.command} on {results.describe_machine()}: {case_count}.", markdown)


def print_tables(tables: Iterable[TableData], *, markdown: bool = False) -> None:
    """Omits empty tables and columns, and ends with a legend of the symbols that were printed."""
    printed_cells: list[str] = []
    for title, header, rows in tables:
        if not rows:
            continue
        indices = [i for i in range(len(header)) if {row[i] for row in rows} - {"", NOT_MEASURED}]
        header, *rows = ([row[i] for i in indices] for row in (header, *rows))
        printed_cells += [cell for row in (header, *rows) for cell in row]
        _print_paragraph(title, markdown)
        if markdown:
            print(format_markdown_table(header, rows), end="\n\n")
        else:
            wrapped_header = [
                textwrap.fill(name, 9, break_on_hyphens=False, break_long_words=False)
                for name in header
            ]
            print(tabulate(rows, wrapped_header, disable_numparse=True), end="\n\n")
    legends = [
        legend
        for symbol, legend in _LEGENDS.items()
        if any(cell.endswith(symbol) for cell in printed_cells)
    ]
    if legends:
        _print_paragraph(" ".join(legends), markdown)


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


def make_case_table(records: Iterable[Record]) -> TableData:
    """One row per timed case: talu_cuda's time, and its speedup over the main baselines."""
    rows, timers = [], set()
    for record in records:
        timer = record.main_timer
        if subject := record.get_subject(timer):
            timers.add(timer)
            speedups = (
                _format_speedup(record, best[1], timer)
                if (best := find_best(record, names, timer))
                else NOT_MEASURED
                for names in MAIN_BASELINES.values()
            )
            rows.append((str(record.case), _format_time(record, subject, timer), *speedups))
    timer_note = "; layers in device time" if "device" in timers else ""
    return TableData(
        f"talu_cuda's time per step and its speedup (above 1x, talu_cuda is faster{timer_note}):",
        ("case", "talu_cuda", *(f"speedup over {name}" for name in MAIN_BASELINES)),
        rows,
    )


def make_summary_tables(results: Results) -> Iterator[TableData]:
    """Each target beside its measured value, then the whole networks and the errors."""
    target_results = evaluate_targets(results)
    yield _make_target_table(
        "talu_cuda's speedup over the baseline (above 1x, talu_cuda is faster):",
        [result for result in target_results if result.target.is_time],
    )
    yield _make_target_table(
        "talu_cuda's memory over the baseline's (below 1x, talu_cuda needs less):",
        [result for result in target_results if not result.target.is_time],
    )
    yield make_case_table(record for record in results.records if record.case.is_network)
    yield _make_activation_memory_table(results.records)
    yield make_error_table(results.records)


def make_error_table(records: Iterable[Record]) -> TableData:
    rows = [(str(r.case), name, error) for r in records for name, error in r.errors.items()]
    return TableData("Not measured:", ("case", "implementation", "error"), rows)


def make_sweep_tables(results: Results) -> Iterator[TableData]:
    for target, ratios, _ in evaluate_targets(results):
        if target.baselines:
            rows = [(f"{r.value:.2f}x", str(r.case), r.subject, r.baseline) for r in ratios]
            yield TableData(
                f"{target.scope.title}, {_METRIC_TITLES[target.metric]}, worst first:",
                ("speedup", "case", "interface", "baseline"),
                rows[:MAX_SWEEP_ROWS],
            )


def make_detail_tables(results: Results, passes: Sequence[str]) -> Iterator[TableData]:
    """Every figure of every case."""
    for op in dict.fromkeys(record.case.op for record in results.records):
        records = [record for record in results.records if record.case.op == op]
        for timer in dict.fromkeys(timer for record in records for timer in record.microseconds):
            yield _make_time_table(records, timer, passes)
        yield _make_peak_memory_table(records)


def _print_paragraph(text: str, markdown: bool) -> None:
    print(escape_markdown(text) if markdown else textwrap.fill(text, TEXT_WIDTH), end="\n\n")


def _format_time(record: Record, name: str, timer: str, pass_name: str = "both") -> str:
    time = record.get_time(name, timer, pass_name)
    return (
        format_duration(time) + "?" * (not record.is_stable(timer, name)) if time else NOT_MEASURED
    )


def _format_speedup(record: Record, baseline: str, timer: str, pass_name: str = "both") -> str:
    speedup = record.get_speedup(baseline, timer, pass_name)
    is_stable = record.is_stable(timer, record.get_subject(timer), baseline)
    return f"{speedup:.2f}x{'' if is_stable else '?'}" if speedup else NOT_MEASURED


def _make_target_table(title: str, target_results: Sequence[TargetResult]) -> TableData:
    rows = []
    has_one_metric = len({result.target.metric for result in target_results}) == 1
    for result in target_results:
        target, ratios = result.target, result.ratios
        scope = target.scope.title
        if len(target.subjects) == 1 and target.subjects != ("talu",):
            scope += f" ({target.subjects[0]})"
        names = {ratio.baseline.removeprefix("native ") for ratio in ratios}
        baseline = " or ".join(sorted(names or target.baselines[:1] or [LINEAR_GROWTH]))
        count = str(len(ratios)) + f" + {result.unstable_count} unstable" * bool(
            result.unstable_count
        )
        figures = ("",) * 3
        if result.is_stable:
            worst = (
                (f"{ratios[0].value:.2f}x", str(ratios[0].case)) if len(ratios) > 1 else ("", "")
            )
            figures = (f"{result.geometric_mean:.2f}x", *worst)
        goal = _format_goal(target)
        verdict = {True: "met", False: "MISSED", None: "no verdict" * bool(goal)}[result.is_met]
        metric = "" if has_one_metric and target.metric == "wall" else _METRIC_TITLES[target.metric]
        rows.append((scope, baseline, metric, figures[0], goal, verdict, count, *figures[1:]))
    header = ("cases", "baseline", "metric", "geomean", "target", "verdict", "count")
    return TableData(title, (*header, "worst", "worst case"), rows)


def _format_goal(target: Target) -> str:
    goals = ((target.goal, "x"), (target.worst_goal, "x each"))
    return ", ".join(f"{round(goal, 2):g}{suffix}" for goal, suffix in goals if goal)


def _make_activation_memory_table(records: Iterable[Record]) -> TableData:
    rows = []
    for record in records:
        if original := find_best(record, RELU, "saved_bytes"):
            sizes = (record.saved_bytes.get(name) for name in ("unfused", "talu", "recompute"))
            ratios = (f"{size / original[0]:.2f}x" if size else NOT_MEASURED for size in sizes)
            rows.append((record.case.op, format_size(original[0] / record.case.shape[0]), *ratios))
    return TableData(
        "Memory saved for backward, over the original network's:",
        ("network", "original, per image", "convert", "fuse", "fuse(recompute=True)"),
        rows,
    )


def _make_time_table(records: Sequence[Record], timer: str, passes: Sequence[str]) -> TableData:
    names = dict.fromkeys(name for r in records for name in r.microseconds.get(timer, {}))
    rows = []
    for record in records:
        if not (subject := record.get_subject(timer)):
            continue
        spread = record.spread.get(timer, {}).get(subject)
        for pass_name in passes:
            if not record.get_time(subject, timer, pass_name):
                continue
            bandwidth = record.get_bandwidth(subject, timer, pass_name)
            rows.append(
                (
                    str(record.case),
                    "" if list(passes) == ["both"] else pass_name,
                    _format_time(record, subject, timer, pass_name),
                    f"{spread:.0%}" if spread is not None and pass_name == "both" else "",
                    f"{bandwidth:,.1f}" if bandwidth else NOT_MEASURED,
                    *(_format_speedup(record, name, timer, pass_name) for name in names),
                )
            )
    return TableData(
        f"{records[0].case.op}: talu_cuda's {_METRIC_TITLES[timer]} and its speedup",
        ("case", "pass", "talu_cuda", "spread", "GB/s", *(f"speedup over {n}" for n in names)),
        rows,
    )


def _make_peak_memory_table(records: Sequence[Record]) -> TableData:
    names = list(dict.fromkeys(name for record in records for name in record.peak_bytes))
    rows = []
    for record in records:
        if peaks := record.peak_bytes:
            sizes = (format_size(peaks[name]) if name in peaks else NOT_MEASURED for name in names)
            rows.append((str(record.case), *sizes))
    return TableData(f"{records[0].case.op}: peak memory", ("case", *names), rows)
