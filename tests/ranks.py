"""Two persistent local gloo ranks, so that the distributed tests share one startup."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.pool import Pool
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import pytest
import torch
import torch.distributed as dist

from talu_cuda._build.loader import load_extension

TIMEOUT_SECONDS = 600  # enough for a first build of the kernels


class _TwoRanks:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.workers: list[Pool] = []

    def run(self, function: Callable[..., None], *args: Any) -> None:
        """Call ``function`` on both ranks, and raise the first failure."""
        if not self.workers:
            self.store = Path(tempfile.mkdtemp(dir=self.directory)) / "store"
            self.workers = [multiprocessing.get_context("spawn").Pool(1) for _ in range(2)]
        results: SimpleQueue[BaseException | None] = SimpleQueue()
        for rank, worker in enumerate(self.workers):
            call = (rank, self.store, os.environ["TALU_BACKEND"], function, args)
            worker.apply_async(
                _call_on_rank, call, callback=results.put, error_callback=results.put
            )
        try:
            for _ in self.workers:
                if error := results.get(timeout=TIMEOUT_SECONDS):
                    raise error
        except BaseException:
            self.stop()  # the other rank may be waiting in a collective
            raise

    def stop(self) -> None:
        while self.workers:
            self.workers.pop().terminate()


@contextmanager
def two_ranks(directory: Path) -> Iterator[Callable[..., None]]:
    """Yield `run(function, *args)`, which calls ``function`` on both ranks."""
    ranks = _TwoRanks(directory)
    try:
        yield ranks.run
    finally:
        ranks.stop()


def use_backend(name: str) -> None:
    os.environ["TALU_BACKEND"] = name
    load_extension.cache_clear()


def _call_on_rank(
    rank: int, store: Path, backend: str, function: Callable[..., None], args: Any
) -> None:
    use_backend(backend)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store.as_uri(), world_size=2, rank=rank)
    try:
        function(*args)
    except pytest.fail.Exception as error:  # Not an Exception, so it would kill the worker.
        raise AssertionError(str(error)) from error
