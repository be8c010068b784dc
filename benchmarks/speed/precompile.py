"""Fill Inductor's on-disk cache from worker processes, so that the timed run only loads from it."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress

import torch

from .cases import Job
from .implementations import is_compiled
from .measure import log_progress, open_trial


def compile_jobs(jobs: Sequence[Job], device: torch.device, worker_count: int) -> None:
    jobs = sorted(jobs, key=lambda job: not job.case.is_network)  # Networks take the longest.
    tasks = [Job(j.case, (name,)) for j in jobs for name in j.implementations if is_compiled(name)]
    if not tasks:
        return
    # This process only loads from the cache, and starting Inductor's pool would disturb timings.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    settings = (device, max(worker_count // len(tasks), 1), torch.get_num_threads())
    other_children = set(multiprocessing.active_children())
    with futures.ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        try:
            pending = {pool.submit(_compile_task, task, *settings) for task in tasks}
            while pending:
                log_progress(f"Compiling, {len(pending)} left")
                pending = futures.wait(pending, return_when=futures.FIRST_COMPLETED).not_done
        finally:  # After an interruption, the pool would wait for every task.
            for worker in set(multiprocessing.active_children()) - other_children:
                worker.kill()


def _compile_task(task: Job, device: torch.device, compiler_count: int, thread_count: int) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(compiler_count)
    torch.set_num_threads(thread_count)  # Inductor's CPU code depends on it.
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # The timed run repeats and reports an error. cuDNN's autotuning is not cached on disk.
    with suppress(Exception), open_trial(task, device, tune_cudnn=False) as trial:
        trial.make_step(task.implementations[0]).run_once()
    torch.cuda.empty_cache()
