"""Measurements as data, and their JSON form."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..machine import format_environment
from ..storage import load_json, save_json
from .cases import DTYPES, LAYER_OPS, Case
from .implementations import TALU_CUDA_NAMES

PASSES = {"forward": slice(0, 1), "backward": slice(1, 2), "both": slice(None)}
MAX_STABLE_SPREAD = 0.15


@dataclass
class Record:
    """One case's measurements by implementation. Times and spreads are keyed by timer first."""

    case: Case
    microseconds: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # Why an implementation has no figure.
    spread: dict[str, dict[str, float]] = field(default_factory=dict)
    saved_bytes: dict[str, int] = field(default_factory=dict)
    sites: dict[str, int] = field(default_factory=dict)  # The "fused" and the "fusable" count.
    original_activation: str = ""  # Of a network. Results before 0.3.0 lack it.

    @property
    def activation(self) -> str:
        has_relu = self.get_time("relu", self.main_timer)
        return self.original_activation or ("ReLU" if has_relu else "original")

    @property
    def subject(self) -> str:
        """The timed implementation that represents talu_cuda, or "" if there is none."""
        names = self.microseconds.get(self.main_timer, {})
        return next((name for name in (*TALU_CUDA_NAMES, "compiled talu") if name in names), "")

    @property
    def main_timer(self) -> str:
        """Device time compares kernels. A network's step is also bound by the host."""
        if len(self.microseconds) > 1:
            return "wall" if self.case.is_network else "device"
        return next(iter(self.microseconds), "wall")

    def get_time(self, name: str, timer: str, pass_name: str = "both") -> float | None:
        phases = self.microseconds.get(timer, {}).get(name)
        if not phases or (len(phases) == 1 and pass_name != "both"):
            return None
        return sum(phases[PASSES[pass_name]])

    def get_cost(self, name: str, metric: str) -> float | None:
        """`metric` is a timer, "peak_bytes" or "saved_bytes"."""
        sizes = {"peak_bytes": self.peak_bytes, "saved_bytes": self.saved_bytes}
        return sizes[metric].get(name) if metric in sizes else self.get_time(name, metric)

    def get_spread(self, metric: str, *names: str) -> float:
        """The largest spread among the named implementations and the case's median one.

        A busy machine can slow one implementation by the same factor in every round.
        """
        spreads = self.spread.get(metric, {})
        typical_spread = statistics.median_high(spreads.values()) if spreads else 0
        return max(typical_spread, *(spreads.get(name, 0) for name in names))

    def get_bandwidth(self, name: str, timer: str, pass_name: str = "both") -> float | None:
        """GB/s, counting only the memory traffic that a training step cannot avoid."""
        time = self.get_time(name, timer, pass_name)
        if not time or self.case.is_network or not (traffic := LAYER_OPS[self.case.op].traffic):
            return None
        return sum(list(traffic)[PASSES[pass_name]]) * self.case.nbytes / time / 1e3

    def to_json(self) -> dict[str, Any]:
        fields = vars(self) | {"case": self.case.to_json(), "faults": self.errors, "errors": None}
        return {key: value for key, value in fields.items() if value}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Raises LookupError, TypeError, ValueError or AttributeError for any other JSON."""

        def convert_values(mapping: dict[str, Any], convert: Any) -> dict[str, Any]:
            return {key: convert(value) for key, value in mapping.items()}

        case = Case.from_json(fields["case"])
        if case.dtype not in DTYPES or min(case.shape) < 1:
            raise ValueError(f"invalid dtype {case.dtype!r} or shape {case.shape}")
        times, spreads = fields.get("microseconds", {}), fields.get("spread", {})
        return cls(
            case,
            {k: convert_values(v, lambda ts: list(map(float, ts))) for k, v in times.items()},
            convert_values(fields.get("peak_bytes", {}), int),
            convert_values(fields.get("faults", {}), str),
            {timer: convert_values(by_name, float) for timer, by_name in spreads.items()},
            convert_values(fields.get("saved_bytes", {}), int),
            {key: int(fields["sites"][key]) for key in ("fused", "fusable") if "sites" in fields},
            str(fields.get("original_activation", "")),
        )


@dataclass
class Results:
    command: str
    device_type: str
    environment: dict[str, str]
    planned: int  # The number of cases. More than there are records if the run ended early.
    records: list[Record] = field(default_factory=list)
    import_microseconds: float = 0  # Of talu_cuda after torch, or 0 if not measured.

    def describe_machine(self) -> str:
        details = dict(self.environment)
        return f"{details.pop('device', self.device_type)} ({format_environment(details)})"

    def save(self, path: Path) -> None:
        save_json(path, vars(self) | {"records": [record.to_json() for record in self.records]})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(
            str(fields["command"]),
            {"cpu": "cpu", "cuda": "cuda"}[fields["device_type"]],
            {key: str(value) for key, value in fields["environment"].items()},
            int(fields["planned"]),
            [Record.from_json(record) for record in fields["records"]],
            float(fields.get("import_microseconds", 0)),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        return load_json(path, cls.from_json, "name a file that a speed benchmark saved")
