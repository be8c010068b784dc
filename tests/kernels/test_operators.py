"""The operators in `torch.ops.talu_cuda`: schemas, fake kernels, and BatchNorm in stages."""

import pytest
import torch

import talu_cuda

from . import oracle
from .bounds import check_all
from .cases import channels_last, contiguous, make_case, over_dtypes, over_layouts, over_ops

pytestmark = pytest.mark.usefixtures("native")

SHAPE = (4, 3, 2, 5)
POINTWISE_OPERATORS = (
    "talu",
    "talu_",
    "talu_save_input_",
    "bias_talu",
    "add_talu",
    "gated_talu",
    "forward_backward",
    "talu_backward",
    "gated_talu_backward",
)
BATCH_NORM_OPERATORS = (
    "batch_norm_talu",
    "batch_norm_talu_eval",
    "batch_norm_talu_elemt",
    "batch_norm_talu_backward",
    "batch_norm_stats",
    "batch_norm_talu_backward_reduce",
    "batch_norm_backward_elemt",
)


@pytest.fixture
def ops(device, native):
    assert talu_cuda.backend(device) == "native"
    return torch.ops.talu_cuda


def make_arguments(ops, name, case, optional, talu_first=False, pool=False):
    """A call of the operator, with all its optional tensors or with none."""

    def get_optional(tensor):
        return tensor if optional else None

    def require_grad(tensor):
        return None if tensor is None else tensor.detach().requires_grad_()

    x, grad, other, bias = case["input"], case.grad, case["residual"], case["bias"]
    alpha, input_bias = get_optional(case["alpha"]), get_optional(case["input_bias"])
    residual = None if talu_first or pool else get_optional(other)
    operands = (x, residual, get_optional(case["weight"]), get_optional(bias))
    running = (case["running_mean"], case["running_var"])
    buffers = tuple(map(get_optional, (*running, torch.tensor(2, device=x.device))))
    training, evaluation = (True, 0.1, 1e-5, None), (False, 0.1, 1e-5, None)
    activation, options = (alpha, 0.5, input_bias, talu_first), (input_bias, talu_first, pool)
    output, stats = ops.batch_norm_talu(*operands, *buffers, alpha, 0.5, *training, *options)
    grad_output = torch.randn_like(output) if pool else grad
    sums, *_ = ops.batch_norm_talu_backward_reduce(grad_output, *operands, stats, *activation, pool)
    leaves, alpha_leaf = tuple(map(require_grad, operands)), (require_grad(alpha), 0.5)
    leaf_options = (require_grad(input_bias), talu_first, pool)
    return {
        "talu": (leaves[0], *alpha_leaf, 1),
        "talu_": (x, alpha, 0.5, 1),
        "talu_save_input_": (x, torch.zeros_like(x), alpha, 0.5, 1),
        "bias_talu": (leaves[0], require_grad(bias), *alpha_leaf, 1),
        "add_talu": (leaves[0], require_grad(other), *alpha_leaf, 1),
        "gated_talu": (leaves[0], require_grad(other), *alpha_leaf, 1),
        "forward_backward": (x, grad, alpha, 0.5, 1),
        "talu_backward": (grad, x, get_optional(bias), None, alpha, 0.5, 1, optional),
        "gated_talu_backward": (grad, x, other, alpha, 0.5, 1, optional),
        "batch_norm_talu": (*leaves, *buffers, *alpha_leaf, *training, *leaf_options),
        "batch_norm_talu_eval": (*leaves, *running, None, *alpha_leaf, *evaluation, *leaf_options),
        "batch_norm_talu_elemt": (*leaves, None, *alpha_leaf, None, talu_first, pool),
        "batch_norm_talu_backward": (grad_output, *operands, stats, alpha, 0.5, True, *options),
        "batch_norm_stats": (x, *activation),
        "batch_norm_talu_backward_reduce": (grad_output, *operands, stats, *activation, pool),
        "batch_norm_backward_elemt": (grad, x, stats, sums, *activation),
    }[name]


def sliced(tensor):
    return channels_last(tensor.repeat_interleave(2, -1))[..., ::2]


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
    assert registered == {*POINTWISE_OPERATORS, *BATCH_NORM_OPERATORS}


@pytest.mark.parametrize("name", [*POINTWISE_OPERATORS, *BATCH_NORM_OPERATORS])
@pytest.mark.parametrize(
    ("dtype", "layout", "optional"),
    [
        (torch.float64, contiguous, False),
        (torch.bfloat16, channels_last, True),
        (torch.float32, sliced, True),
    ],
    ids=["no_optional_tensors", "channels_last", "sliced"],
)
def test_opcheck(device, ops, name, dtype, layout, optional):
    case = make_case("bias_norm_residual", SHAPE, device, dtype, layout=layout)
    # Tracing is slow, so it runs on one sample.
    run_opcheck(ops, name, make_arguments(ops, name, case, optional), layout is channels_last)


@pytest.mark.parametrize("name", BATCH_NORM_OPERATORS)
@pytest.mark.parametrize(
    ("talu_first", "pool", "layout"),
    [
        (True, False, sliced),
        (True, True, channels_last),
        (False, True, contiguous),
        (False, True, sliced),
    ],
)
def test_opcheck_with_talu_first_and_pooling(device, ops, name, talu_first, pool, layout):
    case = make_case("bias_norm_residual", (4, 3, 4, 5), device, layout=layout)
    arguments = make_arguments(ops, name, case, True, talu_first, pool)
    run_opcheck(ops, name, arguments, layout is channels_last and name == "batch_norm_talu")


def test_the_eval_operator_declares_no_mutation_and_rejects_training(device, ops):
    assert not ops.batch_norm_talu_eval.default._schema.is_mutable
    case = make_case("bias_norm_residual", SHAPE, device)
    with pytest.raises(ValueError, match="training must be False"):
        ops.batch_norm_talu_eval(*make_arguments(ops, "batch_norm_talu", case, True))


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
    count, mean, squares = ops.batch_norm_stats(x, None, 1.0)
    zeros = torch.zeros_like(mean)
    expected = oracle.update_running_statistics(oracle.compute_moments(x), zeros, zeros, 1.0, dtype)
    assert count.tolist() == [5 * 6 * 7] * 19
    check_all({"running_mean": mean, "running_var": squares / (count - 1)}, expected)
    assert not ops.batch_norm_stats(x[:0], None, 1.0).any()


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
    affine, alpha = (case["weight"], case["bias"]), (case["alpha"], 0.0)
    order = {"talu_first": op == "talu_norm"}
    moments = merge_moments([ops.batch_norm_stats(x, *alpha, **order) for x in inputs])
    expected = case.compute_expected()

    parts = []
    for x, grad, residual in zip(inputs, grads, residuals, strict=True):
        running = case.copy_statistics()
        with torch.no_grad():
            output, stats = ops.batch_norm_talu(
                x,
                residual,
                *affine,
                *running.values(),
                None,
                *alpha,
                True,
                0.1,
                1e-5,
                moments,
                **order,
            )
        check_all(running, {name: expected[name] for name in running})
        backward = ops.batch_norm_talu_backward_reduce(
            grad, x, residual, *affine, stats, *alpha, **order
        )
        parts.append((output, stats, *backward))

    outputs, stats, sums, grad_pres, grad_weights, grad_biases, grad_alphas, _ = zip(
        *parts, strict=True
    )
    second_stages = [
        ops.batch_norm_backward_elemt(*stage, sum(sums), *alpha, **order)
        for stage in zip(grads if op == "talu_norm" else grad_pres, inputs, stats, strict=True)
    ]
    grad_inputs, second_grad_alphas, _ = zip(*second_stages, strict=True)
    results = {"output": torch.cat(outputs), "input": torch.cat(grad_inputs)} | running
    results |= {"weight": sum(grad_weights), "bias": sum(grad_biases)}
    results["alpha"] = sum(second_grad_alphas if op == "talu_norm" else grad_alphas)
    if "residual" in op:
        results["residual"] = torch.cat(grad_pres)
    check_all(results, expected)
