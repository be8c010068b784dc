"""A context that records each call of a TaLU, with its pattern or the reason why it has none."""

import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from .._ops.builtin_layers import is_alpha_on_channel_dim
from .._ops.chain import Norm
from .._torch_compat import BatchNormBase, NormBase, get_override_reason, has_no_hooks
from ..modules import BatchNormTaLU2d, TaLU
from .deferred import Deferred, PendingChain
from .op_registry import CONVOLUTIONS, LAYERS
from .patterns import ADD, BATCH_NORM, INSTANCE_NORM, OTHER_DIM, SCALE, SHIFT, TALU
from .rewriter import CONTEXT, Rewritten
from .runtime import Context

_NORM_TYPES = (NormBase, nn.GroupNorm)


class Record(NamedTuple):
    """The fields of a `Site`, with modules instead of their names."""

    act: nn.Module
    pattern: str = TALU
    layer: Any = None
    reason: str | None = None


class _Origin(NamedTuple):
    """Why a tensor continues no chain, and whether it is the output of a norm."""

    reason: str = "it follows no BatchNorm, GroupNorm, InstanceNorm, add or bias"
    is_norm: bool = False


@dataclass
class Recorder:
    """What the contexts of one report share."""

    records: list[Record] = field(default_factory=list)  # In call order.
    entered_modules: set[nn.Module] = field(default_factory=set)
    stop_reasons: dict[nn.Module, str] = field(default_factory=dict)  # Only of a prediction.
    symbolic_bodies: dict[Rewritten, Any] = field(default_factory=dict)  # Likewise.


def _get_skip_reason(module: nn.Module, base: Any = nn.Module) -> str | None:
    """Return why a call of ``module`` may do more than that of a built-in ``base``, or None."""
    if has_no_hooks(module) and not (type(module) in LAYERS and isinstance(module, base)):
        return "is a subclass or another class with its own forward"
    return get_override_reason(module)


def is_block(module: Any) -> bool:
    return inspect.getattr_static(type(module), "forward", None) is BatchNormTaLU2d.forward


def record_block(block: Any) -> Record:
    """Return the record of a `BatchNormTaLU2d` or the like, which is fused without `fuse`."""
    for module, base in ((block.act, TaLU), (block.bn, BatchNormBase)):
        if reason := _get_skip_reason(module, base):
            return Record(block.act, reason=f"the {type(module).__name__} {reason}")
    if not is_alpha_on_channel_dim(block.act):
        return Record(block.act, reason=OTHER_DIM)
    return Record(block.act, f"{BATCH_NORM} -> {TALU}", block.bn)


class RecordingContext(Context):
    def __init__(self, recorder: Recorder, recompute: bool = False) -> None:
        super().__init__(recompute)
        self.recorder = recorder
        self.indices: dict[Any, int] = {}  # The index of each pending chain's record.
        self.callers: dict[Any, Any] = {}  # The module that applies a chain's functional steps.
        self.origins: dict[int, tuple[Any, _Origin]] = {}  # By the id of a tensor.

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> bool:
        if super().call(function, *args, **kwargs):
            if type(function) is nn.SyncBatchNorm:
                self.set_producer(self.stack[-1], function, args)
            return True
        kwargs, args, callee = self.stack[-3:]
        del self.stack[-3:]
        if is_block(function):
            self.recorder.records.append(record_block(function))
        elif isinstance(function, TaLU):
            reason = self.get_origin(args[0]).reason if args else "its input is passed by keyword"
            if skip_reason := _get_skip_reason(function):
                reason = f"the {type(function).__name__} {skip_reason}"
            self.recorder.records.append(Record(function, reason=reason))
        self.stack.append(self.run_unknown(callee, args, kwargs))
        if isinstance(function, nn.Module):
            self.set_producer(self.stack[-1], function, args)
        return True

    def call_unary(self, function: Any, input: Any) -> Deferred | None:
        if isinstance(function, _NORM_TYPES):
            self.recorder.entered_modules.add(function)
        result = super().call_unary(function, input)
        # An identity returns its input, or a shared `Deferred` of it.
        if result is not None and result is not input and result.is_exclusive and not result.chain:
            self.set_producer(result.value, function, (input,))
        return result

    def run_unknown(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def run_body(self, rewritten: Rewritten, owner: Any, args: Any, kwargs: Any) -> Any:
        self.recorder.entered_modules.add(owner)
        return super().run_body(rewritten, owner, args, kwargs)

    def defer_step(self, deferred: Deferred, step: str, operand: Any) -> Deferred | None:
        if (result := super().defer_step(deferred, step, operand)) is None:
            return None
        if step == TALU:
            self.indices[result.chain] = len(self.recorder.records)
            self.recorder.records.append(Record(operand))
        elif (step in (SCALE, SHIFT) or type(operand) is Norm) and (frame := _find_user_frame()):
            self.callers[result.chain] = frame.f_locals.get(frame.f_code.co_varnames[0])
        return result

    def run_pattern(self, chain: PendingChain, reason: str) -> Any:
        pattern, caller = " -> ".join(chain.steps), self.callers.pop(chain, None)
        if chain.act is None:
            frame = _find_user_frame()
            location = f" (line {frame.f_lineno} of {frame.f_code.co_qualname})" if frame else ""
            reason = reason.format(pattern=pattern, location=location)
        else:
            origins = [self.get_origin(each) for each in (chain.result.value, chain.residual)]
            input_reason = origins[0].reason if pattern == TALU else None
            if chain.norm is None and ADD in chain.steps:
                # Either term may be the norm that the site was written to have.
                input_reason = next((each.reason for each in origins if each.is_norm), None)
            layer = chain.layer if isinstance(chain.layer, nn.Module) else caller
            record = Record(chain.act, pattern, layer, input_reason)
            self.recorder.records[self.indices.pop(chain)] = record
            reason = f"its input is the output of another site ({pattern})"
        output = self.run_steps(chain, reason)
        is_norm = chain.act is None and chain.norm is not None and SCALE not in chain.steps
        self.origins[id(output)] = weakref.ref(output), _Origin(reason, is_norm)
        return output

    def run_steps(self, chain: PendingChain, reason: str) -> Any:
        return super().run_pattern(chain, reason)

    def set_producer(self, output: Any, module: nn.Module, args: Any) -> None:
        if type(output) in self.tensor_types:
            origin = _Origin(_describe_producer(module, args), isinstance(module, _NORM_TYPES))
            self.origins[id(output)] = weakref.ref(output), origin

    def get_origin(self, tensor: Any) -> _Origin:
        reference, origin = self.origins.get(id(tensor), (lambda: None, _Origin()))
        return origin if reference() is tensor else _Origin()


def _describe_producer(module: Any, args: Any) -> str:
    subject = f"the {type(module).__name__} before it"
    if has_no_hooks(module) and not isinstance(module, (*_NORM_TYPES, *CONVOLUTIONS)):
        return f"it follows a module of class {type(module).__name__}"
    if reason := _get_skip_reason(module):
        return f"{subject} {reason}"
    if not args:
        return f"{subject} gets its input by keyword"
    if LAYERS[type(module)] == INSTANCE_NORM and module.track_running_stats:
        return f"{subject} tracks running statistics"
    if isinstance(module, _NORM_TYPES):
        return f"the input of {subject} is no batch, or neither contiguous nor channels-last"
    if module.bias is None:
        return f"{subject} has no bias to fold"
    return f"{subject} adds its own bias: on this device, with this padding, or as it is depthwise"


def _find_user_frame() -> Any:
    frame: Any = inspect.currentframe()
    while frame is not None and CONTEXT not in frame.f_code.co_varnames:
        frame = frame.f_back
    return frame
