"""The progress bar, and the statistics that the reports print."""

import statistics
from collections.abc import Sequence

from rich.console import Console
from rich.progress import Progress


def create_progress_bar(*, visible: bool = True) -> Progress:
    """A bar with the remaining time. Its `console` prints lines above it, verbatim."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    return Progress(console=console, transient=True, disable=not visible)


def compute_sample_std(values: Sequence[float]) -> float:
    """0 for a single value."""
    return statistics.stdev(values) if len(values) > 1 else 0.0


def format_mean_and_std(values: Sequence[float], digits: int = 2) -> str:
    mean = f"{statistics.fmean(values):.{digits}f}"
    return f"{mean} ± {compute_sample_std(values):.{digits}f}" if len(values) > 1 else mean
