"""The operators in `torch.ops.talu_cuda`: schemas, fake kernels, and BatchNorm in stages."""

from itertools import product

import pytest
import torch

import talu_cuda
from talu_cuda._ops.chain import (
    ABSENT,
    AFFINE,
    AS_ADDEND,
    AS_BIAS,
    AS_FACTOR,
    BATCH,
    GROUP,
    NORM_FIRST,
    RUNNING,
    TALU_FIRST,
    Chain,
    Norm,
    encode_chain,
)

from . import oracle
from .bounds import check_all
from .cases import channels_last, contiguous, make_case, over_dtypes, over_layouts, over_ops

pytestmark = pytest.mark.usefixtures("native")

SHAPE = (4, 3, 2, 5)
POINTWISE_OPERATORS = ("talu", "talu_", "talu_save_input_", "forward_backward", "talu_backward")
CHAIN_OPERATORS = ("norm_talu", "norm_talu_elemt", "norm_talu_backward")
BATCH_NORM_OPERATORS = (
    "batch_norm_talu",
    "batch_norm_stats",
    "batch_norm_backward_reduce",
    "batch_norm_backward_elemt",
)


def make_sliced(tensor):
    return channels_last(tensor.repeat_interleave(2, -1))[..., ::2]


over_samples = pytest.mark.parametrize(
    ("dtype", "layout", "optional"),
    [
        (torch.float64, contiguous, False),
        (torch.bfloat16, channels_last, True),
        (torch.float32, make_sliced, True),
    ],
    ids=["no_optional_tensors", "channels_last", "sliced"],
)


@pytest.fixture
def ops(device, native):
    assert talu_cuda.backend(device) == "native"
    return torch.ops.talu_cuda


def require_grad(arguments):
    return [each.detach().requires_grad_() if torch.is_tensor(each) else each for each in arguments]


def make_pointwise_arguments(name, case, optional, role):
    x, grad, alpha = case["input"], case.grad, (case["alpha"] if optional else None, 0.5, 1)
    other = {ABSENT: None, AS_BIAS: case["bias"]}.get(role, case["residual"])
    return {
        "talu": require_grad((x, other, role, *alpha)),
        "talu_": (x, *alpha),
        "talu_save_input_": (x, torch.zeros_like(x), *alpha),
        "forward_backward": (x, grad, *alpha),
        "talu_backward": (grad, x, other, role, *alpha, optional),
    }[name]


def make_norm_arguments(ops, name, case, optional, kind=BATCH, order=NORM_FIRST, pool=False):
    """A call of the operator, with all its optional tensors or with none."""
    tensors = case.get_tensors() if optional else {}
    norm = Norm(kind, tensors.get("weight"), tensors.get("bias"), group_count=int(kind == GROUP))
    chain = Chain(tensors.get("alpha", 0.5), order=order, pool=pool)
    chain.input_bias = None if kind == GROUP else tensors.get("input_bias")
    chain.residual = tensors.get("residual") if order == NORM_FIRST and not pool else None
    arguments = encode_chain(case["input"], chain, norm)
    state = [None] * 3
    if kind == RUNNING or (kind == BATCH and optional):
        state = case["running_mean"], case["running_var"], torch.tensor(2, device=case.grad.device)
    settings = (*state, 0.1, 1e-5, None)
    if name in ("batch_norm_talu", "norm_talu"):
        return *require_grad(arguments), *settings
    output, stats = (ops.batch_norm_talu if kind == BATCH else ops.norm_talu)(*arguments, *settings)
    backward = (*arguments, torch.randn_like(output) if pool else case.grad, stats)
    if name == "batch_norm_backward_elemt":
        return *arguments, case["residual"], stats, ops.batch_norm_backward_reduce(*backward)[0]
    return {"batch_norm_stats": arguments, "norm_talu_elemt": (*arguments, stats)}.get(
        name, backward
    )


def make_channels_outermost(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


def run_opcheck(ops, name, arguments, traces):
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    # `talu_` is for eager calls only: torch cannot trace an operator that returns its input.
    if traces and name != "talu_":
        checks.append("test_aot_dispatch_dynamic")
    results = torch.library.opcheck(getattr(ops, name).default, arguments, test_utils=checks)
    assert results == dict.fromkeys(checks, "SUCCESS")


def test_every_operator_is_listed(ops):
    names = torch._C._dispatch_get_all_op_names()
    registered = {name.split("::")[1] for name in names if name.startswith("talu_cuda::")}
    assert registered == {*POINTWISE_OPERATORS, *CHAIN_OPERATORS, *BATCH_NORM_OPERATORS}


@pytest.mark.parametrize(
    ("name", "role"),
    [
        *product(POINTWISE_OPERATORS, [ABSENT]),
        *product(["talu", "talu_backward"], [AS_BIAS, AS_ADDEND, AS_FACTOR]),
    ],
)
@over_samples
def test_opcheck_of_the_pointwise_operators(device, ops, name, role, dtype, layout, optional):
    case = make_case("bias_norm_residual", SHAPE, device, dtype, layout=layout)
    # Tracing is slow, so it runs on one sample.
    run_opcheck(
        ops, name, make_pointwise_arguments(name, case, optional, role), layout is channels_last
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *product([*BATCH_NORM_OPERATORS, "norm_talu_backward"], [BATCH]),
        *product(CHAIN_OPERATORS, [RUNNING, GROUP, AFFINE]),
    ],
)
@over_samples
def test_opcheck_of_the_normalization_operators(device, ops, name, kind, dtype, layout, optional):
    case = make_case("bias_norm_residual", SHAPE, device, dtype, layout=layout)
    run_opcheck(
        ops, name, make_norm_arguments(ops, name, case, optional, kind), layout is channels_last
    )


@pytest.mark.parametrize("name", CHAIN_OPERATORS)
def test_opcheck_of_a_group_norm_whose_samples_are_interleaved(device, ops, name):
    case = make_case("bias_norm_residual", SHAPE, device, layout=make_channels_outermost)
    run_opcheck(ops, name, make_norm_arguments(ops, name, case, True, GROUP), False)


@pytest.mark.parametrize("name", [*CHAIN_OPERATORS, *BATCH_NORM_OPERATORS])
@pytest.mark.parametrize(
    ("order", "pool", "layout"),
    [
        (TALU_FIRST, False, make_sliced),
        (TALU_FIRST, True, channels_last),
        (NORM_FIRST, True, contiguous),
        (NORM_FIRST, True, make_sliced),
    ],
)
def test_opcheck_with_talu_first_and_pooling(device, ops, name, order, pool, layout):
    case = make_case("bias_norm_residual", (4, 3, 4, 5), device, layout=layout)
    kind = RUNNING if name == "norm_talu" else BATCH
    arguments = make_norm_arguments(ops, name, case, True, kind, order, pool)
    run_opcheck(ops, name, arguments, layout is channels_last and name == "batch_norm_talu")


def test_norm_talu_declares_no_mutation_and_rejects_batch_statistics(device, ops):
    assert not ops.norm_talu.default._schema.is_mutable
    case = make_case("bias_norm_residual", SHAPE, device)
    with pytest.raises(ValueError, match="batch statistics need batch_norm_talu"):
        ops.norm_talu(*make_norm_arguments(ops, "batch_norm_talu", case, True))


def test_a_compiled_eval_block_runs_inside_cond_and_modifies_nothing(device):
    block = talu_cuda.BatchNormTaLU2d(3, device=device).eval()
    x = torch.rand(SHAPE, device=device, requires_grad=True)
    builtin_loss = block.bn(x).sum()  # Saves the running statistics.

    def run_branch(x):
        return torch.cond(x.sum() > 0, lambda x: block(x), lambda x: x * 2, (x,))

    for function in (run_branch, block):
        assert torch.equal(
            torch.compile(function, backend="aot_eager", fullgraph=True)(x), block(x)
        )
    builtin_loss.backward()


def merge_moments(parts):
    count, mean, squares = torch.stack(parts).unbind(1)
    total_mean = (count * mean).sum(0) / count.sum(0)
    total_squares = (squares + count * (mean - total_mean).square()).sum(0)
    return torch.stack([count.sum(0), total_mean, total_squares])


@over_dtypes()
@over_layouts
def test_moments(device, ops, dtype, layout):
    x = make_case("norm", (5, 19, 6, 7), device, dtype, layout=layout)["input"]
    count, mean, squares = ops.batch_norm_stats(*encode_chain(x, Chain(1.0), Norm(BATCH)))
    zeros = torch.zeros_like(mean)
    expected = oracle.update_running_statistics(oracle.compute_moments(x), zeros, zeros, 1.0, dtype)
    assert count.tolist() == [5 * 6 * 7] * 19
    check_all({"running_mean": mean, "running_var": squares / (count - 1)}, expected)
    assert not ops.batch_norm_stats(*encode_chain(x[:0], Chain(1.0), Norm(BATCH))).any()


@over_ops(["norm", "norm_residual", "talu_norm"])
@over_dtypes([torch.bfloat16, torch.float32, torch.float64])
@over_layouts
@pytest.mark.parametrize("batch_sizes", [(9,), (5, 0, 1, 3)], ids=str)
def test_the_stages_on_parts_of_a_batch_equal_the_whole(
    device, ops, op, dtype, layout, batch_sizes
):
    case = make_case(op, (9, 19, 3, 3), device, dtype, layout=layout)
    inputs, grads = case["input"].split(batch_sizes), case.grad.split(batch_sizes)
    residuals = case["residual"].split(batch_sizes) if "residual" in op else [None] * len(inputs)
    norm, order = Norm(BATCH, case["weight"], case["bias"]), TALU_FIRST * (op == "talu_norm")
    calls = [
        encode_chain(x, Chain(case["alpha"], residual=residual, order=order), norm)
        for x, residual in zip(inputs, residuals, strict=True)
    ]
    moments = merge_moments([ops.batch_norm_stats(*arguments) for arguments in calls])
    expected = case.compute_expected()

    parts = []
    for arguments, grad in zip(calls, grads, strict=True):
        running = case.copy_statistics()
        output, stats = ops.batch_norm_talu(*arguments, *running.values(), None, 0.1, 1e-5, moments)
        check_all(running, {name: expected[name] for name in running})
        parts.append((output, stats, *ops.batch_norm_backward_reduce(*arguments, grad, stats)))

    outputs, stats, sums, grad_pres, grad_weights, grad_biases, grad_alphas, _ = zip(
        *parts, strict=True
    )
    second_stages = [
        ops.batch_norm_backward_elemt(*arguments, *stage, sum(sums))
        for arguments, *stage in zip(calls, grads if order else grad_pres, stats, strict=True)
    ]
    grad_inputs, second_grad_alphas, _ = zip(*second_stages, strict=True)
    results = {"output": torch.cat(outputs), "input": torch.cat(grad_inputs)} | running
    results |= {"weight": sum(grad_weights), "bias": sum(grad_biases)}
    results["alpha"] = sum(second_grad_alphas if op == "talu_norm" else grad_alphas)
    if "residual" in op:
        results["residual"] = torch.cat(grad_pres)
    check_all(results, expected)
