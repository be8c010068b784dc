"""What is compiled, and with which flags: shared by the JIT build and setup.py.

There are two libraries. The CPU one is the Python module: schemas, autograd and CPU kernels. The
CUDA one only registers kernels with the dispatcher, so CPU users never wait for nvcc.
"""

import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import torch

from .targets import INSTRUCTION_SETS, get_gencode_flags

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# Inside the package once installed, beside it in a checkout.
CSRC = PACKAGE_DIRECTORY / "csrc"
if not CSRC.is_dir():
    CSRC = PACKAGE_DIRECTORY.parent / "csrc"

if sys.platform == "darwin":
    # Apple's driver rejects a plain -fopenmp; the runtime is the one that torch has loaded.
    _OPENMP, LINK_FLAGS = ["-Xpreprocessor", "-fopenmp"], list[str]()
else:
    _OPENMP, LINK_FLAGS = ["-fopenmp"], ["-fopenmp"]

# Contraction is off so that backward recomputes a pre-activation bit for bit. Instruction sets
# come from pragmas in csrc/cpu/, never from flags, which would leak them into shared code.
_CXX_FLAGS = [
    "-O3",
    "-std=c++20",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-Wno-psabi",
    "-fvisibility=hidden",
    "-g0",
    *_OPENMP,
]
_NVCC_FLAGS = ["-O3", "-std=c++20", "--fmad=false", "--expt-relaxed-constexpr"]

_CUDA_BINDING = "torch/cuda_backend.cpp"
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


class Library:
    """The library for one device type. Targets are instruction sets or GPU architectures."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.is_cuda = device_type == "cuda"
        self.name = f"talu_cuda_{device_type}"

    def get_sources(self, targets: Sequence[str]) -> list[str]:
        """The translation units, relative to csrc/."""
        if self.is_cuda:
            return [*_find_sources("cuda/*.cu"), _CUDA_BINDING]
        binding = [source for source in _find_sources("torch/**/*.cpp") if source != _CUDA_BINDING]
        return [f"cpu/{target}.cpp" for target in targets] + binding

    def get_cxx_flags(self, targets: Sequence[str]) -> list[str]:
        defines = [] if self.is_cuda else [f"-DTALU_WITH_{target.upper()}" for target in targets]
        return _CXX_FLAGS + defines

    def get_nvcc_flags(self, targets: Sequence[str]) -> list[str]:
        return _NVCC_FLAGS + get_gencode_flags(targets) if self.is_cuda else []

    @cached_property
    def files(self) -> dict[str, bytes]:
        """Every file in csrc/ that a build for any target reads, by relative path."""
        return _read_with_includes(self.get_sources(INSTRUCTION_SETS))

    @cached_property
    def digest(self) -> str:
        """A hash of everything but the targets that affects the binary. Independent of paths."""
        inputs = (
            sorted(self.files.items()),
            self.get_cxx_flags([]) + self.get_nvcc_flags([]) + LINK_FLAGS,
            (torch.__version__, torch.version.git_version, torch.version.cuda),
            torch.compiled_with_cxx11_abi(),
            sysconfig.get_config_var("EXT_SUFFIX"),
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _find_sources(pattern: str) -> list[str]:
    paths = (path for path in CSRC.glob(pattern) if not path.name.startswith("."))
    return sorted(path.relative_to(CSRC).as_posix() for path in paths)


def _read_with_includes(sources: Iterable[str]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    pending = list(sources)
    while pending:
        name = pending.pop()
        if name in files:
            continue
        files[name] = (CSRC / name).read_bytes()
        for header in map(os.fsdecode, _INCLUDE.findall(files[name])):
            candidates = (header, os.path.normpath(Path(name).parent / header))
            pending += [path for path in candidates if (CSRC / path).is_file()]
    return files
