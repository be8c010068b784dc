"""What rewritten code calls: it defers the operations that may form a pattern."""

from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._ops.builtin_layers import (
    BATCH_NORM_RANKS,
    GROUP_NORM_RANKS,
    call_batch_norm,
    make_batch_norm,
    make_group_norm,
)
from .._torch_compat import (
    CHILDREN,
    get_children,
    get_override_reason,
    get_weight_and_bias,
    has_builtin_call,
    has_builtin_conv_forward,
)
from ..modules import TaLU, is_fusable_pair
from . import op_registry
from .chains import ChainBuilder
from .deferred import Deferred
from .op_registry import (
    BLOCK,
    CONVOLUTION,
    DROPOUT,
    FROZEN_NORM,
    IDENTITY,
    LAYERS,
    NUMBER_TYPES,
    PURE,
    SAVED_MODULE,
)
from .patterns import (
    BATCH_NORM,
    BIAS,
    GROUP_NORM,
    INSTANCE_NORM,
    MULTIPLE_USERS,
    NO_PATTERN,
    POOL,
    SCALE,
    SHIFT,
    TALU,
    can_fold_bias,
    has_standard_layout,
)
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

    # Rewritten code calls these, and the first five methods of `ChainBuilder`.

    def iterate(self, iterable: Any) -> Any:
        return iterable if op_registry.is_plain_iterable(iterable) else self._iterate(iterable)

    def _iterate(self, iterable: Any) -> Iterator[Any]:
        for item in self.flush(iterable):
            yield item
            self.flush()

    def get_attribute(self, owner: Any, name: str) -> Any:
        cls: Any = type(owner)
        if cls is Deferred:
            if name not in op_registry.METADATA_ATTRIBUTES:
                return getattr(self.materialize(owner), name)
            if (chain := owner.chain) is not None and (chain.pool or chain.dtype is not None):
                self.evaluate_chain(owner, MULTIPLE_USERS)
            return getattr(owner.value, name)
        if self.pending or self.recomputation:
            is_parent_attribute = cls is self.parent_class and not hasattr(cls, name)
            if not (is_parent_attribute or op_registry.is_plain_attribute(owner, name)):
                self.flush()
        return getattr(owner, name)

    def get_callee(self, owner: Any, name: str) -> Any:
        cls: Any = type(owner)
        # `nn.Module.__getattr__` is slow, since it runs only after a failed lookup.
        if cls is self.parent_class:
            state = owner.__dict__
            child = state[CHILDREN].get(name)
            if child is not None and name not in state and not hasattr(cls, name):
                return child
        if cls is Deferred or cls in self.tensor_types:
            return TensorMethod(owner, name)
        if self.is_compiling:
            if cls is not ModuleType and not isinstance(owner, nn.Module):
                return OpaqueCallee(self.get_attribute(owner, name))
        elif cls is not self.parent_class and op_registry.has_builtin_getattr(cls):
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
        function, step, is_inplace = op_registry.OPERATORS[name]
        if step and (first := self.read_input(left)) and (second := self.read_input(right)):
            left, right = first, second
            # Under `no_grad`, only the in-place operator leaves its target in the graph.
            if (
                not is_inplace
                or left.chain is not None
                or (left.is_exclusive and (torch.is_grad_enabled() or not left.value.requires_grad))
            ):
                deferred = self.defer_operator(step, left, right, is_inplace)
                if deferred is not None:
                    return deferred
        is_new, saved_input = not is_inplace, None
        if type(left) is Deferred:
            self.evaluate_chain(left, NO_PATTERN)
            is_new, saved_input = is_new or left.is_exclusive, left.saved_input
        if saved_input is None and type(right) is Deferred:
            saved_input = right.saved_input
        left, right = self.read_operand(left), self.read_operand(right)
        if not is_new and type(left) not in op_registry.SIDE_EFFECT_FREE_TYPES:
            self.flush()
        if self.recomputation is None or is_inplace:
            result = self.run_operator(function, left, right)
        else:
            result = self.recomputation.call_with_handles(function, left, right)
        if is_new and self.is_dense(result):
            types = self.tensor_types
            if (type(left) in types or type(left) in NUMBER_TYPES) and (
                type(right) in types or type(right) in NUMBER_TYPES
            ):
                return Deferred(result, True, saved_input)
        return result

    def call_unary(self, function: Any, input: Any) -> Deferred | None:
        """Return the call's result if it is a `Deferred`. Else do as `call`, and push its flag."""
        cls: Any = type(function)
        if cls in LAYERS and not (
            (self.hooked_modules is not None and self.was_hooked(function))
            or get_override_reason(function)
        ):
            kind = LAYERS[cls]
            is_temporary = type(input) is Deferred and input.is_exclusive
            deferred = input if is_temporary else self.read_input(input)
            if deferred is None:
                result = None
            elif kind == CONVOLUTION:
                result = self.call_convolution(function, deferred)
            elif kind == BATCH_NORM:
                result = self.call_batch_norm(function, deferred)
            elif kind == TALU:
                result = self.defer_step(deferred, TALU, function)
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
        if cls is TensorMethod:
            receiver, name = function.receiver, function.name
            if name in op_registry.OPERATOR_METHODS and not kwargs and len(args) == 1:
                result = self.call_operator(op_registry.OPERATOR_METHODS[name], receiver, args[0])
            if result is None:
                is_pure = name == "add_" and self.is_unrelated_batch_counter(receiver)
                if not is_pure:
                    receiver = self.read_operand(receiver)
                    is_pure = name in op_registry.PURE_TENSOR_METHODS
                function = self.get_method(receiver, name)
        elif (rewritten := self.find_rewritten(function)) is not None:
            owner = function if isinstance(function, nn.Module) else function.__self__
            if len(args) != 1 or not rewritten.accepts_deferred:
                start = 1 if rewritten.accepts_deferred else 0
                args = (*args[:start], *[self.materialize(each) for each in args[start:]])
            self.stack.append(self.run_body(rewritten, owner, args, kwargs))
            return True
        elif isinstance(function, nn.Module):
            if len(args) == 1 and not kwargs:
                result = self.call_module(function, args[0])
        elif cls is OpaqueCallee:
            function = function.callee
        elif op_registry.is_introspection(function, args):
            self.stack += (kwargs, [self.materialize(each) for each in args], function)
            return False
        else:
            result = self.call_function(function, args, kwargs) if args else None
            if result is None and (self.pending or self.recomputation):
                is_pure = "out" not in kwargs and op_registry.is_pure_function(function)
        if result is not None:
            self.stack.append(result)
            return True
        if not is_pure:
            self.flush()
        arguments = [self.materialize(each) if type(each) is Deferred else each for each in args]
        if is_pure and (self.pending or self.recomputation):
            for argument in (*arguments, *kwargs.values()):
                self.read_operand(argument)
        self.stack += (kwargs, arguments, function)
        return False

    # Known calls. Each returns None if it leaves the call to the user's frame.

    def call_convolution(self, layer: Any, deferred: Deferred) -> Any:
        if not has_builtin_conv_forward(layer):
            return None
        options = layer.__dict__  # The interpreter cannot cache a module's attribute reads.
        if options["padding_mode"] != "zeros":
            return self.call_other_layer(layer, PURE, deferred)
        weight, bias = get_weight_and_bias(layer)
        if deferred.chain is not None:
            deferred.chain.consumer_weight = weight
        input = self.evaluate_layer_input(deferred)
        is_folded = (
            bias is not None
            and can_fold_bias(layer, weight, bias, input)
            and self.has_shape(input, (weight.dim(),), layer.in_channels)
        )
        convolve = getattr(F, op_registry.CONVOLUTIONS[type(layer)])  # Profilers patch it.
        bias, stride, padding = None if is_folded else bias, options["stride"], options["padding"]
        dilation, groups = options["dilation"], options["groups"]
        if options["transposed"]:
            settings = stride, padding, layer.output_padding, groups, dilation
            output = self.run_layer(convolve, input, weight, bias, *settings)
        else:
            output = self.run_layer(
                convolve, input, weight, bias, stride, padding, dilation, groups
            )
        if type(output) not in self.tensor_types:
            return output
        saved_input = deferred.saved_input
        # Autocast and asymmetric padding make the convolution save a copy instead.
        if not deferred.is_exclusive and output.dtype is input.dtype and padding != "same":
            saved_input = input
        result = Deferred(output, True, saved_input if output.requires_grad else None)
        return self.defer_step(result, BIAS, layer) if is_folded else result

    def call_batch_norm(self, bn: Any, deferred: Deferred) -> Deferred | None:
        if not self.has_shape(deferred.value, BATCH_NORM_RANKS[type(bn)], bn.num_features):
            return None
        return self.defer_norm(deferred, BATCH_NORM, make_batch_norm(bn), bn)

    def call_other_layer(self, layer: Any, kind: str, deferred: Deferred) -> Any:
        if kind == IDENTITY:
            return deferred
        if kind == DROPOUT:
            return self.call_dropout(
                layer.forward, deferred, layer.p, layer.training, layer.inplace
            )
        if kind == BLOCK:
            return self.call_block(layer, deferred)
        if kind in (GROUP_NORM, INSTANCE_NORM):
            norm, ranks = make_group_norm(layer), GROUP_NORM_RANKS[type(layer)]
            channel_count = layer.num_channels if kind == GROUP_NORM else layer.num_features
            input = self.evaluate_pooling(deferred)
            if norm is None or not self.has_shape(input, ranks, channel_count, norm):
                return None
            return self.defer_norm(deferred, kind, norm, layer)
        if kind == POOL:
            settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation
            is_2x2 = op_registry.is_2x2_pooling(*settings, layer.ceil_mode, layer.return_indices)
            if is_2x2 and (result := self.defer_step(deferred, POOL, None)) is not None:
                return result
        input = self.evaluate_layer_input(deferred)
        output = self.run_layer(type(layer).forward, layer, input)
        if not self.is_dense(output):
            return output
        saved_input = deferred.saved_input
        if not deferred.is_exclusive and type(layer) is nn.Linear and layer.weight.requires_grad:
            saved_input = input if output.dtype == input.dtype and input.is_contiguous() else None
        return Deferred(output, True, saved_input if output.requires_grad else None)

    def call_block(self, block: Any, deferred: Deferred) -> Deferred | None:
        """A block is fused already, but in a chain it gains the bias, pooling and recomputation."""
        bn, act = get_children(block)["bn"], get_children(block)["act"]
        if type(bn) is nn.SyncBatchNorm or self.was_hooked(bn) or self.was_hooked(act):
            return None
        if not (is_fusable_pair(bn, act) and has_standard_layout(deferred.value)):
            return None
        result = self.call_batch_norm(bn, deferred)
        return None if result is None else self.defer_step(result, TALU, act)

    def call_dropout(
        self, function: Any, deferred: Deferred, p: Any, training: Any, inplace: Any
    ) -> Deferred | None:
        """``function(input)`` applies a dropout with these settings."""
        if not ({type(p), type(training), type(inplace)} <= NUMBER_TYPES and 0 <= p < 1):
            return None
        if p == 0 or not training:
            return deferred
        input = self.evaluate_layer_input(deferred)
        if inplace and not deferred.is_exclusive:
            return None
        if self.recomputation is None:
            output = self.run_layer(function, input)
        else:
            output = self.recomputation.call_dropout(function, input, p)
        return Deferred(output, True, deferred.saved_input)

    def call_module(self, module: Any, input: Any) -> Any:
        if type(module) is nn.SyncBatchNorm and not self.is_compiling:
            return self.run_layer(call_batch_norm, module, self.flush(input))
        kind = op_registry.get_library_kind(module)
        if kind is None or self.was_hooked(module) or get_override_reason(module):
            return None
        if (deferred := self.read_input(input)) is None:
            return None
        if kind == SAVED_MODULE:
            act = op_registry.get_active_copy(module)
            is_plain = type(act) is TaLU and not (self.was_hooked(act) or get_override_reason(act))
            return self.defer_step(deferred, TALU, act) if is_plain else None
        if kind == FROZEN_NORM:
            return self.call_frozen_norm(module, deferred)
        # Checking every part of an adapter takes longer than anything that it gains by itself.
        if (self.pending or self.recomputation) and op_registry.is_plain_lora(module):
            hooked_modules = [each for each in module.modules() if self.was_hooked(each)]
            return None if hooked_modules else self.call_other_layer(module, PURE, deferred)
        return None

    def call_frozen_norm(self, layer: Any, deferred: Deferred) -> Deferred | None:
        """The kernel derives the scale and the shift, which takes the layer nine small ops."""
        norm: Any = op_registry.make_frozen_norm(layer)
        if norm is None or not self.has_shape(deferred.value, (4,), norm.weight.numel()):
            return None
        if (result := self.defer_step(deferred, SCALE, norm.weight)) is not None:
            result.chain.steps += (SHIFT,)
            result.chain.norm, result.chain.layer = norm, layer
        return result

    def call_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is torch.add or function is torch.mul:
            name = "add" if function is torch.add else "mul"
            return self.call_operator(name, *args) if len(args) == 2 and not kwargs else None
        bind = op_registry.get_binder(function)
        if bind is None or not self.is_tensor(args[0]):
            return None
        options = [self.read_operand(each) for each in args[1:]]
        for value in kwargs.values():
            self.read_operand(value)
        try:
            settings = bind(*options, **kwargs)
        except TypeError:
            return None
        deferred = self.read_input(args[0])
        if function is F.max_pool2d:
            return self.defer_step(deferred, POOL, None) if settings else None

        def run_separately(input: Tensor) -> Any:
            return function(input, *options, **kwargs)

        if function is F.dropout:
            return self.call_dropout(run_separately, deferred, *settings)
        step, norm = settings
        shape = self.evaluate_pooling(deferred).shape
        if (
            norm is None
            or len(shape) < 2
            or not {type(norm.eps), type(norm.momentum)} <= NUMBER_TYPES
        ):
            return None
        if step == INSTANCE_NORM:
            norm.group_count = shape[1]
        for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            if vector is not None and not (self.is_dense(vector) and vector.numel() == shape[1]):
                return None
        is_valid = self.has_shape(deferred.value, range(2, 6), shape[1], norm)
        return self.defer_norm(deferred, step, norm, run_separately) if is_valid else None

    def call_operator(self, name: str, left: Any, right: Any) -> Any:
        is_supported = self.is_tensor(left) and self.is_tensor(right)
        return self.apply_operator(name, left, right) if is_supported else None

    def find_rewritten(self, function: Any) -> Rewritten | None:
        """Return the code that can run in this context in place of a call of ``function``."""
        cls: Any = type(function)
        if cls is MethodType or cls is OpaqueCallee:
            rewritten = get_rewritten(function.__func__)
        elif isinstance(function, nn.Module) and has_builtin_call(cls):
            rewritten = get_bound_forward(function)
            is_same_mode = function.__dict__.get(RECOMPUTE, False) == self.recompute
            if rewritten is None or not is_same_mode or self.was_hooked(function):
                return None
        else:
            return None
        return None if rewritten is None or rewritten.is_decorated else rewritten

    def evaluate_layer_input(self, deferred: Deferred) -> Any:
        if self.is_synchronizing:  # All ranks must issue their collectives in one order.
            self.evaluate_pending()
        return self.evaluate_chain(deferred, NO_PATTERN)

    def evaluate_pooling(self, deferred: Deferred) -> Any:
        """Return a tensor that has the shape of ``deferred``."""
        is_pooled = deferred.chain is not None and deferred.chain.pool
        return self.evaluate_chain(deferred, NO_PATTERN) if is_pooled else deferred.value

    def is_unrelated_batch_counter(self, tensor: Any) -> bool:
        """Whether it is like ``num_batches_tracked``, and no pending chain reads or writes it."""
        is_counter = (
            type(tensor) is not Deferred and self.is_dense(tensor) and tensor.dtype is torch.int64
        )
        return is_counter and not any(
            each.norm is not None and each.norm.num_batches_tracked is not None
            for each in self.pending
        )

    # `fusion_report` overrides these.

    def get_method(self, receiver: Any, name: str) -> Any:
        return getattr(receiver, name)

    def run_body(self, rewritten: Rewritten, owner: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:  # This avoids merging two dicts.
            return rewritten.body(owner, args[0], _talu_context=self)
        return rewritten.body(owner, *args, **kwargs, _talu_context=self)

    def run_operator(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        return function(left, right)
