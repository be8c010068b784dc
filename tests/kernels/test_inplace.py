"""`inplace=True` overwrites as `relu_` does, and autograd stays right around writes."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from talu_cuda import TaLU, talu
from talu_cuda.functional import batch_norm_talu

from . import oracle
from .bounds import assert_identical, check_all
from .cases import (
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

VIEWS = {
    "whole": lambda base: base,
    "row": lambda base: base[1:2],
    "columns": lambda base: base[:, :, 1:3],
    "strided": lambda base: base[::2, :, ::2],
    "transposed": lambda base: base.transpose(0, 2),
    "view_of_view": lambda base: base[1:].transpose(0, 2)[1:],
}
over_views = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


@over_dtypes()
@over_layouts
@pytest.mark.parametrize("needs_gradient", [None, "input", "alpha"])
def test_overwrites_and_returns_its_input(device, dtype, layout, needs_gradient):
    case = make_case("talu", (3, 5, 7), device, dtype, layout=layout)
    expected = case.compute_expected()
    if needs_gradient:
        case[needs_gradient].requires_grad_()
    x = case["input"].clone()
    address, strides, version = x.data_ptr(), x.stride(), x._version
    assert talu(x, case["alpha"], inplace=True) is x
    assert (x.data_ptr(), x.stride()) == (address, strides)
    assert x._version > version
    expected["output"].check(x)
    if needs_gradient:
        x.backward(case.grad)
        expected[needs_gradient].check(case[needs_gradient].grad)


@over_views
def test_returned_view_has_the_gradient_of_the_formula(device, view):
    leaf = torch.randn(3, 5, 7, dtype=torch.float64, device=device, requires_grad=True)
    alpha = torch.tensor(0.5, dtype=torch.float64, device=device, requires_grad=True)
    x = view(leaf)
    expected = torch.where(x > 0, x, alpha * x.tanh())
    output = talu(view(leaf * 1), alpha, inplace=True)
    torch.testing.assert_close(
        torch.autograd.grad(output.sin().sum(), (leaf, alpha)),
        torch.autograd.grad(expected.sin().sum(), (leaf, alpha)),
    )


@over_dtypes()
def test_writes_nothing_outside_its_input(device, dtype):
    original = -torch.rand(96, device=device).to(dtype) - 1
    activated = talu(original, 0.5)
    make_talu_case(original, 0.5).compute_expected()["output"].check(activated)
    for offset in range(9):
        for end in range(offset, offset + 70, 3):
            buffer = original.clone()
            talu(buffer[offset:end], 0.5, inplace=True)
            expected = torch.cat([original[:offset], activated[offset:end], original[end:]])
            assert torch.equal(buffer, expected), (offset, end)


@over_views
@pytest.mark.parametrize("trained", [(), ("input",), ("alpha",), ("input", "alpha")], ids=str)
def test_a_view_writes_through_to_its_base(device, view, trained):
    case = make_case("talu", (3, 2, 4), device, torch.float64)
    leaves = {name: case[name].requires_grad_() for name in trained}
    actual, expected = case["input"].clone(), case["input"].clone()
    view(expected).copy_(oracle.one_liner(view(case["input"]), case["alpha"].view(-1, 1)))
    talu(view(actual), case["alpha"], inplace=True)
    torch.testing.assert_close(actual, expected, rtol=1e-14, atol=0)
    if trained:
        grad = torch.randn_like(actual)
        torch.testing.assert_close(
            compute_gradients(actual, leaves, grad),
            compute_gradients(expected, leaves, grad),
            rtol=1e-12,
            atol=0,
        )


@over_views
@over_alphas
def test_double_backward_through_a_view(device, view, per_channel):
    def function(x, alpha):
        base = x.sin()
        talu(view(base), alpha, inplace=True)
        return base

    case = make_case("talu", (3, 2, 4), device, torch.float64, per_channel=per_channel)
    leaves = tuple(case.make_leaves().values())
    assert gradcheck(function, leaves, fast_mode=True)
    assert gradgradcheck(function, leaves, fast_mode=True)


def test_gradient_penalty_through_two_in_place_calls(device):
    leaves = make_case("talu", (6, 4), device, torch.float64).make_leaves()

    def compute_penalty_gradients(activation):
        x, alpha = leaves.values()
        output = activation(activation(x * 2, alpha), alpha)
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return compute_gradients(slope.square().sum(), leaves)

    torch.testing.assert_close(
        compute_penalty_gradients(lambda x, alpha: talu(x, alpha, inplace=True)),
        compute_penalty_gradients(oracle.one_liner),
        rtol=1e-11,
        atol=1e-12,
    )


def test_hooks_and_retained_gradients_behave_as_under_relu_(device):
    def record_gradients(activate_):
        x = torch.linspace(-2, 2, 6, device=device, requires_grad=True)
        hidden, seen = x * 1, {}
        hidden.retain_grad()
        hidden.register_hook(lambda grad: seen.update(before=grad))
        activate_(hidden)
        hidden.register_hook(lambda grad: seen.update(after=grad))
        (hidden * 3).sum().backward()
        return seen, hidden.grad, x.grad

    assert_identical(
        record_gradients(lambda x: talu(x, 0.0, inplace=True)), record_gradients(torch.relu_)
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_overwriting_what_another_op_saved_is_detected(device, mode):
    saved_by_exp = torch.randn(5, device=device, requires_grad=True).exp()
    loss = saved_by_exp.sum()
    with mode():
        talu(saved_by_exp, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@over_ops()
def test_the_output_may_be_modified_before_backward(device, op):
    case = make_case(op, (4, 3, 5), device)
    leaves, statistics = case.make_leaves(), case.copy_statistics()
    output = case.call(**leaves, **statistics)
    results = {"output": output.detach().clone()} | statistics
    output.add_(100)
    check_all(results | compute_gradients(output, leaves, case.grad), case.compute_expected())


@over_ops([op for op in OPS if op != "talu_inplace"])
def test_an_operand_modified_before_backward_is_detected_or_harmless(device, op):
    original = make_case(op, (4, 3, 5), device)
    expected = original.compute_expected()
    for modified in original.get_tensors():
        case = original.replace_arguments(
            **{name: t.clone() for name, t in original.get_tensors().items()}
        )
        leaves = case.make_leaves()
        output = case.call(**leaves)
        case[modified].add_(1)
        try:
            results = compute_gradients(output, leaves, case.grad)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            for name, result in results.items():
                expected[name].check(result, f"{name} after a write to {modified}")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd_even_a_leaf_is_overwritten(device, mode):
    with mode():
        x = torch.randn(4, 3, device=device, requires_grad=True)
        expected = make_talu_case(x.detach(), 1.0).compute_expected()["output"]
        assert TaLU(inplace=True, device=device)(x) is x
    expected.check(x)


def test_a_negated_view_is_overwritten(device):
    for _ in range(200):  # A fault here corrupts the heap, which one call survives.
        z = torch.tensor([1 + 1j, 1 - 2j], device=device, requires_grad=True)
        output = talu((z * 1).conj().imag, 1.0, inplace=True)
        output.sum().backward()
    tanh = torch.tensor(1.0).tanh().item()
    assert output.tolist() == pytest.approx([-tanh, 2])
    assert z.grad.imag.tolist() == pytest.approx([tanh**2 - 1, -1])


@pytest.mark.parametrize("op", ["in place", "batch norm"])
def test_an_inference_operand_is_rejected_before_anything_is_written(device, backend, op):
    if backend != "native":
        pytest.skip("the fallback saves copies, and so takes inference tensors")
    with torch.inference_mode():
        alpha = torch.ones(1, device=device)
    input = -torch.rand(4, 3, device=device, requires_grad=True)
    mean, var = torch.zeros(3, device=device), torch.ones(3, device=device)
    before = input.detach().clone()
    with pytest.raises(RuntimeError, match="Inference tensors"):
        if op == "in place":
            talu(input, alpha, inplace=True)
        else:
            batch_norm_talu(input, mean, var, training=True, alpha=alpha)
    assert torch.equal(input, before)
    assert not mean.any()
