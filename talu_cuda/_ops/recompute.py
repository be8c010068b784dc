"""Lets a caller recompute a fused op's output in backward, instead of saving it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._build.loader import load_extension
from .._torch_compat import get_version

type OutputCallback = Callable[[Tensor, Callable[[], Tensor]], object]


def _is_recording() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_dynamo_compiling()


def save_tensor(tensor: Tensor) -> Callable[[], Tensor]:
    """Return a function that returns ``tensor``, after the version check that autograd makes."""
    # Detached, since a saved output would otherwise form a cycle with its own node.
    tensor, version = tensor.detach(), get_version(tensor)

    def get_tensor() -> Tensor:
        if get_version(tensor) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(tensor.shape)} is at version "
                f"{get_version(tensor)}; expected version {version} instead"
            )
        return tensor

    return get_tensor


def to_saved_layout(
    input: Tensor, residual: Tensor | None, pool: bool
) -> tuple[Tensor, Tensor | None]:
    """Make any copy that the op would save, so that the op and `report_output` share it."""
    if not _is_recording():
        return input, residual
    extension = load_extension("cpu")
    assert extension is not None
    return extension.to_saved_layout(input, residual, pool)


def report_output(
    on_output: OutputCallback,
    output: Tensor,
    function: Callable[..., Tensor],
    inputs: tuple[Tensor, Tensor | None],
    parameters: tuple[Tensor | float | None, ...],
    constants: tuple[Any, ...],
) -> None:
    """Pass ``on_output`` a closure that calls ``function(*inputs, *parameters, *constants)``."""
    if not (_is_recording() and output.requires_grad):
        return
    getters = [None if tensor is None else save_tensor(tensor) for tensor in inputs]
    # FSDP may have freed the parameters by the time of backward.
    copies = [each.detach().clone() if isinstance(each, Tensor) else each for each in parameters]

    def recompute_output() -> Tensor:
        aliases = [None if get_tensor is None else get_tensor() for get_tensor in getters]
        return function(*aliases, *copies, *constants)

    on_output(output, recompute_output)
