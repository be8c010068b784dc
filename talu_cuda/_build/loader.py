"""Selects the backend, and loads its kernels once per process.

`import talu_cuda` imports this module. The rest of `_build` is imported by the first load.
"""

import functools
import os
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Literal

import torch

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# In the order of `Dtype` in csrc/core/kernel_params.h.
DTYPES = ("float64", "float32", "float16", "bfloat16")
_BACKEND_SETTINGS = ("auto", "native", "reference")


class LoadState:
    """What has been loaded for one device type."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.paths: dict[str, Path] = {}  # The binary of each dtype.
        self.module: ModuleType | None = None  # Only the CPU library is a Python module.
        self.error: Exception | None = None

    def get_missing(self, dtypes: Sequence[str]) -> list[str]:
        return [dtype for dtype in dtypes if dtype not in self.paths]


# Never reset: operators can be registered only once, and a failed build is not retried.
STATES = {"cpu": LoadState(), "cuda": LoadState()}


def get_backend(device: torch.device | str | int) -> Literal["native", "reference"]:
    """The backend for tensors on `device`. Builds the kernels of every dtype if necessary."""
    return "reference" if load_extension(torch.device(device).type) is None else "native"


@functools.cache
def load_extension(device_type: str, dtype: torch.dtype | None = None) -> ModuleType | None:
    """The extension module if `device_type` has native kernels, or None for the fallback.

    With `dtype`, only that dtype's CUDA kernels are built.
    """
    if get_backend_setting() == "reference" or not has_kernels(device_type):
        return None
    # A dtype without kernels builds none: the module rejects it.
    dtypes = [name for name in DTYPES if dtype in (None, getattr(torch, name))]
    is_loaded = _load_once("cpu", DTYPES) and _load_once(device_type, dtypes)
    return STATES["cpu"].module if is_loaded else None


def require_cuda_kernels(dtype_index: int) -> None:
    """Load a dtype's kernels, or raise. Called by an operator that finds them missing."""
    _load_once("cuda", [DTYPES[dtype_index]], has_fallback=False)


def get_backend_setting() -> str:
    value = os.environ.get("TALU_BACKEND") or "auto"
    if value not in _BACKEND_SETTINGS:
        choices = ", ".join(_BACKEND_SETTINGS)
        raise ValueError(f"TALU_BACKEND must be one of {choices}, but is {value!r}")
    return value


def has_kernels(device_type: str) -> bool:
    # ROCm also calls its devices "cuda", but has no CUDA version.
    return device_type == "cpu" or (device_type == "cuda" and torch.version.cuda is not None)


def _load_once(device_type: str, dtypes: Sequence[str], *, has_fallback: bool = True) -> bool:
    from .binaries import load_kernels
    from .errors import BuildError

    state = STATES[device_type]
    with state.lock:
        had_failed = state.error is not None
        if state.get_missing(dtypes) and not had_failed:
            try:
                load_kernels(device_type, dtypes)
            except BuildError as error:
                state.error = error
    if not state.get_missing(dtypes):
        return True
    problem = f"talu_cuda: the native {device_type.upper()} kernels are unavailable"
    if state.paths:
        problem += f" for {', '.join(state.get_missing(DTYPES))}"
    if not has_fallback:
        raise RuntimeError(f"{problem}, and this call needs {dtypes[0]}.\n{state.error}")
    if get_backend_setting() == "native":
        raise RuntimeError(
            f"{problem}, and TALU_BACKEND=native forbids the fallback.\n{state.error}"
        )
    if not had_failed:
        message = f"{problem}, so the slower PyTorch fallback is used.\n{state.error}"
        warnings.warn(message, RuntimeWarning, skip_file_prefixes=(str(PACKAGE_DIRECTORY),))
    return False
