"""Alpha's gradient when the input is the local shard of a DTensor.

After ``ColwiseParallel`` each rank applies one replicated alpha to different elements, so the
gradient is the sum over the ranks. The shard is an ordinary tensor: only its ``grad_fn`` records
the placement.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling

from ._torch_compat import (
    constant_under_compile,
    get_local_tensor_layout,
    is_dynamo_graph_using_to_local,
)


def sum_gradient_over_shards(alpha: Tensor, input: Tensor, dim: int) -> Tensor:
    """Return ``alpha``, with a backward that sums over the ranks that hold shards of ``input``."""
    if not isinstance(input, Tensor) or not (alpha.requires_grad and torch.is_grad_enabled()):
        return alpha
    if is_dynamo_compiling() and not _prepare_for_dynamo():
        return alpha
    return _attach_all_reduce(alpha, input, dim)


@constant_under_compile
def _prepare_for_dynamo() -> bool:
    """Dynamo cannot read a ``grad_fn``, but AOTAutograd can when it traces the graph's nodes."""
    if not is_dynamo_graph_using_to_local():
        return False
    torch.compiler.allow_in_graph(_attach_all_reduce)
    return True


def _attach_all_reduce(alpha: Tensor, input: Tensor, dim: int) -> Tensor:
    is_shared = alpha.numel() == 1
    # An op in between may move the channel dimension, which a per-channel alpha must know.
    layout = get_local_tensor_layout(_skip_unary_ops(input.grad_fn) if is_shared else input.grad_fn)
    if layout is None:
        return alpha
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh, placements, grad_placements = layout
    is_summed = [
        grad_placement.is_partial()
        if placement.is_replicate()
        # A per-channel alpha along the sharded dimension is itself a shard.
        else not placement.is_partial() and (is_shared or placement.dim != dim % input.dim())
        for placement, grad_placement in zip(placements, grad_placements or placements, strict=True)
    ]
    if isinstance(alpha, DTensor) or not any(is_summed):
        return alpha
    replicated = DTensor.from_local(alpha, mesh, [Replicate()] * mesh.ndim)
    return replicated.to_local(grad_placements=[Partial() if s else Replicate() for s in is_summed])


def _skip_unary_ops(grad_fn: Any) -> Any:
    """Follow views, casts, dropout and the like. A custom op may be a collective, so stop there."""
    while grad_fn is not None and not isinstance(grad_fn, BackwardCFunction):
        producers = [node for node, _ in grad_fn.next_functions if node is not None]
        if len(producers) != 1 or "::" in grad_fn.name().removeprefix("torch::autograd::"):
            break
        grad_fn = producers[0]
    return grad_fn
