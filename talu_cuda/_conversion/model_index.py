"""A model's module tree, with each module's children in the order in which they run."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from torch import nn

from .._torch_compat import get_children
from .call_sites import ClassAnalysis
from .subclass import get_origin

type Predicate = Callable[[nn.Module], bool]


class Slot(NamedTuple):
    """Where a child is, or will be, registered."""

    parent: nn.Module
    name: str


class ModelIndex:
    """Read-only queries on a model. It is valid until the model changes."""

    def __init__(self, model: nn.Module) -> None:
        self.paths = {module: path for path, module in model.named_modules()}
        self.slots: dict[nn.Module, list[Slot]] = {module: [] for module in self.paths}
        for parent in self.paths:
            for name, child in get_children(parent).items():
                if child is not None:
                    self.slots[child].append(Slot(parent, name))
        self.slots[model] = []  # A child may refer back to the root.
        self._analyze_class = cache(ClassAnalysis)
        self._nearest: dict[tuple[nn.Module, Predicate], dict[str, list[nn.Module]]] = {}

    def describe_module(self, module: nn.Module) -> str:
        """Return a name for messages, such as ``model.layer1.0 (BasicBlock)``."""
        return f"model.{self.paths[module]}".rstrip(".") + f" ({type(module).__name__})"

    def get_names(self, slots: list[Slot], visited: tuple[nn.Module, ...] = ()) -> list[str]:
        """Return every qualified name of ``slots``. The root has no slot, and the name ``""``."""
        if not slots:
            return [""]
        return [
            f"{prefix}.{name}".removeprefix(".")
            for parent, name in slots
            if parent not in visited
            for prefix in self.get_names(self.slots[parent], (*visited, parent))
        ]

    def get_analysis(self, module: nn.Module) -> ClassAnalysis:
        """Return the analysis of ``module``'s class as it was before any conversion."""
        return self._analyze_class(get_origin(type(module))[0])

    def find_nearest(self, slot: Slot, predicate: Predicate) -> list[nn.Module]:
        """Return the nearest module that satisfies ``predicate``, for each use of ``slot``.

        That is the last match before the use, else the parent, else the first match after it.
        Failing those, the search repeats one level up.
        """
        if (slot.parent, predicate) not in self._nearest:
            self._nearest[slot.parent, predicate] = self._match_children(slot.parent, predicate)
        matches = self._nearest[slot.parent, predicate].get(slot.name, [])
        if matches or not self.slots[slot.parent]:
            return matches
        return self.find_nearest(self.slots[slot.parent][0], predicate)

    def _match_children(
        self, parent: nn.Module, predicate: Predicate
    ) -> dict[str, list[nn.Module]]:
        """Return `find_nearest` within ``parent`` for all of its children, in one pass."""
        matches: dict[str, list[nn.Module]] = {}
        nearest = next(filter(predicate, self._walk_modules(parent, 1, set())), None)
        for name, child in self._get_child_order(parent):
            if nearest is not None:
                matches.setdefault(name, []).append(nearest)
            nearest = next(filter(predicate, self._walk_modules(child, -1, {parent})), nearest)
        return matches

    def _walk_modules(
        self, module: nn.Module | None, step: int, visited: set[nn.Module]
    ) -> Iterator[nn.Module]:
        """Yield ``module``, then its descendants, which start from the end if ``step`` is -1."""
        if module is not None and module not in visited:
            visited.add(module)
            yield module
            for _, child in self._get_child_order(module)[::step]:
                yield from self._walk_modules(child, step, visited)

    def _get_child_order(self, parent: nn.Module) -> list[tuple[str, nn.Module | None]]:
        """Return the attribute names with their modules: in source order, else as registered."""
        children = dict(get_children(parent).items())  # TorchScript's registry is no dict.
        used = self.get_analysis(parent).attribute_order
        names = [*used, *(name for name in [*children, *vars(parent)] if name not in used)]
        return [(name, children.get(name)) for name in names]
