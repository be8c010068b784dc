"""The arguments `types`, `include` and `exclude`: which activations `convert` replaces."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .activations import FUNCTION_NAMES, ModuleClass, is_activation_module
from .model_index import ModelIndex

_MAX_EXAMPLE_COUNT = 5


class Selection:
    """Decides for each activation, and remembers the queries to find what matched nothing.

    Attributes:
        types: the classes to replace, with each class name resolved.
        called_classes: the classes whose functions the model uses. The caller adds them.
    """

    def __init__(self, index: ModelIndex, types: object, include: object, exclude: object) -> None:
        items = _check_items("types", types, "nn.Module classes or their names", nn.Module)
        if not items:
            raise TypeError(f"convert: types must name at least one class, but got {types!r}")
        self._index = index
        self._named_classes = {
            item: self._resolve_class_name(item) for item in items if isinstance(item, str)
        }
        self.types: tuple[ModuleClass, ...] = tuple(
            cls for item in items for cls in self._named_classes.get(item, [item])
        )
        self.called_classes: set[ModuleClass] = set()
        self._include = None if include is None else _check_items("include", include)
        self._exclude = () if exclude is None else _check_items("exclude", exclude)
        self._queried_names: dict[str, bool] = {}  # Whether `types` and `functional` request each.

    def is_selected(self, names: list[str], is_requested: bool) -> bool:
        """Whether the patterns select the site that has ``names``, which are aliases."""
        for name in names:
            self._queried_names[name] = is_requested or self._queried_names.get(name, False)
        is_included = self._include is None or _matches_any(names, self._include)
        return is_included and not _matches_any(names, self._exclude)

    def require_matches(self) -> None:
        """Raise for a class name or a pattern that matched nothing."""
        modules = self._index.paths
        for name, classes in self._named_classes.items():
            if self.called_classes.isdisjoint(classes) and not any(
                isinstance(module, classes) for module in modules
            ):
                present = {*map(type, filter(is_activation_module, modules)), *self.called_classes}
                raise _make_error("types", name, sorted({cls.__name__ for cls in present}))
        requested = [name for name, is_requested in self._queried_names.items() if is_requested]
        # `exclude` also silences the warning about an activation that would remain anyway.
        for argument, patterns, names in [
            ("include", self._include or (), requested),
            ("exclude", self._exclude, list(self._queried_names)),
        ]:
            for pattern in patterns:
                if not _matches_any(names, [pattern]):
                    raise _make_error(argument, pattern, names)

    def _resolve_class_name(self, name: str) -> tuple[ModuleClass, ...]:
        builtin_name = name.removeprefix("torch.").removeprefix("nn.")
        classes = [cls for cls in FUNCTION_NAMES if cls.__name__ == builtin_name]
        classes += [type(module) for module in self._index.paths if type(module).__name__ == name]
        return tuple(dict.fromkeys(classes))


def _check_items(
    argument: str, value: object, expected: str = "glob patterns", base: type | None = None
) -> tuple[Any, ...]:
    """Return one item or a collection as a tuple of strings and subclasses of ``base``."""
    items = tuple(value) if isinstance(value, tuple | list | set) else (value,)
    for item in items:
        if not (
            isinstance(item, str) or (base and isinstance(item, type) and issubclass(item, base))
        ):
            raise TypeError(f"convert: {argument} must be {expected}, but got {value!r}")
    return items


def _matches_any(names: Collection[str], patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _make_error(argument: str, value: str, candidates: list[str]) -> ValueError:
    examples = ", ".join(map(repr, candidates[:_MAX_EXAMPLE_COUNT])) or "none"
    if len(candidates) > _MAX_EXAMPLE_COUNT:
        examples += f" and {len(candidates) - _MAX_EXAMPLE_COUNT} more"
    return ValueError(
        f"convert: {value!r} in {argument} matches no activation. Candidates: {examples}"
    )
