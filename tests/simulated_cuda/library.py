"""The CUDA library, built for the host shim and installed as the backend of CPU tensors.

The operators, cuda_backend.cpp, the launcher and the kernels are the product's. The shim replaces
the CUDA runtime and intrinsics, and include/ replaces torch's CUDA headers.
"""

import ctypes
import functools
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import ninja
import pytest
from filelock import FileLock

from talu_cuda._build.binaries import get_backend_address
from talu_cuda._build.loader import DTYPES, load_extension
from talu_cuda._fusion import patterns

ROOT = Path(__file__).parents[2]
BUILD_DIRECTORY = Path("build/simulated_cuda")
# -Og builds almost as quickly as -O0, and its kernels run several times as fast.
_RULES = f"""\
builddir = {BUILD_DIRECTORY}
rule compile
  command = $${{CXX:-c++}} -x c++ -std=c++20 -Og -ffp-contract=off -fPIC $
    -Itests/simulated_cuda/include -Itests/shim -Icsrc -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
rule link
  command = $${{CXX:-c++}} -shared -Wl,-Bsymbolic,--no-undefined $in -o $out
"""


class Device(NamedTuple):
    multiprocessors: int
    threads_per_block: int
    smem_per_block: int
    supports_cooperative_launch: bool = True


@functools.cache
def build_library() -> Path:
    sources = [
        *(path.relative_to(ROOT) for path in ROOT.glob("csrc/cuda/*.cu") if path.stem != "runtime"),
        Path("csrc/torch/cuda_backend.cpp"),
        Path("tests/shim/fibers.cpp"),
        Path("tests/simulated_cuda/device.cpp"),
    ]
    objects = {f"$builddir/{source.stem}.o": source for source in sorted(sources)}
    statements = [f"build {name}: compile {source}" for name, source in objects.items()]
    statements.append(f"build $builddir/library.so: link {' '.join(objects)}\n")
    directory = ROOT / BUILD_DIRECTORY
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        (directory / "build.ninja").write_text(_RULES + "\n".join(statements))
        command = [Path(ninja.BIN_DIR, "ninja"), "--quiet", "-f", directory / "build.ninja"]
        subprocess.run(command, cwd=ROOT, check=True)
    return directory / "library.so"


@contextmanager
def simulate_cuda(device: Device) -> Iterator[ctypes.CDLL]:
    """Run CPU tensors on the CUDA kernels, and fuse as on a GPU."""
    module, library = load_extension("cpu"), ctypes.CDLL(str(build_library()))
    library.set_device(*device)
    address = get_backend_address(library)
    previous = [module.set_backend(False, dtype, address) for dtype in range(len(DTYPES))]
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(patterns, "BIAS_FOLDING_DEVICE_TYPES", {"cpu", "cuda"})
            yield library
    finally:
        for dtype, previous_address in enumerate(previous):
            module.set_backend(False, dtype, previous_address)
