"""`group_norm_talu`: its groups, its statistics and its argument checks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import group_norm, instance_norm

from talu_cuda.functional import group_norm_talu

from . import oracle
from .bounds import DTYPES, assert_identical, check_all
from .cases import (
    compute_gradients,
    make_case,
    over_alphas,
    over_dtypes,
    over_layouts,
    to_memory_order,
)

pytestmark = pytest.mark.usefixtures("backend")

OP = "group_norm_talu"


@pytest.mark.parametrize("num_groups", [1, 2, 6])
def test_the_oracle_agrees_with_the_builtin_norms(device, num_groups):
    case = make_case(OP, (3, 6, 5), device, torch.float64).replace_arguments(num_groups=num_groups)
    leaves = case.make_leaves()
    x, alpha, weight, bias = leaves.values()
    if num_groups == 6:
        normalized = instance_norm(x, weight=weight, bias=bias)
    else:
        normalized = group_norm(x, num_groups, weight, bias)
    output = oracle.one_liner(normalized, alpha[:, None])
    results = {"output": output} | compute_gradients(output, leaves, case.grad)
    check_all(results, case.compute_expected())


@pytest.mark.parametrize(
    ("shape", "num_groups"),
    [
        ((5, 12), 3),
        ((3, 1, 37), 1),
        ((1, 6, 5, 7), 2),
        ((2, 40, 1, 1), 4),
        ((3, 64, 24, 24), 8),
        ((2, 64, 24, 24), 64),
        ((2, 600, 3, 3), 1),
        ((9, 310, 8, 8), 62),
        ((35, 6, 3, 4, 5), 3),
    ],
    ids=str,
)
@over_dtypes()
@over_layouts
@over_alphas
def test_values_gradients_and_layout(device, shape, num_groups, dtype, layout, per_channel):
    case = make_case(OP, shape, device, dtype, per_channel=per_channel, layout=layout)
    output = case.replace_arguments(num_groups=num_groups).check()["output"]
    assert output.squeeze().stride() == case["input"].squeeze().stride()


@given(st.data())
def test_any_shape_and_memory_order(device, data):
    num_groups, group_size = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 7))
    spatial = data.draw(st.lists(st.integers(1, 9), max_size=3))
    shape = (data.draw(st.integers(1, 4)), num_groups * group_size, *spatial)
    order = data.draw(st.permutations(range(len(shape))))
    case = make_case(
        OP,
        shape,
        device,
        data.draw(st.sampled_from(DTYPES)),
        per_channel=data.draw(st.booleans()),
        layout=lambda tensor: to_memory_order(tensor, order),
    )
    absent = data.draw(st.sets(st.sampled_from(["weight", "bias"])))
    case.replace_arguments(num_groups=num_groups, **dict.fromkeys(absent)).check()


@over_layouts
@pytest.mark.parametrize("num_groups", [2, 8])
def test_a_mean_much_larger_than_the_standard_deviation(device, layout, num_groups):
    case = make_case(OP, (3, 8, 20, 20), device, layout=layout)
    case["input"].add_(torch.tensor([1e5, -3e4, 0], device=device).view(3, 1, 1, 1))
    case.replace_arguments(num_groups=num_groups).check(exact_centering=True)


@over_layouts
def test_a_nan_reaches_only_its_own_group(device, layout):
    case = make_case(OP, (3, 6, 4, 4), device, layout=layout)
    expected = case.run()
    case["input"][1, 4, 2, 2] = torch.nan
    actual = case.run()
    for name in ("output", "input"):
        expected[name][1, 3:] = torch.nan
        assert_identical(actual[name], expected[name])


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (0, 1, 3), (1, 1, 0)], ids=str)
@over_alphas
def test_an_empty_input_gives_zero_gradients(device, shape, per_channel):
    results = make_case(OP, shape, device, per_channel=per_channel).run()
    assert results["output"].shape == results["input"].shape == shape
    assert not any(results[name].any() for name in ("alpha", "weight", "bias"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"num_groups": 4}, ValueError, "num_groups must .* divide the 6 channels .* got 4"),
        ({"num_groups": 0}, ValueError, "num_groups must be positive .* got 0"),
        ({"num_groups": -2}, ValueError, "num_groups must be positive .* got -2"),
        ({"num_groups": 2.0}, TypeError, "num_groups must be an integer, but got 2.0"),
        ({"num_groups": True}, TypeError, "num_groups must be an integer, but got True"),
        ({"num_groups": None}, TypeError, "num_groups must be an integer, but got None"),
        ({"eps": -1.0}, ValueError, "eps must be non-negative, but got -1.0"),
        ({"weight": torch.ones(5)}, RuntimeError, "weight should contain 6 elements not 5"),
        ({"input": torch.ones(6)}, ValueError, "at least 2D input"),
    ],
)
def test_an_invalid_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        group_norm_talu(**{"input": torch.ones(2, 6, 3), "num_groups": 2} | arguments)
