"""The order in which jobs are measured, and the time limit of a run."""

import gc
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import torch

from .cases import Job
from .implementations import is_compiled
from .measure import measure_job, use_side_stream
from .precompile import CompilePool
from .results import Record


class _TimeLimitExceeded(BaseException):
    """Not an Exception, so that the handlers of a failing implementation let it through."""


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self.seconds, self._start = seconds, time.monotonic()

    def get_elapsed(self) -> float:
        return time.monotonic() - self._start

    def get_remaining(self) -> float | None:
        return None if self.seconds is None else max(self.seconds - self.get_elapsed(), 0)

    @contextmanager
    def interrupt_on_expiry(self) -> Iterator[None]:
        def raise_timeout(*_: object) -> NoReturn:
            raise _TimeLimitExceeded

        if (remaining_seconds := self.get_remaining()) is None:
            yield
            return
        if not remaining_seconds:
            raise_timeout()
        previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
        previous_timer = signal.setitimer(signal.ITIMER_REAL, remaining_seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *previous_timer)
            signal.signal(signal.SIGALRM, previous_handler)


class _Task(NamedTuple):
    priority: int
    has_compiled: bool
    job_index: int
    job: Job


def wait_for_compilation(pool: CompilePool, deadline: Deadline) -> None:
    while (pending := pool.get_pending()) and deadline.get_remaining() != 0:
        log_progress(f"[{deadline.get_elapsed():.0f} s] Compiling, {len(pending)} left")
        pool.wait_for_next(deadline.get_remaining())


def measure_jobs(
    jobs: Sequence[Job],
    pool: CompilePool,
    device: torch.device,
    timers: Sequence[str],
    deadline: Deadline,
) -> Iterator[tuple[int, Record]]:
    """Each job's index and record. A second record of a job supersedes the first.

    Under a time limit, compilation overlaps the run and must not delay eager implementations. They
    are measured at once, and again beside the compiled ones when those are ready.
    """
    if deadline.seconds is None:
        wait_for_compilation(pool, deadline)
    tasks = _plan_tasks(jobs, has_eager_pass=deadline.seconds is not None)
    task_count = len(tasks)
    try:
        with use_side_stream(device):
            while tasks and deadline.get_remaining() != 0:
                task = next((task for task in tasks if pool.is_compiled(task.job)), None)
                if task is None:
                    pool.wait_for_next(deadline.get_remaining())
                    continue
                progress = f"{task_count - len(tasks) + 1}/{task_count}"
                log_progress(f"[{progress}, {deadline.get_elapsed():.0f} s] {task.job.case}")
                with deadline.interrupt_on_expiry():
                    record = _measure_task(task.job, pool, device, timers)
                tasks.remove(task)
                yield task.job_index, record
                # Free the case's tensors, and exempt the compiler's objects from later collections.
                gc.collect()
                gc.freeze()
    except _TimeLimitExceeded:
        pass
    finally:
        gc.unfreeze()
    if tasks:
        compiled_count = sum(task.has_compiled for task in tasks)
        log_progress(
            f"Time limit reached: {len(tasks) - compiled_count} eager and {compiled_count} "
            "compiled cases were not measured"
        )


def log_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _plan_tasks(jobs: Sequence[Job], *, has_eager_pass: bool) -> list[_Task]:
    tasks = []
    for index, job in enumerate(jobs):
        eager_names = [name for name in job.implementations if not is_compiled(name)]
        has_compiled = len(eager_names) < len(job.implementations)
        if has_eager_pass and has_compiled:
            # Loading compiled code is slow too, so it follows the next priority's eager cases.
            tasks.append(_Task(job.priority + 1, True, index, job))
            if eager_names:
                eager_job = job.replace_implementations(eager_names)
                tasks.append(_Task(job.priority, False, index, eager_job))
        else:
            tasks.append(_Task(job.priority, False, index, job))
    return sorted(tasks, key=lambda task: task[:3])


def _measure_task(
    job: Job, pool: CompilePool, device: torch.device, timers: Sequence[str]
) -> Record:
    errors = pool.get_errors(job)
    job = job.replace_implementations(name for name in job.implementations if name not in errors)
    record = measure_job(job, device, timers, pool.suspend)
    record.errors |= errors
    return record
