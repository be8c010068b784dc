"""Traces an ordinary tensor back to the DTensors whose local tensors it was computed from.

The autograd graph records ``DTensor.to_local`` only if the DTensor requires grad. For the other
calls, a wrapper of that method records the placement on the result's storage.
"""

import functools
import inspect
import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.module import register_module_parameter_registration_hook

from ._torch_compat import (
    get_local_tensor_layout,
    get_output_shape,
    get_permutation,
    get_tracing_context,
    has_process_group,
)

_STORAGE_ATTRIBUTE = "_talu_local_tensor"
_MODULE_CALL_CODE = nn.Module.__call__.__code__

# The names of autograd nodes.
_LOCAL_CUSTOM_OP = re.compile(r"Talu|BackwardHookFunction|RegisterPostBackward")
_REPLICATING_COLLECTIVE = re.compile(r"^(?!.*scatter).*(reduce|gather)", re.IGNORECASE)
_RESHAPE = re.compile(r"(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze)Backward")
_RESIZE = re.compile(r"(Split|SplitWithSizes|Slice|Cat)Backward")
_CONTRACTION_OR_RESTRIDE = re.compile(r"(Mm|Bmm|Addmm|Baddbmm|Convolution|AsStrided)Backward")


class ShardSource(NamedTuple):
    """A ``to_local`` call that a tensor depends on.

    Attributes:
        channel_dim: the DTensor's dimension that became the tensor's channels, if it is known.
        custom_op: the name of an op in between that may be a collective.
    """

    mesh: Any
    placements: Sequence[Any]
    grad_placements: Sequence[Any] | None = None
    channel_dim: int | None = None
    custom_op: str | None = None


class _ToLocalTracker:
    """Observes ``DTensor.to_local``, once the program has imported it and has a process group.

    Attributes:
        has_pending_shard: whether the latest call in a model returned a shard in grad mode.
        has_untracked_shard: whether, in addition, the eager autograd graph lacks that call.
    """

    def __init__(self) -> None:
        self._is_installed = self._has_seen_call = False
        # For each graph that is being compiled: `has_pending_shard` before its first call.
        self._graph_entry_states: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self.clear_pending_shard()

    def clear_pending_shard(self) -> None:
        self.has_pending_shard = self.has_untracked_shard = False

    def may_shard_enter_graph(self) -> bool:
        """Whether the compiler is tracing a graph that may have a shard among its inputs."""
        context = get_tracing_context()
        return context is not None and self._graph_entry_states.get(context, self.has_pending_shard)

    @contextmanager
    def ignore_calls(self) -> Iterator[None]:
        state = self.has_pending_shard, self.has_untracked_shard
        yield
        self.has_pending_shard, self.has_untracked_shard = state

    def is_active(self) -> bool:
        """Whether a model may have called ``to_local``. DDP and FSDP never do."""
        if self._is_installed:
            return self._has_seen_call
        # Before the wrapper is installed, any call may have happened.
        return self.install()

    def install(self) -> bool:
        """Wrap ``to_local`` if the program can use it, and return whether it is wrapped."""
        if not self._is_installed and has_process_group():
            cls = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
            if cls is not None:
                self._is_installed = True
                cls.to_local = self._wrap_to_local(cls.to_local)
        return self._is_installed

    def _wrap_to_local(self, to_local: Any) -> Any:
        @functools.wraps(to_local)
        def record_to_local(dtensor: Any, *args: Any, **kwargs: Any) -> Tensor:
            local = to_local(dtensor, *args, **kwargs)
            if not torch.is_inference_mode_enabled():
                self._record_call(dtensor, local)
            return local

        return record_to_local

    def _record_call(self, dtensor: Any, local: Tensor) -> None:
        context = get_tracing_context()
        is_tracked, is_compiling = local.grad_fn is not None, context is not None
        if is_compiling:
            self._graph_entry_states.setdefault(context, self.has_pending_shard)
        # Optimizers, checkpoints and logging also call it, on tensors that no TaLU reads.
        if not (is_tracked or is_compiling or _is_inside_module_call()):
            return
        self._has_seen_call = True
        is_shard = not all(each.is_replicate() or each.is_partial() for each in dtensor.placements)
        self.has_pending_shard = is_shard and torch.is_grad_enabled()
        self.has_untracked_shard = self.has_pending_shard and (is_compiling or not is_tracked)
        if (storage := _get_storage(local)) is not None:
            source = ShardSource(dtensor.device_mesh, dtensor.placements)
            setattr(storage, _STORAGE_ATTRIBUTE, (source, local.shape, local.stride()))


def _is_inside_module_call() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _MODULE_CALL_CODE:
        frame = frame.f_back
    return frame is not None


def _get_storage(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage() if not tensor.is_nested else None
    except NotImplementedError:  # Sparse tensors and those of torch.func have none.
        return None


def _install_tracker(module: nn.Module, name: str, parameter: Any) -> None:
    """``parallelize_module`` registers parameters, so this precedes the layer's first call."""
    if torch.compiler.is_dynamo_compiling() or not tracker.install():
        return
    if hasattr(parameter, "placements"):  # A pending shard belongs to an earlier model.
        tracker.clear_pending_shard()


tracker = _ToLocalTracker()
tracker.install()
register_module_parameter_registration_hook(_install_tracker)


def find_sources(
    tensors: Sequence[Tensor], channel_dim: int | None
) -> tuple[list[ShardSource], bool]:
    """Return the nearest ``to_local`` call on each path, and whether some path is unrecorded.

    ``channel_dim`` counts from the last dimension, so that it holds under broadcasting.
    """
    sources, has_untracked_operand = [], False
    edges: list[tuple[Any, int, int | None, str | None]] = []
    for tensor in tensors:
        dim = channel_dim if channel_dim is not None and -channel_dim <= tensor.dim() else None
        if (source := _find_source_by_storage(tensor, dim)) is not None:
            sources.append(source)
        edges.append((tensor.grad_fn, tensor.output_nr, dim, None))
    visited = set()
    for edge in edges:
        node, output_index, dim, custom_op = edge
        if node is None:
            has_untracked_operand = True
        if node is None or edge in visited:
            continue
        visited.add(edge)
        if (layout := get_local_tensor_layout(node)) is not None:
            source_dim = None if dim is None else dim + len(get_output_shape(node, output_index))
            sources.append(ShardSource(*layout, source_dim, custom_op))
            continue
        name = node.name().removeprefix("torch::autograd::")
        is_custom = isinstance(node, BackwardCFunction) or "::" in name or "NotImpl" in name
        if is_custom and not _LOCAL_CUSTOM_OP.search(name):
            if _REPLICATING_COLLECTIVE.match(name):
                continue
            custom_op, has_untracked_operand = custom_op or name, True
        for producer, index in node.next_functions:
            input_dim = None
            if dim is not None and producer is not None:
                shapes = get_output_shape(node, output_index), get_output_shape(producer, index)
                input_dim = _map_dim_to_input(node, dim, *shapes)
            edges.append((producer, index, input_dim, custom_op))
    return sources, has_untracked_operand


def _find_source_by_storage(tensor: Tensor, dim: int | None) -> ShardSource | None:
    """The call that returned ``tensor``, or a tensor that it is a view of."""
    record = getattr(_get_storage(tensor), _STORAGE_ATTRIBUTE, None)
    if record is None:
        return None
    source, shape, strides = record
    if dim is None:
        return source
    if tensor.stride() == strides:  # The tensor itself, or a slice.
        return source._replace(channel_dim=dim + len(shape))
    source_dim = _find_dim(shape, strides, tensor.size(dim), tensor.stride(dim))
    return source._replace(channel_dim=None if source_dim is None else source_dim + len(shape))


def _map_dim_to_input(
    node: Any, dim: int, shape: Sequence[int], input_shape: Sequence[int]
) -> int | None:
    """The dimension of an op's input that became ``dim`` of its output. Both are negative."""
    name, rank = node.name(), len(shape)
    if (permutation := get_permutation(node, rank)) is not None:
        return permutation[dim] - rank
    if _RESHAPE.match(name):
        stride = _get_contiguous_strides(shape)[dim]
        return _find_dim(input_shape, _get_contiguous_strides(input_shape), shape[dim], stride)
    if _CONTRACTION_OR_RESTRIDE.match(name) or len(input_shape) != rank:
        return None
    return dim if input_shape[dim] == shape[dim] or _RESIZE.match(name) else None


def _find_dim(shape: Sequence[int], strides: Sequence[int], size: int, stride: int) -> int | None:
    dims = range(-len(shape), 0)
    return next((dim for dim in dims if shape[dim] == size and strides[dim] == stride), None)


def _get_contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
