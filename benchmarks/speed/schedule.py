"""The order in which jobs are compiled and measured, and the time limit of a run."""

import gc
import signal
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from .cases import TIMERS, Job
from .measure import log_progress, measure_job
from .precompile import compile_jobs
from .results import Record


class _TimeLimitExceeded(BaseException):
    """Not an Exception, so that the handlers of a failing implementation let it through."""


@contextmanager
def limit_time(seconds: int | None) -> Iterator[None]:
    """Leaves the block after `seconds`. None sets no limit."""

    def raise_timeout(*_: object) -> NoReturn:
        raise _TimeLimitExceeded

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(seconds or 0)
    try:
        yield
    except _TimeLimitExceeded:
        log_progress(f"Time limit of {seconds} s reached")
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous_handler)


def measure_jobs(jobs: Sequence[Job], options: Namespace) -> Iterator[tuple[int, Record]]:
    """Each job's index and record. A second record of a job supersedes the first.

    Under a time limit, all eager implementations are measured before compilation starts.
    """
    remaining = dict(enumerate(jobs))
    if options.seconds:
        eager_jobs = {i: job.remove_compiled() for i, job in remaining.items()}
        yield from _measure_in_order(eager_jobs, options)
        remaining = {i: job for i, job in remaining.items() if job != eager_jobs[i]}
    if options.workers > 1:  # A single worker would only add its start-up time.
        compile_jobs(jobs, options.device, options.workers)
    yield from _measure_in_order(remaining, options)


def _measure_in_order(jobs: dict[int, Job], options: Namespace) -> Iterator[tuple[int, Record]]:
    timers, start = [options.clock] if options.clock else TIMERS, time.monotonic()
    try:
        for number, (index, job) in enumerate(jobs.items(), 1):
            if job.implementations:
                log_progress(f"[{number}/{len(jobs)}, {time.monotonic() - start:.0f} s] {job.case}")
                yield index, measure_job(job, options.device, timers, options.profile)
                # Free the case's tensors, and exempt the compiler's objects from later collections.
                gc.collect()
                gc.freeze()
    finally:
        gc.unfreeze()
