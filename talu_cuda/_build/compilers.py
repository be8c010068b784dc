"""Finds the C++ compilers that CXX and CC name."""

import os
import shlex
import shutil
from pathlib import Path

from .errors import BuildError


def find_host_compiler(scratch_directory: Path) -> str:
    """nvcc's host compiler: CC, as in cpp_extension, or else the C++ compiler."""
    return find_compiler("CC" if os.environ.get("CC") else "CXX", scratch_directory)


def find_compiler(variable: str, scratch_directory: Path) -> str:
    """The path of one executable that runs the command in the environment `variable`."""
    value = os.environ.get(variable, "").strip() or "c++"
    name, *arguments = [value] if shutil.which(value) else shlex.split(value)
    if not (executable := shutil.which(name)):
        raise BuildError(
            f"the C++ compiler {name!r} was not found.",
            f"Install GCC or Clang with C++20 and OpenMP, or set {variable} to such a compiler.",
        )
    executable = os.path.abspath(executable)
    command = shlex.join([executable, *arguments])
    if command == executable:
        return executable
    # cpp_extension and nvcc take one unquoted word, so a command like "ccache g++" needs a script.
    script = scratch_directory / f"{variable.lower()}-wrapper"
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return str(script)
