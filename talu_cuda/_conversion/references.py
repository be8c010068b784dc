"""The modules and functions that a module holds in ordinary attributes, outside its children."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from .._torch_compat import get_children

_CONTAINER_TYPES = (dict, list, deque, tuple)
_MAX_DEPTH = 4  # A container may hold itself.

type _Replacements = Mapping[nn.Module, nn.Module]  # The successor of each replaced module.
type _Classes = Mapping[nn.Module, type]  # The class that each converted parent is about to get.


def _list_entries(holder: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a container, or the names and values of an object's attributes."""
    cls = type(holder)  # `isinstance` would evaluate a lazy proxy.
    if issubclass(cls, _CONTAINER_TYPES):
        return list(dict.items(holder) if issubclass(cls, dict) else enumerate(holder))
    if cls is FunctionType:
        return [("__closure__", holder.__closure__)]
    if cls is CellType:
        with suppress(ValueError):  # The cell is empty.
            # A function that calls a captured activation is reported as remaining.
            if not isinstance(holder.cell_contents, nn.Module):
                return [("cell_contents", holder.cell_contents)]
    if issubclass(cls, type | ModuleType | Tensor):
        return []
    state: Any = object.__getstate__(holder)  # With slots, it is a pair.
    parts = state if type(state) is tuple else (state,)
    return [entry for part in parts if part for entry in part.items()]


def iterate_callables(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Yield ``value`` if it is callable, or else the callables that it holds."""
    if callable(value):
        yield value
    elif depth:
        for _, item in _list_entries(value):
            yield from iterate_callables(item, depth - 1)


def update_references(module: nn.Module, replacements: _Replacements, classes: _Classes) -> None:
    """Update attributes like ``self.steps = [self.relu, self.extract]`` to the converted code."""
    attributes = vars(module)
    for name, value in attributes.items():
        if value is not get_children(module):
            attributes[name] = _substitute(value, replacements, classes, _MAX_DEPTH)


def _substitute(value: Any, replacements: _Replacements, classes: _Classes, depth: int) -> Any:
    cls = type(value)
    if issubclass(cls, nn.Module):
        return replacements.get(value, value)
    if cls is MethodType and isinstance(owner := value.__self__, nn.Module):
        name, successor = getattr(value, "__name__", ""), replacements.get(owner, owner)
        function = getattr(classes.get(successor, type(successor)), name, None)
        is_changed = successor is not owner or owner in classes
        if is_changed and function and value.__func__ is getattr(type(owner), name, None):
            return MethodType(function, successor)
    elif cls is partial:
        state = value.__reduce__()[2]  # `func` and `args` are read-only, except through this.
        value.__setstate__(_substitute(state, replacements, classes, depth))
    elif depth:
        changes = {
            key: new
            for key, old in _list_entries(value)
            if (new := _substitute(old, replacements, classes, depth - 1)) is not old
        }
        if changes and issubclass(cls, tuple):
            return tuple.__new__(cls, [changes.get(i, item) for i, item in enumerate(value)])
        store: Any = cls.__setitem__ if issubclass(cls, dict | list | deque) else object.__setattr__
        for key, new in changes.items():
            store(value, key, new)
    return value
