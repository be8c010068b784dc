"""The collectives of synchronized BatchNorm. None of them synchronizes the host with the device."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def get_sync_group(bn: torch.nn.SyncBatchNorm) -> ProcessGroup | None:
    """The group over which ``bn`` computes statistics in this call, or None for one rank."""
    if not (bn.training and dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if bn.process_group is None else bn.process_group
    return group if dist.get_world_size(group) > 1 else None


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce_sum(grad, ctx.group), None


def all_reduce_sum(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    """A differentiable all-reduce; without a group, ``tensor`` itself."""
    return tensor if group is None else _AllReduceSum.apply(tensor, group)


def merge_moments(moments: Tensor, group: ProcessGroup) -> Tensor:
    """Merge every rank's ``[count, mean, M2]`` into those of the whole batch."""
    gathered = moments.new_zeros((dist.get_world_size(group), *moments.shape))
    gathered[dist.get_rank(group)] = moments
    dist.all_reduce(gathered, group=group)  # The one collective that every backend implements.
    counts, means, m2 = gathered.unbind(1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count.clamp(min=1)
    return torch.stack([count, mean, m2.addcmul(counts, (means - mean).square()).sum(0)])
