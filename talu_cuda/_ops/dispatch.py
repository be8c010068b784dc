"""Selects an op's implementation: the pybind11 module, ``torch.ops`` or the reference."""

import threading
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

from .._build import loader
from .._build.loader import load_extension
from .._torch_compat import constant_under_compile, is_exporting, is_jit_tracing, is_transformed
from .checks import is_number

# Exact types: a subclass (DTensor, FakeTensor, a user's own) may override any op.
BASE_TENSOR_TYPES = frozenset({Tensor, Parameter})
_ALPHA_TYPES = frozenset({Tensor, Parameter, float, int})

_registered_module: ModuleType | None = None
_registration_lock = threading.Lock()


def select_backend(input: Tensor, alpha: Tensor | float, operands: tuple[Any, ...]) -> Any:
    """The namespace that has the kernel for this call, or None for the reference implementation.

    This runs on every eager call, so it is flat and avoids ``isinstance``.
    """
    if type(input) not in BASE_TENSOR_TYPES or is_transformed():
        return None
    if type(alpha) not in _ALPHA_TYPES and not is_number(alpha):
        return None
    for operand in operands:
        if operand is not None and type(operand) not in BASE_TENSOR_TYPES:
            return None
    if input.is_cpu:
        device_type = "cpu"
    elif input.is_cuda:
        device_type = "cuda"
    else:
        return None
    # A torch function mode, such as a default device, sees torch.ops calls but not pybind11's.
    if is_dynamo_compiling() or has_torch_function_unary(input) or is_jit_tracing():
        if should_decompose() or not _load_kernels(device_type, input.dtype):
            return None
        return torch.ops.talu_cuda
    module = load_extension("cpu") if device_type == "cpu" else load_extension("cuda", input.dtype)
    if module is not _registered_module:
        _load_kernels(device_type, input.dtype)
    return module


def should_decompose() -> bool:
    """Whether a graph is being captured that should hold only PyTorch's own operators."""
    return is_exporting() or (not is_dynamo_compiling() and is_jit_tracing())


@constant_under_compile
def _load_kernels(device_type: str, dtype: torch.dtype | None = None) -> bool:
    """Build or load the kernels for ``device_type``, and register the fake kernels."""
    global _registered_module
    module = load_extension(device_type, dtype)
    if module is None:
        return False
    from .fakes import FAKE_KERNELS

    with _registration_lock:
        if module is not _registered_module:
            for name, fake in FAKE_KERNELS.items():
                torch.library.register_fake(f"talu_cuda::{name}", fake, allow_override=True)
            _registered_module = module
    return True


def backend(device: torch.device | str | int) -> str:
    """``"native"`` or ``"reference"``: what runs on ``device``. Builds the kernels if needed."""
    name = loader.get_backend(device)
    if name == "native":
        _load_kernels(torch.device(device).type)
    return name
