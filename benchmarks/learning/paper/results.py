"""One finished run, as it is saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from .. import storage
from ..loop import Epoch
from ..settings import Settings


@dataclass(frozen=True)
class Result:
    settings: Settings
    environment: dict[str, str]
    epochs: list[Epoch]
    alphas: list[float]

    @property
    def diverged(self) -> bool:
        return self.epochs[-1].diverged

    def save(self, directory: Path) -> None:
        settings = self.settings
        label = f"{settings.dataset}-{settings.network}-{settings.method}-{settings.learning_rate}"
        storage.save_json(
            storage.get_result_path(directory, f"{label}-seed{settings.seed}", settings.to_json()),
            {
                "settings": settings.to_json(),
                "environment": self.environment,
                "exploded": self.diverged,
                "alphas": [storage.round_for_json(alpha) for alpha in self.alphas],
                "epochs": {
                    name: [storage.round_for_json(getattr(epoch, name)) for epoch in self.epochs]
                    for name in Epoch._fields
                },
            },
        )

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        def parse_floats(values: list[float | None]) -> list[float]:
            return [float("nan" if value is None else value) for value in values]

        columns = [parse_floats(saved["epochs"][name]) for name in Epoch._fields]
        epochs = [Epoch(*row) for row in zip(*columns, strict=True)]
        if not epochs:
            raise ValueError("no epochs")
        settings = Settings.from_json(saved["settings"])
        return cls(settings, saved["environment"], epochs, parse_floats(saved["alphas"]))
