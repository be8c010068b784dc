"""The networks of `models`, by name, with their original activations and random weights."""

import os
import pkgutil
import sys
from functools import partial

import torch
from torch import Tensor, nn

from .. import UserError
from ..learning.networks import NormPosition, build_simple_cnn
from .cases import Shape

# BatchNorm's position relative to the activation. "after" is the default of `paper`.
PAPER_NETWORKS: dict[str, NormPosition] = {"paper-cnn-after": "after", "paper-cnn": "before"}
FROZEN_RESNET = "resnet50-frozen"
NON_CLASSIFIERS = ("diffusers-unet", "diffusers-vae", "unet-3d")
# By class name, since timm and transformers define their own classes for several of them.
ACTIVATION_NAMES = (
    *("LeakyReLU", "ReLU6", "ReLU", "GELU", "ELU", "SiLU", "Mish", "Hardswish", "HardSwish"),
    *("Swish", "GELUTanh", "QuickGELU", "GELUActivation", "NewGELUActivation", "SiLUActivation"),
)


class _UNet3d(nn.Module):
    """A 3D U-Net with InstanceNorm and LeakyReLU, as in medical segmentation."""

    def __init__(self, in_channels: int, width: int, depth: int) -> None:
        def make_block(channels: int) -> nn.Module:
            conv, norm = nn.Conv3d(channels, width, 3, 1, 1), nn.InstanceNorm3d(width, affine=True)
            return nn.Sequential(conv, norm, nn.LeakyReLU(inplace=True))

        super().__init__()
        self.encoder, self.decoder = make_block(in_channels), make_block(2 * width)
        self.inner = make_block(width)
        if depth:
            upsample = nn.ConvTranspose3d(2 * width, width, 2, 2)
            inner = _UNet3d(width, 2 * width, depth - 1)
            self.inner = nn.Sequential(nn.MaxPool3d(2), inner, upsample)

    def forward(self, volume: Tensor) -> Tensor:
        features = self.encoder(volume)
        return self.decoder(torch.cat([features, self.inner(features)], 1))


def is_network_name(name: str) -> bool:
    if ":" in name or name in (*PAPER_NETWORKS, FROZEN_RESNET, *NON_CLASSIFIERS):
        return True
    import timm  # Slow to import, like torchvision.
    from torchvision import models

    libraries = (models, models.segmentation)
    return name in timm.list_models() or any(name in models.list_models(m) for m in libraries)


def build_network(name: str, shape: Shape) -> tuple[nn.Module, list[Tensor]]:
    """The network, and its inputs: a `module:function`'s own, or else a random one of `shape`."""
    model, inputs = _call_user_function(name) if ":" in name else (_build_by_name(name, shape), [])
    timestep = [torch.tensor([10])] * (name == "diffusers-unet")
    return model, inputs or [torch.randn(shape), *timestep]


def _call_user_function(name: str) -> tuple[nn.Module, list[Tensor]]:
    if os.getcwd() not in sys.path:  # As under `python -m`, also for the installed command.
        sys.path.append(os.getcwd())
    try:
        result = pkgutil.resolve_name(name)()
    except Exception as error:
        raise UserError(f"--model {name}: {error!r}") from error
    model, *inputs = result if isinstance(result, tuple) and result else [result]
    if not (isinstance(model, nn.Module) and all(isinstance(x, Tensor) for x in inputs)):
        raise UserError(
            f"--model {name} must return an nn.Module, or a tuple of one and its input tensors, "
            f"but returned {', '.join(type(value).__name__ for value in (model, *inputs))}"
        )
    return model, inputs


def _build_by_name(name: str, shape: Shape) -> nn.Module:
    """A name that both libraries define refers to torchvision's network."""
    if name in PAPER_NETWORKS:
        _, channels, height, width = shape
        relu, image_shape = partial(nn.ReLU, inplace=True), (channels, height, width)
        return build_simple_cnn(relu, input_shape=image_shape, batch_norm=PAPER_NETWORKS[name])
    if name == "unet-3d":
        return _UNet3d(shape[1], width=16, depth=2)
    if name in NON_CLASSIFIERS:
        diffusers = pkgutil.resolve_name("diffusers")
        widths = {"block_out_channels": (64, 64, 128, 128), "layers_per_block": 2}
        if name == "diffusers-unet":
            return diffusers.UNet2DModel(**widths)
        down, up = ["DownEncoderBlock2D"] * 4, ["UpDecoderBlock2D"] * 4
        return diffusers.AutoencoderKL(down_block_types=down, up_block_types=up, **widths)
    import timm
    from torchvision import models, ops

    if name == FROZEN_RESNET:
        return models.resnet50(norm_layer=ops.FrozenBatchNorm2d)
    if name in ("googlenet", "inception_v3"):  # Their auxiliary heads need large images.
        return models.get_model(name, aux_logits=False, init_weights=False)
    if name in models.list_models(models.segmentation):
        return models.get_model(name, weights_backbone=None)
    return models.get_model(name) if name in models.list_models(models) else timm.create_model(name)
