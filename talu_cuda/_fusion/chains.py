"""Build chains of deferred operations along the pattern table, and compute them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._ops.builtin_batch_norm import INPUT_RANKS, is_fusable_batch_norm
from .._ops.collectives import get_sync_group
from .._ops.dispatch import BASE_TENSOR_TYPES
from .._ops.layers import get_hooked_modules, is_fusable_activation
from .._torch_compat import (
    can_push_saved_tensor_hooks,
    get_alpha,
    get_batch_norm_state,
    get_children,
    has_no_hooks,
    has_process_group,
    is_alias,
    make_batch_norm,
)
from . import known_code, patterns
from .patterns import ADD, BIAS, MULTIPLY, NORM, POOL, TALU, TRANSITIONS, Deferred
from .recomputation import Recomputation

# Why a chain was computed before a TaLU could extend it.
SECOND_READER = "has a second reader, or passes through a container or a function"
UNKNOWN_CODE = "was computed early, because other code runs before the TaLU"
NO_PATTERN = "is part of a chain that matches no pattern"

_CHAINS_OF_ONE_INPUT = (NORM, BIAS, f"{BIAS} -> {NORM}")
_MAX_ITEM_COUNT = 8
_NORMS_BY_RANK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


class ChainBuilder:
    """The pending chains of one call. A `defer_` method returns None to decline an operation."""

    tensor_types: frozenset[type] = BASE_TENSOR_TYPES

    def __init__(self, recompute: bool) -> None:
        self.pending: list[Deferred] = []
        self.is_synchronizing = False  # Whether a pending BatchNorm will issue collectives.
        self.recomputation: Recomputation | None = None
        self.is_compiling = is_dynamo_compiling()
        self.is_unhooked: Callable[[nn.Module], bool] = has_no_hooks
        if not self.is_compiling:
            if recompute:
                self.recomputation = Recomputation()
            if (hooked_modules := get_hooked_modules()) is not None:
                self.is_unhooked = functools.partial(_was_never_hooked, hooked_modules)

    def materialize(self, value: Any) -> Any:
        """Return ``value`` as the user's code may see it."""
        if type(value) is not Deferred:
            return value
        tensor = self.compute(value, SECOND_READER)
        value.is_exclusive = False
        return tensor

    def share(self, value: Any) -> Any:
        """Return ``value`` for a read of its variable that is not the last."""
        if type(value) is not Deferred:
            return value
        return Deferred(self.materialize(value), False, value.saved_input)

    def flush(self, value: Any = None) -> Any:
        """Compute every pending chain, in order, and return ``value`` materialized."""
        while self.pending:
            self.compute(self.pending[0], UNKNOWN_CODE)
        self.is_synchronizing = False
        if self.recomputation is not None:
            self.recomputation.clear()  # A write through `data` changes no version counter.
        return self.materialize(value) if type(value) is Deferred else value

    def read_operand(self, value: Any) -> Any:
        """Return ``value`` materialized, for an operation that calls its special methods."""
        if type(value) is Deferred:
            value = self.materialize(value)
        if (self.pending or self.recomputation) and not self.is_inert(value):
            self.flush()
        return value

    def read_container(self, value: Any) -> Any:
        """`read_operand` for a subscript or ``**``, which calls no method of the items."""
        return value if type(value) in known_code.CONTAINER_TYPES else self.read_operand(value)

    # Extending chains.

    def defer_activation(self, act: Any, deferred: Deferred) -> Deferred | None:
        if deferred.chain:
            is_matched = TALU in TRANSITIONS[deferred.chain]
            reason = patterns.prepare_activation(deferred, act) if is_matched else NO_PATTERN
            if reason is not None:
                self.compute(deferred, reason)
        elif (act.inplace and not deferred.is_exclusive) or not deferred.value.is_floating_point():
            return None
        return self.extend(deferred, TALU, act)

    def defer_batch_norm(self, bn: Any, deferred: Deferred) -> Any:
        weight, bias, mean, var, counter = get_batch_norm_state(bn)
        statistics = (mean, var, counter) if bn.training and mean is not None else ()
        is_synchronized = type(bn) is nn.SyncBatchNorm and get_sync_group(bn) is not None
        if is_synchronized and self.is_compiling:
            return None  # Compiled code cannot follow one rank's hooks: all use the built-in op.
        # Another pending chain may read the statistics that this one updates.
        for other in self.pending[:]:
            if other is not deferred and (
                is_synchronized
                or self.is_synchronizing
                or other.chain not in _CHAINS_OF_ONE_INPUT
                or self.may_alias(other.statistics, (weight, bias, mean, var, counter))
                or self.may_alias(statistics, _get_operands(other))
            ):
                self.compute(other, UNKNOWN_CODE)
        if deferred.chain and not (
            NORM in TRANSITIONS[deferred.chain] and self.can_follow_activation(deferred, NORM, None)
        ):
            self.compute(deferred, NO_PATTERN)
        # `Module.type` casts the counter too. An error must be raised at the user's call.
        is_counter_valid = counter is None or counter.dtype is torch.int64
        if not (is_counter_valid and self.prepare_batch_norm(deferred, bn)):
            return self.run_layer(patterns.call_batch_norm, bn, self.flush(deferred))
        deferred.statistics = statistics
        self.is_synchronizing = is_synchronized
        return self.extend(deferred, NORM, bn)

    def defer_block(self, block: Any, deferred: Deferred) -> Deferred | None:
        """A block is fused already, but in a chain it gains the bias, pooling and recomputation."""
        bn, act = get_children(block)["bn"], get_children(block)["act"]
        if not (
            self.is_unhooked(bn)
            and self.is_unhooked(act)
            and type(bn) is not nn.SyncBatchNorm
            and is_fusable_batch_norm(bn)
            and is_fusable_activation(act)
            and self.can_keep_layout(act, deferred.value)
        ):
            return None
        result = self.defer_batch_norm(bn, deferred)
        return self.defer_activation(act, result if result is deferred else Deferred(result, True))

    def defer_functional_batch_norm(self, deferred: Deferred, arguments: tuple[Any, ...]) -> Any:
        mean, var, weight, bias, training, momentum, eps = arguments
        if (
            deferred.value.dim() not in _NORMS_BY_RANK
            or not all(each is None or type(each) in self.tensor_types for each in arguments[:4])
            or (mean is None) != (var is None)
            or (mean is None and not training)
            or not {type(training), type(momentum), type(eps)} <= known_code.NUMBER_TYPES
        ):
            return None
        for operand in (weight, bias):
            if type(operand) is not nn.Parameter:
                self.read_operand(operand)
        return self.defer_batch_norm(self.make_batch_norm(deferred.value, arguments), deferred)

    def defer_pooling(self, deferred: Deferred, /, *args: Any, **kwargs: Any) -> bool:
        is_matched = (
            POOL in TRANSITIONS[deferred.chain]
            and "input" not in kwargs
            and known_code.is_2x2_pooling(*args, **kwargs)
            and self.can_pool(deferred.value)
            and (deferred.chain != TALU or self.can_follow_activation(deferred, POOL, None))
        )
        if is_matched:
            self.extend(deferred, POOL, None)
        return is_matched

    def defer_operator(
        self, step: str, left: Deferred, right: Deferred, is_inplace: bool
    ) -> Deferred | None:
        """Extend the chain of one operand by the other, if a pattern can follow from that."""
        is_candidate = right.chain or right.is_exclusive
        if is_candidate and _rank_operand(right, step) > _rank_operand(left, step):
            orders = (right, left), (left, right)
        else:
            orders = (left, right), (right, left)
        for deferred, other in orders:
            operand = self.compute(other, NO_PATTERN) if other.chain else other.value
            name = self.match_operand(deferred, step, operand, deferred is right, is_inplace)
            if name is None:
                continue
            if name not in TRANSITIONS[deferred.chain] or (
                name == MULTIPLY and not self.can_follow_activation(deferred, name, operand)
            ):
                self.compute(deferred, NO_PATTERN)
            if name in TRANSITIONS[deferred.chain]:
                is_safe = other.is_exclusive or operand is deferred.saved_input
                if not (is_safe or type(operand) is nn.Parameter):
                    deferred.shared_steps += (name,)
                if other.saved_input is deferred.value or deferred.saved_input is None:
                    deferred.saved_input = other.saved_input
                return self.extend(deferred, name, operand)
        return None

    def can_follow_activation(self, deferred: Deferred, step: str, operand: Any) -> bool:
        """Whether the op of a longer chain may save the TaLU's input, and keeps the layout."""
        act, input = deferred.steps.get(TALU), deferred.value
        if act is None:
            return True
        if step != MULTIPLY and not self.can_keep_layout(act, input):
            return False
        if not torch.is_grad_enabled() or input.requires_grad or get_alpha(act).requires_grad:
            return True
        return not operand.requires_grad if step == MULTIPLY else deferred.is_exclusive

    def extend(self, deferred: Deferred, step: str, operand: Any) -> Deferred:
        if not deferred.chain:
            self.pending.append(deferred)
            deferred.builder = self
        deferred.chain = TRANSITIONS[deferred.chain][step]
        deferred.steps[step] = operand
        return deferred

    def compute(self, deferred: Deferred, reason: str | None) -> Any:
        """Run the chain and return its result. ``reason`` says why it ends here, for the report."""
        if deferred.chain:
            if self.pending[-1] is deferred:
                self.pending.pop()
            else:
                self.pending = [each for each in self.pending if each is not deferred]
            try:
                deferred.value = self.run_chain(deferred, reason)
            finally:
                deferred.chain, deferred.steps, deferred.shared_steps = "", {}, ()
                deferred.builder = None
            deferred.is_exclusive, deferred.statistics = True, ()
        return deferred.value

    # Small predicates and conversions.

    def is_tensor(self, value: Any) -> bool:
        return type(value) is Deferred or self.is_dense(value)

    def read_input(self, value: Any) -> Any:
        """Return a known operation's input as a `Deferred`, or None if it is no dense tensor."""
        if type(value) is not Deferred:
            if not self.is_dense(value):
                return None
            value = Deferred(value, False)
        is_shared = not (value.chain or value.is_exclusive)
        if is_shared and self.pending and self.may_alias_statistics(value.value):
            self.flush()
        return value

    def is_inert(self, value: Any) -> bool:
        """Whether reading ``value`` neither runs the user's code nor depends on a pending chain."""
        cls = type(value)
        if cls in known_code.CONTAINER_TYPES:  # Only what is as small and flat as a shape.
            return len(value) <= _MAX_ITEM_COUNT and all(
                type(item) not in known_code.CONTAINER_TYPES and self.is_inert(item)
                for item in ([*value, *value.values()] if cls is dict else value)
            )
        if cls in self.tensor_types:
            return self.is_dense(value) and not self.may_alias_statistics(value)
        return cls in known_code.INERT_TYPES

    def is_foreign_counter(self, tensor: Tensor) -> bool:
        """Whether it is like ``num_batches_tracked``, and no pending chain reads or writes it."""
        return tensor.dtype is torch.int64 and not any(
            NORM in each.steps and get_batch_norm_state(each.steps[NORM])[-1] is not None
            for each in self.pending
        )

    # Everything that reads a tensor's shape or computes. `fusion_report` overrides these.

    def is_dense(self, value: Any) -> bool:
        return patterns.is_dense(value)

    def may_alias(self, written: tuple[Any, ...], read: tuple[Any, ...]) -> bool:
        return any(
            self.is_compiling or is_alias(target, tensor)  # Dynamo cannot compare storages.
            for target in written
            for tensor in read
            if target is not None and tensor is not None
        )

    def may_alias_statistics(self, tensor: Tensor) -> bool:
        """Whether it may be a view of a buffer that a pending BatchNorm has yet to update."""
        if self.is_compiling and tensor.requires_grad:  # Running statistics never do.
            return False
        return any(self.may_alias(each.statistics, (tensor,)) for each in self.pending)

    def can_fold_bias(self, weight: Tensor, bias: Tensor, input: Tensor) -> bool:
        return (
            ("cuda" if input.is_cuda else "cpu" if input.is_cpu else None)
            in patterns.BIAS_FOLDING_DEVICE_TYPES
            and input.dim() == weight.dim()
            and type(bias) in BASE_TENSOR_TYPES
            and type(weight) in BASE_TENSOR_TYPES
        )

    def can_keep_layout(self, act: Any, input: Tensor) -> bool:
        return (
            patterns.has_standard_layout(input)
            and patterns.is_alpha_on_channel_dim(act)
            and not (has_process_group() and patterns.is_sharded(act, input))
        )

    def can_pool(self, input: Tensor) -> bool:
        return input.dim() == 4 and input.shape[2] > 1 and input.shape[3] > 1

    def prepare_batch_norm(self, deferred: Deferred, bn: Any) -> bool:
        """Give the input the layout of the built-in op's output. Return whether that succeeded."""
        input = deferred.value
        shape = input.shape
        if len(shape) not in INPUT_RANKS.get(type(bn), _NORMS_BY_RANK):
            return False
        if shape[1] != bn.num_features or 0 in shape:
            return False
        if input.is_contiguous() or patterns.has_standard_layout(input):
            return True
        if not patterns.is_batch_norm_output_contiguous(input):
            return False
        deferred.value, deferred.is_exclusive = input.contiguous(), True
        return True

    def make_batch_norm(self, input: Tensor, arguments: tuple[Any, ...]) -> Any:
        """Return the operand of the `NORM` step for ``F.batch_norm(input, *arguments)``."""
        channel_count = input.shape[1] if arguments[0] is None else arguments[0].numel()
        if self.is_compiling:
            return patterns.FunctionalBatchNorm(channel_count, arguments)
        return make_batch_norm(_NORMS_BY_RANK[input.dim()], channel_count, arguments)

    def match_operand(self, deferred: Deferred, step: str, *args: Any) -> str | None:
        return patterns.match_operand(deferred, step, *args)

    def run_layer(self, function: Callable[..., Any], layer: Any, input: Any, *args: Any) -> Any:
        if self.recomputation is None:
            return function(layer, input, *args)
        return self.recomputation.call_with_handles(function, layer, input, *args)

    def run_chain(self, deferred: Deferred, reason: str | None) -> Any:
        recomputation = self.recomputation
        if recomputation is None or not (torch.is_grad_enabled() and can_push_saved_tensor_hooks()):
            return patterns.run_chain(deferred, None)
        if TALU in deferred.steps or NORM in deferred.steps:
            for operand in (deferred.value, deferred.steps.get(ADD), deferred.steps.get(MULTIPLY)):
                recomputation.retain_output(operand)
        return patterns.run_chain(deferred, recomputation.register_output)


def _was_never_hooked(hooked_modules: set[nn.Module], module: nn.Module) -> bool:
    if not has_no_hooks(module):
        hooked_modules.add(module)
    return module not in hooked_modules


def _get_operands(deferred: Deferred) -> tuple[Any, ...]:
    """Return the tensors that one of `_CHAINS_OF_ONE_INPUT` reads."""
    steps = deferred.steps
    state = get_batch_norm_state(steps[NORM]) if NORM in steps else ()
    return deferred.value, steps.get(BIAS), *state


def _rank_operand(deferred: Deferred, step: str) -> int:
    """Rank the operands of an operator: the chain of the higher one is extended."""
    transitions = TRANSITIONS[deferred.chain]
    if deferred.chain and (step in transitions or (step == MULTIPLY and TALU in deferred.steps)):
        return 3 if NORM in deferred.steps else 2
    return 1 if deferred.chain or deferred.is_exclusive else 0
