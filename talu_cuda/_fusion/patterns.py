"""The chains of operations that run as one op, and the conditions under which they may."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from .._ops.batch_norm import check_batch_norm
from .._ops.builtin_batch_norm import get_batch_norm_args, use_fused_collectives
from .._ops.dispatch import BASE_TENSOR_TYPES, call_kernel, select_backend
from .._ops.layers import (
    get_alpha_for_input,
    is_alpha_on_channel_dim,
    run_affine_talu,
    run_batch_norm_talu,
    run_talu_batch_norm,
)
from .._ops.recompute import report_output
from .._torch_compat import (
    get_alpha,
    get_checkpoint_frame,
    get_weight_and_bias,
    has_process_group,
    make_batch_norm_registries,
    map_instances,
)
from ..functional import add_talu, gated_talu, talu

# The steps of a chain, each with its operand.
BIAS = "bias"  # The bias of the convolution that computed the chain's input without it.
NORM = "BatchNorm"  # The module, or a `FunctionalBatchNorm`.
SCALE, SHIFT = "scale", "shift"  # A per-channel tensor, shaped to broadcast.
ADD, MULTIPLY = "add", "multiply"  # A tensor of the input's shape.
TALU = "TaLU"  # The module.
POOL = "max-pool"  # None.

# The device types on which a convolution leaves its bias to the fused op. cuDNN adds it in a
# separate kernel, whereas oneDNN adds it at no cost.
BIAS_FOLDING_DEVICE_TYPES = {"cuda"}

OTHER_DIM = "its alphas lie along another dim than the channels; use dim=1"

type Steps = dict[str, Any]


class Deferred:
    """The result of applying ``steps`` to ``value``, not yet computed. One variable holds it.

    ``value`` is a tensor for which `is_dense` holds.

    Attributes:
        chain: the names of the steps, joined as in `PATTERNS`.
        is_exclusive: whether ``value`` is a temporary that no other code can read or overwrite.
        shared_steps: the steps whose operand is not such a temporary.
        saved_input: a tensor that a layer upstream of ``value`` has saved for backward.
        statistics: the buffers that the `NORM` step updates.
        builder: the `ChainBuilder` in which the chain is pending.
    """

    def __init__(self, value: Any, is_exclusive: bool, saved_input: Any = None) -> None:
        self.value, self.is_exclusive, self.saved_input = value, is_exclusive, saved_input
        self.chain = ""
        self.steps: Steps = {}
        self.shared_steps: tuple[str, ...] = ()
        self.statistics: tuple[Any, ...] = ()
        self.builder: Any = None

    # Rewritten code never calls the members below. They let a debugger read the variable.

    def read_tensor(self) -> Tensor:
        if self.builder is not None:
            self.builder.flush()
        self.is_exclusive = False
        return self.value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.read_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_instances(cls, cls.read_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _delegate_to_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.read_tensor(), name)(*args)


_ARITHMETIC = ("neg", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "pow", "matmul")
for _name in ("repr", "getitem", "lt", "le", "gt", "ge", *_ARITHMETIC):
    setattr(Deferred, f"__{_name}__", _delegate_to_tensor(f"__{_name}__"))


class FunctionalBatchNorm:
    """``F.batch_norm`` with its arguments bound. Dynamo cannot trace `make_batch_norm`."""

    def __init__(self, channel_count: int, arguments: tuple[Any, ...]) -> None:
        self.num_features, self.arguments = channel_count, arguments
        self.training, self.momentum, self.eps = arguments[4:]
        self.track_running_stats = True
        self._parameters, self._buffers = make_batch_norm_registries(*arguments[:4])

    def __call__(self, input: Tensor) -> Tensor:
        return F.batch_norm(input, *self.arguments)


def _run_batch_norm_talu(input: Tensor, steps: Steps, on_output: Any) -> Tensor:
    bn, act, residual, pool = steps[NORM], steps[TALU], steps.get(ADD), POOL in steps
    bias = steps.get(BIAS)
    # The runtime has checked the modules and the residual. Going through `run_batch_norm_talu`
    # would repeat that, which takes as long as a small kernel.
    if on_output is None and type(bn) is not nn.SyncBatchNorm:
        mean, var, weight, shift, training, momentum, eps, counter = get_batch_norm_args(bn)
        alpha, operands = get_alpha(act), (residual, weight, shift, mean, var, counter)
        native = select_backend("batch_norm_talu", input, alpha, (*operands, bias))
        if native is not None:
            kernel = native.batch_norm_talu if training else native.batch_norm_talu_eval
            options = (training, momentum, eps, None, bias, False, pool)
            return call_kernel(kernel, check_batch_norm, (input, *operands), alpha, options)[0]
    return run_batch_norm_talu(
        bn, act, input, residual, input_bias=bias, pool=pool, on_output=on_output
    )


def _run_talu_batch_norm(input: Tensor, steps: Steps, on_output: Any) -> Tensor:
    act, bn, bias, pool = steps[TALU], steps[NORM], steps.get(BIAS), POOL in steps
    return run_talu_batch_norm(act, bn, input, input_bias=bias, pool=pool, on_output=on_output)


def _run_affine_talu(input: Tensor, steps: Steps, on_output: Any) -> Tensor:
    scale = steps[SCALE].reshape(-1) if SCALE in steps else None
    shift = steps[SHIFT].reshape(-1) if SHIFT in steps else None
    if BIAS in steps:  # Autocast would have cast it for the convolution.
        shift = steps[BIAS].to(input.dtype)
    return run_affine_talu(
        steps[TALU], input, scale, shift, steps.get(ADD), pool=POOL in steps, on_output=on_output
    )


def _run_add_talu(input: Tensor, steps: Steps, on_output: Any) -> Tensor:
    return _run_pointwise(add_talu, steps[TALU], input, steps[ADD], on_output)


def _run_gated_talu(input: Tensor, steps: Steps, on_output: Any) -> Tensor:
    return _run_pointwise(gated_talu, steps[TALU], input, steps[MULTIPLY], on_output)


def _run_talu(act: Any, input: Tensor, on_output: Any) -> Tensor:
    # In grad mode, overwriting the input would cost a copy of it for backward.
    if act.inplace and not torch.is_grad_enabled():
        return act.forward(input)
    return _run_pointwise(_apply_talu, act, input, None, on_output)


def _apply_talu(input: Tensor, other: None, alpha: Tensor, dim: int) -> Tensor:
    return talu(input, alpha, False, dim)


def _run_pointwise(op: Any, act: Any, input: Tensor, other: Any, on_output: Any) -> Tensor:
    alpha = get_alpha_for_input(act, input)
    output = op(input, other, alpha, act.dim)
    if on_output is not None:
        report_output(on_output, output, op, (input, other), (alpha,), (act.dim,))
    return output


def is_sharded(act: Any, input: Tensor) -> bool:
    """Whether tensor parallelism makes alpha's gradient a sum that only `_run_pointwise` takes."""
    return get_alpha_for_input(act, input) is not get_alpha(act)


_RUNNERS = {
    _run_batch_norm_talu: [
        (*prefix, NORM, *suffix)
        for prefix in ((), (BIAS,))
        for suffix in ((TALU,), (ADD, TALU), (TALU, POOL))
    ],
    _run_talu_batch_norm: [
        (*prefix, TALU, NORM, *suffix) for prefix in ((), (BIAS,)) for suffix in ((), (POOL,))
    ],
    _run_affine_talu: [
        (*prefix, *suffix)
        for prefix in ((BIAS,), (SCALE,), (SHIFT,), (SCALE, SHIFT))
        for suffix in ((TALU,), (ADD, TALU), (TALU, POOL))
    ]
    + [(TALU, POOL)],
    _run_add_talu: [(ADD, TALU)],
    _run_gated_talu: [(TALU, MULTIPLY)],
}
# Each prefix of a pattern that contains the TaLU is a pattern too, or the TaLU alone.
PATTERNS: dict[str, Callable[[Tensor, Steps, Any], Tensor]] = {
    " -> ".join(steps): runner for runner, patterns in _RUNNERS.items() for steps in patterns
}
# TRANSITIONS[chain][step] is the longer chain, if some pattern starts with it.
TRANSITIONS: dict[str, dict[str, str]] = {}
for _steps in (steps for patterns in _RUNNERS.values() for steps in patterns):
    for _index, _step in enumerate(_steps):
        _chain = " -> ".join(_steps[: _index + 1])
        TRANSITIONS.setdefault(" -> ".join(_steps[:_index]), {})[_step] = _chain
        TRANSITIONS.setdefault(_chain, {})


def run_chain(deferred: Deferred, on_output: Any) -> Tensor:
    """Run the fused op that matches the chain, or else its steps one by one."""
    output, steps = deferred.value, deferred.steps
    if deferred.chain in PATTERNS:
        return PATTERNS[deferred.chain](output, steps, on_output)
    # Other code may hold or have saved the chain's input, unless it is a convolution's output.
    # No step saves its own output.
    is_temporary = BIAS in steps
    for step, operand in steps.items():
        if step == TALU:
            output = _run_talu(operand, output, on_output)
        elif step == NORM:
            output = call_batch_norm(operand, output)
        elif step == SCALE:
            output = output * operand
        else:
            term = operand
            if step == BIAS:
                term = operand.to(output.dtype).view(-1, *[1] * (output.dim() - 2))
            is_inplace = is_temporary and term.dtype == output.dtype and not _may_cache_outputs()
            output = output.add_(term) if is_inplace else output + term
        is_temporary = True
    return output


def _may_cache_outputs() -> bool:
    """Whether a selective checkpoint may hold an op's output, which it then forbids overwriting."""
    return is_dynamo_compiling() or get_checkpoint_frame() is not None


def call_batch_norm(bn: Any, input: Any) -> Any:
    """``bn(input)``, with the collectives of the fused op, which other ranks may be running."""
    if type(bn) is not nn.SyncBatchNorm or is_dynamo_compiling():
        return bn(input)
    with use_fused_collectives(bn):
        return bn(input)


def prepare_activation(deferred: Deferred, act: Any) -> str | None:
    """Make the chain safe to end in ``act``, or return the reason why it cannot be.

    A fused op saves its operands for backward, whereas the separate ops save the TaLU's input.
    """
    input, steps = deferred.value, deferred.steps
    if act.dim != 1 and deferred.chain != ADD and not is_alpha_on_channel_dim(act):
        return OTHER_DIM
    if not torch.is_grad_enabled():
        return None
    if has_process_group() and is_sharded(act, input):
        return "its input is a shard under tensor parallelism"
    if NORM in steps:
        is_input_saved = input.requires_grad or _any_requires_grad(
            [steps.get(BIAS), *get_weight_and_bias(steps[NORM])]
        )
    else:
        is_input_saved = SCALE in steps and steps[SCALE].requires_grad
    if not is_input_saved and input is not deferred.saved_input:
        operands = [steps.get(step) for step in (BIAS, SCALE, SHIFT, ADD)]
        if not _any_requires_grad([input, get_alpha(act), *operands]):
            return None
        if not deferred.is_exclusive:
            return "the fused op would save a tensor that other code may overwrite"
        if ADD in steps and steps[ADD] is not deferred.saved_input:
            return "the fused op would save both terms of the add, which takes more memory"
    for step in deferred.shared_steps:
        if not (steps[step] is deferred.saved_input or (step == SCALE and input.requires_grad)):
            steps[step] = steps[step].clone()
    return None


def _any_requires_grad(tensors: list[Any]) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def is_dense(value: Any) -> bool:
    """Whether ``value`` is a strided tensor whose operators are PyTorch's own."""
    return (
        type(value) in BASE_TENSOR_TYPES and value.layout is torch.strided and not value.is_nested
    )


def has_standard_layout(tensor: Tensor) -> bool:
    """Whether it is contiguous or channels-last. BatchNorm keeps no other layout; our ops do."""
    if tensor.is_contiguous():
        return True
    if tensor.dim() not in (4, 5):
        return False
    strides = tensor.stride()
    return strides[1] == 1 and strides[0] >= strides[2] >= strides[-2] >= strides[-1] > 0


def is_batch_norm_output_contiguous(input: Tensor) -> bool:
    """Whether the built-in BatchNorm is sure to turn a non-standard layout into the contiguous."""
    if not input.is_cpu or input.dim() < 4:
        return input.is_cpu
    # Anything else might pass for channels-last.
    return input.shape[1] > 1 and input.shape[-1] > 1 and input.stride(1) > input.stride(-1)


def match_operand(
    deferred: Deferred, step: str, operand: Any, is_swapped: bool, is_inplace: bool
) -> str | None:
    """Return the step that adds (`ADD`) or multiplies (`MULTIPLY`) ``operand`` to the chain.

    None means that no step has the operator's shape, dtype and layout. ``is_swapped`` says that
    ``operand`` is the operator's left one, which decides the layout and may be overwritten.
    """
    input, steps = deferred.value, deferred.steps
    if POOL in steps:
        return None
    dtype, shape = input.dtype, input.shape
    if not dtype.is_floating_point:
        return None
    if SCALE in steps:
        dtype = torch.promote_types(dtype, steps[SCALE].dtype)
    if SHIFT in steps:
        dtype = torch.promote_types(dtype, steps[SHIFT].dtype)
    if operand.shape == shape:
        if len(shape) == 0 or operand.dtype != dtype:
            return None
        if not is_swapped and (NORM in steps or has_standard_layout(input)):
            return step
        return step if operand.stride() == input.stride() else None
    if len(shape) < 2 or (is_inplace and (is_swapped or operand.dtype != dtype)):
        return None
    vector_shape = (shape[1], *[1] * (len(shape) - 2))
    if tuple(operand.shape) not in (vector_shape, (1, *vector_shape)):
        return None
    is_supported = operand.is_floating_point() and has_standard_layout(input)
    return (SHIFT if step == ADD else SCALE) if is_supported else None
