"""Build chains of deferred operations along the pattern table, and evaluate them."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._ops.builtin_layers import get_hooked_modules
from .._ops.chain import BATCH, GROUP, Norm
from .._ops.dispatch import BASE_TENSOR_TYPES
from .._ops.runner import run_chain
from .._torch_compat import can_push_saved_tensor_hooks, has_no_hooks, is_alias
from . import patterns
from .deferred import Deferred, PendingChain
from .op_registry import CONTAINER_TYPES, SIDE_EFFECT_FREE_TYPES
from .patterns import ADD, MULTIPLE_USERS, NO_PATTERN, PARTIAL_PATTERNS, STEPS, UNKNOWN_CODE
from .recomputation import Recomputation
from .separate_ops import convert_input, run_separately

_MAX_ITEM_COUNT = 8


class ChainBuilder:
    """The pending chains of one call. A `defer_` method returns None to decline an operation."""

    tensor_types: tuple[type, ...] = tuple(BASE_TENSOR_TYPES)

    def __init__(self, recompute: bool) -> None:
        self.pending: list[PendingChain] = []
        self.is_synchronizing = False  # Whether a pending BatchNorm will issue collectives.
        self.is_compiling = is_compiling = is_dynamo_compiling()
        self.recomputation = Recomputation() if recompute and not is_compiling else None
        self.hooked_modules = None if is_compiling else get_hooked_modules()

    def materialize(self, value: Any) -> Any:
        """Return ``value`` as the user's code may see it."""
        if type(value) is not Deferred:
            return value
        return self.materialize_alias(value).value

    def materialize_alias(self, value: Any) -> Any:
        """Return ``value`` for a read of its variable that is not the last."""
        if type(value) is Deferred:
            if value.chain is not None:
                self.evaluate_chain(value, MULTIPLE_USERS)
            value.is_exclusive = False
        return value

    def flush(self, value: Any = None) -> Any:
        """Prepare for unknown code, and return ``value`` materialized."""
        if self.pending:
            self.evaluate_pending()
        if self.recomputation is not None:
            self.recomputation.clear()  # A write through `data` changes no version counter.
        return self.materialize_alias(value).value if type(value) is Deferred else value

    def read_operand(self, value: Any) -> Any:
        """Return ``value`` materialized, for an operation that calls its special methods."""
        if type(value) is Deferred:
            value = self.materialize_alias(value).value
        if (self.pending or self.recomputation) and not self.is_side_effect_free(value):
            self.flush()
        return value

    def read_container(self, value: Any) -> Any:
        """`read_operand` for a subscript or ``**``, which calls no method of the items."""
        return value if type(value) in CONTAINER_TYPES else self.read_operand(value)

    def read_input(self, value: Any) -> Any:
        """Return a known operation's input as a `Deferred`, or None if it is no dense tensor."""
        if type(value) is not Deferred:
            if not self.is_dense(value):
                return None
            value = Deferred(value, False)
        elif value.is_exclusive or value.chain is not None:
            return value
        if self.pending and self.may_alias_statistics(value.value):
            self.evaluate_pending()
        return value

    def defer_step(self, deferred: Deferred, step: str, operand: Any) -> Deferred | None:
        """Append ``step`` to the chain of ``deferred``, or else start a new chain with it."""
        append_step, value = STEPS[step], deferred.value
        if (chain := deferred.chain) is not None:
            steps = (*chain.steps, step)
            reason = (
                append_step(deferred, chain, operand) if steps in PARTIAL_PATTERNS else NO_PATTERN
            )
            if reason is None:
                deferred.chain = deferred.value = None
            else:
                value, chain = self.evaluate_chain(deferred, reason), None
        if chain is None:
            chain, steps = PendingChain(1.0), (step,)
            if steps not in PARTIAL_PATTERNS or append_step(deferred, chain, operand):
                return None
            chain.builder = self
            self.pending.append(chain)
        # A new object, so that a debugger never shows this result for an older variable.
        result = Deferred(value, deferred.is_exclusive, deferred.saved_input)
        result.chain, chain.result, chain.steps = chain, result, steps
        return result

    def defer_norm(self, deferred: Deferred, step: str, norm: Norm, layer: Any) -> Deferred | None:
        """``layer(input)`` runs ``norm`` separately."""
        is_synchronized = norm.process_group is not None
        if is_synchronized and self.is_compiling:
            return None  # Compiled code cannot follow one rank's hooks: all use the built-in op.
        # The kernels reject these, and the built-in ops may not. `Module.type` casts the counter.
        counter = norm.num_batches_tracked
        if norm.eps <= 0 or (counter is not None and counter.dtype is not torch.int64):
            return None
        statistics: Any = ()
        if norm.kind == BATCH and norm.running_mean is not None:
            statistics = norm.running_mean, norm.running_var, counter
        for other in self.pending[:]:
            if other is not deferred.chain and (
                is_synchronized
                or self.is_synchronizing
                or self.may_alias(other.statistics, _get_operands(norm))
                or self.may_alias(statistics, _get_operands(other.norm, other))
            ):
                self.evaluate_chain(other.result, UNKNOWN_CODE)
        result = self.defer_step(deferred, step, norm)
        if result is not None:
            result.chain.layer, result.chain.statistics = layer, statistics
            self.is_synchronizing = is_synchronized
        return result

    def defer_operator(
        self, operator: str, left: Deferred, right: Deferred, is_inplace: bool
    ) -> Deferred | None:
        """Extend the chain of one operand by the other, if a pattern can follow from that."""
        is_swapped = (right.chain is not None or right.is_exclusive) and (
            _rank_operand(right, operator) > _rank_operand(left, operator)
        )
        for is_right in (is_swapped, not is_swapped):
            deferred, other = (right, left) if is_right else (left, right)
            operand = self.evaluate_chain(other, NO_PATTERN)
            step = patterns.match_operator(deferred, operator, operand, is_right, is_inplace)
            result = None if step is None else self.defer_step(deferred, step, operand)
            if result is not None:
                is_safe = other.is_exclusive or operand is result.saved_input
                if other.saved_input is result.value or result.saved_input is None:
                    result.saved_input = other.saved_input
                if step == ADD and not (is_safe or operand is result.saved_input):
                    result.chain.is_residual_shared = True
                return result
        return None

    def evaluate_pending(self) -> None:
        while self.pending:
            self.evaluate_chain(self.pending[0].result, UNKNOWN_CODE)

    def evaluate_chain(self, deferred: Deferred, reason: str) -> Any:
        """Run the chain and return its result. ``reason`` says why it ends here, for the report."""
        if (chain := deferred.chain) is not None:
            if self.pending[-1] is chain:
                self.pending.pop()
            else:
                self.pending = [each for each in self.pending if each is not chain]
            if self.is_synchronizing and chain.norm and chain.norm.process_group is not None:
                self.is_synchronizing = False
            deferred.chain = None
            deferred.value, deferred.is_exclusive = self.run_pattern(chain, reason), True
        return deferred.value

    def is_tensor(self, value: Any) -> bool:
        return type(value) is Deferred or self.is_dense(value)

    def is_dense(self, value: Any) -> bool:
        """Whether ``value`` is a strided tensor whose operators are PyTorch's own."""
        is_plain = type(value) in self.tensor_types
        return is_plain and value.layout is torch.strided and not value.is_nested

    def is_side_effect_free(self, value: Any) -> bool:
        """Whether reading ``value`` neither runs the user's code nor depends on a pending chain."""
        cls = type(value)
        if cls in CONTAINER_TYPES:  # Only what is as small and flat as a shape.
            return len(value) <= _MAX_ITEM_COUNT and all(
                type(item) not in CONTAINER_TYPES and self.is_side_effect_free(item)
                for item in ([*value, *value.values()] if cls is dict else value)
            )
        if cls in self.tensor_types:
            return self.is_dense(value) and not self.may_alias_statistics(value)
        return cls in SIDE_EFFECT_FREE_TYPES

    def was_hooked(self, module: nn.Module) -> bool:
        """Whether it has hooks, or had them in the forward pass of the active checkpoint."""
        if self.hooked_modules is None:
            return not has_no_hooks(module)
        if not has_no_hooks(module):
            self.hooked_modules.add(module)
        return module in self.hooked_modules

    def may_alias_statistics(self, tensor: Tensor) -> bool:
        """Whether it may be a view of a buffer that a pending BatchNorm has yet to update."""
        return True in [self.may_alias(each.statistics, (tensor,)) for each in self.pending]

    def may_alias(self, statistics: tuple[Any, ...], tensors: tuple[Any, ...]) -> bool:
        for buffer in statistics:
            for tensor in tensors:
                if buffer is not None and tensor is not None and self.is_alias(buffer, tensor):
                    return True
        return False

    # A prediction overrides the methods below, since it has no tensors.

    def is_alias(self, buffer: Tensor, tensor: Tensor) -> bool:
        # Dynamo cannot compare storages. Running statistics never require grad.
        return not tensor.requires_grad if self.is_compiling else is_alias(buffer, tensor)

    def has_shape(
        self, input: Tensor, ranks: Container[int], channel_count: int, norm: Norm | None = None
    ) -> bool:
        """Whether a layer accepts ``input`` as a batch. Its own call must raise any error."""
        shape = input.shape
        if len(shape) not in ranks or shape[1] != channel_count or 0 in shape:
            return False
        if norm is None or norm.kind != GROUP:
            return True
        is_divisible = norm.group_count > 0 and channel_count % norm.group_count == 0
        has_variance = input.numel() > shape[0] * norm.group_count
        return is_divisible and has_variance and input.is_floating_point()

    def run_layer(self, function: Callable[..., Any], *args: Any) -> Any:
        if self.recomputation is None:
            return function(*args)
        return self.recomputation.call_with_handles(function, *args)

    def run_pattern(self, chain: PendingChain, reason: str) -> Any:
        """Run the chain as one op, or step by step if it ended before a TaLU."""
        input, act, on_output = chain.result.value, chain.act, None
        recomputation = self.recomputation
        if recomputation is not None and torch.is_grad_enabled() and can_push_saved_tensor_hooks():
            on_output = recomputation.register_recompute_fn
            if act is not None or chain.norm is not None:
                for operand in (input, chain.residual, chain.gate):
                    recomputation.retain_output(operand)
        if act is None:
            return run_separately(input, chain)
        # In grad mode, overwriting the input would cost a copy of it for backward.
        if len(chain.steps) == 1 and act.inplace and not torch.is_grad_enabled():
            return act.forward(input)
        is_promoted = chain.dtype is not None and chain.dtype != input.dtype
        if is_promoted or chain.needs_contiguous or chain.is_input_shared:
            input = convert_input(input, chain)
        return run_chain(input, chain, on_output)


def _get_operands(norm: Norm | None, chain: PendingChain | None = None) -> tuple[Any, ...]:
    """Return the tensors that ``norm`` and the other steps of ``chain`` read."""
    tensors = (chain.result.value, chain.input_bias, chain.residual, chain.gate) if chain else ()
    if norm is None:
        return tensors
    statistics = norm.running_mean, norm.running_var, norm.num_batches_tracked
    return *tensors, *statistics, norm.weight, norm.bias


def _rank_operand(deferred: Deferred, operator: str) -> int:
    """Rank the operands of an operator: the chain of the higher one is extended."""
    chain = deferred.chain
    if chain is None:
        return 1 if deferred.is_exclusive else 0
    if (*chain.steps, operator) in PARTIAL_PATTERNS or (operator != ADD and chain.act is not None):
        return 2 if chain.norm is None or patterns.SCALE in chain.steps else 3
    return 1
