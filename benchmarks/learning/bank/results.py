"""One finished experiment, as it is saved."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

SPLITS = ("file order", "shuffled")


class Score(NamedTuple):
    """One network on the test rows. One that diverged has no accuracy."""

    split: str
    activation: str
    hidden_size: int
    learning_rate: float
    seed: int
    accuracy: float | None
    auc: float | None  # None also where the test rows are all of one class.
    alpha: float | None


@dataclass(frozen=True)
class Experiment:
    data: str
    rows: int
    inputs: int
    steps: int
    duration: bool
    environment: dict[str, str]
    baselines: dict[str, float]  # For each split, the accuracy of always answering "no".
    scores: list[Score]

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        return cls(**(saved | {"scores": [Score(*score) for score in saved["scores"]]}))

    def group_cells(self) -> dict[tuple[str, int, float], dict[str, list[Score]]]:
        """For each activation, size and learning rate, each split's scores over the seeds."""
        cells: dict[tuple[str, int, float], dict[str, list[Score]]] = {}
        for score in self.scores:
            key = (score.activation, score.hidden_size, score.learning_rate)
            cells.setdefault(key, defaultdict(list))[score.split].append(score)
        return cells
