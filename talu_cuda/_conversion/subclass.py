"""Build the subclass whose methods call `TaLU` children instead of activation functions.

An override on the instance would miss some routes: ``torch.fx`` calls the class's ``forward``.
Each base class that has call sites gets a subclass of its own, which precedes it in the method
resolution order, so ``super()`` reaches the converted methods too:

    Child -> Base        becomes        Child' -> Child -> Base' -> Base
"""

import ast
import copyreg
import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from .._fusion.decorators import replace_unwrapped
from .._fusion.source import Method, SourceError, compile_function
from .call_sites import CallSite, ClassAnalysis, ParsedFunction

_ORIGIN = "_talu_origin"  # The class attribute that holds the arguments of `get_converted_class`.
_HELPER = "_talu_call_activation"

_classes: WeakValueDictionary[object, type] = WeakValueDictionary()


def get_converted_class(cls: type, site_names: tuple[str, ...]) -> type:
    """Return the subclass of ``cls`` in which each named call site calls the child of that name.

    Pickles refer to this function, so never move or rename it.
    """
    analysis = ClassAnalysis(cls)
    module_classes = {site.module_class for site in analysis.sites if site.name in site_names}
    sites = [site for site in analysis.sites if site.module_class in module_classes]
    if {site.name for site in sites} != set(site_names):
        raise SourceError(
            f"{cls.__qualname__} was converted with the call sites {list(site_names)}, but its "
            "source is unavailable or has changed since"
        )
    key = (cls, site_names, *analysis.methods)
    converted = _classes.get(key)
    if converted is None:
        namespaces = _compile_methods(cls, analysis, sites)
        metaclass = _get_metaclass(type(cls))
        owners = [base for base in cls.__mro__[1:] if base in namespaces]
        bases = [_make_subclass(metaclass, (owner,), namespaces[owner]) for owner in owners]
        namespace = namespaces[cls] | {_ORIGIN: (cls, site_names)}
        converted = _classes[key] = _make_subclass(metaclass, (cls, *bases), namespace)
    return converted


def _compile_methods(
    cls: type, analysis: ClassAnalysis, sites: list[CallSite]
) -> dict[type, dict[str, Any]]:
    """Return the overriding methods for each class in the method resolution order."""
    for site in sites:
        _rewrite_site(site, analysis.parsed[site.method])
    changed = {site.method for site in sites}
    aliases: dict[str, Method] = {}
    for method, parsed in analysis.parsed.items():
        if called := _rewrite_explicit_base_calls(parsed, analysis.methods):
            aliases |= called
            changed.add(method)

    functions: dict[Method, Any] = {method: method.function for method in analysis.methods}
    namespaces: dict[type, dict[str, Any]] = {cls: {}}
    for method in changed:
        parsed = analysis.parsed[method]
        compiled = compile_function(parsed.tree, parsed.function, {_HELPER: _call_activation})
        functions[method] = replace_unwrapped(method.function, compiled)
        for owner in cls.__mro__:
            for name, value in vars(owner).items():
                if value is method.function:
                    namespaces.setdefault(owner, {})[name] = functions[method]
    namespaces[cls] |= {alias: functions[method] for alias, method in aliases.items()}
    return namespaces


def _rewrite_site(site: CallSite, parsed: ParsedFunction) -> None:
    node, child = site.node, _make_self_attribute(parsed, site.name, site.node)
    node.func, node.args, node.keywords = child, [site.input], []
    if not isinstance(site.inplace, bool):
        node.func, node.args = ast.Name(_HELPER, ast.Load()), [child, site.input, site.inplace]


def _rewrite_explicit_base_calls(
    parsed: ParsedFunction, methods: list[Method]
) -> dict[str, Method]:
    """Turn ``Base.name(self, x)``, which ignores subclasses, into ``self.<alias>(x)``."""
    aliases = {}
    for node in parsed.nodes:
        match node:
            case ast.Call(callee, [ast.Name(parsed.self_name), *arguments]):
                for method in methods:
                    if parsed.resolve(callee) is method.function:
                        alias = f"_talu_{method.owner.__name__}_{method.name}"
                        node.func, node.args = _make_self_attribute(parsed, alias, node), arguments
                        aliases[alias] = method
    return aliases


def _make_self_attribute(parsed: ParsedFunction, name: str, location: ast.AST) -> ast.Attribute:
    attribute = ast.Attribute(ast.Name(str(parsed.self_name), ast.Load()), name, ast.Load())
    return ast.copy_location(attribute, location)


def _call_activation(act: Callable[[Tensor], Tensor], input: Tensor, inplace: bool) -> Tensor:
    """A call site whose ``inplace`` argument is known only at run time."""
    return input.copy_(act(input.clone())) if inplace else act(input)


def _make_subclass(metaclass: type, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    cls = bases[0]
    identity = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    identity["__firstlineno__"] = vars(cls).get("__firstlineno__")  # For inspect.getsource.
    return metaclass(cls.__name__, bases, identity | namespace)


class _ConvertedClass(type):
    """The metaclass of the subclasses. It lets them pickle, whatever their instances do."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        # `type(module)(...)` would lack the TaLU children, so it builds an unconverted module.
        if _ORIGIN in vars(cls):
            return vars(cls)[_ORIGIN][0](*args, **kwargs)
        return super().__call__(*args, **kwargs)


@functools.cache
def _get_metaclass(base: type) -> type:
    if issubclass(base, _ConvertedClass):
        return base
    metaclass = type(_ConvertedClass.__name__, (_ConvertedClass, base), {})
    copyreg.pickle(metaclass, _reduce_class)
    return metaclass


def _reduce_class(cls: Any) -> Any:
    return (get_converted_class, vars(cls)[_ORIGIN]) if _ORIGIN in vars(cls) else cls.__qualname__
