"""Fail if a CUDA kernel spills registers. Reads the log of a cached build, or builds first."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from talu_cuda._build import cache, jit
from talu_cuda._build.description import Library
from talu_cuda._build.errors import BuildError
from talu_cuda._build.toolkit import find_toolkit

_FUNCTION_PROPERTIES = re.compile(r"Function properties for (\S+)\s+.* (\d+) bytes spill stores")
_ENTRY_FUNCTION = re.compile(r"Compiling entry function '\S+' for 'sm_(\d+)(\d)'")


def get_build_log(architectures: Sequence[str]) -> Path:
    library, directory = Library("cuda"), cache.get_writable_directory()
    with jit.acquire_build_lock(library, directory):
        for binary in cache.find_binaries(library, directory):
            log = jit.get_build_log(binary.path)
            is_match = binary.digest == library.digest and set(binary.targets) == set(architectures)
            if is_match and set(binary.dtypes) == set(library.dtypes) and log.exists():
                return log
        supported = find_toolkit().architectures
        if unknown := set(architectures) - set(supported):
            sys.exit(f"architectures must be among {supported}, not {sorted(unknown)}")
        return jit.get_build_log(jit.build_library(library, architectures, directory))


def check_log(log: Path) -> bool:
    """Print each function that spills, and return whether there is none."""
    output = log.read_text(errors="replace")
    functions = list(_FUNCTION_PROPERTIES.finditer(output))
    kernels = list(_ENTRY_FUNCTION.finditer(output))
    # Otherwise a change in ptxas's output format would pass for an absence of spills.
    if not 0 < len(kernels) <= len(functions):
        print(f"{log} has resource usage for {len(functions)} of {len(kernels)} kernels")
        return False
    spills = [function for function in functions if int(function[2])]
    print(f"{log}: {len(spills)} of {len(functions)} functions spill")
    for spill in spills:
        *_, kernel = (kernel for kernel in kernels if kernel.start() < spill.start())
        print(f"    {kernel[1]}.{kernel[2]}: {spill[2]} bytes in {spill[1]}")
    return not spills


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=["9.0"], help="such as 8.0 9.0 10.0")
    try:
        return 0 if check_log(get_build_log(parser.parse_args().architectures)) else 1
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
