"""The second operand of a fused op: a bias, `other`, `up` or a residual."""

import pytest
import torch

from talu_cuda import add_talu, bias_talu

from . import oracle
from .bounds import HALF_DTYPES, assert_identical, check_all
from .cases import channels_last, compute_gradients, make_case, over_dtypes, over_layouts, over_ops

pytestmark = pytest.mark.usefixtures("backend")

over_addends = pytest.mark.parametrize(
    ("op", "name"), [("add_talu", "other"), ("gated_talu", "up"), ("norm_residual", "residual")]
)


@over_addends
@pytest.mark.parametrize("shape", [(), (5,), (3, 1), (1, 3, 5), (4, 1, 1)])
def test_an_addend_broadcasts(device, op, name, shape):
    case = make_case(op, (4, 3, 5), device, torch.float64)
    addend = torch.randn(shape, dtype=torch.float64, device=device)
    expected = case.replace_arguments(**{name: addend.expand_as(case.grad)}).compute_expected()
    expected[name] = expected[name].summed_to(shape)
    check_all(case.replace_arguments(**{name: addend}).run(), expected)


@over_addends
def test_the_input_broadcasts_to_a_larger_addend(device, op, name):
    case = make_case(op, (4, 3, 5), device, torch.float64)
    case = case.replace_arguments(running_mean=None, running_var=None) if "norm" in op else case
    narrow = case["input"][:, :, :1]
    expected = case.replace_arguments(input=narrow.expand_as(case.grad)).compute_expected()
    expected["input"] = expected["input"].summed_to(narrow.shape)
    check_all(case.replace_arguments(input=narrow).run(), expected)


@over_addends
@pytest.mark.parametrize(
    ("dtype", "addend_dtype"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.float64),
    ],
    ids=str,
)
def test_dtypes_promote(device, op, name, dtype, addend_dtype):
    case = make_case(op, (4, 3, 5), device)
    case = case.replace_arguments(
        input=case["input"].to(dtype), **{name: case[name].to(addend_dtype)}
    )
    promoted = (case["input"] + case[name]).dtype
    case = case.replace_arguments(grad=case.grad.to(promoted))
    expected = case.map_full_size(lambda tensor: tensor.to(promoted)).compute_expected()
    for operand in ("input", name):
        expected[operand] = expected[operand].rounded_to(case[operand].dtype)
    check_all(case.run(), expected)


@over_addends
def test_a_0_dim_addend_does_not_widen_the_result(device, op, name):
    case = make_case(op, (4, 3, 5), device, torch.bfloat16)
    addend = torch.tensor(0.25, dtype=torch.float64, device=device)
    expected = case.replace_arguments(**{name: addend.expand_as(case.grad)}).compute_expected()[
        "output"
    ]
    expected.check(case.call(**{name: addend}))


@over_dtypes(HALF_DTYPES)
def test_a_16_bit_sum_is_not_rounded_before_the_activation(device, dtype):
    # Rounded, the sum would be -8, whose slope is many ulps from the right one.
    x = torch.full((2, 20), -8.0, dtype=dtype, device=device)
    small = torch.full_like(x, -3.9 * torch.finfo(dtype).eps)
    for op, addend in (("add_talu", {"other": small}), ("bias_talu", {"bias": small[0].float()})):
        case = make_case(op, x.shape, device, dtype)
        case.replace_arguments(grad=torch.full_like(x, 30_000), input=x, **addend).check()


@over_dtypes()
def test_a_sum_of_exactly_zero_takes_the_tanh_branch(device, dtype):
    bias = torch.randn(19, device=device).to(dtype)
    x = (-bias).repeat(4, 1).requires_grad_()
    for output in (bias_talu(x, bias, 0.5), add_talu(x, bias, 0.5)):
        results = {"output": output} | compute_gradients(output.sum(), {"x": x})
        assert_identical(results, {"output": torch.zeros_like(x), "x": torch.full_like(x, 0.5)})


@over_ops(["norm_residual", "norm_eval_residual"])
@over_dtypes([torch.float32, torch.float64])
@over_layouts
def test_backward_takes_forwards_branch_when_the_residual_cancels(device, op, dtype, layout):
    case = make_case(op, (16, 19, 7, 7), device, dtype, layout=layout)
    case = case.replace_arguments(grad=torch.ones_like(case.grad), alpha=4.0)
    positive_branch = (
        case.replace_arguments(residual=torch.zeros_like(case.grad))
        .compute_expected()["output"]
        .value
    )
    residual = layout(-positive_branch.clamp(min=0).to(dtype))
    results = case.replace_arguments(residual=residual).run()
    cancelled = residual != 0
    took_tanh = results["output"][cancelled] <= 0
    assert 0 < took_tanh.sum() < took_tanh.numel()
    assert torch.equal(results["residual"][cancelled] > 2, took_tanh)


@over_ops(["norm", "norm_eval"])
@over_dtypes([torch.bfloat16, torch.float32, torch.float64])
@over_layouts
def test_backward_takes_forwards_branch_when_the_bias_cancels(device, op, dtype, layout):
    # The bias puts each channel's first element within rounding of zero, and only that element has
    # a gradient, so the bias gradient is the slope that backward chose there.
    case = make_case(op, (4, 257, 9), device, dtype, layout=layout)
    if case["training"]:
        batch = oracle.compute_moments(case["input"])
        mean, variance = batch.mean.flatten(), batch.variance.flatten()
    else:
        mean, variance = case["running_mean"].double(), case["running_var"].double()
    bias = (mean - case["input"][0, :, 0]) * (variance + 1e-5).rsqrt() * case["weight"]
    grad = torch.zeros_like(case.grad)
    grad[0, :, 0] = 1
    results = case.replace_arguments(grad=grad, bias=bias.to(case["bias"].dtype), alpha=4.0).run()
    took_tanh = results["output"][0, :, 0] <= 0
    assert 0 < took_tanh.sum() < took_tanh.numel()
    assert torch.equal(results["bias"] > 2, took_tanh)


def test_accumulated_gradients_of_the_two_addends_do_not_alias(device):
    case = make_case("add_talu", (4, 3, 5), device, layout=channels_last)
    leaves = case.make_leaves()
    case.call(**leaves).backward(case.grad)
    leaves["input"].grad.zero_()
    case.compute_expected()["other"].check(leaves["other"].grad)
