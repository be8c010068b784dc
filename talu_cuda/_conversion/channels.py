"""``per_channel=True``: infer the channels of each activation's input from the model's source.

This is an abstract interpretation of ``forward``. A value is the `Channels` of a tensor, or None if
they are unknown, which is the result of every operation that is not listed here.
"""

import ast
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import jit, nn

from .._fusion.op_registry import CONVOLUTIONS
from .._torch_compat import BatchNormBase, get_children
from ..modules import TaLU
from .activations import identify_activation, is_activation_module
from .call_sites import ParsedFunction, get_class_functions, get_code_names
from .model_index import ModelIndex, Slot
from .subclass import get_origin

_CONVOLUTIONS: Any = tuple(CONVOLUTIONS)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)

# The names of torch's modules, functions and tensor methods, in lower case without underscores.
_NORM = r".*(batch|group|instance|layer|rms)norm(\dd)?"
_LAYER = re.compile(rf"linear|conv(transpose)?\dd|{_NORM}")
_KEEPS_SHAPE = re.compile(
    rf"identity|.*dropout(\dd)?|{_NORM}"
    r"|contiguous|clone|detach|to|typeas|float|double|half|bfloat16"
)
_KEEPS_DIM_1 = re.compile(r".*pool\dd|upsampl.*|interpolate")


class Channels(NamedTuple):
    """A tensor has ``width`` channels along ``dim``."""

    width: int
    dim: int


type Value = Channels | None
type Variables = dict[str, Value]


class ChannelInference:
    """Interprets every module of a model.

    Attributes:
        inputs: for each child or call site that the source calls, the values of its input.
    """

    def __init__(self, index: ModelIndex) -> None:
        self.index = index
        self.inputs: dict[Slot, set[Value]] = {}
        self._outputs: dict[tuple[nn.Module, type, str, tuple[Value, ...]], Value] = {}
        self._called_methods: set[tuple[nn.Module, type, str]] = set()
        for module in index.paths:  # Parents come first, and call their children.
            parsed = index.get_analysis(module).parsed
            for owner, name, _ in parsed:
                if (module, owner, name) not in self._called_methods:
                    self.call_method(module, (owner,), name, ())
            # Any other method may call a child with any input.
            interpreted = {each.function for each in parsed.values()}
            for function in get_class_functions(get_origin(type(module))[0]):
                if function not in interpreted:
                    for name in get_code_names(function.__code__):
                        self.record_input(Slot(module, name), None)

    def record_escape(self, slot: Slot) -> None:
        """Assume that unknown code calls ``slot``, or its items if it is a collection."""
        self.call_attribute(slot, ())
        child = get_children(slot.parent).get(slot.name)
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            for name in get_children(child):
                self.record_escape(Slot(child, name))

    def record_input(self, slot: Slot, value: Value) -> None:
        self.inputs.setdefault(slot, set()).add(value)

    def call_attribute(self, slot: Slot, arguments: tuple[Value, ...]) -> Value:
        """Return the result of calling a child, a method or a stored function."""
        input = arguments[0] if arguments else None
        self.record_input(slot, input)
        callee = get_children(slot.parent).get(slot.name, vars(slot.parent).get(slot.name))
        if isinstance(callee, nn.Module):
            return self.call_module(callee, arguments)
        if hasattr(type(slot.parent), slot.name):
            return self.call_method(slot.parent, type(slot.parent).__mro__, slot.name, arguments)
        is_unreachable = not callable(getattr(slot.parent, slot.name, None))  # An optional layer.
        return input if is_unreachable or identify_activation(callee) else None

    def call_module(self, module: nn.Module, arguments: tuple[Value, ...]) -> Value:
        if module not in self.index.paths or isinstance(module, jit.ScriptModule):
            return None
        output = self.call_method(module, type(module).__mro__, "forward", arguments)
        if isinstance(module, TaLU) or is_activation_module(module):
            return arguments[0] if arguments else None
        return output

    def call_method(
        self, module: nn.Module, bases: tuple[type, ...], name: str, arguments: tuple[Value, ...]
    ) -> Value:
        """Return the result of the first method called ``name`` in ``bases``."""
        owners = (get_origin(base)[0] for base in bases if name in vars(base))
        owner = next(owners, nn.Module)
        key = (module, owner, name, arguments)
        self._called_methods.add(key[:3])
        if key not in self._outputs:
            self._outputs[key] = None  # The result of a recursive call.
            self._outputs[key] = self._run_method(module, owner, name, arguments)
        return self._outputs[key]

    def _run_method(
        self, module: nn.Module, owner: type, name: str, arguments: tuple[Value, ...]
    ) -> Value:
        value = arguments[0] if arguments else None
        if name == "forward":
            if owner is nn.Sequential:
                for child_name in get_children(module):
                    value = self.call_attribute(Slot(module, child_name), (value,))
                return value
            is_builtin = owner.__module__.startswith("torch.nn.") or owner.__name__ == "Conv1D"
            if is_builtin and not get_children(module).keys() - {"parametrizations"}:
                return _get_output_channels(module) or _apply_operation(
                    type(module).__name__, value
                )
        for method, parsed in self.index.get_analysis(module).parsed.items():
            if method.function is vars(owner).get(name):
                return _Frame(self, module, owner, parsed).run(arguments)
        return None


class _Frame:
    """One call of a method of ``module`` that ``owner`` defines."""

    def __init__(
        self, inference: ChannelInference, module: nn.Module, owner: type, parsed: ParsedFunction
    ) -> None:
        self.inference, self.module, self.owner, self.parsed = inference, module, owner, parsed
        self.results: list[Value] = []

    def run(self, arguments: tuple[Value, ...]) -> Value:
        variables = dict(zip(self.parsed.positional_names[1:], arguments, strict=False))
        self._run_block(self.parsed.tree.body, variables)
        return _join(self.results)

    def _run_block(self, nodes: Iterable[ast.AST], variables: Variables) -> None:
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ):
                    variables[name] = self._evaluate(value, variables)
                case ast.AugAssign(ast.Name(name), operator, value):
                    operation = ast.BinOp(ast.Name(name), operator, value)
                    variables[name] = self._evaluate(operation, variables)
                case ast.Return(ast.expr() as value):
                    self.results.append(self._evaluate(value, variables))
                case ast.If(test, body, orelse):
                    self._evaluate_test(test, variables)
                    branch = dict(variables)
                    self._run_block(body, branch)
                    self._run_block(orelse, variables)
                    for name in variables | branch:
                        variables[name] = _join([variables.get(name), branch.get(name)])
                case ast.With(items, body):
                    self._run_block([*items, *body], variables)
                case ast.expr():
                    self._evaluate(node, variables)
                case _:
                    self._run_unknown(node, variables)

    def _run_unknown(self, node: ast.AST, variables: Variables) -> None:
        """Run the parts of ``node``, any of which may repeat or be skipped, as in a loop."""
        for each in ast.walk(node):
            if isinstance(each, ast.Name) and isinstance(getattr(each, "ctx", None), ast.Store):
                variables[each.id] = None
        is_closure = isinstance(node, ast.FunctionDef | ast.Lambda | ast.GeneratorExp)
        for _, field in ast.iter_fields(node):
            parts = field if isinstance(field, list) else [field]
            nodes = [each for each in parts if isinstance(each, ast.AST)]
            self._run_block(nodes, {} if is_closure else dict(variables))

    def _evaluate_test(self, node: ast.AST, variables: Variables) -> None:
        """Evaluate a condition, in which ``self.act`` is tested and not passed on."""
        if isinstance(node, ast.BoolOp | ast.Compare | ast.UnaryOp):
            for child in ast.iter_child_nodes(node):
                self._evaluate_test(child, variables)
        elif not isinstance(node, ast.Attribute):
            self._run_block([node], variables)

    def _evaluate(self, node: ast.expr, variables: Variables) -> Value:
        match node:
            case ast.Name(name):
                return variables.get(name)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
                # One channel may be broadcast to any number.
                values = self._evaluate(left, variables), self._evaluate(right, variables)
                return next((value for value in values if value and value.width > 1), None)
            case ast.IfExp(test, body, orelse):
                self._evaluate_test(test, variables)
                return _join([self._evaluate(body, variables), self._evaluate(orelse, variables)])
            case ast.Call():
                return self._evaluate_call(node, variables)
        if slot := self._resolve_slot(node):
            self.inference.record_escape(slot)
        else:
            self._run_unknown(node, variables)
        return None

    def _evaluate_call(self, node: ast.Call, variables: Variables) -> Value:
        values = {each: self._evaluate(each, variables) for each in node.args}
        values |= {each.value: self._evaluate(each.value, variables) for each in node.keywords}
        is_starred = any(isinstance(each, ast.Starred) for each in node.args[:-1])
        arguments = () if is_starred else tuple(values[each] for each in node.args)
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                bases = get_origin(type(self.module))[0].__mro__
                bases = bases[bases.index(self.owner) + 1 :]
                return self.inference.call_method(self.module, bases, name, arguments)
            case callee if slot := self._resolve_slot(callee):
                return self.inference.call_attribute(slot, arguments)
            case ast.Attribute(receiver, name) if self.parsed.resolve(receiver) is None:
                values[receiver] = input = self._evaluate(receiver, variables)
            case callee:
                self._evaluate(callee, variables)
                function = self.parsed.resolve(callee)
                is_builtin = str(getattr(function, "__module__", "")).partition(".")[0] == "torch"
                name = getattr(function, "__name__", "") if is_builtin else ""
                input = arguments[0] if arguments else None
                if _LAYER.fullmatch(name.replace("_", "")):  # A layer's own implementation.
                    return _get_output_channels(self.module) or _apply_operation(name, input)
        for site in self.inference.index.get_analysis(self.module).sites:
            if site.node is node:
                self.inference.record_input(Slot(self.module, site.name), values[site.input])
                return values[site.input]
        return _apply_operation(name, input)

    def _resolve_slot(self, node: ast.AST) -> Slot | None:
        """Return the slot that ``self.a``, ``self.a.b`` or ``self.a[0]`` denotes."""
        match node:
            case ast.Attribute(ast.Name(self.parsed.self_name), name):
                return Slot(self.module, name)
            case ast.Attribute(value, name) | ast.Subscript(value, ast.Constant(name)):
                slot = self._resolve_slot(value)
                parent = get_children(slot.parent).get(slot.name) if slot else None
                if parent is not None and not isinstance(parent, jit.ScriptModule):
                    names_by_index: dict[Any, str] = dict(enumerate(get_children(parent)))
                    return Slot(parent, names_by_index.get(name, str(name)))
        return None


def _get_output_channels(layer: Any) -> Value:
    """Return the channels that ``layer``'s configuration fixes. A lazy layer has 0 features."""
    if isinstance(layer, _INSTANCE_NORMS) and not (layer.affine or layer.track_running_stats):
        return None  # It accepts any width, whatever its `num_features`.
    if isinstance(layer, nn.Linear):
        width, dim = layer.out_features, -1
    elif isinstance(layer, _CONVOLUTIONS):
        width, dim = layer.out_channels, 1
    elif isinstance(layer, (BatchNormBase, *_INSTANCE_NORMS)):
        width, dim = layer.num_features, 1
    elif isinstance(layer, nn.GroupNorm):
        width, dim = layer.num_channels, 1
    elif isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        width, dim = layer.normalized_shape[-1], -1
    else:  # transformers' Conv1D is a transposed nn.Linear.
        width, dim = getattr(layer, "nf", 0) if type(layer).__name__ == "Conv1D" else 0, -1
    return Channels(width, dim) if width else None


def _apply_operation(name: str, input: Value) -> Value:
    name = name.lower().replace("_", "")
    keeps_channels = _KEEPS_SHAPE.fullmatch(name) or (
        input and input.dim == 1 and _KEEPS_DIM_1.fullmatch(name)
    )
    return input if keeps_channels else None


def _join(values: list[Value]) -> Value:
    return values[0] if len(set(values)) == 1 else None
