"""The two networks of the TaLU paper (arXiv 2305.04402); Keras's defaults fill its gaps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

type Activation = Callable[[], nn.Module]
type ImageShape = tuple[int, int, int]
type NormPosition = Literal["before", "after"]

CLASS_COUNT = 10
CIFAR_SHAPE = (3, 32, 32)
DENSE_WIDTH = 128

WEIGHT_INITS: dict[str, Callable[[Tensor], Tensor]] = {
    "glorot": nn.init.xavier_uniform_,
    "he": partial(nn.init.kaiming_uniform_, nonlinearity="relu"),
}


@dataclass(frozen=True)
class _LayerFactory:
    """Makes each weighted layer together with its activation and BatchNorm."""

    activation: Activation
    batch_norm: NormPosition | None = None  # BatchNorm's position relative to each activation.
    dense_norm: bool = True
    weight_init: str = "glorot"

    def make_conv(self, in_channels: int, out_channels: int) -> list[nn.Module]:
        layer = nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1)
        return self._add_activation(layer, nn.BatchNorm2d, self.batch_norm)

    def make_classifier(self, in_channels: int) -> list[nn.Module]:
        position = self.batch_norm if self.dense_norm else None
        hidden = self._add_activation(nn.Linear(in_channels, DENSE_WIDTH), nn.BatchNorm1d, position)
        return [*hidden, self._initialize_layer(nn.Linear(DENSE_WIDTH, CLASS_COUNT))]

    def _initialize_layer(self, layer: nn.Conv2d | nn.Linear) -> nn.Module:
        WEIGHT_INITS[self.weight_init](layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return layer

    def _add_activation(
        self,
        layer: nn.Conv2d | nn.Linear,
        norm_type: Callable[..., nn.Module],
        position: NormPosition | None,
    ) -> list[nn.Module]:
        self._initialize_layer(layer)
        if position is None:
            return [layer, self.activation()]
        norm = norm_type(len(layer.weight), eps=1e-3, momentum=0.01)
        if position == "after":
            return [layer, self.activation(), norm]
        # BatchNorm cancels this bias, which would stay at zero and only cost time.
        layer.register_parameter("bias", None)
        return [layer, norm, self.activation()]


def build_simple_cnn(
    activation: Activation, input_shape: ImageShape = CIFAR_SHAPE, **options: Any
) -> nn.Module:
    """Table 1, unfused. `options` are those of `_LayerFactory`."""
    factory = _LayerFactory(activation, **options)
    channels, height, width = input_shape
    layers: list[nn.Module] = []
    for out_channels in (32, 64, 128):
        layers += [
            *factory.make_conv(channels, out_channels),
            *factory.make_conv(out_channels, out_channels),
            nn.MaxPool2d(2),
        ]
        channels, height, width = out_channels, height // 2, width // 2
    return nn.Sequential(*layers, nn.Flatten(), *factory.make_classifier(channels * height * width))


class ResidualCNN(nn.Module):
    """Table 2, unfused: a stem, then blocks whose activated output is added to their input.

    As printed, the sixth convolution is unused; here it starts block 3.
    """

    def __init__(
        self, activation: Activation, input_shape: ImageShape = CIFAR_SHAPE, **options: Any
    ) -> None:
        super().__init__()
        factory = _LayerFactory(activation, **options)
        channels, height, width = input_shape
        self.stem = nn.Sequential(*factory.make_conv(channels, 32))
        self.blocks = nn.ModuleList(
            nn.Sequential(*factory.make_conv(32, 32), *factory.make_conv(32, 32)) for _ in range(3)
        )
        self.classifier = nn.Sequential(*factory.make_classifier(32 * height * width))

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        for block in self.blocks:
            features = features + block(features)
        # Flattening in Keras's order is free in channels-last.
        return self.classifier(features.permute(0, 2, 3, 1).flatten(1))


NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "simple": build_simple_cnn,
    "residual": ResidualCNN,
}
