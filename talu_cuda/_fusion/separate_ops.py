"""What the separate ops would do: to a fused op's input, or with a chain that has no TaLU."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._ops.builtin_layers import call_batch_norm
from .._ops.chain import AFFINE
from .._torch_compat import get_checkpoint_frame
from .deferred import PendingChain
from .patterns import BIAS, has_standard_layout


def convert_input(input: Tensor, chain: PendingChain) -> Tensor:
    """Give ``input`` the dtype and the layout of the separate ops' output."""
    dtype, needs_contiguous = chain.dtype or input.dtype, chain.needs_contiguous
    # A convolution would undo either conversion.
    if (weight := chain.consumer_weight) is not None and chain.residual is None:
        device_type = input.device.type
        if torch.is_autocast_enabled(device_type) and dtype is torch.float32:
            dtype = input.dtype if input.dtype is torch.get_autocast_dtype(device_type) else dtype
        if has_standard_layout(input) and has_standard_layout(weight):
            needs_contiguous = needs_contiguous and weight.is_contiguous()
    if needs_contiguous:
        return input.to(dtype, memory_format=torch.contiguous_format, copy=True)
    # The separate ops save their copy, so other code may overwrite the input.
    return input.to(dtype, copy=torch.is_grad_enabled() and not chain.result.is_exclusive)


def run_separately(input: Tensor, chain: PendingChain) -> Tensor:
    # Other code may hold or have saved the chain's input, unless it is a convolution's output.
    # No step saves its own output.
    is_folded, norm, output = chain.steps[0] == BIAS, chain.norm, input
    if (bias := chain.input_bias) is not None:
        if is_folded:  # As the convolution would have added it.
            bias = bias.to(input.dtype).view(-1, *[1] * (input.dim() - 2))
        output = _add_term(output, bias, is_folded)
    if norm is not None and norm.kind != AFFINE:
        output = call_batch_norm(chain.layer, output)
    elif norm is not None:
        output = output * norm.weight  # type: ignore[operator]
        output = output if norm.bias is None else _add_term(output, norm.bias, True)
    if chain.residual is not None:
        output = _add_term(output, chain.residual, len(chain.steps) > 1)
    return output


def _add_term(input: Tensor, term: Tensor, is_temporary: bool) -> Tensor:
    # A selective checkpoint may cache an op's output, and then forbids overwriting it.
    may_be_cached = is_dynamo_compiling() or get_checkpoint_frame() is not None
    is_inplace = is_temporary and term.dtype == input.dtype and not may_be_cached
    return input.add_(term) if is_inplace else input + term
