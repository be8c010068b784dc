"""2x2 max-pooling fused into the op before it."""

import math

import pytest
import torch
from torch.nn.functional import max_pool2d

from .bounds import assert_identical
from .cases import (
    POOLED_OPS,
    compute_gradients,
    make_case,
    over_alphas,
    over_dtypes,
    over_layouts,
    over_ops,
)

pytestmark = pytest.mark.usefixtures("native")

over_pooled_ops = over_ops(POOLED_OPS)


def run_with_separate_pooling(case):
    leaves, statistics = case.make_leaves(), case.copy_statistics()
    output = max_pool2d(case.call(**leaves, **statistics, pool=False), 2)
    return {"output": output.detach()} | compute_gradients(output, leaves, case.grad) | statistics


@over_pooled_ops
@over_dtypes()
@over_layouts
@over_alphas
def test_even_and_odd_sizes(device, op, dtype, layout, per_channel):
    for size in ((6, 8), (6, 7), (5, 4), (5, 7)):
        case = make_case(op, (3, 19, *size), device, dtype, per_channel=per_channel, layout=layout)
        assert torch.equal(case.check()["output"], max_pool2d(case.call(pool=False), 2))


@over_pooled_ops
@over_dtypes([torch.bfloat16, torch.float32])
@over_layouts
@pytest.mark.parametrize(
    "shape",
    [(5, 1, 6, 6), (1, 3, 2, 2), (7, 33, 2, 3), (2, 3, 4, 64), (2, 2, 35, 67), (3, 32, 14, 14)],
    ids=str,
)
def test_shapes_around_the_vector_widths(device, op, dtype, layout, shape):
    make_case(op, shape, device, dtype, layout=layout).check()


@over_pooled_ops
@over_dtypes()
@over_layouts
@pytest.mark.parametrize("side", [8, 9])
def test_a_tie_goes_to_the_first_element(device, op, dtype, layout, side):
    case = make_case(op, (3, 9, side, side), device, dtype, layout=layout)
    # Equal inputs tie. So do different ones where tanh saturates, or alpha or the weight is 0.
    case["input"].copy_(torch.randint_like(case["input"], -3, 2) * 30)
    case["alpha"][0] = case["weight"][1] = 0
    case.check()


@over_pooled_ops
@over_dtypes([torch.float16, torch.bfloat16])
@pytest.mark.parametrize("create_graph", [False, True])
def test_outputs_that_are_equal_only_after_rounding_tie(device, op, dtype, create_graph):
    case = make_case(op, (3, 9, 8, 8), device, dtype)
    case["bias"].fill_(500)
    unpooled = case.call(pool=False, **case.copy_statistics())
    assert (unpooled[..., 0::2] == unpooled[..., 1::2]).float().mean() > 0.05
    leaves, expected = case.make_leaves(), case.compute_expected()
    output = case.call(**leaves)
    results = compute_gradients(output, leaves, case.grad, create_graph=create_graph)
    expected["input"].check(results["input"])


@over_pooled_ops
@over_dtypes([torch.bfloat16, torch.float32])
@over_layouts
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_values_in_a_window(device, op, dtype, layout, value):
    case = make_case(op, (2, 17, 4, 6), device, dtype, layout=layout)
    for channel in range(16):  # Every subset of one window.
        for position in range(4):
            if channel >> position & 1:
                case["input"][1, channel, 2 + position // 2, 2 + position % 2] = value
    actual, expected = case.run(), run_with_separate_pooling(case)
    assert_identical(actual["output"], expected["output"])
    torch.testing.assert_close(actual["input"], expected["input"], equal_nan=True)
    assert torch.equal(actual["alpha"].isfinite(), expected["alpha"].isfinite())


@over_pooled_ops
@over_layouts
def test_an_empty_batch(device, op, layout):
    results = make_case(op, (0, 3, 5, 4), device, layout=layout).run()
    assert (results["output"].shape, results["input"].shape) == ((0, 3, 2, 2), (0, 3, 5, 4))
    assert not any(results[name].any() for name in ("alpha", "weight", "bias"))


@over_pooled_ops
def test_an_input_smaller_than_a_window_is_rejected(device, op):
    case = make_case(op, (3, 3, 2, 4), device)
    with pytest.raises(ValueError, match="at least one 2x2 window"):
        case.call(input=case["input"][:, :, :1])


@over_ops(["bias_norm_residual", "affine_residual"])
def test_pooling_after_a_residual_is_rejected(device, op):
    with pytest.raises(ValueError, match="residual must be None with pooling"):
        make_case(op, (3, 5, 4, 6), device).call(pool=True)


@over_ops(["bias_norm_pool", "bias_talu_norm_pool"])
@over_layouts
@pytest.mark.parametrize("side", [34, 35])
def test_sums_across_blocks_are_accurate_and_repeatable(device, op, layout, side):
    shape = (256 if device.type == "cuda" else 16, 8, side, side)
    case = make_case(op, shape, device, per_channel=False, layout=layout)
    assert_identical(case.check(), case.run())
