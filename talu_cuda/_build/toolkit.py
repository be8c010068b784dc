"""Finds a complete CUDA toolkit that matches torch's, and lays it out for cpp_extension."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .compilers import find_compiler, find_host_compiler
from .errors import BuildError, format_error_lines
from .targets import Version, parse_version

DEFAULT_CUDA_HOME = "/usr/local/cuda"
# Compiling this exercises every component of a toolkit, each of which can be installed separately.
_PROBE_SOURCE = """
#include <cuda/std/cstddef>
#include <cuda_fp16.h>
__global__ void probe() {}
"""


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: Version
    architectures: list[str]
    # As nvcc reports them: conda and Debian do not install these next to its directory.
    include_directories: list[str]
    runtime_library: Path
    # Why each candidate before this one was rejected.
    skipped: tuple[str, ...] = ()


class _UnusableToolkitError(Exception):
    """The message continues a sentence that starts with the path of nvcc."""


def find_toolkit() -> Toolkit:
    """The first usable toolkit in CUDA_HOME, PATH, NVIDIA's wheels and the default directory."""
    torch_cuda = parse_version(str(torch.version.cuda))
    problems: list[str] = []
    for nvcc in dict.fromkeys(_iterate_candidates(torch_cuda)):
        try:
            return replace(_inspect_toolkit(nvcc, torch_cuda), skipped=tuple(problems))
        except _UnusableToolkitError as error:
            problems.append(f"{nvcc} {error}")
    hint = f"Install a CUDA {torch_cuda.major}.x toolkit and set CUDA_HOME to its directory"
    if torch_cuda.major >= 13:  # Earlier wheels contain no nvcc.
        hint += f', or run pip install "cuda-toolkit[nvcc,nvvm,crt,cccl]=={torch_cuda}.*"'
    if not problems:
        raise BuildError(
            f"nvcc was not found on PATH, in the Python environment or in {DEFAULT_CUDA_HOME}.",
            f"{hint}.",
        )
    raise BuildError(
        "\n  ".join(["no CUDA toolkit is usable:", *problems]),
        f"{hint}. If nvcc rejects the host compiler, set CC to one that it supports.",
    )


def create_build_environment(toolkit: Toolkit | None, scratch_directory: Path) -> dict[str, str]:
    """The environment variables that make cpp_extension use the C++ compiler and `toolkit`."""
    variables = {"CXX": find_compiler("CXX", scratch_directory)}
    if toolkit is None:
        return variables
    # cpp_extension links -lcudart from CUDA_HOME/lib64, and the wheels have only libcudart.so.N.
    cuda_home = scratch_directory / "cuda_home"
    (cuda_home / "lib64").mkdir(parents=True)
    (cuda_home / "lib64/libcudart.so").symlink_to(toolkit.runtime_library)
    (cuda_home / "bin").symlink_to(toolkit.nvcc.parent)
    return variables | {"CUDA_HOME": str(cuda_home), "CC": find_host_compiler(scratch_directory)}


def _iterate_candidates(torch_cuda: Version) -> Iterator[str]:
    # Yielded even if it is missing, so that a wrong setting is reported.
    if cuda_home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        yield os.path.abspath(os.path.join(cuda_home, "bin/nvcc"))
    wheels = [os.path.join(entry, f"nvidia/cu{torch_cuda.major}/bin") for entry in sys.path]
    for directory in (*os.get_exec_path(), *wheels, f"{DEFAULT_CUDA_HOME}/bin"):
        if nvcc := shutil.which(os.path.abspath(os.path.join(directory, "nvcc"))):
            yield nvcc


def _inspect_toolkit(nvcc: str, torch_cuda: Version) -> Toolkit:
    if not os.path.exists(nvcc):
        raise _UnusableToolkitError("does not exist; check CUDA_HOME and CUDA_PATH.")
    release = re.search(r"release (\S+)", _run_nvcc(nvcc, "--version"))
    if not release:
        raise _UnusableToolkitError("does not report a CUDA release.")
    version = parse_version(release[1])
    if version.major != torch_cuda.major:
        raise _UnusableToolkitError(
            f"is CUDA {version}, but torch was built with CUDA {torch_cuda}."
        )
    profile = _compile_probe(nvcc)
    # The candidate may be a wrapper script; the profile locates the real executable.
    bin_directory = Path(profile.get("_HERE_", os.path.dirname(nvcc))).absolute()
    runtime_name = f"libcudart.so.{version.major}"
    # The profile of some wheels names lib64, but they install into lib.
    library_directories = [*_parse_paths(profile, "LIBRARIES", "-L"), f"{bin_directory.parent}/lib"]
    runtime_paths = (Path(directory, runtime_name) for directory in library_directories)
    if not (runtime_library := next(filter(Path.exists, runtime_paths), None)):
        raise _UnusableToolkitError(f"belongs to a toolkit without {runtime_name}.")
    architectures = re.findall(r"compute_(\d+)(\d)\b", _run_nvcc(nvcc, "--list-gpu-arch"))
    return Toolkit(
        nvcc=bin_directory / "nvcc",
        version=version,
        architectures=[f"{major}.{minor}" for major, minor in architectures],
        include_directories=_parse_paths(profile, "INCLUDES", "-I"),
        runtime_library=runtime_library,
    )


def _compile_probe(nvcc: str) -> dict[str, str]:
    """Compile a test kernel, and return the variables of nvcc's profile."""
    with tempfile.TemporaryDirectory(prefix="talu_cuda-probe-") as directory:
        source = Path(directory, "probe.cu")
        source.write_text(_PROBE_SOURCE)
        host_compiler = find_host_compiler(source.parent)
        output = _run_nvcc(
            nvcc,
            *("--verbose", "-std=c++20", "-ccbin", host_compiler, "-cubin", str(source)),
            *("-o", str(source.with_suffix(".cubin"))),
            failure="cannot compile a test kernel",
        )
    return dict(re.findall(r"(?m)^#\$ (\w+)=(.*)$", output))


def _parse_paths(profile: dict[str, str], variable: str, flag: str) -> list[str]:
    words = shlex.split(profile.get(variable, ""))
    return [os.path.normpath(word.removeprefix(flag)) for word in words if word.startswith(flag)]


def _run_nvcc(nvcc: str, *arguments: str, failure: str = "does not run") -> str:
    try:
        result = subprocess.run(
            [nvcc, *arguments], capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise _UnusableToolkitError(f"does not run: {error}") from error
    output = result.stdout + result.stderr
    if result.returncode:
        raise _UnusableToolkitError(f"{failure}:{format_error_lines(output)}")
    return output
