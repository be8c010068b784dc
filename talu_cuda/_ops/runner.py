"""Runs a `Chain`: on the pointwise operator, the normalization operator or the reference."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._build.loader import load_extension
from .chain import (
    ABSENT,
    AFFINE,
    AS_ADDEND,
    AS_BIAS,
    AS_FACTOR,
    BATCH,
    NORM_FIRST,
    Chain,
    Norm,
    decode_pointwise,
    encode_chain,
)
from .chain_checks import ARGUMENT_ERRORS, check_chain, explain_error
from .dispatch import BASE_TENSOR_TYPES, select_backend
from .fallback import run_reference
from .formula import add_bias, get_result_dtype
from .recompute import OutputCallback, make_recompute_fn
from .synchronized import SyncBatchNormTaLU


def run_chain(input: Tensor, chain: Chain, on_output: OutputCallback | None = None) -> Tensor:
    """Return the chain's result. It never overwrites ``input``, but may modify ``chain``.

    ``on_output(output, recompute_fn)`` is called where a kernel ran under eager autograd.
    ``recompute_fn()`` returns that output again, bit for bit, from the op's saved inputs.
    """
    output = run_kernels(input, chain, on_output)
    return run_reference(input, chain) if output is None else output


def run_kernels(input: Tensor, chain: Chain, on_output: OutputCallback | None = None) -> Any:
    """As `run_chain`, but return None, with ``chain`` unchanged, if no kernel applies."""
    norm, bias, other = chain.norm, chain.input_bias, chain.residual
    if norm is None and (chain.pool or (bias is not None and other is not None)):
        norm = Norm(AFFINE)
    if norm is None:
        other = chain.gate if other is None else other
        native = select_backend(input, chain.alpha, (bias, other))
    else:
        state = norm.running_mean, norm.running_var, norm.num_batches_tracked
        native = select_backend(input, chain.alpha, (bias, other, norm.weight, norm.bias, *state))
    if native is None:
        return None
    group = None if norm is None or norm.kind != BATCH else norm.process_group
    if group is not None:
        check_chain(input, chain)  # An invalid call must not enter a collective.
        if is_dynamo_compiling():
            return None
    if other is not None and not _have_same_shape_and_dtype(input, other):
        check_chain(input, chain)
        dtype = get_result_dtype(input, other)
        promoted, other = torch.broadcast_tensors(input.to(dtype), other.to(input.device, dtype))
        # A norm's statistics and a gate's activation come before the broadcast.
        if promoted.shape != input.shape and (norm is not None or chain.gate is not None):
            return None
        input = promoted
        chain.residual, chain.gate = (other, None) if chain.gate is None else (None, other)
    if on_output is not None and (is_dynamo_compiling() or not torch.is_grad_enabled()):
        on_output = None
    if on_output is not None and chain.gate is None:
        # The op and the recomputation share any copy that the op would save.
        extension: Any = load_extension("cpu")
        arguments = encode_chain(input, chain, norm or Norm(AFFINE))
        input, chain.residual = extension.to_saved_layout(*arguments)

    if norm is None:
        output, stats = _run_pointwise(native, input, chain), None
    else:
        kernel = native.batch_norm_talu if norm.kind == BATCH else native.norm_talu
        if group is not None:
            kernel, input = SyncBatchNormTaLU.apply, _prepare_synchronized(input, chain, norm)
        try:
            output, stats = kernel(
                *encode_chain(input, chain, norm), *state, norm.momentum, norm.eps, group
            )
        except ARGUMENT_ERRORS:
            explain_error(check_chain, input, chain)
            raise
    if on_output is not None and output.requires_grad:
        on_output(output, make_recompute_fn(_make_rerun_fn(native, norm, stats), input, chain))
    return output


def call_pointwise(
    native: Any, input: Tensor, other: Tensor | None, role: int, alpha: Tensor | float, dim: int
) -> Tensor:
    """Call the pointwise operator. A plain `talu` comes here directly, without a `Chain`."""
    tensor, value = (alpha, 0.0) if type(alpha) in BASE_TENSOR_TYPES else (None, alpha)
    try:
        return native.talu(input, other, role, tensor, value, dim)
    except ARGUMENT_ERRORS:
        explain_error(check_chain, input, decode_pointwise(other, role, alpha, dim))
        raise


def _run_pointwise(native: Any, input: Tensor, chain: Chain) -> Tensor:
    if chain.residual is not None:
        return call_pointwise(native, input, chain.residual, AS_ADDEND, chain.alpha, chain.dim)
    if chain.gate is not None:
        return call_pointwise(native, input, chain.gate, AS_FACTOR, chain.alpha, chain.dim)
    role = ABSENT if chain.input_bias is None else AS_BIAS
    return call_pointwise(native, input, chain.input_bias, role, chain.alpha, chain.dim)


def _prepare_synchronized(input: Tensor, chain: Chain, norm: Norm) -> Tensor:
    """Adapt the chain to `SyncBatchNormTaLU`, and return its input."""
    if chain.order == NORM_FIRST:
        # The bias's gradient is zero only in the sum over the ranks, and some may not fuse.
        input, chain.input_bias = add_bias(input, chain.input_bias), None
    # The separate ops save neither bias, so both may be updated before backward.
    norm.bias = None if norm.bias is None else norm.bias.clone()
    chain.input_bias = None if chain.input_bias is None else chain.input_bias.clone()
    return input


def _make_rerun_fn(native: Any, norm: Norm | None, stats: Tensor | None) -> Any:
    if norm is None:
        return lambda input, chain: _run_pointwise(native, input, chain)
    geometry = Norm(norm.kind, group_count=norm.group_count)  # `stats` holds the parameters.
    kernel = torch.ops.talu_cuda.norm_talu_elemt
    return lambda input, chain: kernel(*encode_chain(input, chain, geometry), stats)


def _have_same_shape_and_dtype(input: Tensor, other: Tensor) -> bool:
    try:  # A 0-dim operand may be on another device.
        return other.dtype == input.dtype and other.shape == input.shape and other.dim() > 0
    except RuntimeError:  # A strided nested tensor has no shape.
        return False
