"""Lets a caller recompute a fused op's output in backward, instead of saving it."""

from collections.abc import Callable
from dataclasses import replace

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
    get_input = save_tensor(input)
    operands = {"residual": chain.residual, "gate": chain.gate}
    getters = {name: save_tensor(each) for name, each in operands.items() if each is not None}
    # By the time of backward, FSDP may have freed the parameters.
    parameters = {"alpha": chain.alpha, "input_bias": chain.input_bias}
    copies = {
        name: each.detach().clone() for name, each in parameters.items() if isinstance(each, Tensor)
    }
    chain = replace(chain, norm=None, residual=None, gate=None, **copies)  # type: ignore[arg-type]
    return lambda: run(
        get_input(), replace(chain, **{name: get() for name, get in getters.items()})
    )  # type: ignore[arg-type]
