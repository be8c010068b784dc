"""Methods of one module instance, which neither keep it alive nor follow copies of its attributes.

    module -> InstanceDict -> method -> ModuleHandle -> InstanceDict
                                             '--weak--> module

The cycle excludes the module, whose deallocation runs the callback that breaks it.
"""

import copy
import gc
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

from torch import nn

from .._torch_compat import REPLICATE_METHOD

_METHOD_NAMES = ("forward", "__reduce_ex__", REPLICATE_METHOD)
_SETATTR_CODE = nn.Module.__setattr__.__code__
_MODULE_GLOBALS = vars(sys.modules[nn.Module.__module__])


class ModuleHandle:
    """The ``__self__`` of an instance method. ``get_module()`` returns the module."""

    __slots__ = ("__weakref__", "cls", "get_module", "state")
    get_module: Callable[[], Any]

    def __init__(self, module: nn.Module, state: "InstanceDict") -> None:
        self.cls, self.state = type(module), state
        # `_release` could not reproduce a module with a finalizer, slots or a built-in base class.
        is_plain = self.cls.__basicsize__ == nn.Module.__basicsize__
        if is_plain and not hasattr(self.cls, "__del__"):
            self.get_module = weakref.ref(module, self._release)
        else:
            self.get_module = lambda: module

    def _release(self, _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Move the attributes to a new module, which lives only while a method is held."""
        if is_finalizing():  # The globals of this file, `sys` too, may already be None.
            return
        self.state.unbind_methods()
        module = object.__new__(self.cls)
        object.__setattr__(module, "__dict__", self.state)
        self.get_module = lambda: module

    def get_receiver(self) -> nn.Module:
        """Return the module on which the calling method was called."""
        module = self.get_module()
        self.cls = type(module)  # Parametrizations and reloading assign `__class__`.
        if sys.getrefcount(self.state) <= 3:  # The module's, this handle's and the argument.
            return module
        # If `object.__setattr__` shared the dict, only `nn.Module.__call__` knows the receiver.
        frame = sys._getframe(1).f_back
        if frame is not None and frame.f_globals is _MODULE_GLOBALS:
            caller: Any = frame.f_locals.get("self")
            return caller if getattr(caller, "__dict__", None) is self.state else module
        for other in gc.get_referrers(self.state):
            if issubclass(type(other), nn.Module) and type(other) is not self.cls:
                raise RuntimeError(
                    f"a {type(other).__name__} shares the __dict__ of a fused {self.cls.__name__}, "
                    "so a direct call of forward is ambiguous. Copy the attributes with "
                    "__dict__.update instead"
                )
        return module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.get_module(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.get_module(),), 0)


class InstanceDict(dict[str, Any]):
    """A module's ``__dict__``. Iteration, and so every way to copy it, omits the instance methods.

    Attributes:
        dependency: an object that the methods need to stay alive.
    """

    __slots__ = ("dependency", "handle")
    handle: ModuleHandle | None
    dependency: object

    def get_method_names(self) -> list[str]:
        methods = {name: self[name] for name in _METHOD_NAMES if type(self.get(name)) is MethodType}
        return [name for name, method in methods.items() if method.__self__ is self.handle]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Unbind the methods on ``other.__dict__ = module.__dict__``, so each class runs its own.

        The ``isinstance`` tests of ``nn.Module.__setattr__`` are the only sign of that assignment,
        and compiled code could not tell the two modules apart.
        """
        frame = sys._getframe(1)
        is_assignment = frame.f_code is _SETATTR_CODE and frame.f_locals["name"] == "__dict__"
        if is_assignment and frame.f_locals["self"] is not get_module(self.handle):
            self.unbind_methods()
        return InstanceDict

    def unbind_methods(self) -> None:
        for name in self.get_method_names():
            del self[name]
        self.handle = None

    def __iter__(self) -> Iterator[str]:
        method_names = self.get_method_names()
        return (name for name in dict.keys(self) if name not in method_names)

    def __len__(self) -> int:
        return dict.__len__(self) - len(self.get_method_names())

    keys, values, items = Mapping.keys, Mapping.values, Mapping.items  # type: ignore[assignment]
    __eq__, __ne__ = Mapping.__eq__, object.__ne__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """Keep the methods for ``clone.__dict__ = deepcopy(module.__dict__, memo)``."""
        clone = memo.get(id(self.handle.get_module())) if self.handle else None
        state = memo[id(self)] = {} if clone is None else get_instance_dict(clone)
        if isinstance(state, InstanceDict):
            state.dependency = self.dependency
            for name in self.get_method_names():
                state[name] = MethodType(self[name].__func__, state.handle)
        state.update((name, copy.deepcopy(value, memo)) for name, value in self.items())
        return state


def has_instance_dict(module: nn.Module) -> bool:
    """Whether ``module.__dict__`` is an `InstanceDict` that was made for ``module``."""
    state = vars(module)
    return type(state) is InstanceDict and get_module(state.handle) is module


def get_instance_dict(module: nn.Module) -> InstanceDict:
    """Return ``module.__dict__``, after making it an `InstanceDict` of its own if it is not."""
    if not has_instance_dict(module):
        state = InstanceDict(vars(module))
        state.handle, state.dependency = ModuleHandle(module, state), None
        object.__setattr__(module, "__dict__", state)
    return vars(module)  # type: ignore[return-value]


def get_module(receiver: Any) -> Any:
    """Return the module that is the ``__self__`` of a method, directly or through a handle."""
    return receiver.get_module() if type(receiver) is ModuleHandle else receiver
