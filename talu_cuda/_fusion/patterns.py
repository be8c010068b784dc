"""The chains of steps that run as one op, and the conditions of each step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops.builtin_layers import get_alpha_for_input, is_alpha_on_channel_dim
from .._ops.chain import AFFINE, TALU_FIRST, Norm
from .._ops.dispatch import BASE_TENSOR_TYPES
from .._torch_compat import (
    CHANNELS_LAST_GROUP_NORM_DEVICE_TYPES,
    get_weight_and_bias,
    suggest_memory_format,
)
from .deferred import Deferred, PendingChain

# The steps, each with its operand.
BIAS = "bias"  # A convolution, which computes the chain's input without its bias.
BATCH_NORM, GROUP_NORM, INSTANCE_NORM = "BatchNorm", "GroupNorm", "InstanceNorm"  # A `Norm`.
SCALE, SHIFT = "scale", "shift"  # A per-channel tensor, shaped to broadcast.
ADD, MULTIPLY = "add", "multiply"  # A tensor of the input's shape.
TALU = "TaLU"  # The module.
POOL = "max-pool"  # None.

_PREFIXES = (BATCH_NORM,), (BIAS, BATCH_NORM), (BIAS,), (SCALE,), (SHIFT,), (SCALE, SHIFT)
# By name. Each prefix of a pattern that contains the TaLU is a pattern too, or the TaLU alone.
PATTERNS: dict[str, tuple[str, ...]] = {
    " -> ".join(steps): steps
    for steps in (
        *((*start, *end) for start in _PREFIXES for end in ((TALU,), (ADD, TALU), (TALU, POOL))),
        *((*start, TALU, BATCH_NORM, *end) for start in ((), (BIAS,)) for end in ((), (POOL,))),
        *((norm, *end) for norm in (GROUP_NORM, INSTANCE_NORM) for end in ((TALU,), (ADD, TALU))),
        *((ADD, TALU), (TALU, POOL), (TALU, MULTIPLY)),
    )
}
PARTIAL_PATTERNS = frozenset(
    steps[: index + 1] for steps in PATTERNS.values() for index in range(len(steps))
)

# cuDNN adds a convolution's bias in a separate kernel, whereas oneDNN adds it at no cost.
BIAS_FOLDING_DEVICE_TYPES = {"cuda"}
# Where autocast runs ``group_norm`` in float32.
FLOAT32_GROUP_NORM_DEVICE_TYPES = {"cuda"}

# Why a chain ends before a TaLU. The report fills in the fields.
MULTIPLE_USERS = (
    "the {pattern} before it has a second reader, or passes through a container or a function"
)
UNKNOWN_CODE = (
    "the {pattern} before it was computed early, because other code runs before the TaLU{location}"
)
NO_PATTERN = "the {pattern} before it is part of a chain that matches no pattern"
OTHER_DIM = "its alphas lie along another dim than the channels; use dim=1"

_EMPTY_CHAIN = PendingChain(1.0)


def can_fold_bias(layer: Any, weight: Tensor, bias: Tensor, input: Tensor) -> bool:
    """The condition of `BIAS`, which must be known before the convolution ``layer`` runs."""
    return (
        _get_device_type(bias) in BIAS_FOLDING_DEVICE_TYPES
        and {type(weight), type(bias)} <= BASE_TENSOR_TYPES
        # A depthwise convolution of contiguous input adds its bias in its own kernel.
        and not (1 < layer.groups == layer.in_channels and input.is_contiguous())
    )


def _append_bias(deferred: Deferred, chain: PendingChain, layer: Any) -> None:
    chain.input_bias, chain.layer = get_weight_and_bias(layer)[1], layer


def _append_batch_norm(deferred: Deferred, chain: PendingChain, norm: Norm) -> str | None:
    input = deferred.value
    is_contiguous = input.is_contiguous()
    # Off the CPU, the built-in op takes some channels-last strides for contiguous ones.
    is_ambiguous = not (is_contiguous or input.is_cpu) and 1 in input.shape
    if is_ambiguous and suggest_memory_format(input) == torch.contiguous_format:
        return NO_PATTERN
    if chain.act is not None:
        if not _can_follow_activation(deferred, chain, None):
            return NO_PATTERN
        chain.order, chain.dim = TALU_FIRST, 1
    elif not (is_contiguous or has_standard_layout(input)):
        # On the CPU the built-in op's output is then contiguous, or else perhaps channels-last.
        is_certain = input.dim() < 4 or (
            input.shape[1] > 1 and input.shape[-1] > 1 and input.stride(1) > input.stride(-1)
        )
        if not (is_certain and input.is_cpu):
            return NO_PATTERN
        chain.needs_contiguous = True
    chain.norm = norm
    return None


def _append_instance_norm(deferred: Deferred, chain: PendingChain, norm: Norm) -> None:
    chain.norm, chain.needs_contiguous = norm, not deferred.value.is_contiguous()


def _append_group_norm(deferred: Deferred, chain: PendingChain, norm: Norm) -> str | None:
    input, device_type = deferred.value, _get_device_type(deferred.value)
    _append_instance_norm(deferred, chain, norm)
    if device_type in FLOAT32_GROUP_NORM_DEVICE_TYPES and torch.is_autocast_enabled(device_type):
        chain.dtype = torch.promote_types(input.dtype, torch.float32)
    if chain.needs_contiguous and device_type in CHANNELS_LAST_GROUP_NORM_DEVICE_TYPES:
        # The built-in op's rule is slow, and differs only by the strides of dims of size 1.
        is_standard = has_standard_layout(input)
        if (is_standard and 1 not in input.shape) or suggest_memory_format(
            input
        ) != torch.contiguous_format:
            chain.needs_contiguous = False
            return None if is_standard else NO_PATTERN
    return None


def _append_scale(deferred: Deferred, chain: PendingChain, scale: Tensor) -> str | None:
    if not (scale.is_floating_point() and has_standard_layout(deferred.value)):
        return NO_PATTERN
    chain.norm = Norm(AFFINE, scale)
    chain.dtype = torch.promote_types(deferred.value.dtype, scale.dtype)
    return None


def _append_shift(deferred: Deferred, chain: PendingChain, shift: Tensor) -> str | None:
    if not (shift.is_floating_point() and has_standard_layout(deferred.value)):
        return NO_PATTERN
    chain.dtype = torch.promote_types(chain.dtype or deferred.value.dtype, shift.dtype)
    if chain.norm is None:
        chain.input_bias = shift
    else:
        chain.norm.bias = shift
    return None


def _append_residual(deferred: Deferred, chain: PendingChain, residual: Tensor) -> None:
    chain.residual = residual


def _append_activation(deferred: Deferred, chain: PendingChain, act: Any) -> str | None:
    """A fused op saves its operands for backward, where the separate ops save the TaLU's input."""
    input, norm, residual = deferred.value, chain.norm, chain.residual
    if not chain.steps:
        if (act.inplace and not deferred.is_exclusive) or not input.is_floating_point():
            return NO_PATTERN
    elif act.dim != 1 and chain.steps != (ADD,) and not is_alpha_on_channel_dim(act):
        return OTHER_DIM
    elif torch.is_grad_enabled():
        vectors: Any = (chain.input_bias, norm.weight, norm.bias) if norm else (chain.input_bias,)
        is_trainable = input.requires_grad or _any_requires_grad(*vectors)
        if is_trainable or _any_requires_grad(act.alpha, residual):
            # A norm saves its input for any gradient, and a scale only for its own.
            is_saved = norm and (vectors[1].requires_grad if SCALE in chain.steps else is_trainable)
            if not (is_saved or input is deferred.saved_input):
                # Only in place of both a scale and a shift does a copy of the input pay off.
                if not (deferred.is_exclusive or chain.steps == (SCALE, SHIFT)):
                    return "the fused op would save a tensor that other code may overwrite"
                if residual is not None and residual is not deferred.saved_input:
                    return "the fused op would save both terms of the add, which takes more memory"
                chain.is_input_shared = not deferred.is_exclusive
            if chain.is_residual_shared:
                chain.residual = residual.clone()  # type: ignore[union-attr]
    chain.act, chain.alpha = act, get_alpha_for_input(act, input, residual)
    if norm is None and chain.input_bias is None:
        chain.dim = act.dim
    return None


def _append_gate(deferred: Deferred, chain: PendingChain, gate: Tensor) -> str | None:
    if not _can_follow_activation(deferred, chain, gate):
        return NO_PATTERN
    chain.gate = gate
    return None


def _append_pooling(deferred: Deferred, chain: PendingChain, _: None) -> str | None:
    shape = deferred.value.shape
    if len(shape) != 4 or 0 in shape or shape[2] == 1 or shape[3] == 1:
        return NO_PATTERN
    if chain.steps == (TALU,) and not _can_follow_activation(deferred, chain, None):
        return NO_PATTERN
    chain.pool, chain.dim = True, 1
    return None


def _can_follow_activation(deferred: Deferred, chain: Any, gate: Tensor | None) -> bool:
    """Whether the op of a longer chain keeps the layout, and may save the TaLU's input."""
    input = deferred.value
    if gate is None and not (has_standard_layout(input) and is_alpha_on_channel_dim(chain.act)):
        return False
    if not torch.is_grad_enabled() or input.requires_grad or chain.alpha.requires_grad:
        return True
    return deferred.is_exclusive if gate is None else not gate.requires_grad


# Each entry appends its step to the chain of a `Deferred`, or returns the reason why it cannot.
STEPS: dict[str, Callable[[Deferred, PendingChain, Any], str | None]] = {
    BIAS: _append_bias,
    BATCH_NORM: _append_batch_norm,
    GROUP_NORM: _append_group_norm,
    INSTANCE_NORM: _append_instance_norm,
    SCALE: _append_scale,
    SHIFT: _append_shift,
    ADD: _append_residual,
    TALU: _append_activation,
    MULTIPLY: _append_gate,
    POOL: _append_pooling,
}


def match_operator(
    deferred: Deferred, step: str, operand: Tensor, is_swapped: bool, is_inplace: bool
) -> str | None:
    """Return the step that adds (`ADD`) or multiplies (`MULTIPLY`) ``operand`` to ``deferred``.

    None means that no step has the operator's shape, dtype and layout. ``is_swapped`` says that
    ``operand`` is the operator's left one, which decides the layout and may be overwritten.
    """
    input, chain = deferred.value, deferred.chain or _EMPTY_CHAIN
    dtype, shape, operand_shape = chain.dtype or input.dtype, input.shape, operand.shape
    if chain.pool or not dtype.is_floating_point:
        return None
    if operand_shape == shape:
        if len(shape) == 0 or operand.dtype != dtype:
            return None
        if chain.needs_contiguous:
            return step if not is_swapped or operand.is_contiguous() else None
        # A factor's gradient gets the input's layout. On the CPU, the built-in InstanceNorm's
        # backward is wrong for one sample's channels-last gradient.
        if not is_swapped and (
            has_standard_layout(input) if step == ADD else input.is_contiguous()
        ):
            return step
        return step if operand.stride() == input.stride() else None
    if len(shape) < 2 or (is_inplace and (is_swapped or operand.dtype != dtype)):
        return None
    vector_shape = (shape[1], *[1] * (len(shape) - 2))
    if tuple(operand_shape) not in (vector_shape, (1, *vector_shape)):
        return None
    return SHIFT if step == ADD else SCALE


def _any_requires_grad(*tensors: Tensor | None) -> bool:
    return True in [tensor is not None and tensor.requires_grad for tensor in tensors]


def _get_device_type(tensor: Tensor) -> str:
    return "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else ""  # Faster than `device`.


def has_standard_layout(tensor: Tensor) -> bool:
    """Whether it is contiguous or channels-last. BatchNorm keeps no other layout; our ops do."""
    if tensor.is_contiguous():
        return True
    strides = tensor.stride()
    is_image = len(strides) in (4, 5)
    return (
        is_image and strides[1] == 1 and strides[0] >= strides[2] >= strides[-2] >= strides[-1] > 0
    )
