"""Maps the modules of ``torch.nn`` to the steps of a `Chain`."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._tensor_parallel import sum_gradient_over_shards
from .._torch_compat import (
    BUFFERS,
    PARAMETERS,
    get_checkpoint_frame,
    get_weight_and_bias,
    has_process_group,
    is_forward_patched,
    process_groups,
)
from .chain import BATCH, GROUP, RUNNING, Norm
from .chain_checks import check_norm
from .checks import check_floating_point
from .collectives import get_sync_group
from .dispatch import should_decompose
from .normalization import run_norm

# The norms whose forward the fused ops reproduce, and the input ranks at which they do.
BATCH_NORM_RANKS: dict[type, range] = {
    nn.BatchNorm1d: range(2, 4),
    nn.BatchNorm2d: range(4, 5),
    nn.BatchNorm3d: range(5, 6),
    nn.SyncBatchNorm: range(2, 65),
}
GROUP_NORM_RANKS: dict[type, range] = {
    nn.GroupNorm: range(2, 65),
    nn.InstanceNorm1d: range(3, 4),
    nn.InstanceNorm2d: range(4, 5),
    nn.InstanceNorm3d: range(5, 6),
}


def get_hooked_modules() -> set[nn.Module] | None:
    """The modules that were seen with hooks in the active checkpoint, or None outside one.

    A checkpoint's recomputation must save what its forward saved, even if a hook has gone since.
    """
    frame = get_checkpoint_frame()
    return None if frame is None else vars(frame).setdefault("_talu_hooked_modules", set())


def is_alpha_on_channel_dim(act: Any) -> bool:
    """Whether the TaLU ``act`` has one alpha for each of a norm's channels, or one for all."""
    return act.dim == 1 or act.alpha.numel() == 1


def get_alpha_for_input(act: Any, input: Tensor, residual: Tensor | None = None) -> Tensor:
    """``act``'s alpha for a chain whose input or residual may be a tensor-parallel shard."""
    if (alpha := act.__dict__[PARAMETERS].get("alpha")) is None:
        alpha = act.alpha
    if has_process_group() if is_dynamo_compiling() else process_groups:
        return sum_gradient_over_shards(alpha, input, act.dim, residual)
    return alpha


def make_batch_norm(bn: Any) -> Norm:
    """What a call of ``bn``, whose class is in `BATCH_NORM_RANKS`, does."""
    weight, bias = get_weight_and_bias(bn)
    options = bn.__dict__  # The interpreter cannot cache a module's attribute reads.
    buffers = options[BUFFERS]
    try:
        mean, var = buffers["running_mean"], buffers["running_var"]
        counter, eps, momentum = buffers["num_batches_tracked"], options["eps"], options["momentum"]
    except KeyError:
        mean, var, counter = bn.running_mean, bn.running_var, bn.num_batches_tracked
        eps, momentum = bn.eps, bn.momentum
    if not options["training"]:
        kind = BATCH if mean is None and var is None else RUNNING
        return Norm(kind, weight, bias, eps, mean, var)
    if not options["track_running_stats"]:
        mean = var = counter = None
    momentum = 0.0 if momentum is None and counter is None else momentum
    norm = Norm(BATCH, weight, bias, eps, mean, var, counter, momentum)
    if type(bn) is nn.SyncBatchNorm:
        norm.process_group = get_sync_group(bn)
    return norm


def make_group_norm(layer: Any) -> Norm | None:
    """The same for `GROUP_NORM_RANKS`. None for an InstanceNorm with running statistics."""
    if type(layer) is nn.GroupNorm:
        group_count = layer.num_groups
    elif layer.track_running_stats or layer.running_mean is not None:
        return None
    else:
        group_count = layer.num_features
    weight, bias = get_weight_and_bias(layer)
    return Norm(GROUP, weight, bias, layer.eps, group_count=group_count)


def call_batch_norm(bn: Any, input: Any) -> Any:
    """``bn(input)``, where a SyncBatchNorm issues the same collectives as the fused op.

    What prevents fusion on this rank, such as a logging hook, may be absent on the others.
    """
    if (
        type(bn) is not nn.SyncBatchNorm
        or not isinstance(input, Tensor)
        or should_decompose()
        or get_sync_group(bn) is None
        or "forward" in vars(bn)
        or is_forward_patched(type(bn))
    ):
        return bn(input)

    def forward(input: Tensor) -> Tensor:
        norm = make_batch_norm(bn)
        check_floating_point("input", input)
        check_norm(input, norm)
        return run_norm(input, norm).to(input.dtype)

    bn.forward = forward  # type: ignore[method-assign]
    try:
        return bn(input)
    finally:
        del bn.forward
