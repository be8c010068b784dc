"""Find the calls of activation functions in the source of a module class."""

import ast
import dis
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._fusion.source import Method, SourceError, find_methods, mangle_name, parse_function
from .activations import (
    ACTIVATIONS_BY_NAME,
    FUNCTION_NAMES,
    Activation,
    ModuleClass,
    identify_activation,
)

_CHILD_ITERATORS = frozenset({"children", "named_children", "_modules"})
_CANDIDATE_NAMES = frozenset({*ACTIVATIONS_BY_NAME, *(cls.__name__ for cls in FUNCTION_NAMES)})

type Arguments = dict[str, ast.expr]  # By parameter name. "*" stands for any that are unpacked.


class CallSite(NamedTuple):
    """A call that can become ``self.<name>(input)``."""

    name: str  # A state_dict key, so it depends neither on line numbers nor on `types`.
    module_class: ModuleClass
    method: Method
    node: ast.Call
    arguments: Arguments
    inplace: bool | ast.expr

    @property
    def input(self) -> ast.expr:
        return self.arguments["input"]


class SkippedUse(NamedTuple):
    """A use of an activation function that cannot become a `CallSite`."""

    module_class: ModuleClass
    location: str
    reason: str
    # The name that its TaLU would have. For a call, `functional=True` then raises.
    site_name: str = ""


class ParsedFunction:
    """A function's syntax tree, and the values of the names that it reads but does not assign."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function: Any = inspect.unwrap(function)
        self.tree = parse_function(self.function)
        self.nodes = list(_walk_in_evaluation_order(self.tree))
        code = self.function.__code__
        self.positional_names = code.co_varnames[: code.co_argcount]
        self.self_name = next(iter(self.positional_names), None)
        self.assignment_counts: Counter[str] = Counter()
        self._imports: dict[str, Any] = {}
        for node in self.nodes:
            match node:
                case ast.Name(name, ast.Store()) | ast.arg(name):
                    self.assignment_counts[name] += 1
                case ast.Import(aliases):
                    for alias in aliases:
                        path = alias.name if alias.asname else alias.name.partition(".")[0]
                        self._imports[alias.asname or path] = sys.modules.get(path)
                case ast.ImportFrom(str(path), aliases, 0):
                    for alias in aliases:
                        value = _get_member(sys.modules.get(path), alias.name)
                        self._imports[alias.asname or alias.name] = value

    def resolve(self, node: ast.AST) -> Any:
        """Return the value of a dotted name such as ``nn.functional.relu``, or None."""
        match node:
            case ast.Name(name) if name in self._imports:
                return self._imports[name]
            case ast.Name(name) if name not in self.assignment_counts:
                return _get_nonlocal(self.function, name)
            case ast.Attribute(value, name):
                return _get_member(self.resolve(value), name)
        return None

    def get_attribute_path(self, node: ast.AST) -> tuple[str, ...] | None:
        """Return ``("a", "b")`` for ``self.a.b`` or ``super().a.b``, and None for other nodes."""
        match node:
            case ast.Name(self.self_name) | ast.Call(ast.Name("super")):
                return ()
            case ast.Attribute(value, name):
                path = self.get_attribute_path(value)
                return None if path is None else (*path, mangle_name(name, self.function))
        return None

    def identify_call(self, node: ast.AST) -> tuple[Activation, Arguments] | None:
        """Return the activation that ``node`` calls, and the arguments of the call."""
        match node:
            case ast.Call(callee) if activation := identify_activation(self.resolve(callee)):
                return activation, _name_arguments(node, self.resolve(callee))
            case ast.Call(ast.Call(constructor) as construction):  # nn.ReLU()(x)
                if type(cls := self.resolve(constructor)) is type and cls in FUNCTION_NAMES:
                    arguments = _name_arguments(node, None) | _name_arguments(construction, cls)
                    return Activation(cls, inplace=False), arguments
            case ast.Call(ast.Attribute(receiver, name), [], []) if name in ACTIVATIONS_BY_NAME:
                if hasattr(Tensor, name) and getattr(receiver, "id", None) != "self":
                    return ACTIVATIONS_BY_NAME[name], {"input": receiver}
        return None


class ClassAnalysis:
    """What the ``forward`` of a class, and the methods that it calls on ``self``, do.

    Attributes:
        sites: the calls that can be converted.
        skipped: every other use of an activation function by the class.
        attribute_order: the attributes of ``self`` and the call sites, in evaluation order.
        iterated_paths: the modules, as paths from ``self``, whose children the methods iterate.
        non_unary_attributes: the attributes that are called with more than one argument.
    """

    def __init__(self, cls: type) -> None:
        self.sites: list[CallSite] = []
        self.skipped: list[SkippedUse] = []
        self.iterated_paths: set[tuple[str, ...]] = set()
        self.non_unary_attributes: set[str] = set()
        self.parsed: dict[Method, ParsedFunction] = {}
        self._site_counts: Counter[str] = Counter()
        self._references: dict[Method, list[str]] = {}

        methods = [*find_methods(cls), *find_methods(cls, "__call__")]
        # A function that the class binds to several names is analyzed once.
        self.methods = list({m.function: m for m in reversed(methods)}.values())[::-1]
        for method in self.methods:
            self._analyze_method(method)
        self.attribute_order: list[str] = []
        while self._references:
            self._append_references(next(iter(self._references)))

        reached = [inspect.unwrap(method.function) for method in self.methods]
        helpers = [helper for function in reached for helper in _find_helpers(function)]
        self.method_names = set(map(_get_full_name, reached))
        self.skipped += find_helper_calls(helpers, self.method_names)
        reason = "forward does not call it as a method of self"
        for function in get_class_functions(cls):
            if function not in reached:
                self.skipped += _list_calls(function, reason)

    def _analyze_method(self, method: Method) -> None:
        try:
            parsed = self.parsed[method] = ParsedFunction(method.function)
        except SourceError as error:
            for cls in _scan_bytecode(inspect.unwrap(method.function)):
                name = self._allocate_site_name(method, cls)
                self.skipped.append(SkippedUse(cls, method.location, str(error), name))
            return
        references = self._references[method] = []
        # The nodes whose values are called, compared or indexed, not passed on.
        consumed: set[ast.AST] = set()
        for node in parsed.nodes:
            match node:
                case ast.Call(target) | ast.Subscript(target):
                    consumed.add(target)
                case ast.Compare():
                    consumed.update(ast.walk(node))
        for node in parsed.nodes:
            if isinstance(node, ast.Call):
                if call := parsed.identify_call(node):
                    self._add_site(method, node, *call)
                elif (path := parsed.get_attribute_path(node.func)) and (
                    len(node.args) != 1 or node.keywords
                ):
                    self.non_unary_attributes.add(".".join(path))
            elif path := parsed.get_attribute_path(node):
                if len(path) == 1:
                    references.append(path[0])
                if path[-1] in _CHILD_ITERATORS and (
                    path[-1] != "_modules" or node not in consumed
                ):
                    self.iterated_paths.add(path[:-1])
            elif node not in consumed and (activation := identify_activation(parsed.resolve(node))):
                reason = "the function is assigned or passed on, not called"
                self.skipped.append(SkippedUse(activation.module_class, method.location, reason))

    def _add_site(
        self, method: Method, node: ast.Call, activation: Activation, arguments: Arguments
    ) -> None:
        parsed, cls = self.parsed[method], activation.module_class
        name = self._allocate_site_name(method, cls)
        if "input" not in arguments or arguments.keys() & {"out", "*"}:
            reason = f"the call on line {node.lineno} has *args, **kwargs, out= or no input"
        elif parsed.assignment_counts[parsed.self_name or ""] != 1:
            reason = "the method has no parameter for self, or assigns that name again"
        else:
            flag = arguments.get("inplace", ast.Constant(activation.inplace))
            inplace = bool(flag.value) if isinstance(flag, ast.Constant) else flag
            self.sites.append(CallSite(name, cls, method, node, arguments, inplace))
            self._references[method].append(name)
            return
        self.skipped.append(SkippedUse(cls, method.location, reason, name))

    def _allocate_site_name(self, method: Method, cls: ModuleClass) -> str:
        prefix = f"{method.name.strip('_')}_{FUNCTION_NAMES[cls]}"
        self._site_counts[prefix] += 1
        return f"{prefix}_{self._site_counts[prefix] - 1}"

    def _append_references(self, method: Method) -> None:
        for name in self._references.pop(method):
            if callee := next((each for each in self._references if each.name == name), None):
                self._append_references(callee)
            else:
                self.attribute_order.append(name)


def find_helper_calls(values: Iterable[Any], excluded_names: set[str]) -> list[SkippedUse]:
    """List the activation calls in the functions among ``values``, and in those that they use."""
    visited, skipped = set(), []
    pending = [function for value in values if (function := _get_user_function(value))]
    for function in pending:
        if function not in visited and _get_full_name(function) not in excluded_names:
            visited.add(function)
            skipped += _list_calls(function, "it is not a method, so it has no module for alpha")
            pending += _find_helpers(function)
    return skipped


def _name_arguments(call: ast.Call, callee: Any) -> Arguments:
    # Only the classes and the Python functions have an `inplace` parameter.
    has_signature = isinstance(callee, FunctionType | type)
    names = inspect.signature(callee).parameters if has_signature else ["input"]
    arguments = dict(zip(names, call.args, strict=False))
    for argument in call.args:
        if isinstance(argument, ast.Starred):
            arguments["*"] = argument
    return arguments | {keyword.arg or "*": keyword.value for keyword in call.keywords}


def _get_full_name(function: FunctionType) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def _list_calls(function: FunctionType, reason: str) -> list[SkippedUse]:
    names = get_code_names(function.__code__)
    if _CANDIDATE_NAMES.isdisjoint(names) and not any(
        identify_activation(_get_nonlocal(function, name)) for name in names
    ):
        return []  # Most functions, and far cheaper than parsing them.
    try:
        parsed = ParsedFunction(function)
    except SourceError:
        classes = list(_scan_bytecode(function))
    else:
        calls = filter(None, map(parsed.identify_call, parsed.nodes))
        classes = [activation.module_class for activation, _ in calls]
    return [SkippedUse(cls, function.__qualname__, reason) for cls in classes]


def _scan_bytecode(function: FunctionType) -> Iterator[ModuleClass]:
    """Yield the activation functions that a function without source loads."""
    for (_, receiver), (value, instruction) in pairwise(_iterate_loads(function)):
        activation = identify_activation(value)
        # One instruction may load two variables. `self.relu` is a child, not `Tensor.relu`.
        loaded = receiver.argval if type(receiver.argval) is tuple else (receiver.argval,)
        if not activation and instruction.opname == "LOAD_ATTR" and loaded[-1:] != ("self",):
            activation = ACTIVATIONS_BY_NAME.get(instruction.argval)
        if activation:
            yield activation.module_class


def _iterate_loads(function: FunctionType) -> Iterator[tuple[Any, dis.Instruction]]:
    """Yield each instruction, after the nonlocal or its member that it loads, or else None."""
    value = None
    for code in _walk_code(function.__code__):
        for instruction in dis.get_instructions(code):
            match instruction.opname:
                case "EXTENDED_ARG":
                    continue
                case "LOAD_GLOBAL" | "LOAD_DEREF":
                    value = _get_nonlocal(function, instruction.argval)
                case "LOAD_ATTR":
                    value = _get_member(value, instruction.argval)
                case _:
                    value = None
            yield value, instruction


def get_class_functions(cls: type) -> list[FunctionType]:
    """Return the methods, static methods, class methods and property getters of ``cls``."""
    bases = [base for base in reversed(cls.__mro__) if base not in nn.Module.__mro__]
    members = {name: value for base in bases for name, value in vars(base).items()}
    values = (value for name, value in members.items() if not name.endswith("__"))
    return list(dict.fromkeys(filter(None, map(_get_user_function, values))))


def _find_helpers(function: FunctionType) -> list[FunctionType]:
    """Return the functions that ``function`` names, directly or as ``package.name``."""
    helpers = (_get_user_function(value) for value, _ in _iterate_loads(function))
    return list(filter(None, helpers))


def _get_user_function(value: Any) -> FunctionType | None:
    """Return the Python function in ``value``, unless it belongs to torch or to this package."""
    if isinstance(value, partial):
        value = value.func
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, MethodType | staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, FunctionType) and isinstance(value := inspect.unwrap(value), FunctionType):
        package = str(value.__module__).partition(".")[0]
        if package not in ("torch", "talu_cuda") and package not in sys.stdlib_module_names:
            return value
    return None


def _get_nonlocal(function: FunctionType, name: str) -> Any:
    code = function.__code__
    if name in code.co_freevars and function.__closure__:
        cell = function.__closure__[code.co_freevars.index(name)]
        return None if cell == CellType() else cell.cell_contents
    return _resolve_lazy_import(function.__globals__.get(name))


def _get_member(owner: Any, name: str) -> Any:
    # No getattr: it could run a property or import a package.
    if isinstance(owner, ModuleType):
        return _resolve_lazy_import(vars(owner).get(name))
    return inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None


def _resolve_lazy_import(value: Any) -> Any:
    is_lazy = type(value).__name__ == "lazy_import" and "'torch" in repr(value)
    return value.resolve() if is_lazy else value


def get_code_names(code: CodeType) -> list[str]:
    """Return the global, free and attribute names that ``code`` and its nested functions use."""
    names = (name for each in _walk_code(code) for name in each.co_names)
    return list(dict.fromkeys([*code.co_freevars, *names]))


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _walk_in_evaluation_order(node: ast.AST) -> Iterator[ast.AST]:
    """Yield each node after its operands, and a callee after its arguments, when it runs."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and node.args:
        children = [*children[1:], node.func]
    for child in children:
        yield from _walk_in_evaluation_order(child)
    yield node
