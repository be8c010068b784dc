"""The modules and functions that a module holds in ordinary attributes, outside its children."""

import gc
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from .._torch_compat import get_children

_DICT_TYPES = (dict, OrderedDict, defaultdict)
# `convert` updates these. Any other object may be shared with other models, or reject a store.
_CONTAINER_TYPES = (list, deque, tuple, *_DICT_TYPES)
_MAX_DEPTH = 4  # A container may hold itself.
_MAX_ITEM_COUNT = 1000  # Inside another object, a longer container holds data.

type _Replacements = Mapping[nn.Module, nn.Module]  # The successor of each replaced module.
type _Classes = Mapping[nn.Module, type]  # The class that each converted parent is about to get.


def iterate_callables(
    value: Any, depth: int = _MAX_DEPTH, is_updated: bool = True
) -> Iterator[tuple[Any, bool]]:
    """Yield each callable that ``value`` is or holds, and whether `update_references` sees it."""
    cls = type(value)  # `isinstance` would evaluate a lazy proxy.
    if cls in weakref.ProxyTypes:
        return
    if callable(value):
        yield value, is_updated
    elif depth and not issubclass(cls, ModuleType | Tensor):
        is_container = cls in _CONTAINER_TYPES
        if is_container and not is_updated and len(value) > _MAX_ITEM_COUNT:
            return
        # The collector lists any object's references without running its code.
        for item in gc.get_referents(value):
            if (gc.is_tracked(item) or callable(item)) and item is not cls:
                yield from iterate_callables(item, depth - 1, is_updated and is_container)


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
    elif depth and cls is FunctionType:
        for cell in value.__closure__ or ():
            # An empty cell refers to nothing. A captured activation is reported as remaining.
            for item in gc.get_referents(cell):
                if not issubclass(type(item), nn.Module):
                    cell.cell_contents = _substitute(item, replacements, classes, depth - 1)
    elif depth and cls is tuple:
        items = tuple(_substitute(item, replacements, classes, depth - 1) for item in value)
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return items
    elif depth and cls in _CONTAINER_TYPES:
        for key, item in list(value.items() if cls in _DICT_TYPES else enumerate(value)):
            if (new := _substitute(item, replacements, classes, depth - 1)) is not item:
                value[key] = new
    return value
