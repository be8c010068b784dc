"""The run that the speed commands share: from a list of jobs to a report."""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import talu_cuda

from .. import UserError
from ..machine import get_environment
from . import tables
from .arguments import get_detail_passes, select_jobs
from .cases import TIMERS, Job
from .implementations import uses_talu_cuda
from .precompile import CompilePool
from .results import Record, Results
from .schedule import Deadline, log_progress, measure_jobs, wait_for_compilation


def run_benchmark(command: str, jobs: Sequence[Job], options: Namespace, **notes: str) -> None:
    """Measure and report the jobs. `notes` are saved with the device and versions."""
    device = options.device
    if options.clock == "device" and (device.type != "cuda" or command == "models"):
        raise UserError("--clock device needs a GPU, and `models` needs the wall timer")
    jobs = select_jobs(jobs, options)
    if options.list:
        print(*(f"{job.case}: {', '.join(job.implementations)}" for job in jobs), sep="\n")
        return
    if options.compile_only:
        with CompilePool(_load_kernels(jobs, options), device, options.workers) as pool:
            wait_for_compilation(pool, Deadline(options.seconds))
        return

    with _reserve_result_file(options.output, f"{command}-{device.type}") as path:
        jobs = _load_kernels(jobs, options)
        results = Results(command, device.type, get_environment(device) | notes, len(jobs))
        if device.type == "cpu" and os.environ.get("THP_MEM_ALLOC_ENABLE") == "1":
            results.environment["huge_pages"] = "everywhere"
        _measure_and_save(jobs, options, results, path)

    tables.print_heading(results)
    tables.print_tables(_make_report_tables(results, options))
    if not options.no_plot:
        from .plot import save_plot  # matplotlib is slow to import.

        save_plot(results, path.with_suffix(".png"))
    if results.records:
        print(f"Saved {path}")
    if any(uses_talu_cuda(name) for record in results.records for name in record.errors):
        raise SystemExit("talu_cuda failed in some cases: see 'Not measured' above")


def _load_kernels(jobs: Sequence[Job], options: Namespace) -> list[Job]:
    """Returns the jobs without the implementations that need kernels which did not load."""
    log_progress("Loading the kernels; the first use builds them")
    if talu_cuda.backend(options.device) == "native":
        return list(jobs)
    return [
        job.replace_implementations(name for name in job.implementations if name != "compiled op")
        for job in jobs
    ]


def _measure_and_save(
    jobs: Sequence[Job], options: Namespace, results: Results, path: Path
) -> None:
    timers = [options.clock] if options.clock else TIMERS
    deadline = Deadline(options.seconds)
    # A single worker only adds its start-up time, unless eager cases must not wait for it.
    worker_count = options.workers if options.workers > 1 or options.seconds else 0
    records: dict[int, Record] = {}
    with CompilePool(jobs, options.device, worker_count) as pool:
        for index, record in measure_jobs(jobs, pool, options.device, timers, deadline):
            # A repetition that failed as a whole must not discard the eager figures.
            if index in records and not record.microseconds:
                records[index].errors |= record.errors
            else:
                records[index] = record
            results.records = [records[key] for key in sorted(records)]
            results.save(path)


def _make_report_tables(results: Results, options: Namespace) -> Iterator[tables.TableData]:
    passes = get_detail_passes(options)
    if passes:
        yield from tables.make_detail_tables(results, passes)
    elif results.command == "overview" and not options.brief:
        yield tables.make_case_table(results.records)
        yield tables.make_error_table(results.records)
        return
    elif results.command == "sweep" and not options.brief:
        yield from tables.make_sweep_tables(results)
    elif not options.brief:
        yield tables.make_case_table(r for r in results.records if not r.case.is_network)
    yield from tables.make_summary_tables(results)


@contextmanager
def _reserve_result_file(directory: Path, stem: str) -> Iterator[Path]:
    """A JSON file under a name that no other run has used. It is removed if it stays empty."""
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / f"{next(s for s in stems if not any(directory.glob(f'{s}.*')))}.json"
        path.touch(exist_ok=False)
    except OSError as error:
        raise UserError(f"--output: cannot write to {directory}: {error.strerror}") from error
    try:
        yield path
    finally:
        if not path.stat().st_size:
            path.unlink()
