"""The oracle is correct, and its bounds reject wrong results."""

import mpmath
import pytest
import torch
import torch.nn.functional as F

import talu_cuda

from . import oracle
from .bounds import DTYPES, Expected, check_all, ulp
from .cases import (
    BIAS_NORM_OPS,
    NORM_OPS,
    POOLED_OPS,
    compute_gradients,
    make_case,
    make_talu_case,
    over_dtypes,
    over_ops,
)

CPU = torch.device("cpu")


def test_value_and_slope_agree_with_arbitrary_precision():
    x = -torch.logspace(-300, 2.5, 400, dtype=torch.float64)
    x = torch.cat([x, torch.linspace(-20, 0, 200, dtype=torch.float64)])
    with mpmath.workdps(40):
        value = x.new_tensor([float(mpmath.tanh(point)) for point in x.tolist()])
        slope = x.new_tensor([float(mpmath.sech(point) ** 2) for point in x.tolist()])
    expected = make_talu_case(x, 1.0).compute_expected()
    assert ((expected["output"].value - value).abs() <= ulp(value, torch.float64)).all()
    torch.testing.assert_close(expected["input"].value, slope, rtol=1e-15, atol=0)


@over_ops([*NORM_OPS, *BIAS_NORM_OPS, *POOLED_OPS[:-1]])
@over_dtypes([torch.float32, torch.float64])
def test_separate_builtin_ops_meet_the_batch_norm_bounds(op, dtype):
    case = make_case(op, (6, 5, 3, 3), CPU, dtype)
    leaves, statistics = case.make_leaves(), case.copy_statistics()
    given = case.arguments | leaves | statistics
    x, residual, alpha = given.pop("input"), given.pop("residual", 0), given.pop("alpha")
    if "input_bias" in given:
        x = x + given.pop("input_bias").view(-1, 1, 1)
    pool, alpha = given.pop("pool", False), alpha.view(-1, 1, 1)
    if "talu_norm" in op:
        # Autograd's derivative of tanh is inaccurate for large negative x.
        output = F.batch_norm(talu_cuda.reference.talu(x, alpha), **given)
    else:
        output = oracle.one_liner(F.batch_norm(x, **given) + residual, alpha)
    output = F.max_pool2d(output, 2) if pool else output
    results = {"output": output} | compute_gradients(output, leaves, case.grad) | statistics
    check_all(results, case.compute_expected())


@over_ops([*NORM_OPS, "gated_talu", "affine_pool", "bias_norm_eval", "bias_talu_norm_pool"])
def test_the_fused_ops_bounds_are_tight(op):
    for name, expected in make_case(op, (16, 5, 7, 7), CPU).compute_expected().items():
        with pytest.raises(AssertionError, match="out of bounds"):
            expected.check((expected.value * (1 + 1e-4)).float(), name)


@over_dtypes(DTYPES[:3])
def test_the_one_liners_vanishing_gradient_is_rejected(dtype):
    x = torch.linspace(-12, 0, 100, dtype=dtype, requires_grad=True)
    oracle.one_liner(x, 1.0).sum().backward()
    with pytest.raises(AssertionError, match="out of bounds"):
        make_talu_case(x.detach(), 1.0).compute_expected()["input"].check(x.grad)


@over_dtypes()
def test_ulp_is_the_distance_to_the_next_value(dtype):
    tiny = torch.finfo(dtype).tiny
    values = torch.tensor([0, tiny / 4, tiny, 0.75, 1, 1.99, 1000], dtype=dtype)
    above = values.nextafter(torch.full_like(values, torch.inf))
    assert torch.equal(ulp(-values.double(), dtype), above.double() - values.double())


@pytest.mark.parametrize(
    ("value", "actual"),
    [(1.0, torch.nan), (1.0, torch.inf), (torch.nan, 1.0), (torch.inf, 1.0), (1e39, -torch.inf)],
)
def test_non_finite_mismatches_are_rejected(value, actual):
    exact = torch.tensor([value], dtype=torch.float64)
    with pytest.raises(AssertionError, match="out of bounds"):
        Expected(exact, 1e-5 * exact, torch.float32).check(torch.tensor([actual]))
