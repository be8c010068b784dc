"""The figure layout that all plots of the reports share."""

import math
from pathlib import Path

from matplotlib.figure import Figure


def create_figure(count: int, *, size: tuple[float, float]) -> Figure:
    """`count` panels of `size` inches, two to a row."""
    rows, columns = math.ceil(count / 2), min(count, 2)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    for index in range(count):
        figure.add_subplot(rows, columns, index + 1).grid(alpha=0.3)
    return figure


def embed_figure(figure: Figure, path: Path, caption: str) -> str:
    """Saves `figure` at `path`, and returns the Markdown that shows it in a file beside it."""
    figure.savefig(path, dpi=90, pil_kwargs={"optimize": True})
    return f"![{caption}]({path.name})"
