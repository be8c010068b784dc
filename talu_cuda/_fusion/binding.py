"""Bind modules to their rewritten ``forward``. They keep their class."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakSet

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
)
from ..modules import TaLU
from .decorators import replace_unwrapped
from .op_registry import CONVOLUTIONS, LAYERS
from .rewriter import REWRITTEN, Rewritten, get_rewritten, rewrite_function
from .runtime import RECOMPUTE, Context
from .source import SourceError, find_methods

# `fusion_report` substitutes a context that records.
context_factory: ContextVar[Callable[[bool], Context]] = ContextVar("factory", default=Context)

_PATTERN_LAYERS = (TaLU, NormBase, nn.GroupNorm, nn.MaxPool2d, *CONVOLUTIONS)
# The classes of torch.nn that may call a TaLU.
_TORCH_PARENTS = (nn.Sequential, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getnewargs__", "__getnewargs_ex__")
_rewritten_classes: WeakSet[type] = WeakSet()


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
    modules = select_modules(model)
    # Any method may have been replaced since an earlier call.
    _rewritten_classes.difference_update(map(type, modules))
    for module in modules:
        if bind_forward(module) is None:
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

    return [module for module in modules if has_step(module) and _has_own_forward(module)]


def _has_own_forward(module: nn.Module) -> bool:
    forward = inspect.getattr_static(type(module), "forward")
    if any(forward is cls.forward for cls in _TORCH_PARENTS) or isinstance(module, BatchNormBase):
        return type(module) not in LAYERS
    forward = inspect.unwrap(forward)
    return not (
        is_defined_in(forward, "torch") or getattr(forward, "__module__", None) == TaLU.__module__
    )


def find_obstacle(module: nn.Module) -> str | None:
    """Rewrite the methods of ``module``'s class. Return why it cannot be bound, or None."""
    cls = type(module)
    forward = vars(module).get("forward")
    if forward is not None and not _is_entry(forward):
        return f"the forward of this {cls.__name__} instance was replaced; call fuse before that"
    if any(
        getattr(cls, name, None) is not getattr(object, name, None) for name in _PICKLING_METHODS
    ):
        return f"{cls.__name__} defines its own pickling"
    try:
        rewritten = _rewrite_method(inspect.getattr_static(cls, "forward"))
        rewritten.entry = rewritten.entry or _make_entry(rewritten)
    except SourceError as error:
        return str(error)
    if cls not in _rewritten_classes:
        _rewritten_classes.add(cls)
        for method in find_methods(cls):
            with contextlib.suppress(SourceError):  # It then runs as any other unknown code.
                _rewrite_method(method.function)
    return None


def bind_forward(module: nn.Module) -> str | None:
    """Make ``module`` run its rewritten ``forward``. Return why it cannot, or None."""
    obstacle = find_obstacle(module)
    if obstacle is None:
        entry = getattr(type(module).forward, REWRITTEN).entry
        for name, function in {"forward": entry, **_COPY_METHODS}.items():
            vars(module)[name] = MethodType(function, module)
    return obstacle


def _rewrite_method(function: Any) -> Rewritten:
    rewritten = get_rewritten(function)
    if rewritten is None:
        if not isinstance(function, FunctionType):
            raise SourceError(f"{function!r} is not a Python function")
        rewritten = Rewritten(function, *rewrite_function(inspect.unwrap(function)))
        setattr(function, REWRITTEN, rewritten)
    return rewritten


def _is_entry(forward: Any) -> bool:
    function = forward.__func__ if type(forward) is MethodType else None
    return getattr(function, "_talu_entry", None) is function is not None


def _make_entry(rewritten: Rewritten) -> Any:
    original, body = rewritten.original, rewritten.body
    undecorated = inspect.unwrap(original)

    def run_body(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A captured graph keeps the structure that the user wrote. Dynamo skips this frame if the
        # body has a graph break, and then compiles the original in pieces. The tests are inline,
        # since it would compile a helper too.
        if is_dynamo_compiling():
            if is_exporting() or is_transformed():
                return undecorated(self, *args, **kwargs)
            factory: Any = Context
        elif (
            get_dynamo_callback() is not None
            or is_exporting()
            or is_transformed()
            or is_jit_tracing()
            or not has_builtin_call(nn.Module)
        ):
            return undecorated(self, *args, **kwargs)
        else:
            factory = context_factory.get()
        context = factory(self.__dict__.get(RECOMPUTE, False))
        try:
            result = body(self, *args, **kwargs, _talu_context=context)
        except Exception:
            context.flush()  # A pending BatchNorm would have updated its statistics by now.
            raise
        return context.flush(result)

    delattr(original, REWRITTEN)  # It is no part of the decorator.
    run_decorated = replace_unwrapped(original, run_body)  # type: ignore[arg-type]
    setattr(original, REWRITTEN, rewritten)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current = type(self).forward
        return (run_decorated if current is original else current)(self, *args, **kwargs)

    for function in (run_body, forward):
        # Dynamo caches by code object, and limits the number of entries of each.
        function.__code__ = function.__code__.replace()
    functools.update_wrapper(forward, original, updated=())
    forward.__name__ = "forward"  # A bound method pickles as this attribute of its module.
    forward._talu_entry = forward  # type: ignore[attr-defined]
    return forward


def _get_bound_names(module: nn.Module) -> list[str]:
    """List the attributes that `bind_forward` set and that other code has not replaced."""
    return (
        [*_COPY_METHODS, "forward"] if _is_entry(vars(module).get("forward")) else [*_COPY_METHODS]
    )


def _reduce_module(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Give a copy or a pickle its own binding. A wrapper added after `fuse` stays in the state."""
    from ..surgery.parents import new_fused

    reduced: Any = object.__reduce_ex__(module, 2)
    _, _, state, *items = reduced
    if isinstance(state, dict):
        bound_names = _get_bound_names(module)
        state = {name: value for name, value in state.items() if name not in bound_names}
    return new_fused, (type(module),), state, *items


def _replicate_module(module: nn.Module) -> nn.Module:
    replica = getattr(type(module), REPLICATE_METHOD)(module)
    for name in _get_bound_names(module):
        vars(replica)[name] = MethodType(vars(module)[name].__func__, replica)
    return replica


_COPY_METHODS = {"__reduce_ex__": _reduce_module, REPLICATE_METHOD: _replicate_module}
