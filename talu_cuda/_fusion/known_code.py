"""The layers, functions and values whose effects the runtime knows."""

import operator
from types import EllipsisType, FunctionType, MethodDescriptorType, ModuleType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from .._ops.builtin_batch_norm import INPUT_RANKS
from .._ops.dispatch import BASE_TENSOR_TYPES
from .._torch_compat import is_forward_patched, torch_assert
from ..modules import BatchNormTaLU1d, BatchNormTaLU2d, BatchNormTaLU3d, TaLU
from .patterns import ADD, MULTIPLY, NORM, POOL, TALU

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
    *(nn.Linear, nn.GroupNorm, nn.LayerNorm, nn.Sigmoid, nn.Tanh, nn.ZeroPad2d),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool3d),
    *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d),
)
_KINDS: dict[Any, str] = {
    TaLU: TALU,
    nn.MaxPool2d: POOL,
    nn.Identity: IDENTITY,
    nn.Dropout: DROPOUT,
    **dict.fromkeys(INPUT_RANKS, NORM),
    **dict.fromkeys((BatchNormTaLU1d, BatchNormTaLU2d, BatchNormTaLU3d), BLOCK),
    **dict.fromkeys(CONVOLUTIONS, CONVOLUTION),
    **dict.fromkeys(_PURE_LAYERS, PURE),
}
# Each exact class with its kind and its forward. Test-time adaptation and the like patch the
# forward, before or after this import.
LAYERS: dict[type, tuple[str, Any]] = {
    cls: (kind, cls.forward) for cls, kind in _KINDS.items() if not is_forward_patched(cls)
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

# Given inert arguments, these write to nothing and run no other code.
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
INERT_TYPES = NUMBER_TYPES | {
    *(str, NoneType, EllipsisType, range, slice, torch.Size, torch.dtype, torch.device),
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity),
}
CONTAINER_TYPES = frozenset({list, tuple, dict})
_INERT_OWNER_TYPES = INERT_TYPES | BASE_TENSOR_TYPES | CONTAINER_TYPES | {ModuleType, FunctionType}
_INERT_ITERABLE_TYPES = frozenset({list, tuple, range, type({}.values()), type({}.items())})
MODULE_GETATTR = nn.Module.__getattr__


def has_builtin_getattr(cls: Any) -> bool:
    """Whether ``cls`` is a module class that finds its attributes as ``nn.Module`` does."""
    is_builtin = getattr(cls, "__getattr__", None) is MODULE_GETATTR
    return is_builtin and cls.__getattribute__ is object.__getattribute__


def is_inert_attribute(owner: Any, name: str) -> bool:
    """Whether reading the attribute runs no property and no ``__getattr__`` of the user's."""
    cls = type(owner)
    if cls in _INERT_OWNER_TYPES:
        return True
    if is_dynamo_compiling() and not isinstance(owner, nn.Module):
        return False
    if cls.__getattribute__ is not object.__getattribute__:
        return False
    if hasattr(cls, name):
        member = getattr(cls, name)
        return isinstance(member, FunctionType) or type(member) in INERT_TYPES
    return not hasattr(cls, "__getattr__") or cls.__getattr__ is MODULE_GETATTR


def is_pure_function(function: Any) -> bool:
    return any(function is each for each in _PURE_FUNCTIONS)


def is_introspection(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether the call only tests a type, or reads an inert attribute."""
    if function is getattr or function is hasattr:
        return len(args) > 1 and type(args[1]) is str and is_inert_attribute(args[0], args[1])
    return function is isinstance


def is_inert_iterable(value: Any) -> bool:
    """Whether iterating over ``value`` runs none of the user's code."""
    cls: Any = type(value)
    if isinstance(value, (nn.Sequential, nn.ModuleList)):
        return cls.__iter__ is nn.Sequential.__iter__ or cls.__iter__ is nn.ModuleList.__iter__
    return cls in _INERT_ITERABLE_TYPES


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
    pairs = ((kernel_size, 2), (stride, 2), (padding, 0), (dilation, 1))
    return not (ceil_mode or return_indices) and all(
        value in (size, (size, size), [size, size]) for value, size in pairs
    )
