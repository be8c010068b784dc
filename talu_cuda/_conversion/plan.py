"""Decide what `convert` replaces and what remains, without changing the model."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, fx, jit, nn
from torch.nn.utils import parametrize

from .._fusion.source import SourceError
from .._torch_compat import get_children, get_offload_hook
from ..modules import TaLU
from .activations import (
    FUNCTION_NAMES,
    GATES,
    ModuleClass,
    get_builtin_class,
    has_patched_forward,
    identify_activation,
    is_activation_module,
)
from .call_sites import CallSite, SkippedUse, find_helper_calls
from .matching import evaluate_call
from .model_index import ModelIndex, Slot
from .references import iterate_callables
from .selection import Selection
from .subclass import get_converted_class, get_origin

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NO_CHILD = "it is in a class attribute, a collection or another object, not a child module"
_CLAMPS = (nn.ReLU, nn.ReLU6)


@dataclass(eq=False)
class Target:
    """One new TaLU.

    Attributes:
        slots: where it is registered.
        activation: the module that it replaces, or a function that computes the replaced call.
        module_class: that module's class, or the one that corresponds to the call.
    """

    slots: list[Slot]
    activation: Callable[[Tensor], Tensor]
    module_class: ModuleClass
    inplace: bool

    @property
    def replaced_module(self) -> nn.Module | None:
        return self.activation if isinstance(self.activation, nn.Module) else None

    @property
    def is_relu(self) -> bool:
        return self.module_class.forward is nn.ReLU.forward


class _Remaining(NamedTuple):
    """One line of the warning."""

    description: str
    advice: str
    is_gate: bool
    may_be_clamp: bool = False


class Plan:
    """The changes to one model. The constructor raises for a change that cannot be made.

    Attributes:
        targets: the TaLUs to create.
        subclasses: the new class of each module whose methods have converted calls.
    """

    def __init__(
        self, index: ModelIndex, selection: Selection, functional: bool, share_alpha: bool
    ) -> None:
        self.targets: list[Target] = []
        self.subclasses: dict[nn.Module, type] = {}
        self._index, self._selection, self._types = index, selection, selection.types
        self._functional, self._share_alpha = functional, share_alpha
        self._get_converted_class = cache(get_converted_class)
        self._remaining: dict[_Remaining, list[str]] = {}  # The name of each occurrence.
        # fuse, accelerate and torch.compile store wrappers of these methods in attributes.
        analyses = set(map(index.get_analysis, index.paths))
        self._method_names = {name for each in analyses for name in each.method_names}
        self._visited: set[nn.Module] = set()
        self._visit_module(next(iter(index.paths)))
        selection.require_matches()
        self._check_offloading()

    def describe_remaining(self) -> list[str]:
        """Return a line for each kind of activation that remains, with its count."""
        return [
            f"{len(names)} x {kind.description}: {kind.advice}"
            + (f". A call may be a clamp: keep it with exclude={names[0]!r}" * kind.may_be_clamp)
            for kind, names in self._remaining.items()
            if not (kind.is_gate and self.targets)
        ]

    def _is_selected(self, slots: list[Slot], is_requested: bool = True) -> bool:
        return self._selection.is_selected(self._index.get_names(slots), is_requested)

    def _visit_module(self, module: nn.Module) -> None:
        if module in self._visited or isinstance(module, TaLU):
            return
        self._visited.add(module)
        if self._matches_types(module):
            self._add_module_targets(module)
            return
        if isinstance(module, jit.ScriptModule):
            self._visit_script_module(module)
        elif isinstance(module, self._types) or get_builtin_class(module):
            self._add_remaining_module(module)
        else:
            self._visit_code(module)
        for child in module.children():
            self._visit_module(child)

    def _matches_types(self, module: nn.Module) -> bool:
        return any(
            isinstance(module, cls) and type(module).forward is cls.forward for cls in self._types
        ) and not has_patched_forward(module)

    def _add_module_targets(self, module: nn.Module) -> None:
        groups: dict[nn.Module | None, list[Slot]] = {}
        for slot in self._index.slots[module]:
            if self._is_selected([slot]):
                groups.setdefault(None if self._share_alpha else slot.parent, []).append(slot)
        if not self._index.slots[module] and self._is_selected([]):
            groups[None] = []  # The model is itself an activation.
        state = next(chain(module.named_parameters(), module.named_buffers()), None)
        if groups and state is not None and not is_activation_module(module):
            raise ValueError(
                f"convert: types matches {self._index.describe_module(module)}, which is not just "
                f"an activation: replacing it would delete {state[0]!r}. Name the class of the "
                "activation inside it"
            )
        inplace = bool(getattr(module, "inplace", False))
        self.targets += [Target(slots, module, type(module), inplace) for slots in groups.values()]

    def _visit_code(self, module: nn.Module) -> None:
        """Plan for the activation functions that ``module`` calls or stores."""
        analysis = self._index.get_analysis(module)
        converted_names = get_origin(type(module))[1]
        sites = [site for site in analysis.sites if site.name not in converted_names]
        requested = [site for site in sites if self._is_requested(site.module_class)]
        for use in analysis.skipped:
            is_error = use.site_name and self._is_requested(use.module_class)
            if is_error and self._is_selected([Slot(module, use.site_name)]):
                raise self._make_error(module, f"in {use.location}, {use.reason}")
        if is_activation_module(module) and not requested:
            self._add_remaining_module(module)  # Its calls are its implementation.
            return
        self._add_call_targets(module, requested)
        for site in sites:
            if not self._is_requested(site.module_class):
                use = SkippedUse(site.module_class, site.method.location, "", site.name)
                self._add_remaining_call(module, use)
        for use in [*analysis.skipped, *self._visit_attributes(module)]:
            self._add_remaining_call(module, use)

    def _add_call_targets(self, module: nn.Module, requested: list[CallSite]) -> None:
        self._selection.called_classes.update(site.module_class for site in requested)
        sites = [site for site in requested if self._is_selected([Slot(module, site.name)])]
        if not sites:
            return
        self._check_new_children(module)
        if has_patched_forward(module):
            raise self._make_error(
                module, "its forward was replaced on the instance. Call convert before fuse"
            )
        if parametrize.is_parametrized(module) or isinstance(module, fx.GraphModule):
            raise self._make_error(
                module, "its class is generated. Call convert before tracing or parametrizing"
            )
        for site in sites:
            if hasattr(module, site.name):
                raise self._make_error(module, f"it already has an attribute {site.name!r}")
            parsed = self._index.get_analysis(module).parsed[site.method]
            call, slots = partial(evaluate_call, site, parsed, module), [Slot(module, site.name)]
            self.targets.append(Target(slots, call, site.module_class, site.inplace is True))
        names = tuple(site.name for site in sites)
        excluded_names = tuple(site.name for site in requested if site.name not in names)
        cls: Any = type(module)
        try:
            self.subclasses[module] = self._get_converted_class(cls, names, excluded_names)
        except (SourceError, TypeError) as error:  # TypeError: the class cannot be a base.
            raise self._make_error(module, str(error)) from error

    def _visit_attributes(self, module: nn.Module) -> Iterator[SkippedUse]:
        """Plan for ``self.activation = F.relu``, and yield the stored functions that remain."""
        analysis, children = self._index.get_analysis(module), get_children(module)
        class_attributes = {
            name: inspect.getattr_static(type(module), name, None)
            for name in analysis.attribute_order
            if name not in children
        }
        for name, value in (class_attributes | vars(module)).items():
            location = f"{type(module).__name__}.{name}"
            value = value.__func__ if isinstance(value, staticmethod) else value
            activation = None if isinstance(value, nn.Module) else identify_activation(value)
            if activation and name in vars(module) and not hasattr(type(module), name):
                cls = activation.module_class
                if name in children and self._matches_types(children[name]):
                    continue  # Copying a TransformerDecoderLayer hides its module behind F.relu.
                slots = [Slot(module, name)]
                self._selection.called_classes.add(cls)
                if name in analysis.non_unary_attributes:
                    yield SkippedUse(cls, location, "it is called with more than the input", name)
                elif not self._is_requested(cls):
                    yield SkippedUse(cls, location, "", name)
                elif self._is_selected(slots):
                    self._check_new_children(module)
                    self.targets.append(Target(slots, value, cls, activation.inplace))
                continue
            for item, is_updated in iterate_callables(value):
                owner = item.__self__ if type(item) is MethodType else item
                is_own = isinstance(owner, nn.Module) and owner in self._index.paths
                if is_own and is_updated:
                    continue
                if activation := identify_activation(item) or identify_activation(owner):
                    yield SkippedUse(activation.module_class, location, _NO_CHILD)
                elif is_own:  # A stored method would keep its calls.
                    uses = find_helper_calls([item], set()) if self._functional else []
                    yield from (SkippedUse(use.module_class, location, _NO_CHILD) for use in uses)
                elif name in vars(module) and is_updated:
                    yield from find_helper_calls([item], self._method_names)
        if isinstance(module, nn.RNN | nn.RNNCell) and module.nonlinearity == "relu":
            yield SkippedUse(nn.ReLU, type(module).__name__, "it is part of a built-in kernel")

    def _visit_script_module(self, module: nn.Module) -> None:
        self._visited.update(module.modules())
        code = "".join(getattr(inner, "code", "") for inner in module.modules())
        for cls, name in FUNCTION_NAMES.items():
            if f".{name}(" in code or f".{name}_(" in code:
                advice = "convert the model before scripting"
                self._selection.called_classes.add(cls)
                kind = _Remaining(f"{name}() in TorchScript", advice, cls in GATES)
                self._add_remaining([Slot(module, name)], kind)

    def _is_requested(self, module_class: ModuleClass) -> bool:
        return self._functional and module_class in self._types

    def _add_remaining_module(self, module: nn.Module) -> None:
        name, builtin_class = type(module).__name__, get_builtin_class(module)
        if has_patched_forward(module):
            advice = "its forward was replaced on the instance"
        elif isinstance(module, self._types):
            advice = f"a subclass with its own forward; add {name} to types"
        else:
            advice = f"add {'nn.' if type(module) is builtin_class else ''}{name} to types"
        is_gate = builtin_class in GATES and not isinstance(module, self._types)
        self._add_remaining(self._index.slots[module], _Remaining(name, advice, is_gate))

    def _add_remaining_call(self, module: nn.Module, use: SkippedUse) -> None:
        cls, function_name = use.module_class, FUNCTION_NAMES[use.module_class]
        self._selection.called_classes.add(cls)
        steps = [] if cls in self._types else [f"add nn.{cls.__name__} to types"]
        steps += [] if self._functional else ["pass functional=True"]
        kind = _Remaining(
            f"{function_name}() in {use.location}",
            f"use a child module instead ({use.reason})" if use.reason else " and ".join(steps),
            is_gate=cls in GATES and cls not in self._types,
            # A function that is stored in an attribute is a configured activation.
            may_be_clamp=cls in _CLAMPS and not use.reason and use.site_name not in vars(module),
        )
        self._add_remaining([Slot(module, use.site_name or function_name)], kind)

    def _add_remaining(self, slots: list[Slot], kind: _Remaining) -> None:
        if self._is_selected(slots, is_requested=False):
            self._remaining.setdefault(kind, []).append(self._index.get_names(slots)[0])

    def _check_new_children(self, module: nn.Module) -> None:
        """Raise if a new child of ``module`` would run as one of its layers."""
        if isinstance(module, _CONTAINERS):
            raise self._make_error(module, "it is a container, so a new child would be a layer")
        ancestor = module
        path: tuple[str, ...] = ()
        while path not in self._index.get_analysis(ancestor).iterated_paths:
            if not self._index.slots[ancestor] or len(path) > self._index.paths[module].count("."):
                return
            ancestor, name = self._index.slots[ancestor][0]
            path = (name, *path)
        raise self._make_error(
            module,
            f"{type(ancestor).__name__} iterates its children, so a new one would be a layer",
        )

    def _check_offloading(self) -> None:
        parents = {slot.parent for target in self.targets for slot in target.slots}
        for module in self._index.paths:
            hook = get_offload_hook(module)
            if hook and hook.place_submodules and not parents.isdisjoint(module.modules()):
                raise ValueError(
                    f"convert: accelerate loads all of {self._index.describe_module(module)} from "
                    "an offloaded checkpoint, which has no alpha. Call convert before offloading"
                )

    def _make_error(self, module: nn.Module, cause: str) -> ValueError:
        description = self._index.describe_module(module)
        return ValueError(f"convert: functional=True cannot convert {description}: {cause}")
