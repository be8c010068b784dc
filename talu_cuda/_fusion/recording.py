"""A context that records each call of a TaLU, with its pattern or the reason why it has none."""

import inspect
import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn

from .._torch_compat import BatchNormBase, has_no_hooks
from ..modules import BatchNormTaLU2d, TaLU
from .chains import NO_PATTERN, SECOND_READER, UNKNOWN_CODE
from .known_code import CONVOLUTIONS, DROPOUT, IDENTITY, LAYERS
from .patterns import (
    ADD,
    BIAS,
    NORM,
    OTHER_DIM,
    SCALE,
    SHIFT,
    TALU,
    Deferred,
    is_alpha_on_channel_dim,
)
from .rewriter import CONTEXT, Rewritten
from .runtime import Context


@dataclass(frozen=True)
class Record:
    """The fields of a `Site`, with modules instead of their names."""

    act: nn.Module
    pattern: str = TALU
    layer: nn.Module | None = None
    reason: str | None = None


def describe_irregularity(module: nn.Module, base: type) -> str | None:
    """Return why a call of ``module`` may do more than that of a built-in ``base``, or None."""
    cls = type(module)
    if not has_no_hooks(module):
        return "has hooks; remove them"
    if cls not in LAYERS or not issubclass(cls, base):
        return "is a subclass or another class with its own forward"
    if "forward" in vars(module) or cls.forward is not LAYERS[cls][1]:
        return "has a patched forward"
    return None


def is_block(module: Any) -> bool:
    return inspect.getattr_static(type(module), "forward", None) is BatchNormTaLU2d.forward


def record_block(block: Any) -> Record:
    """Return the record of a `BatchNormTaLU2d` or the like, which is fused without `fuse`."""
    for module, base in ((block.act, TaLU), (block.bn, BatchNormBase)):
        if irregularity := describe_irregularity(module, base):
            return Record(block.act, reason=f"the {type(module).__name__} {irregularity}")
    if not is_alpha_on_channel_dim(block.act):
        return Record(block.act, reason=OTHER_DIM)
    return Record(block.act, f"{NORM} -> {TALU}", block.bn)


class Recorder:
    """What the contexts of one report share."""

    def __init__(self) -> None:
        self.records: list[Record | None] = []  # In call order; None until the chain is computed.
        self.entered_modules: set[nn.Module] = set()


class RecordingContext(Context):
    def __init__(self, recorder: Recorder, recompute: bool = False) -> None:
        super().__init__(recompute)
        self.recorder = recorder
        self.indices: dict[Deferred, int] = {}  # The position of each pending TaLU's record.
        self.layers: dict[Deferred, Any] = {}  # The module that a chain's record names.
        self.reasons: dict[int, tuple[Any, str]] = {}  # Why a tensor, by id, continues no chain.

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> bool:
        if not super().call(function, *args, **kwargs):
            kwargs, args, callee = self.stack[-3:]
            del self.stack[-3:]
            self.record_unknown_call(function, args)
            self.stack.append(self.run_unknown(callee, args, kwargs))
            if isinstance(function, nn.Module) and self.is_tensor(self.stack[-1]):
                self.set_reason(self.stack[-1], _describe_producer(function, args))
        return True

    def run_unknown(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def record_unknown_call(self, function: Any, args: Any) -> None:
        if is_block(function):
            self.recorder.records.append(record_block(function))
        elif isinstance(function, TaLU):
            if irregularity := describe_irregularity(function, TaLU):
                reason = f"the {type(function).__name__} {irregularity}"
            else:
                reason = self.get_reason(args[0]) if args else "its input is passed by keyword"
            self.recorder.records.append(Record(function, reason=reason))

    def call_unary(self, function: Any, input: Any) -> Deferred | None:
        if isinstance(function, BatchNormBase):
            self.recorder.entered_modules.add(function)
        result = super().call_unary(function, input)
        if result is None:
            if isinstance(function, BatchNormBase) and type(self.stack[-2]) in self.tensor_types:
                self.set_reason(self.stack[-2], _describe_producer(function, (input,)))
        elif result.chain == BIAS and type(function) in CONVOLUTIONS:
            self.layers[result] = function
        elif not result.chain and LAYERS[type(function)][0] not in (IDENTITY, DROPOUT):
            self.set_reason(result.value, _describe_producer(function, (input,)))
        return result

    def run_body(self, rewritten: Rewritten, owner: Any, args: Any, kwargs: Any) -> Any:
        self.recorder.entered_modules.add(owner)
        return super().run_body(rewritten, owner, args, kwargs)

    def extend(self, deferred: Deferred, step: str, operand: Any) -> Deferred:
        if step == TALU:
            self.indices[deferred] = len(self.recorder.records)
            self.recorder.records.append(None)
        elif step == NORM and "affine" in vars(operand):
            self.layers[deferred] = operand
        elif step in (NORM, SCALE, SHIFT) and (frame := _find_user_frame()) is not None:
            # A functional BatchNorm, a scale or a shift is named after the module that applies it.
            self.layers[deferred] = frame.f_locals.get(frame.f_code.co_varnames[0])
        return super().extend(deferred, step, operand)

    def run_chain(self, deferred: Deferred, reason: str | None) -> Any:
        steps, chain, layer = deferred.steps, deferred.chain, self.layers.pop(deferred, None)
        if TALU in steps:
            is_complete = NORM in steps or SCALE in steps
            input_reason = self.get_reason(deferred.value) if chain == TALU else None
            if not is_complete and ADD in steps:
                # Either term may be the BatchNorm that the site was written to have.
                reasons = map(self.get_reason, (deferred.value, steps[ADD]))
                input_reason = next(
                    (each for each in reasons if each.startswith("the Batch")), None
                )
            record = Record(steps[TALU], chain, layer, input_reason)
            self.recorder.records[self.indices.pop(deferred)] = record
        output = self.run_steps(deferred, reason)
        if reason == UNKNOWN_CODE and (frame := _find_user_frame()) is not None:
            reason += f" (line {frame.f_lineno} of {frame.f_code.co_qualname})"
        if TALU in steps:
            self.set_reason(output, f"its input is the output of another site ({chain})")
        elif reason is not None and reason.startswith((SECOND_READER, UNKNOWN_CODE, NO_PATTERN)):
            self.set_reason(output, f"the {chain} before it {reason}")
        elif reason is not None:
            self.set_reason(output, reason)
        return output

    def run_steps(self, deferred: Deferred, reason: str | None) -> Any:
        return super().run_chain(deferred, reason)

    def set_reason(self, tensor: Any, reason: str) -> None:
        self.reasons[id(tensor)] = weakref.ref(tensor), reason

    def get_reason(self, tensor: Any) -> str:
        reference, reason = self.reasons.get(id(tensor), (lambda: None, ""))
        return reason if reference() is tensor else "it follows no BatchNorm, add or bias"


def _describe_producer(module: nn.Module, args: Any) -> str:
    name = type(module).__name__
    base = next((cls for cls in (BatchNormBase, *CONVOLUTIONS) if isinstance(module, cls)), None)
    if base is None:
        if has_no_hooks(module):
            return f"it follows a module of class {name}"
        return f"the {name} before it has hooks; remove them"
    if irregularity := describe_irregularity(module, base):
        return f"the {name} before it {irregularity}"
    if not args:
        return f"the {name} before it gets its input by keyword"
    if base is BatchNormBase:
        return f"the input of the {name} before it is neither contiguous nor channels-last"
    if module.bias is None:
        return f"the {name} before it has no bias to fold"
    return f"the {name} before it adds its own bias on this device or with this padding"


def _find_user_frame() -> Any:
    frame: Any = inspect.currentframe()
    while frame is not None and CONTEXT not in frame.f_code.co_varnames:
        frame = frame.f_back
    return frame
