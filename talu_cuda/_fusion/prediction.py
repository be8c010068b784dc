"""Predict the sites without inputs, by running the rewritten methods on symbols.

The runtime's own logic decides what fuses, on the assumption that shapes match and that gradients
are needed. No unknown function is called, and nothing is stored outside the local variables.
"""

import ast
import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from . import known_code, patterns
from .patterns import ADD, SCALE, SHIFT, Deferred
from .recording import Recorder, RecordingContext
from .rewriter import CONTEXT, Rewritten, get_bound_forward, make_context_call
from .runtime import RECOMPUTE
from .source import compile_function, parse_function

_SAFE_FUNCTIONS: tuple[Any, ...] = (
    len,
    range,
    isinstance,
    type,
    getattr,
    hasattr,
    list,
    tuple,
    int,
    str,
    bool,
)
_SAFE_FUNCTIONS += (enumerate, zip, reversed)
_SAFE_METHOD_NAMES = ("items", "keys", "values", "get")
_SAFE_METHODS: tuple[Any, ...] = (nn.Module.children, nn.Module.named_children)
_SAFE_METHODS += (nn.ModuleDict.items, nn.ModuleDict.keys, nn.ModuleDict.values)


class Symbol:
    """An unknown value. It is true, and each operation on it gives another symbol."""

    dtype = None

    def __init__(self, is_vector: bool = False, requires_grad: bool = True) -> None:
        self.requires_grad = requires_grad
        self.is_vector = is_vector  # Whether it comes from parameters and buffers alone.

    def derive_symbol(self, *args: Any) -> "Symbol":
        return Symbol(self.is_vector, self.requires_grad)

    clone = __getitem__ = __neg__ = __invert__ = __matmul__ = __and__ = __or__ = derive_symbol
    __lt__ = __le__ = __gt__ = __ge__ = __contains__ = is_contiguous = derive_symbol
    is_floating_point = derive_symbol

    def __iter__(self) -> Iterator["Symbol"]:
        yield Symbol()

    def dim(self) -> int:
        return 4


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
    tensor_types = frozenset({Symbol})

    def __init__(self, recorder: Recorder, bodies: dict[Rewritten, Any]) -> None:
        super().__init__(recorder)
        self.bodies = bodies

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
            is_metadata = name in known_code.METADATA_ATTRIBUTES
            if type(owner) is Deferred and name != "ndim":
                self.compute(owner, None) if is_metadata else self.materialize(owner)
            return (owner.value if type(owner) is Deferred else owner).derive_symbol()
        value = super().get_attribute(owner, name)
        if isinstance(value, Tensor):
            return Symbol(sum(size > 1 for size in value.shape) <= 1, value.requires_grad)
        return Symbol() if isinstance(value, Iterator) else value

    def read_operand(self, value: Any) -> Any:
        value = super().read_operand(value)
        return Symbol() if isinstance(value, Tensor) else value

    def iterate(self, iterable: Any) -> Any:
        return iterable if known_code.is_inert_iterable(iterable) else self.flush([Symbol()])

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
        is_safe = any(function is each for each in _SAFE_FUNCTIONS) or (
            type(owner) in (dict, OrderedDict) and function.__name__ in _SAFE_METHOD_NAMES
        )
        is_safe |= any(getattr(function, "__func__", None) is each for each in _SAFE_METHODS)
        if not is_safe or any(isinstance(each, (Symbol, Iterator)) for each in args):
            return Symbol()
        result = function(*args, **kwargs)
        if isinstance(result, Iterator):
            return list(result)
        return Symbol() if isinstance(result, Tensor) else result

    def run_body(self, rewritten: Rewritten, owner: Any, args: Any, kwargs: Any) -> Any:
        self.recorder.entered_modules.add(owner)
        if rewritten not in self.bodies:
            tree = parse_function(rewritten.body)
            _SideEffectRemover(tree).generic_visit(tree)
            self.bodies[rewritten] = compile_function(tree, rewritten.body)
        # A method may do something that a symbol does not support. Its later sites are not reached.
        with contextlib.suppress(Exception):
            return self.bodies[rewritten](owner, *args, **kwargs, _talu_context=self)
        return self.flush(Symbol())

    def run_operator(self, function: Any, left: Any, right: Any) -> Any:
        symbols = [each for each in (left, right) if isinstance(each, (Symbol, Tensor))]
        if symbols:
            is_vector = all(getattr(each, "is_vector", False) for each in symbols)
            return Symbol(is_vector, any(each.requires_grad for each in symbols))
        is_constant = type(left) in (*known_code.NUMBER_TYPES, str, tuple)
        return function(left, right) if is_constant else Symbol()

    def run_layer(self, function: Any, layer: Any, input: Any, *args: Any) -> Symbol:
        return Symbol()

    def run_steps(self, deferred: Deferred, reason: str | None) -> Symbol:
        return Symbol()

    def is_dense(self, value: Any) -> bool:
        return type(value) is Symbol

    def may_alias(self, written: Any, read: Any) -> bool:
        return any(target is tensor is not None for target in written for tensor in read)

    def may_alias_statistics(self, tensor: Any) -> bool:
        is_updating = any(each.statistics for each in self.pending)
        return is_updating and tensor.is_vector and not tensor.requires_grad

    def is_foreign_counter(self, tensor: Any) -> bool:
        return tensor.is_vector

    def can_fold_bias(self, weight: Any, bias: Any, input: Any) -> bool:
        return bias.device.type in patterns.BIAS_FOLDING_DEVICE_TYPES

    def make_batch_norm(self, input: Any, arguments: tuple[Any, ...]) -> Any:
        return patterns.FunctionalBatchNorm(0, arguments)

    def can_keep_layout(self, act: Any, input: Any) -> bool:
        return patterns.is_alpha_on_channel_dim(act)

    def can_pool(self, input: Any) -> bool:
        return True

    def prepare_batch_norm(self, *args: Any) -> bool:
        return True

    def match_operand(self, deferred: Deferred, step: str, *args: Any) -> str | None:
        if deferred.value.is_vector or patterns.POOL in deferred.steps:
            return None
        return (SHIFT if step == ADD else SCALE) if args[0].is_vector else step
