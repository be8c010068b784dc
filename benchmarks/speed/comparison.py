"""talu_cuda's ratio to a baseline: in one case, and as the mean over several."""

import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from .cases import TIMERS
from .implementations import is_compiled
from .results import MAX_STABLE_SPREAD, Record

GROWTH_FACTOR = 10  # The sweep repeats some cases at this multiple of their batch size.
NOT_MEASURED = "-"
RELU = ("relu", "native relu")
ORIGINAL = ("original", *RELU)


class Ratio(NamedTuple):
    value: float  # The baseline's time or size over talu_cuda's, so higher is better.
    metric: str  # A timer, "peak_bytes" or "saved_bytes".
    spread: float = 0

    @property
    def is_stable(self) -> bool:
        return self.spread <= MAX_STABLE_SPREAD

    def __str__(self) -> str:
        if self.metric in TIMERS:
            return f"{self.value:.2f}x{format_spread(self.spread)}"
        change = round(100 / self.value - 100)
        return f"{abs(change)}% {'more' if change > 0 else 'less'}" if change else "the same"


class Comparison(NamedTuple):
    keywords: str  # Selects cases, as `--only` does.
    baselines: Sequence[str]  # The best one that a case has counts.
    subject: str = "talu"  # talu_cuda's implementation. "" selects each case's main one.
    metric: str = ""  # "" selects each case's main timer.
    is_growth: bool = False  # Divides by the same ratio at 1 / GROWTH_FACTOR of the batch size.

    def compute_ratio(self, record: Record) -> Ratio | None:
        metric, subject = self.metric or record.main_timer, self.subject or record.subject
        names = [name for name in self.baselines if name != subject]
        if is_compiled(subject):  # Entering a compiled function costs more than a small op does.
            names = list(filter(is_compiled, names))
        costs = [(cost, name) for name in names if (cost := record.get_cost(name, metric))]
        if not (costs and (subject_cost := record.get_cost(subject, metric))):
            return None
        cost, baseline = min(costs)
        spread = record.get_spread(metric, subject, baseline)
        return Ratio(cost / subject_cost, metric, spread)

    def compute_ratios(self, records: Iterable[Record]) -> list[Ratio]:
        """The ratio of each selected case, worst first."""
        selected = (r for r in records if r.case.has_keywords(self.keywords.split()))
        pairs = [(r.case, ratio) for r in selected if (ratio := self.compute_ratio(r))]
        if not self.is_growth:
            return sorted(ratio for _, ratio in pairs)
        # Merged runs repeat these cases, and each run has the smaller batch just before the larger.
        return sorted(
            Ratio(ratio.value / base.value, ratio.metric, max(ratio.spread, base.spread))
            for (base_case, base), (case, ratio) in pairwise(pairs)
            if case == base_case.scale_batch_size(GROWTH_FACTOR)
        )

    def format_mean(self, records: Iterable[Record]) -> str:
        ratios = self.compute_ratios(records)
        return str(compute_mean(ratios)) if ratios else NOT_MEASURED


SWEEP_RANDOM = Comparison("", ["one-liner", "compiled one-liner"], "")
SWEEP_GROWTH = Comparison("", RELU, is_growth=True)


def compute_mean(ratios: Sequence[Ratio]) -> Ratio:
    """The geometric mean of the stable ratios, or of all if over a quarter are unstable."""
    spread = sorted(ratio.spread for ratio in ratios)[math.ceil(0.75 * len(ratios)) - 1]
    values = [ratio.value for ratio in ratios if ratio.is_stable or spread > MAX_STABLE_SPREAD]
    return Ratio(statistics.geometric_mean(values), ratios[0].metric, spread)


def format_spread(spread: float) -> str:
    """The suffix of an unstable figure."""
    return f" ±{spread:.0%}" if spread > MAX_STABLE_SPREAD else ""
