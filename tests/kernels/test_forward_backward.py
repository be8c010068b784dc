"""`forward_backward`: the output and both gradients from one call."""

import pytest
import torch

from talu_cuda import forward_backward

from .bounds import check_all, get_opmath_dtype
from .cases import (
    channels_last,
    contiguous,
    copy_to_offset,
    make_case,
    over_alphas,
    over_dtypes,
    over_layouts,
)

pytestmark = pytest.mark.usefixtures("backend")


def run(case):
    results = forward_backward(case["input"], case.grad, case["alpha"], case["dim"])
    return dict(zip(("output", "input", "alpha"), results, strict=True))


@over_dtypes()
@over_layouts
@over_alphas
def test_matches_float64(device, dtype, layout, per_channel):
    case = make_case("talu", (5, 19, 6, 7), device, dtype, per_channel=per_channel, layout=layout)
    case["input"].mul_(5)
    results = run(case)
    check_all(results, case.compute_expected())
    assert results["output"].stride() == case["input"].stride()


@over_dtypes()
def test_a_number_alpha_gets_a_0_dim_gradient_in_the_arithmetics_dtype(device, dtype):
    case = make_case("talu", (4, 33), device, dtype)
    as_tensor = torch.tensor(0.75, dtype=get_opmath_dtype(dtype), device=device)
    check_all(
        run(case.replace_arguments(alpha=0.75)),
        case.replace_arguments(alpha=as_tensor).compute_expected(),
    )


@over_dtypes()
@pytest.mark.parametrize("shape", [(), (1, 1), (6,)])
def test_grad_alpha_has_alphas_shape_and_dtype(device, dtype, shape):
    case = make_case("talu", (4, 5, 6), device, dim=-1)
    case = case.replace_arguments(alpha=torch.rand(shape, device=device).to(dtype))
    check_all(run(case), case.compute_expected())


@pytest.mark.parametrize(
    "layout",
    [
        contiguous,
        lambda tensor: copy_to_offset(channels_last(tensor), 3),
        lambda tensor: tensor[:1].expand_as(tensor),
    ],
    ids=["contiguous", "misaligned", "expanded"],
)
def test_operands_in_different_layouts(device, layout):
    case = make_case("talu", (4, 5, 6), device, layout=channels_last)
    for mixed in (
        case.replace_arguments(grad=layout(case.grad)),
        case.replace_arguments(input=layout(case["input"])),
    ):
        expected = mixed.compute_expected()
        check_all(run(mixed), expected)
        # A second call would differ if the first had written to an operand.
        check_all(run(mixed), expected)


@over_alphas
def test_empty_input(device, per_channel):
    case = make_case("talu", (0, 3), device, per_channel=per_channel)
    check_all(run(case), case.compute_expected())


def test_results_are_outside_autograd(device):
    case = make_case("talu", (4, 5), device)
    case = case.replace_arguments(grad=case.grad.requires_grad_(), **case.make_leaves())
    assert not any(result.requires_grad for result in run(case).values())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_needs_no_autograd(device, mode):
    with mode():
        case = make_case("talu", (4, 5), device)
        check_all(run(case), case.compute_expected())
