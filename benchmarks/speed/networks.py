"""The networks of `models`, by name, with their original activations and random weights."""

from functools import partial

from torch import nn

from ..learning.networks import NormPosition, build_simple_cnn
from .cases import Shape

# BatchNorm's position relative to the activation. "after" is the default of `paper`.
PAPER_NETWORKS: dict[str, NormPosition] = {"paper-cnn-after": "after", "paper-cnn": "before"}
FROZEN_RESNET = "resnet50-frozen"
# By class name, since timm defines its own classes for several of them.
_ACTIVATION_NAMES = frozenset(
    {"ReLU", "ReLU6", "LeakyReLU", "ELU", "GELU", "GELUTanh", "QuickGELU", "SiLU", "Swish"}
    | {"Mish", "Hardswish", "HardSwish"}
)


def is_network_name(name: str) -> bool:
    if name in (*PAPER_NETWORKS, FROZEN_RESNET):
        return True
    import torchvision  # Both libraries are slow to import.

    if name in torchvision.models.list_models(torchvision.models):
        return True
    import timm

    return name in timm.list_models()


def build_network(name: str, input_shape: Shape) -> nn.Module:
    """A name that both libraries define refers to torchvision's network."""
    if name in PAPER_NETWORKS:
        _, channels, height, width = input_shape
        relu = partial(nn.ReLU, inplace=True)
        image_shape = (channels, height, width)
        return build_simple_cnn(relu, input_shape=image_shape, batch_norm=PAPER_NETWORKS[name])
    import torchvision

    if name == FROZEN_RESNET:
        return torchvision.models.resnet50(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    if name in torchvision.models.list_models(torchvision.models):
        return torchvision.models.get_model(name)
    import timm

    return timm.create_model(name)


def find_activation_types(network: nn.Module) -> tuple[type[nn.Module], ...]:
    """Always includes nn.ReLU, by which `convert` also matches calls of F.relu."""
    types = {type(module) for module in network.modules()}
    return tuple({nn.ReLU, *(cls for cls in types if cls.__name__ in _ACTIVATION_NAMES)})


def disable_dropout(network: nn.Module) -> None:
    """Put the random layers in eval mode, so that all implementations give the same logits."""
    for module in network.modules():
        if type(module).__name__ in ("Dropout", "Dropout2d", "DropPath", "StochasticDepth"):
            module.eval()
