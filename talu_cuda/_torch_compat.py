"""Every private API of PyTorch and accelerate that the package uses: one file to fix on upgrade."""

import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, compiler, distributed, nn
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.autograd import _unsafe_preserve_version_counter, forward_ad
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)
from torch.utils._pytree import tree_map_only

# `torch.jit.is_tracing`, several times faster. Not every Dynamo can trace it.
is_jit_tracing: Callable[[], bool] = _is_tracing


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode AD is active."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def constant_under_compile[F: Callable[..., Any]](function: F) -> F:
    """``torch.compiler.assume_constant_result``, without its slow import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_under_compile
def is_exporting() -> bool:
    """``torch.compiler.is_exporting``, which an older Dynamo always evaluates to True."""
    return compiler.is_exporting()


@constant_under_compile
def is_onnx_exporting() -> bool:
    """``torch.onnx.is_in_onnx_export``, without the slow import of ``torch.onnx``."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def get_version(tensor: Tensor) -> int:
    """The counter that each in-place operation on ``tensor`` or an alias increments."""
    return tensor._version


def copy_without_version_bump(destination: Tensor, source: Tensor) -> None:
    """``destination.copy_(source)``, hidden from autograd's version check in eager mode."""
    if compiler.is_compiling() or destination.is_inference():
        destination.copy_(source)
        return
    with _unsafe_preserve_version_counter(destination):
        destination.copy_(source)


def get_ragged_dim(jagged: Any) -> int:
    """The dimension along which the components of a jagged nested tensor differ in size."""
    return jagged._ragged_idx


def replace_jagged_values(jagged: Any, values: Tensor) -> Tensor:
    """A nested tensor of ``values``, with ``jagged``'s structure and cached sequence lengths."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        jagged.offsets(),
        jagged.lengths(),
        jagged._ragged_idx,
        jagged._maybe_min_seqlen,
        jagged._maybe_max_seqlen,
    )


def get_view_base(tensor: Tensor) -> Tensor:
    """The tensor that ``tensor`` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


HAS_HOOKS = "has hooks; remove them"
# Each ``forward`` that `is_forward_patched` accepted at import, which saves calling that again.
unpatched_forwards: dict[type, Any] = {}


def get_override_reason(module: nn.Module) -> str | None:
    """Why calling ``module`` may do more than the ``forward`` that its class defines, or None."""
    # One lookup site sees many classes, so attribute reads would miss the interpreter's caches.
    state, cls = module.__dict__, type(module)
    if (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or _global_backward_hooks
        or _global_backward_pre_hooks
        or ("_compiled_call_impl" in state and state["_compiled_call_impl"] is not None)
    ):
        return HAS_HOOKS
    is_unpatched = cls in unpatched_forwards and cls.forward is unpatched_forwards[cls]
    if "forward" in state or (not is_unpatched and is_forward_patched(cls)):
        return "has a patched forward"
    return None


def has_no_hooks(module: nn.Module) -> bool:
    """Whether calling ``module`` runs ``module.forward`` and nothing else."""
    return get_override_reason(module) != HAS_HOOKS


@constant_under_compile
def is_forward_patched(module_type: type[nn.Module]) -> bool:
    """Whether the class's ``forward`` was defined outside the class's own Python module."""
    try:
        return module_type.forward.__globals__["__name__"] != module_type.__module__
    except (AttributeError, KeyError):  # Not a Python function, or one that `exec` made.
        return True


# The keys of a module's registries in its `__dict__`. Reading them skips nn.Module.__getattr__,
# which costs more than a small kernel's checks. Pruning, parametrizations, DataParallel and FSDP
# move tensors out of the registries, so a miss must be followed by an attribute lookup.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"


def get_weight_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    """``layer.weight`` and ``layer.bias``."""
    parameters = layer._parameters
    try:
        return parameters["weight"], parameters["bias"]
    except KeyError:
        return layer.weight, layer.bias


def get_children(module: nn.Module) -> dict[str, Any]:
    """The module's own registry of children, by name."""
    return module._modules


_CALL_HOOKS = tuple(
    name
    for name in vars(nn.Module())
    if "hook" in name and ("forward" in name or "backward" in name)
)


def get_call_hooks(module: nn.Module) -> dict[str, Any]:
    """The attributes that hold the module's forward and backward hooks, by name."""
    return {name: getattr(module, name) for name in _CALL_HOOKS}


# `convert` and the modules

# The extension module reads it too.
process_groups = distributed.distributed_c10d._pg_map if distributed.is_available() else {}


@constant_under_compile
def has_process_group() -> bool:
    """``torch.distributed.is_initialized``, several times faster."""
    return bool(process_groups)


def mark_as_fx_leaf(module: nn.Module) -> None:
    """Make ``torch.fx`` record calls of ``module``, as it does for the modules of ``torch.nn``.

    The tracer has no registry of leaves. It tests this attribute, and reads it from the instance.
    """
    vars(module)["__module__"] = "torch.nn"


def get_local_tensor_layout(grad_fn: Any) -> tuple[Any, Any, Any] | None:
    """The mesh, placements and gradient placements, if ``DTensor.to_local`` made ``grad_fn``."""
    spec = getattr(grad_fn, "dtensor_spec", None)
    return None if spec is None else (spec.mesh, spec.placements, grad_fn.grad_placements)


def is_dynamo_graph_using_to_local() -> bool:
    """Whether the graph that Dynamo is building has called ``DTensor.to_local`` so far."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph = InstructionTranslator.current_tx().output.current_tracer.graph
    return any("to_local" in str(node.target) for node in graph.nodes)


def get_tracing_context() -> Any:
    """The object that identifies the graph that is being compiled, or None."""
    return torch._guards.TracingContext.try_get()


def get_output_shape(node: Any, output_index: int) -> Sequence[int]:
    """The shape of an output of the op that ``node`` differentiates."""
    return node._input_metadata[output_index].shape


def get_permutation(node: Any, rank: int) -> list[int] | None:
    """The ``dims`` of the equivalent ``permute``, if ``node`` differentiates a transposition."""

    def normalize_dim(dim: int) -> int:
        return (dim - 2**64 if dim >= 2**63 else dim) % rank  # Saved as an unsigned integer.

    name, dims = node.name(), list(range(rank))
    if name == "PermuteBackward0":
        return [normalize_dim(dim) for dim in node._saved_dims]
    if name == "TransposeBackward0":
        first, second = normalize_dim(node._saved_dim0), normalize_dim(node._saved_dim1)
        dims[first], dims[second] = second, first
        return dims
    return dims[::-1] if name == "TBackward0" else None


def get_offload_hook(module: nn.Module) -> Any:
    """The accelerate hook that keeps the module's weights on the meta device between calls."""
    hooks = [vars(module).get("_hf_hook")]
    for hook in hooks:
        if getattr(hook, "offload", False):
            return hook
        hooks += getattr(hook, "hooks", ())
    return None


# `fuse`

BatchNormBase, NormBase = _BatchNorm, _NormBase  # The second includes InstanceNorm.
REPLICATE_METHOD = "_replicate_for_data_parallel"
torch_assert = torch._assert
# Where ``group_norm`` is known to keep that layout. Elsewhere its output is contiguous.
_HAS_CUDA_NHWC_GROUP_NORM = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 16)
CHANNELS_LAST_GROUP_NORM_DEVICE_TYPES = {"cpu", "cuda"} if _HAS_CUDA_NHWC_GROUP_NORM else {"cpu"}
map_instances = tree_map_only
# Whether two tensors share a storage.
is_alias: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]

_autograd: Any = torch._C._autograd
_get_top_hooks = _autograd._top_saved_tensors_default_hooks

# Not None while torch.compile intercepts new frames, as it does below one that it has skipped.
get_dynamo_callback: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def has_builtin_call(cls: Any) -> bool:
    """Whether ``cls`` has the ``__call__`` of ``nn.Module``, which ``torch.fx`` patches."""
    return cls.__call__ is nn.Module._wrapped_call_impl and cls._call_impl is nn.Module._call_impl


def has_builtin_conv_forward(layer: Any) -> bool:
    """Whether the helper that a convolution's ``forward`` calls is still PyTorch's."""
    return "_conv_forward" not in layer.__dict__ and type(layer)._conv_forward in _CONV_FORWARDS


def is_defined_in(function: Any, package: str) -> bool:
    """Whether ``function`` is the code of ``package``. ``functools.wraps`` forges `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(f"{package}.")


_CONV_FORWARDS = tuple(
    cls._conv_forward
    for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)
    if is_defined_in(cls._conv_forward, "torch")
)


def clone_tensors(value: Any) -> Any:
    """Return a copy of nested containers with each tensor cloned."""
    return tree_map_only(Tensor, Tensor.clone, value)


def can_push_saved_tensor_hooks() -> bool:
    """Whether saved-tensor hooks are allowed, and none is active that a new one would hide."""
    return _get_top_hooks(True) is None and _autograd._saved_tensors_hooks_is_enabled()


def get_checkpoint_frame() -> Any:
    """The object that a non-reentrant checkpoint's forward and recomputation share, or None."""
    if (hooks := _get_top_hooks(True)) is None:
        return None
    pack = inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents()
    return cells["frame"].cell_contents if "frame" in cells else None


def skip_top_level_frames(*functions: Any, is_recursive: bool = False) -> None:
    """Make Dynamo run ``functions`` eagerly if eager code calls them. It still inlines them."""
    eval_frame: Any = torch._C._dynamo.eval_frame
    actions = eval_frame._FrameAction
    callee_action = actions.SKIP if is_recursive else actions.DEFAULT
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, callee_action)
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, strategy)


# The JIT build


def make_torch_library_path_relative(build_directory: Path) -> None:
    """Link against torch through a symlink, since cpp_extension leaves its -L path unquoted."""
    from torch.utils import cpp_extension  # A slow import, which only a build may pay for.

    (build_directory / "torch_lib").symlink_to(cpp_extension.TORCH_LIB_PATH)
    cpp_extension.TORCH_LIB_PATH = "torch_lib"
