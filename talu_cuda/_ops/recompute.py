"""Lets a caller recompute a fused op's output in backward, instead of saving it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._torch_compat import get_version
from .chain import Chain

type OutputCallback = Callable[[Tensor, Callable[[], Tensor]], object]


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


def make_recompute_fn(
    run: Callable[[Tensor, Chain], Tensor], input: Tensor, chain: Chain
) -> Callable[[], Tensor]:
    """Return a closure that calls ``run`` with the present values of ``input`` and ``chain``."""
    operands = (input, chain.residual, chain.gate)
    getters = [None if each is None else save_tensor(each) for each in operands]
    # By the time of backward, FSDP may have freed the parameters.
    alpha, input_bias = map(_copy_parameter, (chain.alpha, chain.input_bias))
    dim, order, pool = chain.dim, chain.order, chain.pool

    def recompute_output() -> Tensor:
        tensors: list[Any] = [
            None if get_tensor is None else get_tensor() for get_tensor in getters
        ]
        input, residual, gate = tensors
        return run(input, Chain(alpha, dim, input_bias, None, residual, gate, order, pool))

    return recompute_output


def _copy_parameter(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
