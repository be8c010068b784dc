"""Register the new TaLUs, and update every other reference to the replaced activations."""

from collections import ChainMap

from torch import nn

from .._torch_compat import get_children
from ..modules import TaLU
from .model_index import ModelIndex
from .plan import Target
from .references import update_references


def register_activations(
    index: ModelIndex, acts: dict[Target, TaLU], subclasses: dict[nn.Module, type]
) -> None:
    replacements: dict[nn.Module, nn.Module] = {}
    by_parent: dict[nn.Module, dict[nn.Module, nn.Module]] = {}
    for target, act in acts.items():
        for parent, name in target.slots:
            vars(parent).pop(name, None)
            get_children(parent)[name] = act
            if target.replaced_module is not None:
                replacements.setdefault(target.replaced_module, act)
                by_parent.setdefault(parent, {})[target.replaced_module] = act
    for module in index.paths:
        # `exclude` may keep a shared activation in some of its slots.
        kept = {each: each for each in (module, *module.children())}
        visible = ChainMap(by_parent.get(module, {}), kept, replacements)
        update_references(module, visible, subclasses)
        _disable_transformer_fast_paths(module)
    for module, subclass in subclasses.items():
        module.__class__ = subclass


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
