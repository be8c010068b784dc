"""Copy the decorators of a function around another function, without running them again."""

import dis
import functools
import gc
import itertools
import logging
import weakref
from collections.abc import Iterable
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

from .source import SourceError, copy_function

# Each of these reaches most of the process, and is no part of a decorator.
_OPAQUE_TYPES = (type, ModuleType, FrameType, logging.Logger)


def replace_unwrapped(function: Any, replacement: FunctionType) -> FunctionType:
    """Return ``function`` with ``replacement`` for every reference to ``inspect.unwrap(function)``.

    Raises SourceError if a reference is held by an object that is not safe to copy.
    """
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        return replacement
    copies = {id(wrapped): replace_unwrapped(wrapped, replacement)}
    holder_ids = _find_holders(function, wrapped)
    error_prefix = f"the decorator of {getattr(wrapped, '__qualname__', wrapped)}"
    if not any(id(each) in holder_ids for each in _get_captures(function)):
        raise SourceError(f"{error_prefix} does not hold it in a closure")

    def substitute(value: Any) -> Any:
        if id(value) in copies or id(value) not in holder_ids:
            return copies.get(id(value), value)
        if type(value) is tuple:
            return tuple(map(substitute, value))
        if type(value) is functools.partial:
            keywords = substitute_values(value.keywords)
            return functools.partial(substitute(value.func), *substitute(value.args), **keywords)
        if type(value) is CellType:
            return CellType(substitute(value.cell_contents))
        if type(value) is not FunctionType:
            raise SourceError(f"{error_prefix} holds it in a {type(value).__name__}")
        if any(id(each) in holder_ids for each in _get_globals(value)):
            raise SourceError(f"{error_prefix} reaches it through a global variable")
        # The cells are filled last, since a function may refer to itself.
        old_cells = value.__closure__ or ()
        cells = tuple(CellType() if id(cell) in holder_ids else cell for cell in old_cells)
        copy = copies[id(value)] = copy_function(value, value.__code__, cells)
        copy.__defaults__ = substitute(value.__defaults__)
        copy.__kwdefaults__ = substitute_values(value.__kwdefaults__ or {}) or None
        copy.__dict__ = substitute_values(vars(value))
        for old_cell, cell in zip(old_cells, cells, strict=True):
            if cell is not old_cell:
                cell.cell_contents = substitute(old_cell.cell_contents)
        return copy

    def substitute_values(mapping: dict[str, Any]) -> dict[str, Any]:
        return {name: substitute(value) for name, value in mapping.items()}

    return substitute(function)


def _find_holders(wrapper: Any, wrapped: Any) -> set[int]:
    """Return the ids of ``wrapped`` and of the objects through which ``wrapper`` reaches it."""
    referrer_ids: dict[int, list[int]] = {id(wrapper): [], id(wrapped): []}
    visited = [wrapper]
    for value in visited:
        referents: Iterable[Any]
        if isinstance(value, FunctionType):
            referents = [*_get_captures(value), *vars(value).values()]
            if value.__globals__ is getattr(wrapper, "__globals__", None):
                referents += _get_globals(value)
        elif type(value) is weakref.ref:
            referents = [wrapped] if value() is wrapped else []
        else:
            referents = () if issubclass(type(value), _OPAQUE_TYPES) else gc.get_referents(value)
        for referent in referents:
            if id(referent) not in referrer_ids:
                visited.append(referent)
            referrer_ids.setdefault(id(referent), []).append(id(value))
    holder_ids, pending_ids = set(), [id(wrapped)]
    for each in pending_ids:
        if each not in holder_ids:
            holder_ids.add(each)
            pending_ids += referrer_ids[each]
    return holder_ids


def _get_captures(function: Any) -> list[Any]:
    """Return the closure cells and the default values that ``function`` may call."""
    if not isinstance(function, FunctionType):
        return []
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    # `wrapper.call_count += 1` must go on updating the original wrapper.
    instructions = (each for each in dis.get_instructions(function) if each.opname != "COPY")
    used_names = {
        load.argval
        for load, user in itertools.pairwise(instructions)
        if load.opname == "LOAD_DEREF"
        and (not user.opname.endswith("_ATTR") or user.argval == "__wrapped__")
    }
    return [
        *(cell for name, cell in cells.items() if name in used_names or not _holds(cell, function)),
        function.__defaults__,
        *(function.__kwdefaults__ or {}).values(),
    ]


def _holds(cell: CellType, value: Any) -> bool:
    return any(each is value for each in gc.get_referents(cell))


def _get_globals(function: FunctionType) -> list[Any]:
    return [function.__globals__.get(name) for name in function.__code__.co_names]
