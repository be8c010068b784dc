"""The modules and functions that a module holds in ordinary attributes, outside its children."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from .._torch_compat import get_children

_DICT_TYPES = (dict, OrderedDict, defaultdict)
_MAX_DEPTH = 3  # A container may hold itself.

type _Replacements = Mapping[nn.Module, nn.Module]  # The successor of each replaced module.
type _Classes = Mapping[nn.Module, type]  # The class that each converted parent is about to get.


def iterate_items(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Yield the items of nested containers, or else ``value`` itself."""
    if type(value) not in (list, tuple, *_DICT_TYPES):
        yield value
    elif depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_items(item, depth - 1)


def update_references(module: nn.Module, replacements: _Replacements, classes: _Classes) -> None:
    """Update attributes like ``self.steps = [self.relu, self.extract]`` to the converted code."""
    attributes = vars(module)
    for name, value in attributes.items():
        if value is not get_children(module):
            attributes[name] = _substitute(value, replacements, classes, _MAX_DEPTH)


def _substitute(value: Any, replacements: _Replacements, classes: _Classes, depth: int) -> Any:
    if isinstance(value, nn.Module):
        return replacements.get(value, value)
    if type(value) is MethodType and isinstance(owner := value.__self__, nn.Module):
        name, successor = getattr(value, "__name__", ""), replacements.get(owner, owner)
        function = getattr(classes.get(successor, type(successor)), name, None)
        is_changed = successor is not owner or owner in classes
        if is_changed and function and value.__func__ is getattr(type(owner), name, None):
            return MethodType(function, successor)
    elif type(value) is partial:
        state = value.__reduce__()[2]  # `func` and `args` are read-only, except through this.
        value.__setstate__(_substitute(state, replacements, classes, depth))  # type: ignore[attr-defined]
    elif depth and type(value) in (list, *_DICT_TYPES):
        for key, item in list(enumerate(value) if type(value) is list else value.items()):
            value[key] = _substitute(item, replacements, classes, depth - 1)
    elif depth and type(value) is tuple:
        items = tuple(_substitute(item, replacements, classes, depth - 1) for item in value)
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return items
    return value
