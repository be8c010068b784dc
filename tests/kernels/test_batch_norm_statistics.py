"""Batch statistics on edge-case shapes and ill-conditioned data."""

import math
from dataclasses import replace

import pytest
import torch

from .bounds import assert_identical
from .cases import (
    POOLED_OPS,
    channels_last,
    contiguous,
    make_case,
    over_dtypes,
    over_layouts,
    over_ops,
)

pytestmark = pytest.mark.usefixtures("backend")

SHAPE = (24, 3, 19, 19)


def make_statistics_case(device, dtype, layout, shape=SHAPE):
    """With a momentum of 1 the running statistics are exactly the batch's."""
    return make_case("norm", shape, device, dtype, layout=layout).replace_arguments(momentum=1.0)


@over_ops(["norm", "norm_residual", "talu_norm"])
@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("channels", [1, 3, 65, 257])
@pytest.mark.parametrize(
    ("plane", "layout"),
    [(7, contiguous), (7, channels_last), (1, contiguous)],
    ids=["7x7", "7x7_channels_last", "1x1"],
)
def test_channel_counts_and_planes(device, op, dtype, channels, plane, layout):
    make_case(op, (3, channels, plane, plane), device, dtype, layout=layout).check()


@pytest.mark.parametrize("shape", [(131072, 1), (2, 70000), (1, 2, 70001)], ids=str)
@pytest.mark.parametrize(
    ("op", "dtype", "per_channel"),
    [
        ("norm", torch.float32, False),
        ("norm_residual", torch.float16, True),
        ("norm_eval", torch.float64, False),
    ],
    ids=str,
)
def test_extreme_shapes(device, shape, op, dtype, per_channel):
    make_case(op, shape, device, dtype, per_channel=per_channel).check()


@over_layouts
@pytest.mark.parametrize(
    ("dtype", "mean"),
    [
        (torch.float16, 300),
        (torch.bfloat16, -100),
        (torch.float32, 1e4),
        (torch.float32, -1e6),
        (torch.float64, 1e9),
    ],
    ids=str,
)
def test_a_mean_much_larger_than_the_std(device, layout, dtype, mean):
    case = make_statistics_case(device, dtype, layout)
    case["input"].add_(mean)
    case.check()
    if mean > 0:
        replace(case, op="talu_norm").check()


@over_layouts
@over_dtypes()
@pytest.mark.parametrize("position", [0, -1], ids=["first", "last"])
def test_one_outlier(device, layout, dtype, position):
    case = make_statistics_case(device, dtype, layout)
    case["input"][position, :, position, position].copy_(torch.tensor([1e4, -1e3, 100.0]))
    case.check()


@over_layouts
def test_a_mean_that_drifts_along_the_batch(device, layout):
    case = make_statistics_case(device, torch.float32, layout)
    case["input"].add_(torch.linspace(0, 1e3, SHAPE[0], device=device).view(-1, 1, 1, 1))
    case.check()


@over_layouts
@over_dtypes()
def test_constant_channels(device, layout, dtype):
    case = make_statistics_case(device, dtype, layout)
    case["input"].copy_(torch.tensor([0.0, 0.1, -1000.1]).view(-1, 1, 1))
    # A mean that is off by one rounding would be magnified by 1 / sqrt(eps).
    results = case.check(exact_centering=True)
    assert (results["running_var"] >= 0).all()


@over_layouts
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float16, 3e3), (torch.float32, 1e12), (torch.float32, 1e-12)],
    ids=str,
)
def test_very_large_and_very_small_values(device, layout, dtype, scale):
    case = make_statistics_case(device, dtype, layout).replace_arguments(eps=1e-30)
    case["input"].mul_(scale)
    case.check()


@over_ops(["norm", "norm_residual", "norm_eval", "talu_norm", "affine", *POOLED_OPS])
@over_layouts
def test_weights_that_are_zero_or_negative(device, op, layout):
    # The first channel's pre-activation is exactly 0, as in a zero-initialized residual branch.
    weight, bias = torch.tensor([[0, 0, 0, -1.5], [0, 0.5, -0.5, 0.25]], device=device)
    case = make_case(op, (4, 4, 5, 5), device, layout=layout)
    case.replace_arguments(weight=weight, bias=bias).check()


@over_layouts
@pytest.mark.parametrize("non_finite", [math.nan, math.inf])
def test_a_non_finite_value_affects_only_its_own_channel(device, layout, non_finite):
    case = make_case("norm", (4, 19, 5, 5), device, layout=layout)
    clean = case.run()
    case["input"][2, 7, 1, 1] = non_finite
    corrupted = case.run()
    assert corrupted["output"][:, 7].isnan().all()
    assert not corrupted["running_var"][7].isfinite()
    assert not corrupted["weight"][7].isfinite()

    def select_other_channels(results):
        keep = torch.arange(19, device=device) != 7
        return {name: t[keep] if t.dim() == 1 else t[:, keep] for name, t in results.items()}

    assert_identical(select_other_channels(corrupted), select_other_channels(clean))
