"""Selects the backend, and loads a prebuilt, cached or newly compiled binary for it."""

import functools
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal

import torch

from . import cache, targets
from .description import PACKAGE_DIRECTORY, Library
from .errors import BuildError

_BACKEND_SETTINGS = ("auto", "native", "reference")


@dataclass(frozen=True)
class LoadedLibrary:
    path: Path
    module: ModuleType | None  # The CUDA library is not a Python module.


# Never cleared: operators can be registered only once, and a failed build is not retried.
_load_results: dict[str, LoadedLibrary | BuildError] = {}
_locks = {"cpu": threading.RLock(), "cuda": threading.RLock()}


def get_backend(device: torch.device | str | int) -> Literal["native", "reference"]:
    """The backend for tensors on `device`. Builds the kernels if necessary."""
    return "reference" if load_extension(torch.device(device).type) is None else "native"


@functools.cache
def load_extension(device_type: str) -> ModuleType | None:
    """The extension module if `device_type` has native kernels, or None for the fallback."""
    if get_backend_setting() == "reference" or not has_kernels(device_type):
        return None
    binding = _load_once("cpu")
    return binding.module if binding and _load_once(device_type) else None


def get_backend_setting() -> str:
    value = os.environ.get("TALU_BACKEND") or "auto"
    if value not in _BACKEND_SETTINGS:
        choices = ", ".join(_BACKEND_SETTINGS)
        raise ValueError(f"TALU_BACKEND must be one of {choices}, but is {value!r}")
    return value


def has_kernels(device_type: str) -> bool:
    # ROCm also calls its devices "cuda", but has no CUDA version.
    return device_type == "cpu" or (device_type == "cuda" and torch.version.cuda is not None)


def get_load_result(device_type: str) -> LoadedLibrary | BuildError | None:
    """The result of loading the library for `device_type`, or None before the first attempt."""
    return _load_results.get(device_type)


def _load_once(device_type: str) -> LoadedLibrary | None:
    with _locks[device_type]:
        is_first_attempt = device_type not in _load_results
        if is_first_attempt:
            try:
                _load_results[device_type] = _load_library(Library(device_type))
            except BuildError as error:
                _load_results[device_type] = error
    result = _load_results[device_type]
    if isinstance(result, LoadedLibrary):
        return result
    problem = f"talu_cuda: the native {device_type.upper()} kernels are unavailable"
    if get_backend_setting() == "native":
        raise RuntimeError(f"{problem}, and TALU_BACKEND=native forbids the fallback.\n{result}")
    if is_first_attempt:
        message = f"{problem}, so the slower PyTorch fallback is used.\n{result}"
        warnings.warn(message, RuntimeWarning, skip_file_prefixes=(str(PACKAGE_DIRECTORY),))
    return None


def _load_library(library: Library) -> LoadedLibrary:
    if sys.platform == "win32":
        raise BuildError("the kernels do not build on Windows.", "Use WSL.")
    required_targets = targets.get_required_targets(library.device_type)
    try:
        return (
            _load_compatible_binary(library, required_targets, cache.PREBUILT_DIRECTORY)
            or _load_compatible_binary(library, required_targets, cache.get_cache_directory())
            or _build_and_load(library, required_targets)
        )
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


def _describe_mismatch(prebuilt: cache.Binary, required_targets: Sequence[str]) -> str:
    built, required = list(prebuilt.targets), list(required_targets)
    if prebuilt.nvcc_version and (driver_version := targets.get_driver_version()):
        built.append(f"nvcc {prebuilt.nvcc_version}")
        required.append(f"driver for CUDA {driver_version}")
    return (
        f"the installed binary, built for torch {prebuilt.torch_version} ({', '.join(built)}), "
        f"cannot run with torch {torch.__version__} ({', '.join(required)})"
    )


def _build_and_load(library: Library, required_targets: Sequence[str]) -> LoadedLibrary:
    from . import jit  # Only a cold start pays for its imports.

    directory = cache.get_writable_directory()
    with jit.acquire_build_lock(library, directory):
        # Another process may have built it while this one waited for the lock.
        if loaded := _load_compatible_binary(library, required_targets, directory):
            return loaded
        return _load_binary(library, jit.build_library(library, required_targets, directory))


def _load_compatible_binary(
    library: Library, required_targets: Sequence[str], directory: Path
) -> LoadedLibrary | None:
    for binary in cache.find_binaries(library, directory):
        if binary.digest == library.digest and targets.covers_targets(
            binary.targets, required_targets, binary.nvcc_version
        ):
            # A binary that needs a newer C library, for example, is rebuilt like a missing one.
            with suppress(ImportError, OSError):
                return _load_binary(library, binary.path)
    return None


def _load_binary(library: Library, path: Path) -> LoadedLibrary:
    if library.is_cuda:
        torch.ops.load_library(str(path))
        return LoadedLibrary(path, None)
    spec = importlib.util.spec_from_file_location(library.name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return LoadedLibrary(path, module)
