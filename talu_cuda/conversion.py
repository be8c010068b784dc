"""Put TaLU into an existing model, and keep its alphas out of weight decay."""

import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ._conversion.alpha_options import infer_device_and_dtype, infer_requires_grad
from ._conversion.model_index import ModelIndex
from ._conversion.plan import MAX_CONTAINER_DEPTH, Plan, Target
from ._conversion.subclass import change_classes
from ._model_checks import require_module, require_unwrapped
from ._ops.checks import is_number
from ._torch_compat import get_call_hooks, get_children
from .modules import TaLU

__all__ = ["convert", "get_parameter_groups"]


def convert(
    model: nn.Module,
    *,
    init: float = 1.0,
    types: type[nn.Module] | Sequence[type[nn.Module]] = (nn.ReLU,),
    trainable: bool | None = None,
    dtype: torch.dtype | None = None,
    functional: bool = False,
    share_alpha: bool = True,
) -> nn.Module:
    """Replace every activation of the given ``types`` with a `TaLU`, and return the model.

    Each TaLU keeps its predecessor's names, mode, hooks and ``inplace``, and takes the device of
    the nearest layer. One warning lists the activations that remain. An error leaves the model
    unchanged. Build the optimizer, DDP and FSDP afterwards.

    Args:
        model: changed in place, unless it is itself an activation: then use the result.
        init: alpha's initial value. 0 keeps a ReLU network's outputs.
        types: the classes to replace. A subclass counts unless it has its own ``forward``.
        trainable: True makes alpha a trainable parameter, and False a buffer. None makes it a
            parameter with the ``requires_grad`` of the nearest convolution or linear layer.
        dtype: alpha's dtype. None gives float32, or float64 next to a float64 layer.
        functional: whether to convert calls of the functions that match ``types``, such as
            ``F.relu``. Each call site becomes a `TaLU` child, and so adds a ``state_dict`` key.
        share_alpha: whether an activation that several parents share stays shared.
    """
    require_module(model, "convert")
    classes = _check_types(types)
    _check_flag("functional", functional)
    _check_flag("share_alpha", share_alpha)
    if trainable is not None:
        _check_flag("trainable", trainable)
    TaLU(init=init, device="meta", dtype=dtype)  # Rejects bad values even if nothing matches.

    index = ModelIndex(model)
    plan = Plan(index, classes, functional, share_alpha)
    if plan.targets:
        require_unwrapped(model, (slot.parent for each in plan.targets for slot in each.slots))
    acts = {target: _make_talu(index, target, init, trainable, dtype) for target in plan.targets}

    # The warnings come first, since a filter may turn them into errors.
    if (remaining := plan.describe_remaining()) or not acts:
        names = " or ".join(cls.__name__ for cls in classes)
        summary = f"replaced {len(acts)} of the model's activations"
        summary = summary if acts else f"found no {names} to replace"
        lines = [f"convert {summary}{'. These remain:' if remaining else ''}", *remaining]
        warnings.warn("\n  ".join(lines), stacklevel=2)
    if trainable is None and acts and not any(act.alpha.requires_grad for act in acts.values()):
        warnings.warn(
            "convert made no alpha trainable, because each follows a frozen layer. Pass "
            "trainable=True to train them, or trainable=False to keep them fixed",
            stacklevel=2,
        )

    change_classes(plan.subclasses, index.paths)
    _register_activations(index, acts)
    for module in index.paths:
        _disable_transformer_fast_paths(module)
    return next((act for target, act in acts.items() if target.old is model), model)


def get_parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Return two optimizer groups: the other parameters, and every TaLU's alpha without decay.

    Weight decay would pull alpha towards 0, which turns TaLU into ReLU.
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


def _check_types(types: object) -> tuple[type[nn.Module], ...]:
    classes = tuple(types) if isinstance(types, tuple | list | set) else (types,)
    if not classes or not all(isinstance(c, type) and issubclass(c, nn.Module) for c in classes):
        raise TypeError(
            f"convert: types must be nn.Module classes, such as (nn.ReLU,), but got {types!r}"
        )
    return classes


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"convert: {name} must be True or False, but got {value!r}")


@torch.inference_mode(False)  # An inference tensor could never be trained.
def _make_talu(
    index: ModelIndex,
    target: Target,
    init: float,
    trainable: bool | None,
    dtype: torch.dtype | None,
) -> TaLU:
    device, default_dtype = infer_device_and_dtype(index, target)
    act = TaLU(
        init=init,
        trainable=trainable is not False,
        inplace=target.inplace,
        device=device,
        dtype=dtype or default_dtype,
    )
    act._replaces_relu = target.is_relu
    if trainable is None:
        act.alpha.requires_grad_(infer_requires_grad(index, target))
    if target.old is None:
        return act.train(target.slots[0].parent.training)
    # Sharing the registries, not copying them, keeps the hooks' handles working.
    vars(act).update(get_call_hooks(target.old))
    return act.train(target.old.training)


def _register_activations(index: ModelIndex, acts: dict[Target, TaLU]) -> None:
    replacements: dict[nn.Module, TaLU] = {}
    by_parent: dict[nn.Module, dict[nn.Module, TaLU]] = {}
    for target, act in acts.items():
        for parent, name in target.slots:
            vars(parent).pop(name, None)
            get_children(parent)[name] = act
            if target.old is not None:
                replacements.setdefault(target.old, act)
                by_parent.setdefault(parent, {})[target.old] = act
    # An alias in an ordinary attribute, such as `self.steps = [self.conv, self.relu]`.
    for module in index.paths:
        visible, attributes = ChainMap(by_parent.get(module, {}), replacements), vars(module)
        for name, value in attributes.items():
            attributes[name] = _substitute_aliases(value, visible, MAX_CONTAINER_DEPTH)


def _substitute_aliases(value: Any, replacements: Mapping[nn.Module, TaLU], depth: int) -> Any:
    if isinstance(value, nn.Module):
        return replacements.get(value, value)
    if depth and type(value) in (list, dict):
        for key, item in enumerate(value) if type(value) is list else value.items():
            value[key] = _substitute_aliases(item, replacements, depth - 1)
    elif depth and type(value) is tuple:
        items = tuple(_substitute_aliases(item, replacements, depth - 1) for item in value)
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return items
    return value


def _disable_transformer_fast_paths(module: nn.Module) -> None:
    """Close the routes by which torch's transformer layers would still run ReLU."""
    activation = dict(get_children(module).items()).get("activation")  # TorchScript's is no dict.
    if isinstance(module, nn.TransformerEncoderLayer) and isinstance(activation, TaLU):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerDecoderLayer) and isinstance(activation, TaLU):
        # Copying or unpickling this layer sets F.relu unless it finds an ordinary attribute.
        vars(module)["activation"] = activation
    elif isinstance(module, nn.TransformerEncoder) and any(
        isinstance(inner, TaLU) for inner in module.modules()
    ):
        module.enable_nested_tensor = module.use_nested_tensor = False
