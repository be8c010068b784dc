"""Register the new TaLUs, and update every other reference to the replaced activations."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from torch import nn

from .._torch_compat import get_children
from ..modules import TaLU
from .model_index import ModelIndex
from .plan import MAX_CONTAINER_DEPTH, Target


def register_activations(index: ModelIndex, acts: dict[Target, TaLU]) -> None:
    replacements: dict[nn.Module, nn.Module] = {}
    by_parent: dict[nn.Module, dict[nn.Module, nn.Module]] = {}
    for target, act in acts.items():
        for parent, name in target.slots:
            vars(parent).pop(name, None)
            get_children(parent)[name] = act
            if target.replaced_module is not None:
                replacements.setdefault(target.replaced_module, act)
                by_parent.setdefault(parent, {})[target.replaced_module] = act
    # An alias in an ordinary attribute, such as `self.steps = [self.conv, self.relu]`.
    for module in index.paths:
        kept = {child: child for child in module.children()}  # `exclude` may keep a shared one.
        visible, attributes = ChainMap(by_parent.get(module, {}), kept, replacements), vars(module)
        for name, value in attributes.items():
            attributes[name] = _substitute_aliases(value, visible, MAX_CONTAINER_DEPTH)
        _disable_transformer_fast_paths(module)


def _substitute_aliases(value: Any, replacements: Mapping[nn.Module, nn.Module], depth: int) -> Any:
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
    """Disable the code paths on which torch's transformer layers would still run ReLU."""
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
