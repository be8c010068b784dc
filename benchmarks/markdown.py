"""Markdown output in which file names, device names and error messages stay literal text."""

import re
from collections.abc import Iterable, Sequence

# An underscore inside a word is literal already.
_MARKUP = re.compile(r"[\\`*~$&|<\[\]]|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(text).split()))


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, *([escape_markdown(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
