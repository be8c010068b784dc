"""The run that the speed commands share: from a list of jobs to a report."""

import itertools
import os
import statistics
import subprocess
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import talu_cuda

from .. import UserError
from ..machine import get_environment
from ..storage import prepare_directory
from . import summary_tables, tables
from .arguments import make_requested_tables, select_jobs
from .cases import Job
from .implementations import uses_talu_cuda
from .measure import log_progress, use_side_stream
from .precompile import compile_jobs
from .results import Record, Results
from .schedule import limit_time, measure_jobs

_INPUT_OPTIONS = ("shape", "model", "batch_size", "image_size")
_TIME_IMPORT = "import time, torch; t = time.time(); import talu_cuda; print(time.time() - t)"


def run_benchmark(command: str, jobs: Sequence[Job], options: Namespace, **notes: str) -> None:
    """Measure and report the jobs. `notes` are saved with the device and versions."""
    device = options.device
    if options.clock == "device" and (device.type != "cuda" or command == "models"):
        raise UserError("--clock device needs a GPU, and `models` needs the wall timer")
    if name := next((name for name in _INPUT_OPTIONS if getattr(options, name, None)), None):
        notes["inputs"] = "custom"
        if options.targets:
            raise UserError(f"--targets covers the default cases; omit --{name.replace('_', '-')}")
    if device.type == "cpu" and os.environ.get("THP_MEM_ALLOC_ENABLE") == "1":
        notes["huge_pages"] = "everywhere"
    jobs = select_jobs(jobs, options)
    if options.list:
        for line in (f"{job.case}: {', '.join(job.implementations)}" for job in jobs):
            print(textwrap.fill(line, tables.TEXT_WIDTH, subsequent_indent="    "))
        return
    if options.compile_only:
        jobs = _load_kernels(jobs, options)
        with limit_time(options.seconds):
            compile_jobs(jobs, device, options.workers)
        return

    with _reserve_result_file(options.output, f"{command}-{device.type}") as path:
        jobs = _load_kernels(jobs, options)
        results = Results(command, device.type, get_environment(device) | notes, len(jobs))
        with limit_time(options.seconds), use_side_stream(device):
            if (command, device.type) == ("all", "cpu"):
                results.import_microseconds = _measure_import_time()
            _measure_and_save(jobs, options, results, path)

    tables.print_report(results, _make_report_tables(results, options))
    if results.records:
        print(f"Saved {path}")
    if not options.no_plot:
        from .plot import save_plot  # matplotlib is slow to import.

        save_plot(results, path.with_suffix(".png"))
    if any(uses_talu_cuda(name) for record in results.records for name in record.errors):
        raise SystemExit("talu_cuda failed in some cases: see 'Not measured' above")


def _load_kernels(jobs: Sequence[Job], options: Namespace) -> list[Job]:
    """Returns the jobs without the implementations that need kernels which did not load."""
    log_progress("Loading the kernels; the first use builds them")
    missing = "" if talu_cuda.backend(options.device) == "native" else "compiled op"
    return [j.replace_implementations(n for n in j.implementations if n != missing) for j in jobs]


def _measure_import_time() -> float:
    """The median of three new processes, in microseconds."""
    outputs = (subprocess.check_output([sys.executable, "-c", _TIME_IMPORT]) for _ in range(3))
    return round(1e6 * statistics.median(map(float, outputs)))


def _measure_and_save(jobs: list[Job], options: Namespace, results: Results, path: Path) -> None:
    records: dict[int, Record] = {}
    for index, record in measure_jobs(jobs, options):
        # A repetition that failed as a whole must not discard the eager figures.
        if index in records and not record.microseconds:
            records[index].errors |= record.errors
        else:
            records[index] = record
        results.records = [records[key] for key in sorted(records)]
        results.save(path)


def _make_report_tables(results: Results, options: Namespace) -> Iterator[tables.TableData]:
    if results.command == "sweep" and not options.brief:
        yield tables.make_sweep_table(results.records)
    if results.command == "sweep" or options.brief:
        yield from summary_tables.make_summary_tables(results)
    else:
        yield from tables.make_case_tables(results.records)
        yield summary_tables.make_memory_table(results.records)
        yield summary_tables.make_coverage_table(results.records)
    yield from make_requested_tables(results, options)


@contextmanager
def _reserve_result_file(directory: Path, stem: str) -> Iterator[Path]:
    """A JSON file under a name that no other run has used. It is removed if it stays empty."""
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    prepare_directory(directory)
    path = directory / f"{next(s for s in stems if not any(directory.glob(f'{s}.*')))}.json"
    path.touch(exist_ok=False)
    try:
        yield path
    finally:
        if not path.stat().st_size:
            path.unlink()
