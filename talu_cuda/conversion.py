"""Put TaLU into an existing model, and keep its alphas out of weight decay."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

from ._conversion.factory import TaLUFactory
from ._conversion.model_index import ModelIndex
from ._conversion.plan import Plan
from ._conversion.registration import register_activations
from ._conversion.selection import Selection
from ._model_checks import require_module, require_unwrapped
from ._ops.checks import is_number
from .modules import TaLU

__all__ = ["convert", "get_parameter_groups"]


def convert(
    model: nn.Module,
    *,
    init: float | Literal["match"] = 1.0,
    types: type[nn.Module] | str | Sequence[type[nn.Module] | str] = (nn.ReLU,),
    trainable: bool | None = None,
    dtype: torch.dtype | None = None,
    functional: bool = False,
    share_alpha: bool = True,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    per_channel: bool = False,
) -> nn.Module:
    """Replace every activation of the given ``types`` with a `TaLU`, and return the model.

    Each TaLU keeps its predecessor's names, mode, hooks and ``inplace``, and takes the device of
    the nearest layer. One warning lists the activations that remain. An error leaves the model
    unchanged. Build the optimizer, DDP and FSDP afterwards.

    Args:
        model: changed in place, unless it is itself an activation: then use the result.
        init: alpha's initial value. ``"match"`` is the least-squares fit to the replaced
            activation, for pretrained weights. It is 0 for ReLU, which keeps the outputs.
        types: the classes to replace, or their names. A subclass counts unless it has its own
            ``forward``.
        trainable: True makes alpha a trainable parameter, and False a buffer. None makes it a
            parameter with the ``requires_grad`` of the nearest convolution or linear layer.
        dtype: alpha's dtype. None gives float32, or float64 next to a float64 layer.
        functional: whether to convert calls of the functions that match ``types``, such as
            ``F.relu``. Each call site becomes a `TaLU` child, and so adds a ``state_dict`` key.
        share_alpha: whether an activation that several parents share stays shared.
        include, exclude: glob patterns over the names that the new modules would have. A site is
            converted if it matches ``include``, or that is None, and does not match ``exclude``.
        per_channel: whether to give each output channel of the producing layer its own alpha.
    """
    require_module(model, "convert")
    flags = {"functional": functional, "share_alpha": share_alpha, "per_channel": per_channel}
    for name, value in (flags if trainable is None else flags | {"trainable": trainable}).items():
        if not isinstance(value, bool):
            raise TypeError(f"convert: {name} must be True or False, but got {value!r}")
    index = ModelIndex(model)
    selection = Selection(index, types, include, exclude)
    factory = TaLUFactory(index, init, trainable, dtype, per_channel)
    plan = Plan(index, selection, functional, share_alpha)
    if plan.targets:
        require_unwrapped(model, (slot.parent for each in plan.targets for slot in each.slots))
    acts = {target: factory.make_talu(target) for target in plan.targets}

    # The warnings come first, since a filter may turn them into errors.
    remaining, single_alphas = plan.describe_remaining(), factory.describe_single_alphas()
    if remaining or single_alphas or not acts:
        names = " or ".join(dict.fromkeys(cls.__name__ for cls in selection.types))
        summary = f"replaced {len(acts)} of the model's activations"
        summary = summary if acts else f"found no {names} to replace"
        lines = [f"convert {summary}{'. These remain:' if remaining else ''}", *remaining]
        warnings.warn("\n".join(["\n  ".join(lines), *single_alphas]), stacklevel=2)
    if init == 0 and (others := {each.module_class.__name__ for each in acts if not each.is_relu}):
        warnings.warn(
            f"convert with init=0 turns {' and '.join(sorted(others))} into ReLU, so the outputs "
            'will change. Pass init="match" to start as close to them as TaLU can',
            stacklevel=2,
        )
    if trainable is None and acts and not any(act.alpha.requires_grad for act in acts.values()):
        warnings.warn(
            "convert made no alpha trainable, because each follows a frozen layer. Pass "
            "trainable=True to train them, or trainable=False to keep them fixed",
            stacklevel=2,
        )

    register_activations(index, acts, plan.subclasses)
    return next((act for target, act in acts.items() if target.replaced_module is model), model)


def get_parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Return two optimizer groups: the other parameters, and every TaLU's alpha without decay.

    Weight decay would pull alpha towards 0, which turns TaLU into ReLU. The first group
    includes biases and normalization weights, so those decay.
    """
    require_module(model, "get_parameter_groups")
    if not is_number(weight_decay):
        raise TypeError(
            f"get_parameter_groups: weight_decay must be a number, but got {weight_decay!r}"
        )
    if not weight_decay >= 0:
        raise ValueError(
            f"get_parameter_groups: weight_decay must be at least 0, but got {weight_decay}"
        )
    # Pruning and parametrizations rename alpha, so take all of a TaLU's parameters.
    alphas = {p for act in model.modules() if isinstance(act, TaLU) for p in act.parameters()}
    parameters = list(model.parameters())
    return [
        {"params": [p for p in parameters if p not in alphas], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p in alphas], "weight_decay": 0.0},
    ]
