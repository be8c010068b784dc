"""Compiles a library into the cache, once, however many processes request it concurrently."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from . import cache
from .description import LINK_FLAGS, Library
from .errors import BuildError, format_error_lines
from .loader import PACKAGE_DIRECTORY
from .targets import covers_targets, get_driver_version, select_architectures
from .toolkit import Toolkit, create_build_environment, find_toolkit


@contextmanager
def acquire_build_lock(library: Library, directory: Path) -> Iterator[None]:
    """Exclude other builds. One that fails while this process waits counts as its own failure."""
    failure_log = _get_failure_log(library, directory)
    previous_failure_time = _get_modification_time(failure_log)
    # The operating system releases this lock when its holder exits.
    lock = FileLock(directory / f"{cache.get_file_stem(library)}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _log(f"waiting for another process to build the {library.device_type.upper()} kernels")
        lock.acquire()
    try:
        if _get_modification_time(failure_log) not in (None, previous_failure_time):
            raise _make_compile_error(failure_log)
        yield
    finally:
        lock.release()


def build_library(library: Library, required_targets: Sequence[str], directory: Path) -> Path:
    """Compile under `acquire_build_lock`, and move the binary into `directory` atomically."""
    toolkit = find_toolkit() if library.is_cuda else None
    targets = _select_cuda_targets(required_targets, toolkit) if toolkit else required_targets
    binary = directory / cache.get_file_name(library, targets, toolkit.version if toolkit else None)
    failure_log = _get_failure_log(library, directory)
    prefix = f"{cache.get_file_stem(library)}.build-"
    for stale_directory in directory.glob(f"{prefix}*"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    with tempfile.TemporaryDirectory(
        prefix=prefix, dir=directory, ignore_cleanup_errors=True
    ) as name:
        build_directory = Path(name)
        environment = _create_environment(toolkit, build_directory)
        dtypes = f" for {', '.join(library.dtypes)}" if library.is_cuda else ""
        _log(
            f"compiling the {library.device_type.upper()} kernels ({', '.join(targets)}){dtypes}, "
            f"which can take a few minutes; they are cached in {directory}"
        )
        arguments = {
            "name": library.name,
            "sources": library.write_sources(targets, build_directory / "csrc"),
            "extra_cflags": library.get_cxx_flags(targets),
            # The resource usage goes to the log, which the spill check reads.
            "extra_cuda_cflags": [*library.get_nvcc_flags(targets), "--resource-usage"],
            "extra_ldflags": LINK_FLAGS,
            "extra_include_paths": ["csrc", *(toolkit.include_directories if toolkit else [])],
            "is_python_module": not library.is_cuda,
        }
        log = build_directory / "log"
        if _run_worker(arguments, environment, log) != 0:
            raise _make_compile_error(log.replace(failure_log))
        log.replace(get_build_log(binary))
        (build_directory / f"{library.name}.so").replace(binary)
    failure_log.unlink(missing_ok=True)
    return binary


def get_build_log(binary: Path) -> Path:
    return binary.with_suffix(".log")


def _select_cuda_targets(required_targets: Sequence[str], toolkit: Toolkit) -> list[str]:
    targets = select_architectures(required_targets, toolkit.architectures)
    if not covers_targets(targets, required_targets, toolkit.version):
        raise BuildError(
            f"{toolkit.nvcc} (CUDA {toolkit.version}) can target {', '.join(required_targets)} "
            f"only through PTX, which is too new for the driver (CUDA {get_driver_version()}).",
            "Update the driver, or set CUDA_HOME to a toolkit that supports the GPU.",
        )
    return targets


def _create_environment(toolkit: Toolkit | None, build_directory: Path) -> dict[str, str]:
    tools = create_build_environment(toolkit, build_directory)
    # cpp_extension leaves these paths unquoted, and the build directory's may contain a space.
    tools = {name: path.replace(str(build_directory), ".") for name, path in tools.items()}
    python_path = [*map(os.path.abspath, sys.path), str(PACKAGE_DIRECTORY.parent)]
    # cpp_extension uses ccache if it is installed, whose keys must omit this temporary directory.
    paths = {"PYTHONPATH": os.pathsep.join(python_path), "CCACHE_BASEDIR": str(build_directory)}
    return os.environ | tools | paths


def _run_worker(arguments: object, environment: dict[str, str], log: Path) -> int:
    """Build in the directory of `log`, and return the exit status."""
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env=environment,
            start_new_session=True,
        ) as worker,
    ):
        assert worker.stdin
        worker.stdin.write(json.dumps(arguments).encode() + b"\n")
        worker.stdin.flush()
        return worker.wait()


def _get_failure_log(library: Library, directory: Path) -> Path:
    return directory / f"{cache.get_file_stem(library)}.failure.log"


def _get_modification_time(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _make_compile_error(log: Path) -> BuildError:
    return BuildError(
        f"the build failed:{format_error_lines(log.read_text(errors='replace'))}",
        f"Read the full output in {log}. The build needs Python's headers and GCC or Clang with "
        "C++20 and OpenMP. CXX selects the compiler, CC overrides it for nvcc, and MAX_JOBS=1 "
        "saves memory.",
    )


def _log(message: str) -> None:
    print(f"talu_cuda: {message}", file=sys.stderr, flush=True)
