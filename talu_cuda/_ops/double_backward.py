"""The operators' differentiable backward, which the nodes in csrc/torch/ops/ call."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import max_pool2d

from .chain import BATCH, GROUP, NORM_FIRST, Chain, decode_chain, decode_pointwise, encode_chain
from .composite import differentiate
from .fallback import apply_steps
from .formula import to_opmath
from .normalization import normalize_batch, normalize_groups, normalize_with_stats


def differentiate_pointwise(
    grad_output: Tensor,
    input: Tensor,
    other: Tensor | None,
    role: int,
    alpha: Tensor | None,
    alpha_value: float,
    dim: int,
) -> list[Tensor | None]:
    """The gradients of ``input``, ``other`` and ``alpha``."""

    def forward(input: Tensor, other: Tensor | None, alpha: Tensor | None) -> Tensor:
        chain = decode_pointwise(other, role, alpha_value if alpha is None else alpha, dim)
        return apply_steps(input, chain, to_opmath).to(input.dtype)

    return differentiate(forward, (input, other, alpha), grad_output)


def differentiate_normalization(
    grad_output: Tensor,
    arguments: tuple[Any, ...],
    stats: Tensor,
    eps: float,
    group: ProcessGroup | None = None,
) -> list[Tensor | None]:
    """The gradients of the six tensors in ``arguments``, which are as from `encode_chain`.

    The weight and both biases supply only their history: their values come from ``stats``.
    """
    positive, indices = _find_branches(arguments, stats)

    def forward(*tensors: Tensor | None) -> Tensor:
        input, chain, norm, _ = decode_chain((*tensors, *arguments[len(tensors) :]))
        sample_count = input.shape[0] if norm.kind == GROUP else 1
        _, mean_lo, inv_std, scale, shift, *rest = stats.unflatten(
            1, (sample_count, input.shape[1])
        )

        def broadcast(values: Tensor) -> Tensor:
            # Autograd then sums within each sample first, which is more accurate.
            return values.expand(input.shape[:2])[(..., *[None] * (input.dim() - 2))]

        def normalize(x: Tensor) -> Tensor:
            x = to_opmath(x)
            if norm.kind == BATCH:
                x = normalize_batch(x, None, None, eps, group)[0]
            elif norm.kind == GROUP:
                x = normalize_groups(x, norm.group_count, eps)
            else:
                x = normalize_with_stats(x, None, None, stats)
            weight = _attach_history(torch.where(inv_std == 0, 0, scale / inv_std), norm.weight)
            return x * broadcast(weight) + broadcast(
                _attach_history(shift + mean_lo * scale, norm.bias)
            )

        if chain.order != NORM_FIRST:
            chain.input_bias = _attach_history(rest[0], chain.input_bias)
        elif chain.input_bias is not None:
            # The mean includes its value, and batch statistics cancel its gradient exactly.
            chain.input_bias = _attach_history(0, chain.input_bias) * (norm.kind != BATCH)
        x = apply_steps(input, chain, normalize, positive)
        if indices is not None:
            x = x.flatten(2).gather(2, indices.flatten(2)).view_as(indices)
        return x.to(input.dtype)

    return differentiate(forward, arguments[:6], grad_output)


def _attach_history(values: Any, parameter: Tensor | None) -> Tensor:
    return values if parameter is None else values + (parameter - parameter.detach()).flatten()


@torch.no_grad()
def _find_branches(
    arguments: tuple[Any, ...], stats: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Where the pre-activation is positive, and each pooling window's argmax.

    The derivative is discontinuous there, so the kernel decides again with forward's rounding.
    """
    input, chain, norm, _ = decode_chain(arguments)

    def run_kernel(input: Tensor, chain: Chain) -> Tensor:
        return torch.ops.talu_cuda.norm_talu_elemt(*encode_chain(input, chain, norm), stats)

    positive = indices = None
    if chain.order == NORM_FIRST:
        residual = None if chain.residual is None else to_opmath(chain.residual)
        positive = run_kernel(to_opmath(input), Chain(0.0, residual=residual)) > 0
    if chain.pool:
        _, indices = max_pool2d(
            run_kernel(input, replace(chain, pool=False)), 2, return_indices=True
        )
    return positive, indices
