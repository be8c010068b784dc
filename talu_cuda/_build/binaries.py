"""Loads prebuilt or cached binaries, and compiles those that are missing."""

import ctypes
import importlib.util
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from . import cache, targets
from .description import Library
from .errors import BuildError
from .loader import DTYPES, STATES


def load_kernels(device_type: str, dtypes: Sequence[str]) -> None:
    """Add at least `dtypes` to the device type's `LoadState`, or raise `BuildError`."""
    if sys.platform == "win32":
        raise BuildError("the kernels do not build on Windows.", "Use WSL.")
    library, required_targets = Library(device_type), targets.get_required_targets(device_type)
    try:
        for directory in (cache.PREBUILT_DIRECTORY, cache.get_cache_directory()):
            _load_compatible_binaries(library, required_targets, directory)
        if STATES[device_type].get_missing(dtypes):
            _build_and_load(library, required_targets, dtypes)
        return
    except (ImportError, OSError) as error:
        failure = BuildError(
            f"{error}", "Set TORCH_EXTENSIONS_DIR to a directory you own, or reinstall talu_cuda."
        )
    except BuildError as error:
        failure = error
    if prebuilt := next(cache.find_binaries(library, cache.PREBUILT_DIRECTORY), None):
        mismatch = _describe_mismatch(prebuilt, required_targets)
        raise BuildError(f"{mismatch}, and rebuilding it failed: {failure.cause}", failure.hint)
    raise failure


def get_backend_address(cuda_library: ctypes.CDLL) -> int:
    """The address of the `Backend` that csrc/torch/cuda_backend.cpp exports."""
    return ctypes.addressof(ctypes.c_char.in_dll(cuda_library, "talu_cuda_backend"))


def _describe_mismatch(prebuilt: cache.Binary, required_targets: Sequence[str]) -> str:
    built, required = list(prebuilt.targets), list(required_targets)
    if prebuilt.nvcc_version and (driver_version := targets.get_driver_version()):
        built.append(f"nvcc {prebuilt.nvcc_version}")
        required.append(f"driver for CUDA {driver_version}")
    return (
        f"the installed binary, built for torch {prebuilt.torch_version} ({', '.join(built)}), "
        f"cannot run with torch {torch.__version__} ({', '.join(required)})"
    )


def _build_and_load(
    library: Library, required_targets: Sequence[str], dtypes: Sequence[str]
) -> None:
    from . import jit  # Only a cold start pays for its imports.

    directory = cache.get_writable_directory()
    with jit.acquire_build_lock(library, directory):
        # Another process may have built them while this one waited for the lock.
        _load_compatible_binaries(library, required_targets, directory)
        if missing := STATES[library.device_type].get_missing(dtypes):
            library = Library(library.device_type, missing)
            _load_binary(library, jit.build_library(library, required_targets, directory), missing)


def _load_compatible_binaries(
    library: Library, required_targets: Sequence[str], directory: Path
) -> None:
    """Load every dtype that is there, so that a failure to build another cannot affect it."""
    for binary in cache.find_binaries(library, directory):
        missing = STATES[library.device_type].get_missing(binary.dtypes)
        if (
            missing
            and binary.digest == library.digest
            and targets.covers_targets(binary.targets, required_targets, binary.nvcc_version)
        ):
            # A binary that needs a newer C library, for example, is rebuilt like a missing one.
            with suppress(ImportError, OSError):
                _load_binary(library, binary.path, missing)


def _load_binary(library: Library, path: Path, dtypes: Sequence[str]) -> None:
    state = STATES[library.device_type]
    if library.is_cuda:
        module, address = STATES["cpu"].module, get_backend_address(ctypes.CDLL(str(path)))
        assert module
        for dtype in dtypes:
            module.set_backend(library.is_cuda, DTYPES.index(dtype), address)
    else:
        spec = importlib.util.spec_from_file_location(library.name, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        state.module = module
    state.paths |= dict.fromkeys(dtypes, path)
