"""The chains of steps that run as one op, and the conditions of each step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._ops.builtin_layers import call_batch_norm, get_alpha_for_input, is_alpha_on_channel_dim
from .._ops.chain import AFFINE, GROUP, TALU_FIRST, Norm
from .._ops.dispatch import BASE_TENSOR_TYPES
from .._ops.recompute import OutputCallback
from .._ops.runner import run_chain
from .._torch_compat import (
    CHANNELS_LAST_GROUP_NORM_DEVICE_TYPES,
    get_alpha,
    get_checkpoint_frame,
    get_weight_and_bias,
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


class Step(NamedTuple):
    """Both functions take a `Deferred` and the step's operand.

    Attributes:
        get_skip_reason: returns why the step cannot extend the chain, or start one, or else None.
        attach: adds the step to the chain.
    """

    get_skip_reason: Callable[[Deferred, Any], str | None]
    attach: Callable[[Deferred, Any], None]


def _check_bias(deferred: Deferred, layer: Any) -> str | None:
    weight, bias = get_weight_and_bias(layer)
    is_foldable = (
        type(bias) in BASE_TENSOR_TYPES
        and _get_device_type(bias) in BIAS_FOLDING_DEVICE_TYPES
        and type(weight) in BASE_TENSOR_TYPES
        # A depthwise convolution of contiguous input adds its bias in its own kernel.
        and not (1 < layer.groups == layer.in_channels and deferred.value.is_contiguous())
    )
    return None if is_foldable else NO_PATTERN


def _attach_bias(deferred: Deferred, layer: Any) -> None:
    deferred.chain.input_bias, deferred.chain.layer = get_weight_and_bias(layer)[1], layer


def _check_norm(deferred: Deferred, norm: Norm) -> str | None:
    input = deferred.value
    if deferred.chain is not None and deferred.chain.act is not None:
        return _check_after_activation(deferred, None)
    if input.is_contiguous() or has_standard_layout(input):
        return None
    # Of any other layout, the built-in op's output is certain only where it is contiguous.
    may_be_channels_last = input.dim() > 3 and not (
        input.shape[1] > 1 and input.shape[-1] > 1 and input.stride(1) > input.stride(-1)
    )
    return NO_PATTERN if may_be_channels_last or not (input.is_cpu or norm.kind == GROUP) else None


def _attach_batch_norm(deferred: Deferred, norm: Norm) -> None:
    chain = deferred.chain
    chain.norm, chain.needs_contiguous = norm, not has_standard_layout(deferred.value)
    if chain.act is not None:
        chain.order, chain.dim = TALU_FIRST, 1


def _attach_instance_norm(deferred: Deferred, norm: Norm) -> None:
    deferred.chain.norm, deferred.chain.needs_contiguous = norm, not deferred.value.is_contiguous()


def _attach_group_norm(deferred: Deferred, norm: Norm) -> None:
    input, device_type = deferred.value, _get_device_type(deferred.value)
    keeps_layout = device_type in CHANNELS_LAST_GROUP_NORM_DEVICE_TYPES
    (_attach_batch_norm if keeps_layout else _attach_instance_norm)(deferred, norm)
    if device_type in FLOAT32_GROUP_NORM_DEVICE_TYPES and torch.is_autocast_enabled(device_type):
        deferred.chain.dtype = torch.promote_types(input.dtype, torch.float32)


def _check_vector(deferred: Deferred, vector: Tensor) -> str | None:
    is_supported = vector.is_floating_point() and has_standard_layout(deferred.value)
    return None if is_supported else NO_PATTERN


def _attach_scale(deferred: Deferred, scale: Tensor) -> None:
    deferred.chain.norm = Norm(AFFINE, scale)
    deferred.chain.dtype = torch.promote_types(deferred.value.dtype, scale.dtype)


def _attach_shift(deferred: Deferred, shift: Tensor) -> None:
    chain = deferred.chain
    chain.dtype = torch.promote_types(chain.dtype or deferred.value.dtype, shift.dtype)
    if chain.norm is None:
        chain.input_bias = shift
    else:
        chain.norm.bias = shift


def _attach_residual(deferred: Deferred, residual: Tensor) -> None:
    deferred.chain.residual = residual


def _check_activation(deferred: Deferred, act: Any) -> str | None:
    """A fused op saves its operands for backward, where the separate ops save the TaLU's input."""
    input, chain = deferred.value, deferred.chain
    if chain is None:
        overwrites_shared_input = act.inplace and not deferred.is_exclusive
        return NO_PATTERN if overwrites_shared_input or not input.is_floating_point() else None
    if act.dim != 1 and chain.steps != (ADD,) and not is_alpha_on_channel_dim(act):
        return OTHER_DIM
    if not torch.is_grad_enabled():
        return None
    norm = chain.norm
    if SCALE in chain.steps:
        is_input_saved = norm.weight.requires_grad
    else:
        is_input_saved = norm is not None and (
            input.requires_grad or _any_requires_grad(chain.input_bias, norm.weight, norm.bias)
        )
    if is_input_saved or input is deferred.saved_input or not _needs_grad(input, chain, act):
        return None
    if not deferred.is_exclusive:
        return "the fused op would save a tensor that other code may overwrite"
    if chain.residual is not None and chain.residual is not deferred.saved_input:
        return "the fused op would save both terms of the add, which takes more memory"
    return None


def _attach_activation(deferred: Deferred, act: Any) -> None:
    input, chain = deferred.value, deferred.chain
    chain.act, chain.alpha = act, get_alpha_for_input(act, input, chain.residual)
    if chain.norm is None and chain.input_bias is None:
        chain.dim = act.dim
    if chain.is_residual_shared and torch.is_grad_enabled() and _needs_grad(input, chain, act):
        chain.residual = chain.residual.clone()


def _check_after_activation(deferred: Deferred, gate: Tensor | None) -> str | None:
    """The op of a longer chain must keep the layout, and be free to save the TaLU's input."""
    input, chain = deferred.value, deferred.chain
    if gate is None and not (has_standard_layout(input) and is_alpha_on_channel_dim(chain.act)):
        return NO_PATTERN
    if not torch.is_grad_enabled() or input.requires_grad or chain.alpha.requires_grad:
        return None
    is_safe = deferred.is_exclusive if gate is None else not gate.requires_grad
    return None if is_safe else NO_PATTERN


def _attach_gate(deferred: Deferred, gate: Tensor) -> None:
    deferred.chain.gate = gate


def _check_pooling(deferred: Deferred, _: None) -> str | None:
    shape = deferred.value.shape
    if len(shape) != 4 or 0 in shape or shape[2] == 1 or shape[3] == 1:
        return NO_PATTERN
    return _check_after_activation(deferred, None) if deferred.chain.steps == (TALU,) else None


def _attach_pooling(deferred: Deferred, _: None) -> None:
    deferred.chain.pool, deferred.chain.dim = True, 1


STEPS = {
    BIAS: Step(_check_bias, _attach_bias),
    BATCH_NORM: Step(_check_norm, _attach_batch_norm),
    GROUP_NORM: Step(_check_norm, _attach_group_norm),
    INSTANCE_NORM: Step(_check_norm, _attach_instance_norm),
    SCALE: Step(_check_vector, _attach_scale),
    SHIFT: Step(_check_vector, _attach_shift),
    ADD: Step(lambda deferred, residual: None, _attach_residual),
    TALU: Step(_check_activation, _attach_activation),
    MULTIPLY: Step(_check_after_activation, _attach_gate),
    POOL: Step(_check_pooling, _attach_pooling),
}


def match_operator(
    deferred: Deferred, step: str, operand: Tensor, is_swapped: bool, is_inplace: bool
) -> str | None:
    """Return the step that adds (`ADD`) or multiplies (`MULTIPLY`) ``operand`` to ``deferred``.

    None means that no step has the operator's shape, dtype and layout. ``is_swapped`` says that
    ``operand`` is the operator's left one, which decides the layout and may be overwritten.
    """
    input, chain = deferred.value, deferred.chain or PendingChain
    dtype, shape, operand_shape = chain.dtype or input.dtype, input.shape, operand.shape
    if chain.pool or not dtype.is_floating_point:
        return None
    if operand_shape == shape:
        if len(shape) == 0 or operand.dtype != dtype:
            return None
        if chain.needs_contiguous:
            return step if not is_swapped or operand.is_contiguous() else None
        if not is_swapped and has_standard_layout(input):
            return step
        return step if operand.stride() == input.stride() else None
    if len(shape) < 2 or (is_inplace and (is_swapped or operand.dtype != dtype)):
        return None
    vector_shape = (shape[1], *[1] * (len(shape) - 2))
    if tuple(operand_shape) not in (vector_shape, (1, *vector_shape)):
        return None
    return SHIFT if step == ADD else SCALE


def run_pattern(deferred: Deferred, on_output: OutputCallback | None) -> Tensor:
    """Run the chain as one op, or step by step if it ended before a TaLU."""
    input, chain = deferred.value, deferred.chain
    if chain.act is None:
        return _run_separately(input, chain)
    # In grad mode, overwriting the input would cost a copy of it for backward.
    if len(chain.steps) == 1 and chain.act.inplace and not torch.is_grad_enabled():
        return chain.act.forward(input)
    if chain.needs_contiguous or (chain.dtype is not None and chain.dtype != input.dtype):
        input = _convert_input(input, chain, deferred.is_exclusive)
    return run_chain(input, chain, on_output)


def _convert_input(input: Tensor, chain: PendingChain, is_exclusive: bool) -> Tensor:
    """Give ``input`` the dtype and the layout of the separate ops' output."""
    dtype, needs_contiguous = chain.dtype or input.dtype, chain.needs_contiguous
    # A convolution would undo either conversion.
    if (weight := chain.consumer_weight) is not None and chain.residual is None:
        device_type = input.device.type
        if torch.is_autocast_enabled(device_type) and dtype is torch.float32:
            dtype = input.dtype if input.dtype is torch.get_autocast_dtype(device_type) else dtype
        if has_standard_layout(input) and has_standard_layout(weight):
            needs_contiguous = needs_contiguous and weight.is_contiguous()
    if needs_contiguous:
        return input.to(dtype, memory_format=torch.contiguous_format, copy=True)
    # The separate ops save their copy, so other code may overwrite the input.
    return input.to(dtype, copy=torch.is_grad_enabled() and not is_exclusive)


def _run_separately(input: Tensor, chain: PendingChain) -> Tensor:
    # Other code may hold or have saved the chain's input, unless it is a convolution's output.
    # No step saves its own output.
    is_folded, norm, output = chain.steps[0] == BIAS, chain.norm, input
    if (bias := chain.input_bias) is not None:
        if is_folded:  # As the convolution would have added it.
            bias = bias.to(input.dtype).view(-1, *[1] * (input.dim() - 2))
        output = _add_term(output, bias, is_folded)
    if norm is not None and norm.kind != AFFINE:
        output = call_batch_norm(chain.layer, output)
    elif norm is not None:
        output = output * norm.weight  # type: ignore[operator]
        output = output if norm.bias is None else _add_term(output, norm.bias, True)
    if chain.residual is not None:
        output = _add_term(output, chain.residual, len(chain.steps) > 1)
    return output


def _add_term(input: Tensor, term: Tensor, is_temporary: bool) -> Tensor:
    # A selective checkpoint may cache an op's output, and then forbids overwriting it.
    may_be_cached = is_dynamo_compiling() or get_checkpoint_frame() is not None
    is_inplace = is_temporary and term.dtype == input.dtype and not may_be_cached
    return input.add_(term) if is_inplace else input + term


def _needs_grad(input: Tensor, chain: PendingChain, act: Any) -> bool:
    weight, bias = (None, None) if chain.norm is None else (chain.norm.weight, chain.norm.bias)
    return _any_requires_grad(input, get_alpha(act), chain.input_bias, chain.residual, weight, bias)


def _any_requires_grad(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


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
