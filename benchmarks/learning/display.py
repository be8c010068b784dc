"""The progress bar, and the statistics that the reports print."""

from collections.abc import Collection, Sequence
from statistics import fmean, stdev

from rich.console import Console
from rich.progress import Progress


def create_progress_bar(*, visible: bool = True) -> Progress:
    """A bar with the remaining time. Its `console` prints lines above it, verbatim."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    return Progress(console=console, transient=True, disable=not visible)


def compute_error_bars(samples: Collection[Sequence[float]]) -> tuple[list[float], list[float]]:
    """Each sample's mean and standard deviation, which is 0 for a single value."""
    return list(map(fmean, samples)), [stdev(x) if len(x) > 1 else 0 for x in samples]


def format_mean_and_std(values: Sequence[float], digits: int = 2) -> str:
    mean = f"{fmean(values):.{digits}f}"
    return f"{mean} ± {stdev(values):.{digits}f}" if len(values) > 1 else mean
