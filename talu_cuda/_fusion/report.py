"""Which sites of a model are fused, and why the others are not."""

import contextlib
import copy
import functools
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .._model_checks import require_module
from .._torch_compat import BUFFERS, clone_tensors
from ..modules import TaLU
from .binding import context_factory, get_skip_reason, select_modules
from .patterns import TALU
from .prediction import PredictingContext
from .recording import Record, Recorder, RecordingContext, is_block, record_block
from .rewriter import get_bound_forward


@dataclass(frozen=True)
class Site:
    """One call of a TaLU.

    Attributes:
        activation: the TaLU's name in the model.
        pattern: what runs as one op, such as ``"BatchNorm -> TaLU"``, or just ``"TaLU"``.
        layer: the name of the BatchNorm in the pattern, or else of its convolution.
        reason: why no more was fused.
    """

    activation: str
    pattern: str = TALU
    layer: str | None = None
    reason: str | None = None

    @property
    def fused(self) -> bool:
        return self.pattern != TALU

    def __str__(self) -> str:
        outcome = self.pattern if self.fused else "not fused"
        layer = f", with {self.layer}" if self.layer else ""
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.activation or '(model)'}: {outcome}{layer}{reason}"


class FusionReport(tuple[Site, ...]):
    """A model's sites, in call order. It prints as one line for each."""

    is_prediction = False

    @property
    def fused(self) -> list[Site]:
        return [site for site in self if site.fused]

    @property
    def unfused(self) -> list[Site]:
        return [site for site in self if not site.fused]

    def __repr__(self) -> str:
        note = " (a prediction; pass example inputs to confirm it)" if self.is_prediction else ""
        return "\n".join([f"{len(self.fused)} of {len(self)} sites fused{note}", *map(str, self)])


def fusion_report(model: nn.Module, /, *example_args: Any, **example_kwargs: Any) -> FusionReport:
    """List each call of a `TaLU` with the pattern that it runs in, or the reason for none.

    With example inputs, it calls ``model`` and records what ran, then restores the buffers, the
    attributes and the random generators. Without them, it predicts a call in grad mode.
    """
    require_module(model, "fusion_report")
    recorder = Recorder()
    has_inputs = bool(example_args or example_kwargs)
    if has_inputs:
        if any(map(is_lazy, [*model.parameters(), *model.buffers()])):
            raise ValueError(
                "fusion_report: model has an uninitialized lazy module, which the example inputs "
                "would initialize. Call the model once first"
            )
        with _isolate_state(model), _record_calls(recorder):
            model(*clone_tensors(example_args), **clone_tensors(example_kwargs))
    else:
        with torch.inference_mode(False), torch.enable_grad():
            for module in model.modules():
                # A parent may call the items of a Sequential one by one.
                items = module if isinstance(module, nn.Sequential) else ()
                if recorder.entered_modules.isdisjoint([module, *items]):
                    PredictingContext(recorder).predict_module(module)
    names = {module: name for name, module in model.named_modules()}
    records = [*recorder.records, *_explain_remaining(model, recorder, has_inputs)]
    report = FusionReport(
        Site(names[record.act], record.pattern, names.get(record.layer), record.reason)
        for record in records
        if record.act in names
    )
    report.is_prediction = not has_inputs
    return report


def _explain_remaining(model: nn.Module, recorder: Recorder, has_inputs: bool) -> Iterator[Record]:
    """Yield a record for each TaLU that no rewritten code was seen to call."""
    selected, seen = set(select_modules(model)), {record.act for record in recorder.records}
    callers: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        # Only the parent of a container such as ModuleList can call its items.
        is_container = getattr(type(module), "forward", None) is nn.Module.forward
        for child in module.children():
            callers.setdefault(child, callers.get(module, module) if is_container else module)
        if not isinstance(module, TaLU) or module in seen:
            continue
        caller = callers.get(module)
        name = type(caller).__name__
        if is_block(caller):
            yield record_block(caller)
            continue
        if caller is None:
            reason = "no forward calls it"
        elif caller not in selected:
            reason = f"the forward of {name} has no pattern, or is not rewritten"
        elif get_bound_forward(caller) is None:
            reason = get_skip_reason(caller) or "call fuse on the model as it is now"
        else:
            reason = f"{name} did not call it, or only from a nested function or unknown code"
            if caller in recorder.stop_reasons:
                reason = f"it cannot be predicted in {name}: {recorder.stop_reasons[caller]}"
            reason += "" if has_inputs else "; pass example inputs to fusion_report"
        yield Record(module, reason=reason)


@contextlib.contextmanager
def _record_calls(recorder: Recorder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        token = context_factory.set(functools.partial(RecordingContext, recorder))
        stack.callback(context_factory.reset, token)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextlib.contextmanager
def _isolate_state(model: nn.Module) -> Iterator[None]:
    """Give each module copies of its buffers, lists, dicts and sets, and restore it afterwards."""
    copies: dict[int, Any] = {}

    def get_copy(value: Any, make_copy: Any) -> Any:
        if id(value) not in copies:  # What was shared stays shared.
            copies[id(value)] = make_copy(value)
        return copies[id(value)]

    states = [(vars(module), dict(dict.items(vars(module)))) for module in model.modules()]
    devices = {each.device.index for each in model.parameters() if each.is_cuda}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        for state, original in states:
            stack.callback(state.update, original)
            stack.callback(state.clear)
            for name, value in original.items():
                if type(value) in (list, dict, set):
                    state[name] = get_copy(value, copy.copy)
                elif type(value) is torch.Tensor:
                    state[name] = get_copy(value, clone_tensors)
        for buffers in [vars(module)[BUFFERS] for module in model.modules()]:
            buffers.update({name: get_copy(each, clone_tensors) for name, each in buffers.items()})
        yield
