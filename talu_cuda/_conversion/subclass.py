"""Build the subclass whose methods call `TaLU` children instead of activation functions.

An override on the instance would miss some routes: ``torch.fx`` calls the class's ``forward``.
Each base class that has call sites gets a subclass of its own, which precedes it in the method
resolution order, so ``super()`` reaches the converted methods too:

    Child -> Base        becomes        Child' -> Child -> Base' -> Base
"""

import ast
import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from .._fusion.decorators import replace_unwrapped
from .._fusion.source import Method, SourceError, compile_function
from .call_sites import CallSite, ClassAnalysis, ParsedFunction
from .metaclass import REDUCE_VALUE, make_subclass
from .references import update_references
from .reload_guard import GUARD, ReloadGuard, get_codes

_HELPER = "_talu_call_activation"

_classes: WeakValueDictionary[object, type] = WeakValueDictionary()


def get_converted_class(
    cls: type, site_names: tuple[str, ...], excluded_names: tuple[str, ...] = ()
) -> type:
    """Return the subclass of ``cls`` in which each of ``site_names`` calls the child of that name.

    If ``cls`` is such a subclass, its sites stay converted. Pickles refer to this function, so
    never move or rename it.

    Args:
        excluded_names: the other calls of the same functions. Names are positional, so it takes
            all of them to verify that the source still has the same sites.
    """
    cls, old_site_names, old_excluded_names = get_origin(cls)
    site_names = (*old_site_names, *site_names)
    excluded_names = tuple(sorted({*old_excluded_names, *excluded_names}.difference(site_names)))
    analysis, names = ClassAnalysis(cls), {*site_names, *excluded_names}
    module_classes = {site.module_class for site in analysis.sites if site.name in names}
    if {site.name for site in analysis.sites if site.module_class in module_classes} != names:
        raise SourceError(
            f"{cls.__qualname__} was converted with the call sites {list(site_names)}, but its "
            "source is unavailable or has changed since. Convert a new instance"
        )
    # The guards compare code objects by identity, and keep them alive.
    code_ids = [id(code) for each in analysis.methods for code in get_codes(each.function)]
    key = (cls, site_names, excluded_names, *analysis.methods, *code_ids)
    converted = _classes.get(key)
    if converted is None:
        sites = [site for site in analysis.sites if site.name in site_names]
        namespaces = _compile_methods(cls, analysis, sites)
        for owner, namespace in namespaces.items():
            arguments = (cls, site_names, excluded_names) if owner is cls else (owner, (), ())
            namespace[REDUCE_VALUE] = (get_converted_class, arguments)
        owners = [base for base in cls.__mro__[1:] if base in namespaces]
        bases = [make_subclass(type(cls), (owner,), namespaces[owner]) for owner in owners]
        converted = _classes[key] = make_subclass(type(cls), (cls, *bases), namespaces[cls])
    return converted


def get_origin(cls: type) -> tuple[type, tuple[str, ...], tuple[str, ...]]:
    """Return the arguments for which `get_converted_class` returns ``cls``, or ``cls`` itself."""
    return vars(cls)[REDUCE_VALUE][1] if REDUCE_VALUE in vars(cls) else (cls, (), ())


def _compile_methods(
    cls: type, analysis: ClassAnalysis, sites: list[CallSite]
) -> dict[type, dict[str, Any]]:
    """Return the overriding methods for each class in the method resolution order."""
    for site in sites:
        _rewrite_site(site, analysis.parsed[site.method])
    aliases = {method: _make_alias(cls, method) for method in analysis.methods}
    changed = {site.method for site in sites}
    for method, parsed in analysis.parsed.items():
        if parsed.self_name and _rewrite_base_references(parsed, aliases):
            changed.add(method)

    namespaces: dict[type, dict[str, Any]] = {cls: {aliases[m]: m.function for m in aliases}}
    for method in changed:
        parsed, alias = analysis.parsed[method], aliases[method]
        guard = ReloadGuard(method.function, partial(_reload_method, alias))
        guard.insert_into(parsed)
        constants = {_HELPER: _call_activation, GUARD: guard}
        compiled = compile_function(parsed.tree, parsed.function, constants)
        function = namespaces[cls][alias] = replace_unwrapped(method.function, compiled)
        for owner in cls.__mro__:
            for name, value in vars(owner).items():
                if value is method.function:
                    namespaces.setdefault(owner, {})[name] = function
    return namespaces


def _make_alias(cls: type, method: Method) -> str:
    """Return the attribute of the converted ``cls`` that holds ``method``, even if overridden."""
    name = method.owner.__name__
    index = [base for base in cls.__mro__ if base.__name__ == name].index(method.owner)
    return f"_talu_{name}_{index}_{method.name}"


def _reload_method(alias: str, module: nn.Module) -> Callable[..., Any]:
    """Convert the edited class of ``module``, and return the method that has ``alias``."""
    old = next(cls for cls in type(module).__mro__ if REDUCE_VALUE in vars(cls))
    cls, *names = get_origin(old)
    # A full reload defines a new class, and moves only the direct instances of `cls` to it.
    latest: Any = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        latest = getattr(latest, name, None)
    converted = get_converted_class(latest if isinstance(latest, type) else cls, *names)
    if type(module) is old:
        update_references(module, {}, {module: converted})
        module.__class__ = converted
    return vars(converted)[alias]


def _rewrite_site(site: CallSite, parsed: ParsedFunction) -> None:
    node, child = site.node, _make_self_attribute(parsed, site.name, site.node)
    node.func, node.args, node.keywords = child, [site.input], []
    if not isinstance(site.inplace, bool):
        node.func, node.args = ast.Name(_HELPER, ast.Load()), [child, site.input, site.inplace]


def _rewrite_base_references(parsed: ParsedFunction, aliases: dict[Method, str]) -> bool:
    """Point each ``Base.name``, which ignores subclasses, to its alias. Return whether any did."""
    aliases_by_id = {id(method.function): alias for method, alias in aliases.items()}
    calls: dict[ast.AST, ast.Call] = {n.func: n for n in parsed.nodes if isinstance(n, ast.Call)}
    # A method that is compared, or passed on with another receiver, stays the original.
    kept = {
        part for n in parsed.nodes if isinstance(n, ast.Compare) for part in ast.iter_child_nodes(n)
    }
    kept |= {
        argument
        for call in calls.values()
        for argument, receiver in pairwise(call.args)
        if not (isinstance(receiver, ast.Name) and receiver.id == parsed.self_name)
    }
    is_changed = False
    for node in parsed.nodes:
        if (alias := aliases_by_id.get(id(parsed.resolve(node)))) is None:
            continue
        match calls.get(node):
            case ast.Call(_, [ast.Name(parsed.self_name), *arguments]) as call:
                call.func, call.args = _make_self_attribute(parsed, alias, call), arguments
                is_changed = True
            case None if isinstance(node, ast.Attribute) and node not in kept:
                # As in checkpoint(Base.name, self, x).
                node.value, node.attr = _make_self_attribute(parsed, "__class__", node), alias
                is_changed = True
    return is_changed


def _make_self_attribute(parsed: ParsedFunction, name: str, location: ast.AST) -> ast.Attribute:
    attribute = ast.Attribute(ast.Name(str(parsed.self_name), ast.Load()), name, ast.Load())
    return ast.copy_location(attribute, location)


def _call_activation(act: Callable[[Tensor], Tensor], input: Tensor, inplace: bool) -> Tensor:
    """A call site whose ``inplace`` argument is known only at run time."""
    return input.copy_(act(input.clone())) if inplace else act(input)
