"""Each element's output and slope, checked against the accuracy table."""

import math

import pytest
import torch

import talu_cuda

from .bounds import HALF_DTYPES, assert_identical
from .cases import (
    check_elements,
    make_case,
    make_talu_case,
    over_alphas,
    over_dtypes,
    over_layouts,
    over_ops,
)

pytestmark = pytest.mark.usefixtures("backend")

# An alpha just under a power of two turns tanh's error into the most ulps.
ALPHAS = (1.0, 0.0, -0.7, 1.99, 0.01)
HUGE_ALPHAS = (1e30, -3e38)


def make_every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)


def make_sweep(dtype, device):
    """Every binade from the smallest denormal up, and densely where tanh is curved."""
    info = torch.finfo(dtype)
    low, high = math.log2(info.tiny) + math.log2(info.eps), math.log2(info.max) - 0.01
    magnitudes = torch.linspace(low, high, 20_000, dtype=torch.float64).exp2()
    dense = torch.cat([torch.rand(30_000, dtype=torch.float64) * end for end in (1.5, 45)])
    return torch.cat([-magnitudes, magnitudes[::10], -dense]).to(device, dtype)


def test_the_requested_backend_is_the_one_in_use(device, backend):
    assert talu_cuda.backend(device) == backend


@over_dtypes(HALF_DTYPES)
@pytest.mark.parametrize("alpha", ALPHAS)
def test_every_16_bit_value(device, dtype, alpha):
    check_elements(make_every_value(dtype, device), alpha)


@over_dtypes([torch.float32, torch.float64])
@pytest.mark.parametrize("alpha", ALPHAS)
def test_sweep(device, dtype, alpha):
    check_elements(make_sweep(dtype, device), alpha)


@over_dtypes()
@pytest.mark.parametrize("alpha", HUGE_ALPHAS)
def test_huge_alpha(device, dtype, alpha):
    x = make_every_value(dtype, device) if dtype in HALF_DTYPES else make_sweep(dtype, device)
    # Such an alpha would magnify slopes that fp32 arithmetic cannot hold.
    check_elements(x[x >= -40], alpha)


def test_a_scaled_fp16_gradient_is_accurate_for_large_negative_x(device):
    x = make_every_value(torch.float16, device)
    make_talu_case(x, 1.0, torch.full_like(x, 60_000)).check()


@over_dtypes()
def test_a_number_alpha_has_the_precision_of_the_input(device, dtype):
    make_talu_case(make_sweep(dtype, device)[::7].clone(), 0.3).check()


@over_dtypes()
@pytest.mark.parametrize("alpha", [1.5, -1.5, 0.0])
def test_special_values(device, dtype, alpha):
    largest, inf, nan = torch.finfo(dtype).max, math.inf, math.nan
    rows = [
        (0.0, 0.0, alpha),
        (-0.0, 0.0, alpha),
        (inf, inf, 1),
        (-inf, -alpha, 0),
        (largest, largest, 1),
        (-largest, -alpha, 0),
        (nan, nan, nan),
        (-nan, nan, nan),
    ]
    x, output, slope = torch.tensor(rows * 9, dtype=dtype, device=device).T.contiguous()
    assert_identical(make_talu_case(x, alpha).run(), {"output": output, "input": slope})


@over_dtypes()
def test_zero_keeps_the_sign_of_alpha_times_tanh(device, dtype):
    zeros = torch.tensor([0.0, -0.0], dtype=dtype, device=device)
    assert talu_cuda.talu(zeros, 2.0).signbit().tolist() == [False, True]
    assert talu_cuda.talu(zeros, -2.0).signbit().tolist() == [True, False]


@over_dtypes()
def test_positive_inputs_pass_through_exactly(device, dtype):
    x = make_sweep(dtype, device)
    x = x[x > 0]
    grad = torch.randn_like(x)
    assert_identical(make_talu_case(x, math.inf, grad).run(), {"output": x, "input": grad})


@over_dtypes()
def test_a_result_does_not_depend_on_its_position_or_its_neighbors(device, dtype):
    # Sorted, so that whole vectors lie in one branch; shuffled, so that they mix branches.
    x = (torch.randn(1031, device=device) * 3).sort().values.to(dtype)
    case = make_talu_case(x, 0.7, torch.randn_like(x))
    whole = case.run()
    for index in (torch.randperm(1031, device=device), slice(3, 20), slice(500, 501)):
        part = case.map_full_size(lambda tensor, index=index: tensor[index]).run()
        assert_identical(part, {name: result[index] for name, result in whole.items()})


@over_ops()
@over_dtypes()
@over_layouts
@over_alphas
def test_every_op(device, op, dtype, layout, per_channel):
    make_case(op, (5, 19, 6, 7), device, dtype, per_channel=per_channel, layout=layout).check()


@over_ops()
@over_dtypes()
def test_a_call_that_needs_no_gradient(device, op, dtype):
    case = make_case(op, (3, 5, 11), device, dtype)
    expected = case.compute_expected()["output"]
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            output = case.call(**case.copy_statistics())
        assert not output.requires_grad
        expected.check(output)


@over_ops(["talu", "bias_talu", "norm_residual", "norm_eval"])
@over_dtypes()
def test_parameters_keep_their_own_dtype(device, op, dtype):
    for parameter_dtype in (*HALF_DTYPES, torch.float32, torch.float64):
        make_case(op, (4, 9, 5), device, dtype, parameter_dtype=parameter_dtype).check()
