"""A model's module tree, with each module's children in the order in which they run."""

from collections.abc import Callable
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
        self._analyses: dict[type, ClassAnalysis] = {}
        self._nearest: dict[tuple[nn.Module, Predicate], dict[str, list[nn.Module]]] = {}

    def describe_module(self, module: nn.Module) -> str:
        """Return a name for messages, such as ``model.layer1.0 (BasicBlock)``."""
        return f"model.{self.paths[module]}".rstrip(".") + f" ({type(module).__name__})"

    def get_names(self, slots: list[Slot], visited: tuple[nn.Module, ...] = ()) -> list[str]:
        """Return every qualified name of ``slots``. The root has no slot, and the name ``""``."""
        return (
            [
                f"{prefix}.{name}".removeprefix(".")
                for parent, name in slots
                if parent not in visited
                for prefix in self.get_names(self.slots[parent], (*visited, parent))
            ]
            if slots
            else [""]
        )

    def get_analysis(self, module: nn.Module) -> ClassAnalysis:
        """Return the analysis of ``module``'s class as it was before any conversion."""
        cls = get_origin(type(module))[0]
        if cls not in self._analyses:
            self._analyses[cls] = ClassAnalysis(cls)
        return self._analyses[cls]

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
        nearest = self._find_first([parent], predicate, 1, set())
        for name, child in self._get_child_order(parent):
            if nearest is not None:
                matches.setdefault(name, []).append(nearest)
            last = self._find_first([child], predicate, -1, {parent})
            nearest = nearest if last is None else last
        return matches

    def _find_first(
        self,
        modules: list[nn.Module | None],
        predicate: Predicate,
        step: int,
        visited: set[nn.Module],
    ) -> nn.Module | None:
        """Search ``modules`` and their descendants, from the end if ``step`` is -1."""
        for module in modules[::step]:
            if module is not None and module not in visited:
                visited.add(module)
                if predicate(module):
                    return module
                children = [child for _, child in self._get_child_order(module)]
                if (match := self._find_first(children, predicate, step, visited)) is not None:
                    return match
        return None

    def _get_child_order(self, parent: nn.Module) -> list[tuple[str, nn.Module | None]]:
        """Return the attribute names with their modules: in source order, else as registered."""
        children = dict(get_children(parent).items())  # TorchScript's registry is no dict.
        used = self.get_analysis(parent).attribute_order
        names = [*used, *(name for name in [*children, *vars(parent)] if name not in used)]
        return [(name, children.get(name)) for name in names]
