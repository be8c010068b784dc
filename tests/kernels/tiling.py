"""Checks a huge input at the cost of a small one, by repeating a small case along the batch."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .bounds import Expected, check_all
from .cases import FULL_SIZE_ARGUMENTS, RUNNING_STATISTICS, Case, compute_gradients


def _repeat_batch(tile: Tensor, repeats: int) -> Tensor:
    """`tile`, in its own layout, `repeats` times along the batch, which must be outermost."""
    memory = tile.as_strided((tile.numel(),), (1,)).repeat(repeats)
    strides = (tile.numel() // len(tile), *tile.stride()[1:])
    return memory.as_strided((repeats * len(tile), *tile.shape[1:]), strides)


def _check_copies(result: Tensor, expected: Expected, name: str) -> None:
    __tracebackhide__ = True
    copies = result.detach().unflatten(0, (-1, len(expected.value)))
    if torch.equal(copies[1:], copies[:-1]):  # Ten times faster than the extremes.
        copies = copies[:1]
    expected.check(copies.amin(0), name)
    expected.check(copies.amax(0), name)


def check_tiled(tile: Case, repeats: int) -> None:
    """Runs `repeats` copies of the batch in one call.

    Repeating does not change the mean or the variance, so every copy has the tile's output and
    gradient, and each parameter's gradient is `repeats` times the tile's.
    """
    __tracebackhide__ = True
    statistics = tile.copy_statistics()
    expected = tile.compute_expected(repeats=repeats) if statistics else tile.compute_expected()
    # Operands that share a tile share its copies too, which halves the memory of the largest tests.
    case = tile.map_full_size(cache(lambda tensor: _repeat_batch(tensor, repeats)))
    leaves = case.make_leaves()
    output = case.call(**leaves, **statistics)
    _check_copies(output, expected.pop("output"), "output")
    edge = get_gradient_edge(output)
    del output
    results = compute_gradients([edge], leaves, [case.grad]) | statistics
    for name in results:
        bound = expected[name]
        if name not in (*FULL_SIZE_ARGUMENTS, *RUNNING_STATISTICS):
            expected[name] = replace(
                bound, value=bound.value * repeats, tolerance=bound.tolerance * repeats
            )
    for name in results.keys() & FULL_SIZE_ARGUMENTS:
        _check_copies(results.pop(name), expected.pop(name), name)
    check_all(results, expected)
