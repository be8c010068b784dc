"""Autograd's contract: higher orders, batches, partial requests and non-finite gradients."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import talu_cuda

from . import oracle
from .bounds import assert_identical, check_all
from .cases import (
    ELEMENTWISE_OPS,
    LAYER_OPS,
    OPS,
    compute_gradients,
    make_case,
    make_talu_case,
    over_alphas,
    over_dtypes,
    over_layouts,
    over_ops,
)

pytestmark = pytest.mark.usefixtures("backend")


def to_function(case):
    """The case as a function of its differentiable arguments, and those arguments."""
    leaves = case.make_leaves()

    def function(*tensors):
        return case.call(**dict(zip(leaves, tensors, strict=True)), **case.copy_statistics())

    return function, tuple(leaves.values())


@over_ops()
@over_alphas
def test_first_derivatives_match_finite_differences(device, op, per_channel):
    case = make_case(op, (3, 2, 2), device, torch.float64, per_channel=per_channel)
    assert gradcheck(*to_function(case), check_batched_grad=True)


@over_ops()
@over_alphas
def test_second_derivatives_match_finite_differences(device, op, per_channel):
    case = make_case(op, (3, 2, 2), device, torch.float64, per_channel=per_channel)
    assert gradgradcheck(*to_function(case), check_batched_grad=True, fast_mode=True)


@over_ops(LAYER_OPS)
def test_the_derivatives_of_a_chain_of_layers_match_finite_differences(device, op):
    function, leaves = to_function(make_case(op, (2, 2, 3, 4), device, torch.float64))
    assert gradcheck(function, leaves, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, leaves, fast_mode=True)


@over_ops([*OPS, *(op for op in LAYER_OPS if "norm" in op)])
@over_dtypes()
def test_a_backward_that_records_its_graph_is_as_accurate(device, op, dtype):
    case = make_case(op, (4, 3, 3, 4), device, dtype)
    case["input"].mul_(4)
    leaves, statistics = case.make_leaves(), case.copy_statistics()
    output = case.call(**leaves, **statistics)
    results = compute_gradients(output, leaves, case.grad, create_graph=True)
    assert results["input"].requires_grad
    check_all({"output": output} | results | statistics, case.compute_expected())


def test_second_derivative_is_accurate_for_large_negative_x(device):
    x = torch.linspace(-35, -0.1, 200, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(talu_cuda.talu(x, 0.5).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    exact = -x.double().tanh() * oracle.sech_squared(x.double())
    torch.testing.assert_close(curvature.double(), exact, rtol=1e-5, atol=0)


def test_second_derivative_is_zero_for_large_positive_inputs(device):
    x = torch.tensor([50, 1e30, math.inf], device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(talu_cuda.talu(x), x, torch.ones_like(x), create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    assert curvature.tolist() == [0, 0, 0]


@over_ops(["add_talu", "norm_residual"])
@pytest.mark.parametrize("derive", [lambda x: x, torch.sin], ids=["same", "derived"])
def test_an_addend_that_comes_from_the_input(device, op, derive):
    case = make_case(op, (3, 2, 2), device, torch.float64)
    addend = "other" if op == "add_talu" else "residual"

    def function(x):
        return case.call(input=x, **{addend: derive(x)}, **case.copy_statistics())

    x = case["input"].requires_grad_()
    assert gradcheck(function, x, fast_mode=True)
    assert gradgradcheck(function, x, fast_mode=True)
    unrecorded, recorded = (
        torch.autograd.grad(function(x), x, case.grad, create_graph=record)
        for record in (False, True)
    )
    torch.testing.assert_close(recorded, unrecorded, rtol=1e-12, atol=1e-12)


@over_ops()
def test_batched_gradients(device, op):
    case = make_case(op, (4, 3, 5), device)
    leaves = case.make_leaves()
    batch = torch.randn(3, *case.grad.shape, device=device)
    results = compute_gradients(case.call(**leaves), leaves, batch, is_grads_batched=True)
    for index, grad in enumerate(batch):
        expected = case.replace_arguments(grad=grad).compute_expected()
        for name, result in results.items():
            expected[name].check(result[index], name)


@over_ops([*OPS, *LAYER_OPS])
@over_layouts
def test_each_argument_alone_can_need_a_gradient(device, op, layout):
    case = make_case(op, (4, 3, 2, 4), device, layout=layout)
    expected = case.compute_expected()
    for name, leaf in case.make_leaves().items():
        case.call(**{name: leaf}, **case.copy_statistics()).backward(case.grad)
        expected[name].check(leaf.grad, name)


@over_ops()
def test_a_retained_graph_gives_the_same_gradients_again(device, op):
    case = make_case(op, (4, 3, 5), device)
    leaves = case.make_leaves()
    output = case.call(**leaves)
    first = compute_gradients(output, leaves, case.grad, retain_graph=True)
    assert_identical(compute_gradients(output, leaves, case.grad), first)
    with pytest.raises(RuntimeError, match="second time"):
        output.backward(case.grad)


@over_ops(ELEMENTWISE_OPS)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1)])
def test_a_shared_alpha_gets_a_gradient_of_its_own_shape(device, op, shape):
    case = make_case(op, (4, 3), device, per_channel=False)
    case.replace_arguments(alpha=case["alpha"].reshape(shape)).check()


@over_ops(["talu", "bias_talu", "add_talu", "norm_residual", "norm_eval"])
@over_dtypes()
@pytest.mark.parametrize("non_finite", [math.inf, math.nan])
def test_a_non_finite_gradient_reaches_alpha_only_from_the_tanh_branch(
    device, op, dtype, non_finite
):
    case = make_case(op, (4, 3, 23), device, dtype)
    case = case.replace_arguments(alpha=case["alpha"].abs() + 0.1)
    clean = case.run()
    positive, negative = clean["output"] > 0, clean["output"] < 0

    non_finite_results = case.replace_arguments(
        grad=case.grad.masked_fill(positive, non_finite)
    ).run()
    assert torch.equal(non_finite_results["alpha"], clean["alpha"])
    assert not non_finite_results["input"][positive].isfinite().any()

    grad = case.grad.clone()
    grad[tuple(negative.nonzero()[-1])] = non_finite
    assert case.replace_arguments(grad=grad).run()["alpha"].isfinite().sum() == 2


@over_dtypes()
@pytest.mark.parametrize("x", [0.0, -0.0, -1000.0, -math.inf])
def test_a_loss_scaler_sees_an_overflow_where_a_factor_is_zero(device, dtype, x):
    input = torch.full((40,), x, dtype=dtype, device=device)
    grad = torch.ones_like(input)
    grad[17] = math.inf
    results = make_talu_case(input, torch.zeros(1, device=device), grad).run()
    assert not results["alpha"].isfinite().any()
    assert not results["input"][17].isfinite()
