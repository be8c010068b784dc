"""A command's rank among the processes that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Ranks:
    """This process among those that torchrun started. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    store: "dist.Store | None" = None

    def claim_indices(self, count: int) -> Iterator[int]:
        """The indices below `count`, each claimed by exactly one rank."""
        if self.store is None:
            yield from range(count)
            return
        while (index := self.store.add("next_index", 1) - 1) < count:
            yield index

    def is_last_to_finish(self) -> bool:
        """True on exactly one rank. The others need not wait for it."""
        return self.store is None or self.store.add("finished", 1) == self.world_size


def join_ranks() -> Ranks:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Ranks()
    store, rank, world_size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart of its workers.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Ranks(rank, world_size, dist.PrefixStore(f"talu_cuda/{attempt}", store))


@contextmanager
def open_process_group(ranks: Ranks, device: torch.device) -> Iterator[None]:
    """Collectives among `ranks`: NCCL if each has a GPU to itself, which NCCL needs, else gloo."""
    if ranks.store is None:
        yield
        return
    name = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
    ranks.store.set(f"device/{ranks.rank}", name)
    names = {ranks.store.get(f"device/{rank}") for rank in range(ranks.world_size)}
    backend = "nccl" if len(names - {b"cpu"}) == ranks.world_size else "gloo"
    dist.init_process_group(
        backend, store=ranks.store, rank=ranks.rank, world_size=ranks.world_size
    )
    try:
        yield
    finally:
        dist.destroy_process_group()
