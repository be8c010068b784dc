"""Predict the sites without inputs, by running the rewritten methods on symbols.

The runtime and the pattern table decide what fuses. No unknown function is called, and nothing is
stored outside the local variables.
"""

import ast
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import op_registry
from .deferred import Deferred
from .recording import RecordingContext
from .rewriter import CONTEXT, Rewritten, get_bound_forward, make_context_call
from .runtime import RECOMPUTE
from .source import compile_function, parse_function

_SAFE_FUNCTIONS: tuple[Any, ...] = (
    *(len, range, isinstance, type, getattr, hasattr, list, tuple, int, str, bool),
    *(enumerate, zip, reversed, nn.Module.children, nn.Module.named_children),
    *(nn.ModuleDict.items, nn.ModuleDict.keys, nn.ModuleDict.values),
)
_SAFE_DICT_METHODS = ("items", "keys", "values", "get")
# What Python raises where code needs more of a value than a symbol provides.
_SYMBOL_ERRORS = (TypeError, ValueError, LookupError, AttributeError, NameError)


class Symbol:
    """An unknown value. It is true, and each operation on it gives another symbol.

    To the pattern table it is a contiguous float32 batch, or with ``is_vector`` a per-channel
    operand of one. ``source`` is the parameter or the buffer that it may be a view of.
    """

    dtype, layout = torch.float32, torch.strided
    is_nested = is_cuda = is_cpu = False

    def __init__(self, is_vector: bool = False, requires_grad: bool = True, source: Any = None):
        self.is_vector, self.requires_grad, self.source = is_vector, requires_grad, source
        self.shape = (1, 2, 1, 1) if is_vector else (2, 2, 2, 2)

    def derive_symbol(self, *args: Any) -> "Symbol":
        return Symbol(self.is_vector, self.requires_grad, self.source)

    clone = __getitem__ = __neg__ = __invert__ = __matmul__ = __and__ = __or__ = derive_symbol
    __lt__ = __le__ = __gt__ = __ge__ = __contains__ = derive_symbol
    is_contiguous = is_floating_point = derive_symbol

    def __iter__(self) -> Iterator["Symbol"]:
        yield Symbol()

    def stride(self) -> tuple[()]:
        return ()

    def numel(self) -> int:
        return 2


def _make_symbol(tensor: Tensor) -> Symbol:
    symbol = Symbol(sum(size > 1 for size in tensor.shape) <= 1, tensor.requires_grad, tensor)
    if not tensor.is_floating_point():
        symbol.dtype = tensor.dtype
    return symbol


class _SideEffectRemover(ast.NodeTransformer):
    """Make a rewritten method safe to run on symbols, and sure to terminate."""

    def __init__(self, tree: ast.FunctionDef) -> None:
        declarations = [n for n in ast.walk(tree) if isinstance(n, (ast.Global, ast.Nonlocal))]
        self.outer_names = {name for node in declarations for name in node.names}

    def visit(self, node: Any) -> Any:
        is_store = isinstance(getattr(node, "ctx", None), ast.Store)
        match node:
            case ast.Name(name) if is_store and name in self.outer_names:
                return ast.Name("_talu_unused", ast.Store())
            case ast.Attribute() | ast.Subscript() if is_store:
                return ast.Name("_talu_unused", ast.Store())
            case ast.Assign([ast.Tuple(targets) | ast.List(targets)], value):
                node.value = make_context_call("unpack", node, value, len(targets))
            case ast.AugAssign(value=value):
                node = ast.Expr(value)
            case ast.Raise() | ast.Assert() | ast.Delete():
                return ast.Pass()
            case ast.FunctionDef(name) | ast.ClassDef(name):
                symbol = make_context_call("make_symbol", node)
                return ast.Assign([self.visit(ast.Name(name, ast.Store()))], symbol)
            case ast.GeneratorExp() | ast.Lambda():
                return make_context_call("make_symbol", node)
            case ast.If(_, [*_, ast.Raise()]):
                node.test = ast.BoolOp(ast.And(), [node.test, ast.Constant(False)])
            case ast.With(_, body):
                node = ast.If(ast.Constant(True), body, [])
            case ast.While(test, body):
                target = ast.Name("_talu_unused", ast.Store())
                node = ast.For(
                    target, ast.List([ast.Constant(0)], ast.Load()), [ast.If(test, body, [])], []
                )
        return self.generic_visit(node)


class PredictingContext(RecordingContext):
    tensor_types = (Symbol,)

    def predict_module(self, module: nn.Module) -> None:
        """Run ``module``, if it is fused, with a symbol for each argument that has no default."""
        if (rewritten := get_bound_forward(module)) is not None:
            code, defaults = rewritten.body.__code__, rewritten.body.__defaults__ or ()
            args = [Symbol() for _ in range(max(code.co_argcount - 1 - len(defaults), 1))]
            names = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
            optional_names = {CONTEXT, *(rewritten.body.__kwdefaults__ or ())}
            kwargs = {name: Symbol() for name in names if name not in optional_names}
            self.flush(self.run_body(rewritten, module, args, kwargs))

    def get_callee(self, owner: Any, name: str) -> Any:
        return super().get_callee(Symbol() if isinstance(owner, Tensor) else owner, name)

    def make_symbol(self) -> Symbol:
        return Symbol()

    def unpack(self, value: Any, count: int) -> Any:
        return [Symbol() for _ in range(count)] if type(value) is Symbol else value

    def get_attribute(self, owner: Any, name: str) -> Any:
        if self.is_tensor(owner):
            if name not in op_registry.METADATA_ATTRIBUTES:
                self.materialize(owner)
            return (owner.value if type(owner) is Deferred else owner).derive_symbol()
        value = super().get_attribute(owner, name)
        if isinstance(value, Tensor):
            return _make_symbol(value)
        return Symbol() if isinstance(value, Iterator) else value

    def read_operand(self, value: Any) -> Any:
        value = super().read_operand(value)
        return Symbol() if isinstance(value, Tensor) else value

    def iterate(self, iterable: Any) -> Any:
        return iterable if op_registry.is_plain_iterable(iterable) else self.flush([Symbol()])

    def get_method(self, receiver: Any, name: str) -> Any:
        return receiver.derive_symbol

    def find_rewritten(self, function: Any) -> Rewritten | None:
        if isinstance(function, nn.Module):
            self.recompute = vars(function).get(RECOMPUTE, False)
        return super().find_rewritten(function)

    def run_unknown(self, function: Any, args: Any, kwargs: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if type(owner) is Symbol:
            return function()
        if isinstance(function, nn.Module) and (rewritten := get_bound_forward(function)):
            return self.flush(self.run_body(rewritten, function, args, kwargs))
        is_safe = any(getattr(function, "__func__", function) is each for each in _SAFE_FUNCTIONS)
        is_safe |= type(owner) in (dict, OrderedDict) and function.__name__ in _SAFE_DICT_METHODS
        if not is_safe or any(isinstance(each, (Symbol, Iterator)) for each in args):
            return Symbol()
        result = function(*args, **kwargs)
        if isinstance(result, Iterator):
            return list(result)
        return Symbol() if isinstance(result, Tensor) else result

    def run_body(self, rewritten: Rewritten, owner: Any, args: Any, kwargs: Any) -> Any:
        self.recorder.entered_modules.add(owner)
        if rewritten.is_decorated:
            self.recorder.stop_reasons[owner] = "a decorator decides what its forward runs"
            return self.flush(Symbol())
        bodies = self.recorder.symbolic_bodies
        if rewritten not in bodies:
            tree = parse_function(rewritten.body)
            _SideEffectRemover(tree).generic_visit(tree)
            bodies[rewritten] = compile_function(tree, rewritten.body)
        try:
            return bodies[rewritten](owner, *args, **kwargs, _talu_context=self)
        except _SYMBOL_ERRORS as error:
            name = rewritten.body.__qualname__
            self.recorder.stop_reasons[owner] = f"{name} needs real values ({error!r})"
            return self.flush(Symbol())

    def run_operator(self, function: Any, left: Any, right: Any) -> Any:
        symbols = [each for each in (left, right) if isinstance(each, (Symbol, Tensor))]
        if symbols:
            is_vector = all(getattr(each, "is_vector", False) for each in symbols)
            return Symbol(is_vector, any(each.requires_grad for each in symbols))
        is_constant = type(left) in (*op_registry.NUMBER_TYPES, str, tuple)
        return function(left, right) if is_constant else Symbol()

    def run_layer(self, function: Any, *args: Any) -> Symbol:
        return Symbol()

    def run_steps(self, chain: Any, reason: str) -> Symbol:
        return Symbol()

    def is_alias(self, buffer: Any, tensor: Any) -> bool:
        return getattr(buffer, "source", buffer) is getattr(tensor, "source", tensor) is not None

    def has_shape(self, *args: Any) -> bool:
        return True
