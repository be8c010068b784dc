"""Alpha's gradient when the input is computed from the local shard of a DTensor.

After ``ColwiseParallel`` each rank applies one replicated alpha to different elements, so the
gradient is the sum over the ranks. The shard is an ordinary tensor, which `_shard_tracking` traces
back to its DTensor.
"""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._shard_tracking import ShardSource, find_sources, tracker
from ._torch_compat import (
    constant_under_compile,
    get_local_tensor_layout,
    is_dynamo_graph_using_to_local,
)


def sum_gradient_over_shards(
    alpha: Tensor, input: Tensor, dim: int, residual: Tensor | None = None
) -> Tensor:
    """Return ``alpha``, with a backward that sums over the ranks that hold shards of ``input``.

    A fused op passes the ``residual`` that it adds to ``input``. The result is ``alpha`` itself
    if no sum is needed.

    Raises:
        RuntimeError: if ``input`` may be a shard, and its placement cannot be determined.
    """
    if not (_prepare_for_dynamo() if is_dynamo_compiling() else tracker.is_active()):
        return alpha
    if not isinstance(input, Tensor) or not (alpha.requires_grad and torch.is_grad_enabled()):
        return alpha
    if is_dynamo_compiling() and not _is_traceable_in_graph():
        return alpha
    return _attach_all_reduce(alpha, input, dim, residual)


@constant_under_compile
def _prepare_for_dynamo() -> bool:
    """Dynamo cannot read a ``grad_fn``, but AOTAutograd can when it traces the graph's nodes."""
    if not tracker.is_active():
        return False
    torch.compiler.allow_in_graph(_attach_all_reduce)
    return True


@constant_under_compile
def _is_traceable_in_graph() -> bool:
    """Whether the graph has a ``to_local`` call. One outside the graph cannot be traced back to."""
    if is_dynamo_graph_using_to_local():
        return True
    if tracker.has_pending_shard:
        raise _make_placement_error("it was computed outside the compiled graph")
    return False


def _attach_all_reduce(alpha: Tensor, input: Tensor, dim: int, residual: Tensor | None) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if isinstance(alpha, DTensor) or isinstance(input, DTensor):
        return alpha
    is_shared = alpha.numel() == 1
    if not (is_shared or -input.dim() <= dim < input.dim()):
        return alpha  # The op raises the error.
    channel_dim = None if is_shared else dim % input.dim() - input.dim()
    operands = [input, residual] if isinstance(residual, Tensor) else [input]
    sources, has_untracked_operand = find_sources(operands, channel_dim)
    if not sources and has_untracked_operand and tracker.has_untracked_shard:
        raise _make_placement_error(
            "it may be computed from the output of a frozen or separately compiled parallel layer, "
            "which autograd does not record"
        )
    # An alpha that is itself a DTensor's local tensor has its own reduction on that mesh.
    alpha_layout = get_local_tensor_layout(alpha.grad_fn)
    shards = [
        source
        for source in sources
        if any(_get_summed_mesh_dims(source, None))
        and not (alpha_layout and alpha_layout[0] == source.mesh)
    ]
    if not shards:
        if tracker.may_shard_enter_graph():
            raise _make_placement_error("it may be computed outside the compiled graph")
        return alpha
    reductions = {
        (shard.mesh, _get_summed_mesh_dims(shard, shard.channel_dim))
        for shard in shards
        if shard.custom_op is None and (is_shared or shard.channel_dim is not None)
    }
    if len(reductions) != 1:
        raise _make_placement_error(_describe_ambiguity(shards, len(reductions), dim))
    ((mesh, is_summed),) = reductions
    if not any(is_summed):
        return alpha
    replicated = DTensor.from_local(alpha, mesh, [Replicate()] * mesh.ndim)
    grad_placements = [Partial() if each else Replicate() for each in is_summed]
    with tracker.ignore_calls():  # Another TaLU may still read the shard.
        return replicated.to_local(grad_placements=grad_placements)


def _get_summed_mesh_dims(source: ShardSource, channel_dim: int | None) -> tuple[bool, ...]:
    """For each dimension of the mesh, whether its ranks hold different terms of the gradient."""
    grad_placements = source.grad_placements or source.placements
    return tuple(
        grad_placement.is_partial()
        if placement.is_replicate()
        # A per-channel alpha along the sharded dimension is itself a shard.
        else not placement.is_partial() and placement.dim != channel_dim
        for placement, grad_placement in zip(source.placements, grad_placements, strict=True)
    )


def _describe_ambiguity(shards: list[ShardSource], reduction_count: int, dim: int) -> str:
    if reduction_count > 1:
        placements = sorted({f"{shard.placements} on {shard.mesh}" for shard in shards})
        return f"it combines shards with the placements {' and '.join(placements)}"
    if all(shard.custom_op for shard in shards):
        return f"the custom op {shards[0].custom_op} on a shard may or may not be a collective"
    return f"an op in between hides whether the per-channel alpha's dim={dim} is the sharded one"


def _make_placement_error(reason: str) -> RuntimeError:
    tracker.clear_pending_shard()
    return RuntimeError(
        "TaLU cannot sum alpha's gradient under tensor parallelism, because the placement of "
        f"input is unknown: {reason}. Pass use_local_output=False to the parallel layer and "
        "replicate alpha with distribute_module, or freeze alpha"
    )
