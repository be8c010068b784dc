"""From a function to its syntax tree and back.

The trees keep the line and column numbers of the user's file, so tracebacks through a transformed
function show the user's lines.
"""

import __future__

import ast
import contextlib
import copy
import dis
import functools
import inspect
import itertools
import linecache
import warnings
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

# The trees of the functions that `compile_function` made, which no file holds.
_compiled_trees: WeakKeyDictionary[FunctionType, ast.FunctionDef] = WeakKeyDictionary()

# Whether the compiler emits these depends on the imports of the enclosing module.
_IGNORED_OPCODES = frozenset({"PUSH_NULL", "NOP", "EXTENDED_ARG"})


class SourceError(Exception):
    """A function cannot be parsed or replaced. The message names the function and the cause."""


class Method(NamedTuple):
    """``vars(owner)[name]``, which is ``function``, decorators included."""

    owner: type
    name: str
    function: FunctionType

    @property
    def location(self) -> str:
        return f"{self.owner.__name__}.{self.name}"


def parse_function(function: Any) -> ast.FunctionDef:
    """Return a new syntax tree that is verified to compile to ``function``'s bytecode.

    The tree has no decorators. For a decorated function, pass ``inspect.unwrap(function)`` and
    restore the decorators with `decorators.replace_unwrapped`.
    """
    if not isinstance(function, FunctionType):
        raise SourceError(f"{function!r} is not a Python function")
    if function in _compiled_trees:
        return copy.deepcopy(_compiled_trees[function])
    code = function.__code__
    if code.co_name == "<lambda>" or code.co_flags & inspect.CO_COROUTINE:
        raise SourceError(f"{code.co_qualname} is a lambda or a coroutine")
    filename = code.co_filename
    if filename == "<dynamic-code>":  # cloudpickle's replacement for the path.
        filename = function.__globals__.get("__file__", filename)
    linecache.checkcache(filename)
    try:
        lines = linecache.getlines(filename) or inspect.findsource(function)[0]
    except OSError:
        raise SourceError(f"the source of {code.co_qualname} is not available") from None
    # IPython's autoreload compiles an edited function from `ast.unparse`, which changes the line
    # breaks, and leaves the line numbers of the other functions stale.
    expected = _normalize_code(code)
    other_indices = (index for index, line in enumerate(lines) if f"def {code.co_name}" in line)
    for index in itertools.chain([code.co_firstlineno - 1], other_indices):
        with contextlib.suppress(Exception):  # An edited file may hold anything at that line.
            tree = _parse_definition(lines, index)
            if _normalize_code(_compile_code(tree, code)) == expected:
                return tree
            unparsed = _parse_definition(ast.unparse(tree).splitlines(keepends=True), 0)
            if _normalize_code(_compile_code(unparsed, code)) == expected:
                return tree
    raise SourceError(
        f"the source of {code.co_qualname} does not match its bytecode: {filename} "
        "was edited after the import, or an import hook transformed it"
    )


def compile_function(
    tree: ast.FunctionDef, original: FunctionType, constants: Mapping[str, object] | None = None
) -> FunctionType:
    """Compile ``tree`` with the globals, closure, defaults and metadata of ``original``.

    ``constants`` are further names that ``tree`` may read. Private names and ``super()`` refer to
    the class that defined ``original``. `parse_function` accepts the result.
    """
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in (constants or {}).items()}
    code = _compile_code(ast.fix_missing_locations(tree), original.__code__, *cells)
    function = copy_function(original, code, tuple(cells[name] for name in code.co_freevars))
    _compiled_trees[function] = tree
    return function


def find_methods(cls: type, entry: str = "forward") -> list[Method]:
    """List the method ``entry`` and the instance methods that it reaches, directly or not.

    It follows ``self.name``, ``super().name`` and ``Base.name``, whether called or passed on. The
    methods of ``nn.Module`` itself are omitted. A method without source is listed, not followed.
    """
    methods = list(_resolve_method(cls.__mro__, entry))
    for method in methods:
        function = inspect.unwrap(method.function)
        try:
            tree = parse_function(function)
        except SourceError:
            continue
        base_names = [base.__name__ for base in cls.__mro__]
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(ast.Name(name)) if (name,) == function.__code__.co_varnames[:1]:
                    start = 0
                case ast.Attribute(ast.Name(name) | ast.Attribute(attr=name)) if name in base_names:
                    start = base_names.index(name)
                case ast.Attribute(ast.Call(ast.Name("super"))):
                    start = cls.__mro__.index(method.owner) + 1
                case _:
                    continue
            found = _resolve_method(cls.__mro__[start:], mangle_name(node.attr, function))
            methods += [each for each in found if each not in methods]
    return methods


def mangle_name(name: str, function: FunctionType) -> str:
    """Return the attribute that ``name`` denotes in ``function``: ``__x`` is ``_Class__x``."""
    class_name = _get_class_name(function.__code__).lstrip("_")
    is_private = name.startswith("__") and not name.endswith("__")
    return f"_{class_name}{name}" if is_private and class_name else name


def _resolve_method(classes: tuple[type, ...], name: str) -> Iterator[Method]:
    owner = next((cls for cls in classes if name in vars(cls)), nn.Module)
    if owner is not nn.Module and isinstance(vars(owner)[name], FunctionType):
        yield Method(owner, name, vars(owner)[name])


def _get_class_name(code: CodeType) -> str:
    """Return the name of the innermost class around ``code``, or an empty string."""
    scopes = code.co_qualname.replace(".<locals>", "()").split(".")[:-1]
    return next((scope for scope in reversed(scopes) if not scope.endswith("()")), "")


def _parse_definition(lines: list[str], index: int) -> ast.FunctionDef:
    source = "".join(inspect.getblock(lines[index:]))
    # Dedenting would change the column numbers and the contents of multiline strings.
    header = "\n" * (index - 1) + "if True:\n" if source[0].isspace() else "\n" * index
    with warnings.catch_warnings(action="ignore"):  # The import has issued any SyntaxWarning.
        nodes = ast.walk(ast.parse(header + source))
    tree = next(node for node in nodes if isinstance(node, ast.FunctionDef))
    tree.decorator_list, tree.type_params = [], []
    return tree


def _compile_code(tree: ast.FunctionDef, original: CodeType, *free_names: str) -> CodeType:
    # The enclosing function supplies the free variables, and the class the name mangling. That
    # ignores the leading underscores, which keep the class from shadowing the user's.
    class_name = f"___{_get_class_name(original)}"
    parameters = ", ".join(free_names or original.co_freevars)
    module: Any = ast.parse(f"def scope({parameters}):\n class {class_name}: pass")
    module.body[0].body[0].body = [tree]
    flags = original.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
    for name in ("scope", class_name, tree.name):
        code = next(each for each in code.co_consts if getattr(each, "co_name", None) == name)
    return _rename_scope(code, code.co_qualname, original.co_qualname)


def _rename_scope(value: Any, old: str, new: str) -> Any:
    """Replace the prefix of the qualified names in a code object and in those nested in it."""
    if isinstance(value, CodeType):
        constants = tuple(_rename_scope(each, old, new) for each in value.co_consts)
        qualified_name = _rename_scope(value.co_qualname, old, new)
        return value.replace(co_consts=constants, co_qualname=qualified_name)
    return new + value[len(old) :] if isinstance(value, str) and value.startswith(old) else value


def _normalize_code(code: CodeType) -> list[object]:
    """Return a form of ``code`` that is equal for equal source, in whichever module it compiled."""
    instructions: list[dis.Instruction] = []
    indices = {}
    for instruction in dis.get_instructions(code):
        indices[instruction.offset] = len(instructions)
        if instruction.opname not in _IGNORED_OPCODES:
            instructions.append(instruction)
    result: list[object] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    for instruction in instructions:
        argument = instruction.argval
        if isinstance(argument, CodeType):
            argument = _normalize_code(argument)
        elif instruction.opcode in dis.hasjrel:
            argument = indices[argument]
        elif not isinstance(argument, frozenset):
            argument = repr(argument)  # 1, 1.0 and True are equal.
        result.append((instruction.opname.replace("_BORROW", ""), argument))
    return result


def copy_function(
    original: FunctionType, code: CodeType, closure: tuple[CellType, ...]
) -> FunctionType:
    """Return a function with the globals, defaults and metadata of ``original``."""
    function = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    functools.update_wrapper(function, original)
    del function.__wrapped__  # type: ignore[attr-defined]
    return function
