"""What is compiled, and with which flags: shared by the JIT build and setup.py.

The CPU library is the Python module: schemas, autograd and CPU kernels. A CUDA library holds only
the kernels of some dtypes and their launcher, so nobody waits for kernels that they do not call.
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

from .loader import DTYPES, PACKAGE_DIRECTORY
from .targets import INSTRUCTION_SETS, get_gencode_flags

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
NVCC_FLAGS = [
    "-O3",
    "-std=c++20",
    "--fmad=false",
    "--expt-relaxed-constexpr",
    # Otherwise cooperative_groups.h includes libcu++, which takes 60% of the time to parse a unit.
    "-D_CG_LIMIT_INCLUDED_DEPENDENCIES",
]

_SHARD_COUNT = 2  # Translation units per dtype: see csrc/cuda/instances.cuh.
_MODULE_UNIT = "torch-module.cpp"
_CUDA_BINDING = "torch/cuda_backend.cpp"
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


class Library:
    """A library for one device type. Targets are instruction sets or GPU architectures."""

    def __init__(self, device_type: str, dtypes: Sequence[str] = DTYPES) -> None:
        self.device_type = device_type
        self.dtypes = dtypes
        self.is_cuda = device_type == "cuda"
        self.name = f"talu_cuda_{device_type}"

    def get_units(self, targets: Sequence[str]) -> dict[str, str]:
        """The text of each translation unit, by a file name whose suffix selects its compiler."""
        units: dict[str, str] = {}
        for source in self._get_sources(targets):
            stem, text = os.path.splitext(source.replace("/", "-"))[0], f'#include "{source}"\n'
            if source.startswith("torch/") and not self.is_cuda:
                # One unit, so that torch's headers are parsed once.
                units[_MODULE_UNIT] = units.get(_MODULE_UNIT, "") + text
            elif (dtype := Path(source).stem) not in DTYPES:
                # nvcc takes four times as long as the C++ compiler for host code.
                units[stem + (".cu" if _defines_kernels(source) else ".cpp")] = text
            elif dtype in self.dtypes:
                for shard in range(_SHARD_COUNT):
                    units[f"{stem}-{shard}.cu"] = f"#define TALU_SHARD {shard}\n{text}"
        return units

    def write_sources(self, targets: Sequence[str], directory: Path) -> list[str]:
        """Write the bytes that were hashed, since the originals may be edited during the build.

        Returns the paths of the translation units. `directory` is their include path.
        """
        units = {name: text.encode() for name, text in self.get_units(targets).items()}
        for name, content in (self.files | units).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        return [str(directory / name) for name in units]

    def get_cxx_flags(self, targets: Sequence[str]) -> list[str]:
        if self.is_cuda:
            mask = sum(1 << DTYPES.index(dtype) for dtype in self.dtypes)
            return [*_CXX_FLAGS, f"-DTALU_DTYPE_MASK={mask}"]
        return _CXX_FLAGS + [f"-DTALU_WITH_{target.upper()}" for target in targets]

    def get_nvcc_flags(self, targets: Sequence[str]) -> list[str]:
        return NVCC_FLAGS + get_gencode_flags(targets) if self.is_cuda else []

    @cached_property
    def files(self) -> dict[str, bytes]:
        """Every file in csrc/ that a build for any target reads, by relative path."""
        return _read_with_includes(self._get_sources(INSTRUCTION_SETS))

    @cached_property
    def digest(self) -> str:
        """A hash of what affects the binary, except its targets and dtypes. Independent of paths."""
        inputs = (
            sorted(self.files.items()),
            _CXX_FLAGS + self.get_nvcc_flags([]) + LINK_FLAGS,
            (torch.__version__, torch.version.git_version, torch.version.cuda),
            torch.compiled_with_cxx11_abi(),
            sysconfig.get_config_var("EXT_SUFFIX"),
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]

    def _get_sources(self, targets: Sequence[str]) -> list[str]:
        if self.is_cuda:
            return [*_find_sources("cuda/*.cu"), _CUDA_BINDING]
        binding = [source for source in _find_sources("torch/**/*.cpp") if source != _CUDA_BINDING]
        return [f"cpu/{target}.cpp" for target in targets] + binding


def _defines_kernels(source: str) -> bool:
    return any(b"__global__" in text for text in _read_with_includes([source]).values())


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
