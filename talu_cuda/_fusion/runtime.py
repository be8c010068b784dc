"""What rewritten code calls: it defers the operations that may form a pattern."""

from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._torch_compat import (
    get_children,
    get_weight_and_bias,
    has_builtin_call,
    has_builtin_conv_forward,
)
from . import known_code, patterns
from .chains import NO_PATTERN, SECOND_READER, ChainBuilder
from .known_code import BLOCK, CONVOLUTION, DROPOUT, IDENTITY, LAYERS, PURE
from .patterns import BIAS, NORM, POOL, TALU, TRANSITIONS, Deferred
from .rewriter import Rewritten, get_bound_forward, get_rewritten

RECOMPUTE = "_talu_recompute"  # The attribute of a module that holds `fuse`'s argument.


class TensorMethod:
    """``receiver.name``, where the receiver is a tensor or a `Deferred`."""

    def __init__(self, receiver: Any, name: str) -> None:
        self.receiver, self.name = receiver, name


class OpaqueCallee:
    """A callable that must not be inspected: Dynamo cannot trace ``type()`` of every method."""

    def __init__(self, callee: Any, function: Any = None, instance: Any = None) -> None:
        self.callee, self.__func__, self.__self__ = callee, function, instance


class Context(ChainBuilder):
    """The state of one call of a fused module, shared with the fused modules that it calls."""

    def __init__(self, recompute: bool) -> None:
        super().__init__(recompute)
        self.recompute = recompute
        self.stack: list[Any] = []
        self.parent_class: Any = None  # The last class for which `has_builtin_getattr` held.

    # Rewritten code calls these, and `materialize`, `share`, `flush` and `read_operand`.

    def iterate(self, iterable: Any) -> Any:
        return iterable if known_code.is_inert_iterable(iterable) else self._iterate(iterable)

    def _iterate(self, iterable: Any) -> Iterator[Any]:
        for item in self.flush(iterable):
            yield item
            self.flush()

    def get_attribute(self, owner: Any, name: str) -> Any:
        cls: Any = type(owner)
        if cls is Deferred:
            if name not in known_code.METADATA_ATTRIBUTES:
                return getattr(self.materialize(owner), name)
            is_changed = name in ("shape", "dtype") and owner.chain not in (BIAS, NORM)
            return getattr(self.compute(owner, SECOND_READER) if is_changed else owner.value, name)
        is_parent_attribute = cls is self.parent_class and not hasattr(cls, name)
        if (self.pending or self.recomputation) and not (
            is_parent_attribute or known_code.is_inert_attribute(owner, name)
        ):
            self.flush()
        return getattr(owner, name)

    def get_callee(self, owner: Any, name: str) -> Any:
        cls: Any = type(owner)
        # `nn.Module.__getattr__` is slow, since it runs only after a failed lookup.
        if cls is self.parent_class and not (hasattr(cls, name) or name in owner.__dict__):
            child = get_children(owner).get(name)
            if child is not None:
                return child
        if cls is Deferred or cls in self.tensor_types:
            return TensorMethod(owner, name)
        if self.is_compiling:
            if cls is not ModuleType and not isinstance(owner, nn.Module):
                return OpaqueCallee(self.get_attribute(owner, name))
        elif cls is not self.parent_class and known_code.has_builtin_getattr(cls):
            self.parent_class = cls
            return self.get_callee(owner, name)
        return self.get_attribute(owner, name)

    def make_opaque(self, callee: Any) -> OpaqueCallee:
        return OpaqueCallee(callee)

    def get_super_callee(self, callee: Any, cls: type, instance: Any, name: str) -> Any:
        """Return ``callee``, which is ``super(cls, instance).name``, in a form for `call`."""
        if not self.is_compiling:
            return callee
        is_after_cls = False
        for base in type(instance).__mro__:
            if is_after_cls and name in base.__dict__:
                return OpaqueCallee(callee, base.__dict__[name], instance)
            is_after_cls = is_after_cls or base is cls
        return OpaqueCallee(callee)

    def apply_operator(self, name: str, left: Any, right: Any) -> Any:
        function, step, is_inplace = known_code.OPERATORS[name]
        if step is not None and self.is_tensor(left) and self.is_tensor(right):
            left, right = self.read_input(left), self.read_input(right)
            # Under `no_grad`, only the in-place operator leaves its target in the graph.
            if (
                not is_inplace
                or left.chain
                or (left.is_exclusive and (torch.is_grad_enabled() or not left.value.requires_grad))
            ):
                deferred = self.defer_operator(step, left, right, is_inplace)
                if deferred is not None:
                    return deferred
        is_new, saved_input = not is_inplace, None
        if type(left) is Deferred:
            self.compute(left, NO_PATTERN)
            is_new, saved_input = is_new or left.is_exclusive, left.saved_input
        if saved_input is None and type(right) is Deferred:
            saved_input = right.saved_input
        left, right = self.read_operand(left), self.read_operand(right)
        if not is_new and type(left) not in known_code.INERT_TYPES:
            self.flush()
        if self.recomputation is None or is_inplace:
            result = self.run_operator(function, left, right)
        else:
            result = self.recomputation.call_with_handles(function, left, right)
        if is_new and self.is_dense(result):
            types = self.tensor_types | known_code.NUMBER_TYPES
            if type(left) in types and type(right) in types:
                return Deferred(result, True, saved_input)
        return result

    def call_unary(self, function: Any, input: Any) -> Deferred | None:
        """Return the call's result if it is a `Deferred`. Else do as `call`, and push its flag."""
        cls: Any = type(function)
        if cls in LAYERS:
            kind, forward = LAYERS[cls]
            is_temporary = type(input) is Deferred and input.is_exclusive
            deferred = input if is_temporary else self.read_input(input)
            if (
                deferred is not None
                and self.is_unhooked(function)
                and cls.forward is forward
                and "forward" not in function.__dict__
            ):
                if kind == CONVOLUTION:
                    result = self.call_convolution(function, deferred)
                elif kind == NORM:
                    result = self.defer_batch_norm(function, deferred)
                elif kind == TALU:
                    result = self.defer_activation(function, deferred)
                else:
                    result = self.call_other_layer(function, kind, deferred)
                if type(result) is Deferred:
                    return result
                if result is not None:
                    self.stack += (result, True)
                    return None
        self.stack.append(self.call(function, input))
        return None

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> bool:
        """Push the result of the call and return True, or push what the caller must call."""
        cls: Any = type(function)
        result, is_pure = None, False
        if cls is nn.SyncBatchNorm and len(args) == 1 and not kwargs:  # `call_unary` declined it.
            result = self.run_layer(patterns.call_batch_norm, function, self.flush(args[0]))
        elif cls is TensorMethod:
            receiver, name = function.receiver, function.name
            if name in known_code.OPERATOR_METHODS and not kwargs and len(args) == 1:
                result = self.call_operator(known_code.OPERATOR_METHODS[name], receiver, args[0])
            if result is None:
                if type(receiver) is not Deferred and self.is_foreign_counter(receiver):
                    is_pure = name == "add_"
                if not is_pure:
                    receiver = self.read_operand(receiver)
                    is_pure = name in known_code.PURE_TENSOR_METHODS
                function = self.get_method(receiver, name)
        elif (rewritten := self.find_rewritten(function)) is not None:
            owner = function if isinstance(function, nn.Module) else function.__self__
            if len(args) != 1 or not rewritten.accepts_deferred:
                args = self.materialize_arguments(args, rewritten.accepts_deferred)
            self.stack.append(self.run_body(rewritten, owner, args, kwargs))
            return True
        elif cls is OpaqueCallee:
            function = function.callee
        elif known_code.is_introspection(function, args):
            self.stack += (kwargs, self.materialize_arguments(args, False), function)
            return False
        elif not isinstance(function, nn.Module):
            result = self.call_function(function, args, kwargs)
            is_pure = "out" not in kwargs and known_code.is_pure_function(function)
        if result is not None:
            self.stack.append(result)
            return True
        if not is_pure:
            self.flush()
        args = self.materialize_arguments(args, False)
        if is_pure:
            for argument in (*args, *kwargs.values()):
                self.read_operand(argument)
        self.stack += (kwargs, args, function)
        return False

    # Known calls. Each returns None if it leaves the call to the user's frame.

    def call_other_layer(self, layer: Any, kind: str, deferred: Deferred) -> Any:
        if kind == IDENTITY:
            return deferred
        if kind == DROPOUT:
            return deferred if layer.p == 0 or not layer.training else None
        if kind == BLOCK:
            return self.defer_block(layer, deferred)
        if kind == POOL and POOL in TRANSITIONS[deferred.chain]:
            settings = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
            if self.defer_pooling(deferred, *settings, layer.ceil_mode, layer.return_indices):
                return deferred
        if self.is_synchronizing:  # All ranks must issue their collectives in one order.
            self.flush()
        input = self.compute(deferred, None)
        output = self.run_layer(type(layer).forward, layer, input)
        if not self.is_dense(output):
            return output
        saved_input = deferred.saved_input
        if not deferred.is_exclusive and type(layer) is nn.Linear and layer.weight.requires_grad:
            saved_input = input if output.dtype == input.dtype and input.is_contiguous() else None
        return Deferred(output, True, saved_input if output.requires_grad else None)

    def call_convolution(self, layer: Any, deferred: Deferred) -> Any:
        if not has_builtin_conv_forward(layer):
            return None
        if layer.padding_mode != "zeros":
            return self.call_other_layer(layer, PURE, deferred)
        if self.is_synchronizing:
            self.flush()
        input = self.compute(deferred, None) if deferred.chain else deferred.value
        weight, bias = get_weight_and_bias(layer)
        is_folded = bias is not None and self.can_fold_bias(weight, bias, input)
        output = self.run_layer(_convolve, layer, input, weight, None if is_folded else bias)
        if type(output) not in self.tensor_types:
            return output
        if not output.requires_grad:
            deferred.saved_input = None
        # Autocast and asymmetric padding make the convolution save a copy instead.
        elif not deferred.is_exclusive and output.dtype is input.dtype and layer.padding != "same":
            deferred.saved_input = input
        deferred.value, deferred.is_exclusive = output, True
        return self.extend(deferred, BIAS, bias) if is_folded else deferred

    def call_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not args:
            return None
        if function is F.max_pool2d and type(args[0]) is Deferred:
            settings = [self.read_operand(each) for each in args[1:]]
            if self.defer_pooling(args[0], *settings, **kwargs):
                return args[0]
        elif function is F.batch_norm and self.is_tensor(args[0]):
            try:
                arguments = _bind_batch_norm(*self.materialize_arguments(args[1:], False), **kwargs)
            except TypeError:
                return None
            return self.defer_functional_batch_norm(self.read_input(args[0]), arguments)
        elif (function is torch.add or function is torch.mul) and len(args) == 2 and not kwargs:
            return self.call_operator("add" if function is torch.add else "mul", *args)
        return None

    def call_operator(self, name: str, left: Any, right: Any) -> Any:
        is_supported = self.is_tensor(left) and self.is_tensor(right)
        return self.apply_operator(name, left, right) if is_supported else None

    def find_rewritten(self, function: Any) -> Rewritten | None:
        """Return the code that can run in this context in place of a call of ``function``."""
        cls: Any = type(function)
        if cls is MethodType or cls is OpaqueCallee:
            rewritten = get_rewritten(function.__func__)
        elif isinstance(function, nn.Module) and has_builtin_call(cls):
            is_same_mode = function.__dict__.get(RECOMPUTE, False) == self.recompute
            is_direct = is_same_mode and self.is_unhooked(function)
            rewritten = get_bound_forward(function) if is_direct else None
        else:
            return None
        return None if rewritten is None or rewritten.is_decorated else rewritten

    def materialize_arguments(self, args: tuple[Any, ...], keeps_first: bool) -> tuple[Any, ...]:
        start = 1 if keeps_first else 0
        return (*args[:start], *[self.materialize(each) for each in args[start:]])

    # `fusion_report` overrides these.

    def get_method(self, receiver: Any, name: str) -> Any:
        return getattr(receiver, name)

    def run_body(self, rewritten: Rewritten, owner: Any, args: Any, kwargs: Any) -> Any:
        return rewritten.body(owner, *args, **kwargs, _talu_context=self)

    def run_operator(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        return function(left, right)


def _convolve(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    convolve = getattr(F, known_code.CONVOLUTIONS[type(layer)])  # Profilers patch it.
    stride, padding, dilation, groups = layer.stride, layer.padding, layer.dilation, layer.groups
    if layer.transposed:
        return convolve(
            input, weight, bias, stride, padding, layer.output_padding, groups, dilation
        )
    return convolve(input, weight, bias, stride, padding, dilation, groups)


def _bind_batch_norm(
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[Any, ...]:
    return running_mean, running_var, weight, bias, training, momentum, eps
