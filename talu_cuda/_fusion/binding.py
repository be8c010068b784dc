"""Bind modules to their rewritten ``forward``. They keep their class."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._model_checks import require_module
from .._torch_compat import (
    REPLICATE_METHOD,
    BatchNormBase,
    NormBase,
    get_dynamo_callback,
    has_builtin_call,
    is_defined_in,
    is_exporting,
    is_jit_tracing,
    is_transformed,
    skip_top_level_frames,
)
from ..modules import TaLU
from .decorators import replace_unwrapped
from .graph_breaks import ResumableContext
from .instance_methods import ModuleHandle, get_instance_dict, get_module, has_instance_dict
from .op_registry import CONVOLUTIONS, DROPOUT, LAYERS, get_library_kind
from .rewriter import Rewritten, get_rewritten, rewrite_method
from .runtime import RECOMPUTE, Context
from .source import SourceError, find_methods

# `fusion_report` substitutes a context that records.
context_factory: ContextVar[Callable[[bool], Context]] = ContextVar("factory", default=Context)

_PATTERN_LAYERS: tuple[type, ...] = (TaLU, NormBase, nn.GroupNorm, nn.MaxPool2d, *CONVOLUTIONS)
_PATTERN_LAYERS += tuple(cls for cls, kind in LAYERS.items() if kind == DROPOUT)
# The classes of torch.nn that may call a TaLU.
_TORCH_PARENTS = (nn.Sequential, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getnewargs__", "__getnewargs_ex__")


def fuse[M: nn.Module](model: M, *, recompute: bool = False) -> M:
    """Run each `TaLU` as one op with the layers around it, and return ``model``.

    Every module keeps its class and its position, and only speed and memory use change. Whatever
    cannot be fused safely runs as before: `fusion_report` says where and why.

    Args:
        recompute: whether to recompute the fused ops' outputs in backward instead of saving them.
    """
    require_module(model, "fuse")
    if not isinstance(recompute, bool):
        raise TypeError(f"fuse: recompute must be a bool, but got {recompute!r}")
    if not any(isinstance(module, TaLU) for module in model.modules()):
        message = f"fuse: model ({type(model).__name__}) has no TaLU to fuse. Call convert first"
        warnings.warn(message, stacklevel=2)
    modules = select_modules(model)
    for module in modules:  # Any method may have been replaced since an earlier call.
        _rewritten_classes.pop(id(type(module)), None)
    for module in modules:
        if bind_forward(module):
            vars(module).pop(RECOMPUTE, None)
            if recompute:
                vars(module)[RECOMPUTE] = True
    return model


def select_modules(model: nn.Module) -> list[nn.Module]:
    """List the modules whose ``forward`` may contain a step of a pattern."""
    modules = list(model.modules())
    if not any(isinstance(module, TaLU) for module in modules):
        return []
    results: dict[nn.Module, bool] = {}

    def has_step(module: nn.Module) -> bool:
        if module not in results:
            results[module] = isinstance(module, _PATTERN_LAYERS)
            if children := list(module.children()):
                results[module] |= any(map(has_step, children))
            elif not is_defined_in(getattr(type(module), "forward", None), "torch"):
                # A scale and a shift, as in a frozen BatchNorm.
                results[module] |= len([*module.parameters(), *module.buffers()]) > 1
        return results[module]

    selected = [module for module in modules if has_step(module) and _has_own_forward(module)]
    results.clear()  # `has_step` is a reference cycle, which would keep the modules alive.
    return selected


def _has_own_forward(module: nn.Module) -> bool:
    forward = inspect.getattr_static(type(module), "forward")
    if any(forward is cls.forward for cls in _TORCH_PARENTS) or isinstance(module, BatchNormBase):
        return type(module) not in LAYERS
    forward = inspect.unwrap(forward)
    return get_library_kind(module) is None and not (
        is_defined_in(forward, "torch") or getattr(forward, "__module__", None) == TaLU.__module__
    )


class _RewrittenClass:
    """The owner of the rewritten methods of ``cls``. Its fused instances keep it alive."""

    def __init__(self, cls: Any) -> None:
        self.cls, self.function = cls, cls.forward
        self.methods = [rewrite_method(method.function) for method in find_methods(cls)]
        self.entry: Any = None
        self.skip_reason: str | None = None
        try:
            self.entry = self._get_entry()
        except SourceError as error:
            self.skip_reason = str(error)

    def _get_entry(self) -> Any:
        for name in _PICKLING_METHODS:
            if getattr(self.cls, name, None) is not getattr(object, name, None):
                raise SourceError(f"{self.cls.__name__} defines its own pickling")
        if not self.methods:
            raise SourceError(f"{self.cls.__name__}.forward is not a Python function")
        forward = self.methods[0]
        if forward.body is None:
            raise SourceError(forward.skip_reason)
        forward.entry = forward.entry or _make_entry(forward)
        return forward.entry

    def is_current(self) -> bool:
        is_reloaded = any(rewrite_method(each.original) is not each for each in self.methods)
        return self.cls.forward is self.function and not is_reloaded


_rewritten_classes: WeakValueDictionary[int, _RewrittenClass] = WeakValueDictionary()
# An importable class outlives its instances anyway, so its next instance reuses the code.
_importable_classes: dict[tuple[str, str], _RewrittenClass] = {}


def _rewrite_class(cls: type) -> _RewrittenClass:
    rewritten = _rewritten_classes.get(id(cls))
    if rewritten is None or not rewritten.is_current():
        rewritten = _rewritten_classes[id(cls)] = _RewrittenClass(cls)
        if getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls:
            _importable_classes[cls.__module__, cls.__qualname__] = rewritten
    return rewritten


def get_skip_reason(module: nn.Module) -> str | None:
    """Return why `bind_forward` cannot bind ``module``, or None."""
    if _is_forward_replaced(module):
        name = type(module).__name__
        return f"the forward of this {name} instance was replaced; call fuse before that"
    return _rewrite_class(type(module)).skip_reason


def _is_forward_replaced(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    if type(forward) is not MethodType or get_module(forward.__self__) is not module:
        return forward is not None
    # accelerate's `unwrap_model` binds the innermost `__wrapped__` function.
    is_unwrapped = forward.__func__ is inspect.unwrap(type(module).forward)
    is_entry = getattr(forward.__func__, "__globals__", None) is globals()
    return not (is_unwrapped or is_entry)


def bind_forward(module: nn.Module) -> bool:
    """Make ``module`` run its rewritten ``forward``, and return whether that is possible."""
    if _is_forward_replaced(module) or (rewritten := _rewrite_class(type(module))).skip_reason:
        return False
    state = get_instance_dict(module)
    state.dependency = rewritten
    for name, function in {"forward": rewritten.entry, **_COPY_METHODS}.items():
        state[name] = MethodType(function, state.handle)
    return True


def _make_entry(rewritten: Rewritten) -> Any:
    """Return the function that instances are bound to, with the metadata of the original."""
    if rewritten.is_decorated:
        rewritten.run_decorated = replace_unwrapped(rewritten.original, _make_runner(rewritten, 0))
    entry = _make_runner(None, id(rewritten))
    functools.update_wrapper(entry, rewritten.original, updated=())
    entry.__name__ = "forward"  # A bound method pickles as this attribute of its module.
    return entry


def _make_runner(decorated: Rewritten | None, expected_id: int) -> Any:
    """Return a function that runs a body in a new context.

    It runs that of ``decorated``, from inside its decorators, or else that of the class's current
    ``forward``. The closure of an entry holds only constants, as torch 2.11's Dynamo requires.
    """

    # A graph break inside the `try` makes Dynamo run this frame eagerly.
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        rewritten, is_compiling = decorated, is_dynamo_compiling()
        if rewritten is None:
            if type(self) is ModuleHandle:
                self = self.get_module() if is_compiling else self.get_receiver()
            rewritten = get_rewritten(type(self).forward)
            if not is_compiling and id(rewritten) != expected_id:
                return _rebind_forward(self)(self, *args, **kwargs)
            if rewritten is None or rewritten.entry is None:
                return type(self).forward(self, *args, **kwargs)
            if rewritten.is_decorated:
                return rewritten.run_decorated(self, *args, **kwargs)
        body, context = rewritten.body, None
        # A captured graph keeps the structure that the user wrote.
        if is_compiling:
            if not (is_exporting() or is_transformed()):
                context = Context(self.__dict__.get(RECOMPUTE, False))
        elif type(context := _make_eager_context(self)) is ResumableContext:
            body = rewritten.get_resumable_body()
        if context is None or body is None:
            return rewritten.undecorated(self, *args, **kwargs)
        try:
            if len(args) == 1 and not kwargs:  # This avoids merging two dicts.
                result = body(self, args[0], _talu_context=context)
            else:
                result = body(self, *args, **kwargs, _talu_context=context)
        except Exception:
            context.flush()  # A pending BatchNorm would have updated its statistics by now.
            raise
        return context.flush(result)

    # Dynamo caches by code object, and limits the number of entries of each.
    forward.__code__ = forward.__code__.replace()
    return forward


def _make_eager_context(module: nn.Module) -> Context | None:
    if is_exporting() or is_transformed() or is_jit_tracing() or not has_builtin_call(nn.Module):
        return None
    if get_dynamo_callback() is not None:
        return ResumableContext()
    return context_factory.get()(module.__dict__.get(RECOMPUTE, False))


def _rebind_forward(module: nn.Module) -> Any:
    """Return the function to run for a module whose class or ``forward`` changed after `fuse`."""
    if not has_instance_dict(module):
        return type(module).forward
    rewritten = get_instance_dict(module).dependency = _rewrite_class(type(module))
    bind_forward(module)
    return rewritten.entry or type(module).forward


# An entry that runs eagerly under `torch.compile` calls these. Some read Dynamo's callback.
skip_top_level_frames(_make_eager_context, has_builtin_call, ModuleHandle.get_receiver)
skip_top_level_frames(_rebind_forward, get_rewritten, is_exporting, is_recursive=True)


def new_fused(cls: type[nn.Module]) -> nn.Module:
    """Return a fused, uninitialized instance of ``cls``."""
    module = cls.__new__(cls)
    bind_forward(module)
    return module


new_fused.__module__ = "talu_cuda.surgery.parents"  # The path that pickles store.


def _reduce_module(handle: ModuleHandle, protocol: int) -> tuple[Any, ...]:
    """Give a copy or a pickle its own binding. A wrapper added after `fuse` stays in the state."""
    module = handle.get_module()
    reduced: Any = object.__reduce_ex__(module, 2)
    return new_fused, (type(module),), *reduced[2:]


def _replicate_module(handle: ModuleHandle) -> nn.Module:
    module = handle.get_module()
    replica = getattr(type(module), REPLICATE_METHOD)(module)
    bind_forward(replica)
    return replica


_COPY_METHODS: dict[str, Any] = {
    "__reduce_ex__": _reduce_module,
    REPLICATE_METHOD: _replicate_module,
}
