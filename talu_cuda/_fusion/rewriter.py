"""Route the calls, attribute reads and operators of a method through a `runtime.Context`.

Everything else remains the user's code, with its control flow and line numbers. With ``c`` for the
context, ``y = self.f(a, b)`` becomes

    y = c.stack.pop() if c.call(c.get_callee(self, "f"), a, b) else <the call, from this frame>

The rewritten code keeps two invariants:
1. A `Deferred` reaches only the context's methods, and is consumed only at a variable's last use.
2. Every pending `Deferred` is computed before code runs that the context does not know.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import weakref
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .instance_methods import get_module
from .liveness import NESTED_SCOPES, Liveness
from .source import SourceError, compile_function, mangle_name, parse_function

CONTEXT = "_talu_context"

_OPERATOR_NAMES = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Pow: "pow",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
}
# These run unknown code only through an operand's special methods.
_OPERAND_READERS = (
    *(ast.Slice, ast.Compare, ast.UnaryOp, ast.BoolOp),
    *(ast.JoinedStr, ast.FormattedValue, ast.Starred),
)
_FRAME_READERS = frozenset(
    {"locals", "vars", "eval", "exec", "breakpoint", "_getframe", "currentframe"}
)


class Rewritten:
    """What `fuse` made from the code that the method ``original`` had at the time.

    Attributes:
        body: the undecorated method with the keyword-only parameter `CONTEXT`, or None. It may
            return a `Deferred`.
        accepts_deferred: whether its first argument after ``self`` may be a `Deferred`.
        skip_reason: why ``body`` is None.
        entry: for a ``forward``, the function that instances are bound to.
        run_decorated: for a decorated ``forward``, a copy of the decorators around ``body``.
    """

    body: Any = None
    entry: Any = None
    run_decorated: Any = None
    skip_reason: str | None = None
    _resumable_body: Any = None
    _successor: "Rewritten | None" = None

    def __init__(self, original: FunctionType) -> None:
        self.original, self.undecorated = original, inspect.unwrap(original)
        self.wrapped = getattr(original, "__wrapped__", None)
        self.is_decorated = self.wrapped is not None
        self.code_owner = self.undecorated if type(self.undecorated) is FunctionType else original
        self.code = self.code_owner.__code__
        try:
            self.body, self.accepts_deferred = _rewrite_function(self.undecorated, False)
        except SourceError as error:
            self.skip_reason = str(error)

    def is_current(self) -> bool:
        """Whether ``original`` is unchanged. Reloading a module updates its functions in place."""
        if self.is_decorated and getattr(self.original, "__wrapped__", None) is not self.wrapped:
            return False
        return self.code_owner.__code__ is self.code

    def get_resumable_body(self) -> Any:
        """Return a ``body`` that computes its result, so that Dynamo's last graph includes that."""
        if self._resumable_body is None:
            with contextlib.suppress(SourceError):
                self._resumable_body, _ = _rewrite_function(self.undecorated, True)
        return self._resumable_body


# By the id of the original. A body holds its class through the closure, so the fused modules own
# the values. Dynamo cannot trace a `WeakValueDictionary`.
_references: dict[int, weakref.ref[Rewritten]] = {}


def rewrite_method(function: Any) -> Rewritten:
    """Return the `Rewritten` for the current code of ``function``. The caller must hold it."""
    key = id(function)
    previous = _references[key]() if key in _references else None
    if previous is not None and previous.is_current():
        return previous
    rewritten = Rewritten(function)
    if previous is not None:
        previous._successor = rewritten
    _references[key] = weakref.ref(rewritten, functools.partial(_references.pop, key))
    return rewritten


def get_rewritten(function: Any) -> Rewritten | None:
    """Return the rewritten form of ``function``, if it is a method of a fused module."""
    reference = _references.get(id(function)) if type(function) is FunctionType else None
    rewritten = None if reference is None else reference()
    if rewritten is not None and not rewritten.is_current():
        rewritten = None if is_dynamo_compiling() else rewrite_method(function)
    return None if rewritten is None or rewritten.body is None else rewritten


def get_bound_forward(module: nn.Module) -> Rewritten | None:
    """Return the rewritten form of the class's ``forward``, if ``module.forward`` runs it."""
    if "forward" not in module.__dict__ or type(forward := module.forward) is not MethodType:
        return None
    rewritten = get_rewritten(type(module).forward)
    if rewritten is None or forward.__func__ is not rewritten.entry:
        return None
    return rewritten if get_module(forward.__self__) is module else None


def _rewrite_function(function: FunctionType, computes_result: bool) -> tuple[FunctionType, bool]:
    """Return the ``body`` and ``accepts_deferred`` of a `Rewritten`, or raise SourceError."""
    tree, code = parse_function(function), function.__code__
    if code.co_flags & inspect.CO_GENERATOR:
        raise SourceError(f"{code.co_qualname} is a generator")
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("vars"), [_]):
                pass
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _FRAME_READERS and (
                isinstance(node.func, ast.Name) or name.endswith("frame")
            ):
                raise SourceError(f"{code.co_qualname} reads its local variables through {name}()")
    liveness = Liveness(tree)
    if computes_result:
        liveness.protected.update(node for node in ast.walk(tree) if isinstance(node, ast.Return))
    tree.body = _Rewriter(function, liveness).rewrite_block(tree.body)
    tree.args.kwonlyargs.append(ast.arg(CONTEXT))
    tree.args.kw_defaults.append(None)
    accepts_deferred = code.co_argcount > 1 and code.co_varnames[1] in liveness.variables
    return compile_function(tree, function), accepts_deferred


def make_context_call(method: str, location: ast.AST, *args: Any, keywords: Any = ()) -> ast.Call:
    """Return the tree of ``context.method(*args)``. A string argument becomes a constant."""
    callee: ast.expr = ast.Name(CONTEXT, ast.Load())
    for name in method.split("."):
        callee = ast.Attribute(callee, name, ast.Load())
    arguments = [each if isinstance(each, ast.AST) else ast.Constant(each) for each in args]
    return ast.copy_location(ast.Call(callee, arguments, list(keywords)), location)  # type: ignore[arg-type]


class _Rewriter:
    def __init__(self, function: FunctionType, liveness: Liveness) -> None:
        self.function, self.liveness = function, liveness

    def rewrite_block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [new for old in statements for new in self.rewrite_statement(old)]

    def rewrite_statement(self, node: ast.stmt) -> list[ast.stmt]:
        variables = self.liveness.variables
        flush = ast.copy_location(ast.Expr(make_context_call("flush", node)), node)
        match node:
            case ast.AugAssign(ast.Name(name) as target, operator, value) if name in variables:
                left = ast.copy_location(ast.Name(name, ast.Load()), target)
                if target in self.liveness.last_uses:
                    self.liveness.last_uses.add(left)
                if type(operator) not in _OPERATOR_NAMES:
                    load = ast.Assign([target], self.rewrite(left, "materialize"))
                    return [ast.copy_location(load, node), self.rewrite_children(node, "flush")]
                operands = self.rewrite(left), self.rewrite(value)
                name = f"i{_OPERATOR_NAMES[type(operator)]}"
                value = make_context_call("apply_operator", node, name, *operands)
                if node in self.liveness.protected:
                    value = make_context_call("flush", node, value)
                return [ast.copy_location(ast.Assign([target], value), node)]
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), _, ast.expr()) if (
                name in variables
            ):
                self.rewrite_result(node)
            case ast.Return(ast.expr()):
                self.rewrite_result(node)
            case ast.Expr(ast.Constant()) | ast.Pass() | ast.Global() | ast.Nonlocal():
                pass
            case ast.Expr(value):
                node.value = self.rewrite(value, "materialize")
            case ast.Assign(targets):
                parts = (part for target in targets for part in ast.walk(target))
                is_store = any(isinstance(part, (ast.Attribute, ast.Subscript)) for part in parts)
                self.rewrite_children(node, "flush" if is_store else "read_operand")
            case ast.If(test, body, orelse):
                node.test = self.rewrite(test, "read_operand")
                node.body, node.orelse = self.rewrite_block(body), self.rewrite_block(orelse)
            case ast.While(test, body, orelse):
                node.test = self.rewrite(test, "read_operand")
                node.body, node.orelse = self.rewrite_block(body), self.rewrite_block(orelse)
            case ast.For(target, iterable, body, orelse):
                node.iter = self.rewrite_iterable(iterable)
                node.target = self.rewrite_children(target, "flush")
                node.body, node.orelse = self.rewrite_block(body), self.rewrite_block(orelse)
            case ast.With(items, body):
                for item in items:  # Dynamo cannot trace `type()` of every context manager.
                    is_call = isinstance(item.context_expr, ast.Call)
                    item.context_expr = self.rewrite(
                        item.context_expr, None if is_call else "flush"
                    )
                    item.optional_vars = self.rewrite_child(item.optional_vars, "flush")
                node.body = [flush, *self.rewrite_block(body), flush]
                return [flush, node]
            case _:
                return [flush, self.rewrite_children(node, "flush")]
        return [node]

    def rewrite_result(self, node: Any) -> None:
        node.value = self.rewrite(node.value, "flush" if node in self.liveness.protected else None)

    def rewrite_iterable(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(ast.Name("enumerate" | "zip" as name), [first, *rest]) if self.get_global(
                node.func
            ) is getattr(builtins, name) and not any(
                isinstance(each, ast.Starred) for each in node.args
            ):
                rewrite_rest = self.rewrite_iterable if name == "zip" else self.rewrite_flushed
                node.args = [self.rewrite_iterable(first), *map(rewrite_rest, rest)]
                node.keywords = [self.rewrite_children(each, "flush") for each in node.keywords]
                return node
        return make_context_call("iterate", node, self.rewrite(node, "materialize"))

    def rewrite_flushed(self, node: ast.expr) -> ast.expr:
        return self.rewrite(node, "flush")

    def rewrite_children(self, node: Any, method: str) -> Any:
        """Pass each operand of ``node`` through the context's ``method``, and flush each block."""
        if isinstance(node, (*NESTED_SCOPES, ast.pattern, ast.TypeAlias)):
            return node
        for field, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                flush = ast.Expr(make_context_call("flush", value[-1]))
                setattr(node, field, [flush, *self.rewrite_block(value), flush])
            elif isinstance(value, list):
                setattr(node, field, [self.rewrite_child(each, method) for each in value])
            elif field == "format_spec" and value is not None:
                self.rewrite_children(value, method)
            elif field != "annotation":
                setattr(node, field, self.rewrite_child(value, method))
        return node

    def rewrite_child(self, node: Any, method: str) -> Any:
        if not isinstance(node, ast.AST):
            return node
        is_target = isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))
        is_part = type(node).__name__ in ("Starred", "Slice", "FormattedValue", "Interpolation")
        if is_target or is_part or not isinstance(node, ast.expr):
            return self.rewrite_children(node, "read_operand" if method != "flush" else method)
        return self.rewrite(node, method)

    def rewrite(self, node: Any, method: str | None = None) -> ast.expr:
        """Rewrite an expression. Without a context ``method`` to pass it to, it may be deferred."""
        match node:
            case ast.Constant():
                return node
            case ast.Name(name) if name in self.liveness.variables:
                if node not in self.liveness.last_uses:
                    method = method or "materialize_alias"
            case ast.Name():
                method = None if method == "materialize" else method
            case ast.Attribute(ast.Call(ast.Name("super"), [])) | ast.Call(ast.Name("super"), []):
                # It inspects the calling frame, so it must stay as it is.
                node = self.prepend_flush(node)
            case ast.Attribute() if self.is_safe_attribute(node):
                return node if method != "flush" else self.prepend_flush(node)
            case ast.Attribute(owner, name):
                name = mangle_name(name, self.function)
                node = make_context_call("get_attribute", node, self.rewrite_owner(owner), name)
                method = None if method == "materialize" else method
            case ast.Call():
                node = self.rewrite_call(node)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATOR_NAMES:
                name, operands = _OPERATOR_NAMES[type(operator)], map(self.rewrite, (left, right))
                node = make_context_call("apply_operator", node, name, *operands)
            case ast.IfExp(test, body, orelse):
                node.test = self.rewrite(test, "read_operand")
                node.body, node.orelse = self.rewrite(body), self.rewrite(orelse)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]) if method == "read_operand":
                return self.rewrite_children(node, "materialize")  # Testing a bool runs no code.
            case ast.Tuple() | ast.List() | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                self.rewrite_children(node, "materialize")
            case ast.Subscript(owner, index):
                node.value = self.rewrite(owner, "read_container")
                node.slice = self.rewrite_child(index, "read_operand")
            case _ if isinstance(node, _OPERAND_READERS):
                self.rewrite_children(node, "read_operand")
            case _:
                # Flushing first covers a node without operands, and the start of a generator.
                node = self.prepend_flush(self.rewrite_children(node, "flush"))
        return node if method is None else make_context_call(method, node, node)

    def get_global(self, node: ast.expr) -> Any:
        """Return the current value of ``node`` if it is the name of a global or a builtin."""
        code, function = self.function.__code__, self.function
        local_names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        if not isinstance(node, ast.Name) or node.id in local_names:
            return None
        return function.__globals__.get(node.id, getattr(builtins, node.id, None))

    def is_safe_attribute(self, node: ast.expr) -> bool:
        """Whether ``node`` is like ``F.relu`` or ``torch.ops.aten.sin``, or `convert`'s own."""
        while isinstance(node, ast.Attribute):
            node = node.value
        if isinstance(node, ast.Name) and node.id.startswith("_talu_"):
            return True
        root = self.get_global(node)
        return isinstance(root, ModuleType) and root.__name__.partition(".")[0] == "torch"

    def prepend_flush(self, node: ast.expr) -> ast.expr:
        parts = [make_context_call("flush", node), node]
        return ast.copy_location(ast.BoolOp(ast.Or(), parts), node)

    def rewrite_callee(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Attribute) or self.is_safe_attribute(node):
            return self.rewrite(node, "materialize")
        if isinstance(self.get_global(node.value), type):
            return make_context_call("make_opaque", node, node)
        code, name = self.function.__code__, mangle_name(node.attr, self.function)
        match node.value:
            case ast.Call(ast.Name("super"), []) if "__class__" in code.co_freevars:
                cls, instance = "__class__", code.co_varnames[0]
            case ast.Call(ast.Name("super"), [ast.Name(cls), ast.Name(instance)]) if (
                instance not in self.liveness.variables
            ):
                pass
            case owner:
                return make_context_call("get_callee", node, self.rewrite(owner), name)
        arguments = ast.Name(cls, ast.Load()), ast.Name(instance, ast.Load())
        return make_context_call("get_super_callee", node, node, *arguments, name)

    def rewrite_owner(self, node: ast.expr) -> ast.expr:
        # `get_attribute` never consumes its owner, so it may see any variable's Deferred.
        return node if isinstance(node, ast.Name) else self.rewrite(node)

    def rewrite_call(self, node: ast.Call) -> ast.expr:
        callee = self.rewrite_callee(node.func)
        arguments = [
            self.rewrite_child(each, "materialize")
            if isinstance(each, ast.Starred)
            else self.rewrite(each)
            for each in node.args
        ]
        for keyword in node.keywords:
            method = "materialize" if keyword.arg else "read_container"
            keyword.value = self.rewrite(keyword.value, method)
        # Unknown code is called from the user's frame, which warnings and graph breaks refer to.
        pop = make_context_call("stack.pop", node)
        call = ast.Call(pop, [ast.Starred(pop, ast.Load())], [ast.keyword(None, pop)])
        ast.copy_location(call, node)
        if len(arguments) != 1 or node.keywords or isinstance(arguments[0], ast.Starred):
            is_handled = make_context_call("call", node, callee, *arguments, keywords=node.keywords)
            return ast.copy_location(ast.IfExp(is_handled, pop, call), node)
        deferred = make_context_call("call_unary", node, callee, *arguments)
        return ast.copy_location(ast.BoolOp(ast.Or(), [deferred, ast.IfExp(pop, pop, call)]), node)
