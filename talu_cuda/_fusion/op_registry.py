"""The layers, functions and values whose effects the runtime knows."""

import operator
from types import (
    EllipsisType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from .._ops.builtin_layers import BATCH_NORM_RANKS, GROUP_NORM_RANKS
from .._ops.chain import GROUP, RUNNING, Norm
from .._ops.dispatch import BASE_TENSOR_TYPES
from .._ops.normalization import bind_batch_norm
from .._torch_compat import (
    BUFFERS,
    get_override_reason,
    is_defined_in,
    is_forward_patched,
    torch_assert,
    unpatched_forwards,
)
from ..modules import BatchNormTaLU1d, BatchNormTaLU2d, BatchNormTaLU3d, TaLU
from .patterns import ADD, BATCH_NORM, GROUP_NORM, INSTANCE_NORM, MULTIPLY, POOL, TALU

CONVOLUTION, IDENTITY, DROPOUT, BLOCK = "convolution", "identity", "dropout", "block"
PURE = "pure"  # It has no side effects, and returns a new tensor.

# Each with the name of its function.
CONVOLUTIONS: dict[type, str] = {
    nn.Conv1d: "conv1d",
    nn.Conv2d: "conv2d",
    nn.Conv3d: "conv3d",
    nn.ConvTranspose1d: "conv_transpose1d",
    nn.ConvTranspose2d: "conv_transpose2d",
    nn.ConvTranspose3d: "conv_transpose3d",
}
_PURE_LAYERS = (
    *(nn.Linear, nn.LayerNorm, nn.Sigmoid, nn.Tanh, nn.ZeroPad2d),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool3d),
    *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
)
# Each exact class with its kind.
LAYERS: dict[Any, str] = {
    TaLU: TALU,
    nn.MaxPool2d: POOL,
    nn.Identity: IDENTITY,
    **dict.fromkeys((nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d), DROPOUT),
    **dict.fromkeys(BATCH_NORM_RANKS, BATCH_NORM),
    **dict.fromkeys(GROUP_NORM_RANKS, INSTANCE_NORM),
    nn.GroupNorm: GROUP_NORM,
    **dict.fromkeys((BatchNormTaLU1d, BatchNormTaLU2d, BatchNormTaLU3d), BLOCK),
    **dict.fromkeys(CONVOLUTIONS, CONVOLUTION),
    **dict.fromkeys(_PURE_LAYERS, PURE),
}
unpatched_forwards.update((cls, cls.forward) for cls in LAYERS if not is_forward_patched(cls))
# The same for optional libraries, by the module and the name of the class.
FROZEN_NORM, LORA, SAVED_MODULE = "frozen norm", "LoRA", "saved module"
_LIBRARY_LAYERS = {
    ("torchvision.ops.misc", "FrozenBatchNorm2d"): FROZEN_NORM,
    ("peft.tuners.lora.layer", "Linear"): LORA,
    ("peft.utils.other", "ModulesToSaveWrapper"): SAVED_MODULE,
}

# By the name that the rewriter gives it: the function, its step, and whether it is in place.
OPERATORS: dict[str, tuple[Any, str | None, bool]] = {
    prefix + name: (getattr(operator, prefix + name), step, prefix == "i")
    for name, step in (
        *(("add", ADD), ("mul", MULTIPLY)),
        *((name, None) for name in ("sub", "truediv", "floordiv", "mod", "pow")),
    )
    for prefix in ("", "i")
}
OPERATOR_METHODS = {"add": "add", "add_": "iadd", "mul": "mul", "mul_": "imul"}

# Given side-effect-free arguments, these write to nothing and run no other code.
_PURE_FUNCTIONS = (
    *(F.pad, F.avg_pool2d, F.max_pool2d, F.adaptive_avg_pool2d, F.interpolate),
    *(torch.cat, torch.zeros_like, torch.sigmoid, torch.rsqrt, torch.sqrt, torch_assert),
    *(len, range, int, float, min, max),
)
PURE_TENSOR_METHODS = frozenset(
    name
    for name in dir(Tensor)
    if isinstance(getattr(Tensor, name, None), MethodDescriptorType) and not name.endswith("_")
) - {"data_ptr"}
METADATA_ATTRIBUTES = frozenset({"shape", "dtype", "device", "ndim", "is_cuda"})

# Types whose special methods run none of the user's code, and read no tensor.
NUMBER_TYPES = frozenset({int, float, bool})
SIDE_EFFECT_FREE_TYPES = NUMBER_TYPES | {
    *(str, NoneType, EllipsisType, range, slice, torch.Size, torch.dtype, torch.device),
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity),
}
CONTAINER_TYPES = frozenset({list, tuple, dict})
_PLAIN_OWNER_TYPES = (
    SIDE_EFFECT_FREE_TYPES | BASE_TENSOR_TYPES | CONTAINER_TYPES | {ModuleType, FunctionType}
)
_PLAIN_ITERABLE_TYPES = frozenset({list, tuple, range, type({}.values()), type({}.items())})
MODULE_GETATTR = nn.Module.__getattr__


def has_builtin_getattr(cls: Any) -> bool:
    """Whether ``cls`` is a module class that finds its attributes as ``nn.Module`` does."""
    is_builtin = getattr(cls, "__getattr__", None) is MODULE_GETATTR
    return is_builtin and cls.__getattribute__ is object.__getattribute__


def is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether reading the attribute runs no property and no ``__getattr__`` of the user's."""
    cls = type(owner)
    if cls in _PLAIN_OWNER_TYPES:
        return True
    if is_dynamo_compiling() and not isinstance(owner, nn.Module):
        return False
    if cls.__getattribute__ is not object.__getattribute__:
        return False
    if hasattr(cls, name):
        member = getattr(cls, name)
        return isinstance(member, FunctionType) or type(member) in SIDE_EFFECT_FREE_TYPES
    if not hasattr(cls, "__getattr__") or cls.__getattr__ is MODULE_GETATTR:
        return True
    # That of diffusers' models only adds a look-up in their configuration.
    return is_defined_in(cls.__getattr__, "diffusers.models")


def is_pure_function(function: Any) -> bool:
    if type(function) is MethodType:
        return function.__func__ is nn.Module.children
    return any(function is each for each in _PURE_FUNCTIONS)


def get_library_kind(module: nn.Module) -> str | None:
    return _LIBRARY_LAYERS.get((type(module).__module__, type(module).__name__))


def is_plain_lora(layer: nn.Module) -> bool:
    """Whether the `LORA` layer only calls built-in layers, and so is `PURE`."""
    return not getattr(layer, "lora_variant", True) and all(
        type(each) in (type(layer), nn.ModuleDict, nn.ParameterDict)
        or (type(each) in (nn.Linear, nn.Dropout, nn.Identity) and not get_override_reason(each))
        for each in layer.modules()
    )


def get_active_copy(wrapper: Any) -> Any:
    """Return the one module that a `SAVED_MODULE` wrapper calls."""
    names, copies = wrapper.active_adapters, wrapper.modules_to_save
    if wrapper.disable_adapters or not names or False in [name in copies for name in names]:
        return wrapper.original_module
    return copies[names[0]]


def make_frozen_norm(layer: Any) -> Norm | None:
    """What a `FROZEN_NORM` layer does, unless its buffers were replaced by something else."""
    buffers = layer.__dict__[BUFFERS]
    weight, bias = buffers.get("weight"), buffers.get("bias")
    mean, var = buffers.get("running_mean"), buffers.get("running_var")
    for buffer in (weight, bias, mean, var):
        if type(buffer) is not Tensor or buffer.requires_grad or buffer.dtype is not weight.dtype:
            return None
    if weight.element_size() < 4 and torch.is_autocast_enabled("cuda"):
        return None  # Autocast promotes the layer's scale, and so its output.
    return Norm(RUNNING, weight, bias, layer.eps, mean, var)


def is_introspection(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether the call only tests a type, or reads a plain attribute."""
    if function is getattr or function is hasattr:
        return len(args) > 1 and type(args[1]) is str and is_plain_attribute(args[0], args[1])
    return function is isinstance


def is_plain_iterable(value: Any) -> bool:
    """Whether iterating over ``value`` runs none of the user's code."""
    cls: Any = type(value)
    if isinstance(value, (nn.Sequential, nn.ModuleList)):
        return cls.__iter__ is nn.Sequential.__iter__ or cls.__iter__ is nn.ModuleList.__iter__
    if cls is GeneratorType and not is_dynamo_compiling():
        return value.gi_code is nn.Module.children.__code__
    return cls in _PLAIN_ITERABLE_TYPES


def is_2x2_pooling(
    kernel_size: Any = None,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> bool:
    """Whether these arguments of ``F.max_pool2d`` are those of the `POOL` step."""
    if stride is None or stride in ((), []):
        stride = kernel_size
    return (
        kernel_size in (2, (2, 2), [2, 2])
        and stride in (2, (2, 2), [2, 2])
        and padding in (0, (0, 0), [0, 0])
        and dilation in (1, (1, 1), [1, 1])
        and not (ceil_mode or return_indices)
    )


# These take the arguments of a function after its input, and return its step and its `Norm`.


def _bind_batch_norm(
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[str, Norm | None]:
    is_valid = (
        running_var is not None if running_mean is not None else running_var is None and training
    )
    arguments = running_mean, running_var, weight, bias, training, momentum, eps
    return BATCH_NORM, bind_batch_norm(arguments, None, None) if is_valid else None


def _bind_group_norm(
    num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[str, Norm | None]:
    norm = Norm(GROUP, weight, bias, eps, group_count=num_groups)
    return GROUP_NORM, norm if type(num_groups) is int else None


def _bind_instance_norm(
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[str, Norm | None]:
    is_valid = running_mean is None and running_var is None and use_input_stats
    return INSTANCE_NORM, Norm(GROUP, weight, bias, eps) if is_valid else None


def _bind_dropout(p: Any = 0.5, training: Any = True, inplace: Any = False) -> tuple[Any, ...]:
    return p, training, inplace


def get_binder(function: Any) -> Any:
    """Return the function that interprets the arguments of ``function``, or None."""
    for known, bind in _BINDERS:  # The user's callable may not be hashable.
        if function is known:
            return bind
    return None


_BINDERS = (
    *((F.batch_norm, _bind_batch_norm), (F.group_norm, _bind_group_norm)),
    *((F.instance_norm, _bind_instance_norm), (F.dropout, _bind_dropout)),
    (F.max_pool2d, is_2x2_pooling),
)
