"""The exception for every build failure, and the excerpt of compiler output that it quotes."""

import re

_ERROR_LINE = re.compile(r"error\b|fatal|undefined|cannot |not found|Killed", re.IGNORECASE)
# Python's traceback, and the commands that ninja and nvcc echo.
_IGNORED_PREFIXES = (" ", "[", "#", "subprocess.", "Runtime")


class BuildError(RuntimeError):
    """Why native kernels are unavailable, and what the user can do about it."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(cause, hint)
        self.cause = cause
        self.hint = hint

    def __str__(self) -> str:
        return f"Cause: {self.cause}\nHint: {self.hint}"


def format_error_lines(output: str) -> str:
    """The first errors in a compiler's output, or else its last lines, each indented."""
    lines = [line for line in output.splitlines() if not line.startswith(_IGNORED_PREFIXES)]
    error_lines = [line for line in lines if _ERROR_LINE.search(line)]
    return "".join(f"\n    {line[:400]}" for line in error_lines[:5] or lines[-5:])
