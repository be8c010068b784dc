"""Markdown output in which file names, device names and error messages stay literal text."""

import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

# An underscore inside a word is literal already.
_MARKUP = re.compile(r"[\\`*~$&|<\[\]]|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(text).split()))


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[escape_markdown(cell) for cell in row] for row in rows]
    return tabulate(cells, header, tablefmt="github", disable_numparse=True)
