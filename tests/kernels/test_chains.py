"""`run_chain`, which `fuse` calls, gives the separate layers' result."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from talu_cuda import BatchNormTaLU2d, TaLU
from talu_cuda._ops.chain import Chain
from talu_cuda._ops.runner import run_chain

from .bounds import assert_identical, check_all
from .cases import (
    LAYER_OPS,
    UNPOOLED_LAYER_OPS,
    compute_gradients,
    make_case,
    over_alphas,
    over_dtypes,
    over_layouts,
    over_ops,
)

SHAPE = (4, 3, 5, 6)


def is_fused(output):
    return "talu::" in output.grad_fn.name()


@pytest.mark.usefixtures("native")
@over_ops(UNPOOLED_LAYER_OPS)
@over_dtypes()
@over_layouts
@over_alphas
def test_the_kernels_match_float64(device, op, dtype, layout, per_channel):
    case = make_case(op, (5, 19, 6, 7), device, dtype, per_channel=per_channel, layout=layout)
    case.check()
    assert is_fused(case.call(**case.make_leaves()))


@pytest.mark.usefixtures("fallback")
@over_ops(LAYER_OPS)
@over_dtypes([torch.float32, torch.float64])
def test_the_reference_matches_float64(device, op, dtype):
    make_case(op, SHAPE, device, dtype).check()


@pytest.mark.usefixtures("native")
@over_ops(["bias_norm", "bias_norm_residual", "bias_norm_pool"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_batch_statistics_give_a_bias_a_gradient_of_zeros(device, op, create_graph):
    case = make_case(op, SHAPE, device)
    leaves = case.make_leaves()
    results = compute_gradients(case.call(**leaves), leaves, case.grad, create_graph=create_graph)
    assert_identical(results["input_bias"], torch.zeros_like(case["input_bias"]))


@pytest.mark.usefixtures("backend")
@over_ops(["bias_norm", "bias_talu_norm_pool"])
def test_an_input_bias_of_the_wrong_size_is_named(device, op):
    case = make_case(op, SHAPE, device)
    before = case.copy_statistics()
    with pytest.raises(RuntimeError, match="input_bias should contain 3 elements not 4"):
        case.call(input_bias=torch.ones(4, device=device))
    assert_identical(case.copy_statistics(), before)


@pytest.mark.usefixtures("backend")
@over_ops(["affine", "affine_residual", "affine_pool"])
@pytest.mark.parametrize("absent", [["weight"], ["bias"], ["weight", "bias"]], ids=str)
def test_scale_and_shift_are_optional(device, op, absent):
    make_case(op, SHAPE, device).replace_arguments(**dict.fromkeys(absent)).check()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("step", ["residual", "pool"])
def test_a_bias_needs_no_norm(device, step):
    case = make_case(f"affine_{step}", SHAPE, device).replace_arguments(weight=None)
    leaves = case.make_leaves()
    chain = Chain(
        leaves["alpha"], 1, leaves["bias"], None, leaves.get("residual"), pool=step == "pool"
    )
    output = run_chain(leaves["input"], chain)
    results = {"output": output} | compute_gradients(output, leaves, case.grad)
    check_all(results, case.compute_expected())


@pytest.mark.usefixtures("native")
@over_ops(["bias_talu", *LAYER_OPS])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("through_data", [False, True])
def test_weights_and_biases_may_be_updated_before_backward(device, op, create_graph, through_data):
    case = make_case(op, SHAPE, device, torch.float64)
    expected, leaves, statistics = (
        case.compute_expected(),
        case.make_leaves(),
        case.copy_statistics(),
    )
    output = case.call(**leaves, **statistics)
    for name in leaves.keys() & ("weight", "bias", "input_bias"):
        (case[name].data if through_data else case[name]).sub_(0.5)
    results = compute_gradients(output, leaves, case.grad, create_graph=create_graph)
    check_all({"output": output} | results | statistics, expected)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("change", ["hook", "instance", "class", "base_class"])
@pytest.mark.parametrize("target", [nn.BatchNorm2d, TaLU], ids=lambda target: target.__name__)
def test_a_block_runs_a_hook_or_a_patched_forward(device, monkeypatch, change, target):
    block = BatchNormTaLU2d(3, init=0.5).to(device, torch.float64)
    x = torch.randn(SHAPE, device=device, dtype=torch.float64)
    unchanged_output = copy.deepcopy(block)(x)
    module, forward = block.act if target is TaLU else block.bn, target.forward
    if change == "hook":
        module.register_forward_hook(lambda module, args, output: output.sin())
    elif change == "instance":
        module.forward = lambda x: forward(module, x).sin()
    else:
        owner = target if change == "class" or target is TaLU else nn.BatchNorm2d.__base__
        patched = functools.wraps(forward)(lambda self, x: forward(self, x).sin())
        monkeypatch.setattr(owner, "forward", patched)
    expected = block.act(block.bn(x))
    assert not torch.allclose(expected, unchanged_output)
    assert_close(block(x), expected)
    assert block.num_batches_tracked == 2


def call_with_recompute_fn(case):
    reports = []
    output = case.call(**case.make_leaves(), on_output=lambda *report: reports.append(report))
    ((reported, recompute_fn),) = reports
    assert reported is output
    return output, recompute_fn


@pytest.mark.usefixtures("native")
@over_ops(LAYER_OPS)
@over_dtypes([torch.bfloat16, torch.float32])
@over_layouts
def test_recomputation_is_exact_after_the_parameters_have_changed(device, op, dtype, layout):
    case = make_case(op, SHAPE, device, dtype, layout=layout)
    absent_names = [[], ["weight"], ["weight", "bias"]]
    reports = [
        call_with_recompute_fn(case.replace_arguments(**dict.fromkeys(each)))
        for each in absent_names
    ]
    for tensor in case.get_tensors().values():
        if tensor.dim() == 1:
            tensor.fill_(torch.nan)
    for output, recompute_fn in reports:
        recomputed = recompute_fn()
        assert torch.equal(recomputed, output)
        assert recomputed.stride() == output.stride()
        assert not recomputed.requires_grad


@pytest.mark.usefixtures("native")
@over_ops(["bias_norm_residual", "affine_residual"])
@pytest.mark.parametrize("name", ["input", "residual"])
def test_recomputation_checks_the_versions_of_the_inputs(device, op, name):
    case = make_case(op, SHAPE, device)
    _, recompute_fn = call_with_recompute_fn(case)
    case[name].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        recompute_fn()


@over_ops(["bias_norm", "affine"])
def test_an_output_is_reported_only_for_a_kernel_under_autograd(device, backend, op):
    case, reports = make_case(op, SHAPE, device), []
    for leaves, mode in itertools.product(
        ({}, case.make_leaves()), (torch.no_grad, torch.enable_grad)
    ):
        with mode():
            case.call(**leaves, on_output=lambda *report: reports.append(report))
    assert len(reports) == (backend == "native")
