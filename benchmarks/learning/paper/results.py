"""One finished run, as it is saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...storage import get_result_path, round_for_json, save_json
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

    @property
    def test_accuracy(self) -> float:
        return self.epochs[-1].test_accuracy

    def save(self, directory: Path) -> None:
        run = self.settings
        label = f"{run.dataset}-{run.network}-{run.method}-{run.learning_rate}-seed{run.seed}"
        columns = zip(Epoch._fields, *self.epochs, strict=True)
        fields = {
            "settings": run.to_json(),
            "environment": self.environment,
            "exploded": self.diverged,
            "alphas": list(map(round_for_json, self.alphas)),
            "epochs": {name: list(map(round_for_json, values)) for name, *values in columns},
        }
        save_json(get_result_path(directory, label, run.to_json()), fields)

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
