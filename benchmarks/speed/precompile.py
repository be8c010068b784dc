"""Fill Inductor's on-disk cache from worker processes, so that the timed run only loads from it."""

import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

import torch

from .cases import Job
from .implementations import is_compiled
from .measure import format_error, open_trial, use_side_stream

# A network has dozens of kernels to compile in parallel. A layer has two or three.
THREADS_PER_NETWORK = 4


class CompilePool(ExitStack):
    """Compiles the jobs' compiled implementations in the background, until the context exits."""

    def __init__(self, jobs: Sequence[Job], device: torch.device, worker_count: int) -> None:
        super().__init__()
        self._jobs, self._device, self._worker_count = jobs, device, worker_count
        self._futures: dict[Job, dict[str, futures.Future[str | None]]] = {}
        self._process_ids: list[int] = []

    def __enter__(self) -> Self:
        other_children = set(multiprocessing.active_children())
        for is_network in (True, False):
            jobs = [job for job in self._jobs if job.case.is_network == is_network]
            self._submit_jobs(jobs, THREADS_PER_NETWORK if is_network else 1)
        workers = set(multiprocessing.active_children()) - other_children
        self._process_ids = [worker.pid for worker in workers if worker.pid]
        self.callback(self._kill_if_busy)
        if workers:
            # This process only loads from the cache, and starting a pool would disturb timings.
            os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        return self

    def get_pending(self) -> list[futures.Future[str | None]]:
        return [f for tasks in self._futures.values() for f in tasks.values() if not f.done()]

    def is_compiled(self, job: Job) -> bool:
        return all(future.done() for future in self._futures.get(job, {}).values())

    def get_errors(self, job: Job) -> dict[str, str]:
        """Why each failed implementation of a finished job did not compile."""
        messages = {
            name: format_error(error) if (error := future.exception()) else future.result()
            for name, future in self._futures.get(job, {}).items()
        }
        return {name: message for name, message in messages.items() if message}

    def wait_for_next(self, timeout_seconds: float | None) -> None:
        futures.wait(self.get_pending(), timeout_seconds, futures.FIRST_COMPLETED)

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Stop the workers, so that they use neither the CPU nor the GPU during a timing."""
        try:
            self._send_signal(signal.SIGSTOP)
            yield
        finally:
            self._send_signal(signal.SIGCONT)

    def _submit_jobs(self, jobs: Sequence[Job], thread_count: int) -> None:
        tasks = [(job, name) for job in jobs for name in job.implementations if is_compiled(name)]
        if not tasks or not self._worker_count:
            return
        thread_count = min(thread_count, self._worker_count)
        process_count = min(self._worker_count // thread_count, len(tasks))
        # A process group per worker lets signals reach its compiler subprocesses too.
        context = multiprocessing.get_context("spawn")
        pool = self.enter_context(futures.ProcessPoolExecutor(process_count, context, os.setpgrp))
        settings = (self._device, thread_count, torch.get_num_threads())
        for job, name in tasks:
            task = job.replace_implementations([name])
            self._futures.setdefault(job, {})[name] = pool.submit(_compile_task, task, *settings)

    def _kill_if_busy(self) -> None:
        if self.get_pending():
            self._send_signal(signal.SIGKILL)

    def _send_signal(self, signal_number: int) -> None:
        for process_id in self._process_ids:
            for send in (os.kill, os.killpg):  # A worker that is still starting has no group.
                with suppress(ProcessLookupError):
                    send(process_id, signal_number)


def _compile_task(
    task: Job, device: torch.device, compile_thread_count: int, thread_count: int
) -> str | None:
    """Returns the error as text, since a compiler's exceptions cannot all be pickled."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(compile_thread_count)
    os.setpriority(os.PRIO_PROCESS, 0, 19)  # Eager cases have the first claim on the cores.
    torch.set_num_threads(thread_count)  # Inductor's CPU code depends on it.
    try:
        # cuDNN's autotuning is not cached on disk.
        with use_side_stream(device), open_trial(task, device, tune_cudnn=False) as trial:
            trial.make_step(task.implementations[0]).run_once()
        del trial
    except Exception as error:
        return format_error(error)
    torch.cuda.empty_cache()
    return None
