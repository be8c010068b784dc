"""Everything that decides the outcome of one run on images."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Self

from torch import nn

from talu_cuda import TaLU

from .networks import Activation, NormPosition

# In the order of the paper's tables.
ACTIVATIONS: dict[str, Activation] = {
    "TaLU": TaLU,
    "ReLU": nn.ReLU,
    "SELU": nn.SELU,
    "GELU": nn.GELU,
    "ELU": nn.ELU,
    "Swish": nn.SiLU,
    "LeakyReLU": partial(nn.LeakyReLU, 0.3),  # Keras's slope.
    "Softplus": nn.Softplus,
    "Softsign": nn.Softsign,
}
PIXEL_SCALES = {"raw": 1.0, "scaled": 1 / 255}
_JSON_KEYS = {"learning_rate": "rate", "weight_init": "weights"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    dataset: str
    data: str = ""  # The images' fingerprint.
    limit: int | None = None
    network: str = "simple"
    activation: str = "TaLU"
    batch_norm: NormPosition | None = None
    dense_norm: bool = True
    weight_init: str = "glorot"
    pixels: str = "scaled"
    precision: str = "fp32"
    learning_rate: float
    batch_size: int
    epochs: int
    seed: int = 0

    @property
    def method(self) -> str:
        """The row of the paper's tables."""
        return self.activation + ("+BN" if self.batch_norm else "")

    def to_json(self) -> dict[str, Any]:
        return {_JSON_KEYS.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        names = {key: name for name, key in _JSON_KEYS.items()}
        return cls(**{names.get(key, key): value for key, value in saved.items()})
