"""The figure layout that all plots of the reports share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure


@contextmanager
def open_figure(path: Path, count: int, *, size: tuple[float, float]) -> Iterator[list[Axes]]:
    """Yields `count` panels of `size` inches, two to a row, then saves them at `path`."""
    rows, columns = math.ceil(count / 2), min(count, 2)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.grid(alpha=0.3)
    yield axes
    figure.savefig(path, dpi=90, pil_kwargs={"optimize": True})
