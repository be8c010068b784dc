"""The blocks do everything that `nn.BatchNorm` does, step after step."""

import pytest
import torch
from torch import nn

from talu_cuda import BatchNormTaLU1d, BatchNormTaLU2d, BatchNormTaLU3d

from . import oracle
from .bounds import HALF_DTYPES, assert_identical, check_all
from .cases import (
    RUNNING_STATISTICS,
    compute_gradients,
    make_case,
    over_alphas,
    over_dtypes,
    over_layouts,
)

pytestmark = pytest.mark.usefixtures("backend")

SHAPE = (4, 5, 3, 3)

OPTIONS = [
    {},
    {"affine": False},
    {"bias": False},
    {"track_running_stats": False},
    {"affine": False, "track_running_stats": False, "trainable": False},
    {"momentum": None},
    {"momentum": None, "track_running_stats": False},
    {"momentum": 0.0},
    {"momentum": 1.0},
    {"eps": 0.5},
]


def make_block(device, block_type=BatchNormTaLU2d, **options):
    block = block_type(SHAPE[1], device=device, **options)
    for parameter in block.parameters():
        nn.init.uniform_(parameter, -1, 2)
    return block


def start_step(block, case):
    """Runs forward, and returns a function that runs backward and checks the whole step."""
    bn = block.bn
    inputs = {
        name: leaf for name, leaf in case.make_leaves().items() if name in ("input", "residual")
    }
    parameters = {"weight": bn.weight, "bias": bn.bias, "alpha": block.act.alpha}
    tracking = bn.training and bn.track_running_stats
    counted = int(bn.num_batches_tracked) if tracking else 0
    expected = oracle.batch_norm(
        case.grad,
        running_mean=bn.running_mean,
        running_var=bn.running_var,
        training=bn.training or not bn.track_running_stats,
        momentum=1 / (counted + 1) if bn.momentum is None else bn.momentum,
        eps=bn.eps,
        **inputs,
        **parameters,
    )

    before = {name: buffer.clone() for name, buffer in bn.named_buffers()}
    results = {"output": block(**inputs)}
    if tracking:
        assert bn.num_batches_tracked == counted + 1
        results |= {name: getattr(bn, name).clone() for name in RUNNING_STATISTICS}
    else:
        assert_identical(dict(bn.named_buffers()), before)

    def finish():
        frozen = {name for name, p in parameters.items() if p is None or not p.requires_grad}
        leaves = inputs | {name: p for name, p in parameters.items() if name not in frozen}
        check_all(
            results | compute_gradients(results["output"], leaves, case.grad),
            {name: bound for name, bound in expected.items() if name not in frozen},
        )

    return finish


def check_steps(block, op, shape, device, *args, **options):
    """Three steps of training and one of evaluation, each on a new batch."""
    for training in (True, True, True, False):
        start_step(block.train(training), make_case(op, shape, device, *args, **options))()


@over_layouts
@pytest.mark.parametrize("op", ["norm", "norm_residual"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(device, op, options, layout):
    check_steps(make_block(device, **options), op, SHAPE, device, layout=layout)


@over_layouts
@over_alphas
@pytest.mark.parametrize(
    ("block_type", "shape"),
    [(BatchNormTaLU1d, (6, 5)), (BatchNormTaLU1d, (1, 5, 7)), (BatchNormTaLU3d, (2, 5, 2, 3, 4))],
)
def test_other_ranks(device, block_type, shape, per_channel, layout):
    block = make_block(device, block_type, num_parameters=5 if per_channel else 1)
    check_steps(block, "norm_residual", shape, device, layout=layout)


@over_dtypes([*HALF_DTYPES, torch.float64])
@over_layouts
def test_a_block_cast_to_the_inputs_dtype(device, dtype, layout):
    check_steps(make_block(device).to(dtype), "norm_residual", SHAPE, device, dtype, layout=layout)


@over_dtypes(HALF_DTYPES)
def test_fp32_parameters_under_autocast(device, dtype):
    with torch.autocast(device.type, dtype):
        finish = start_step(make_block(device), make_case("norm", SHAPE, device, dtype))
    finish()


@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_match_the_builtin_batch_norm(device, momentum):
    block = make_block(device, momentum=momentum, dtype=torch.float64)
    builtin = nn.BatchNorm2d(5, momentum=momentum, device=device, dtype=torch.float64)
    for batch in (2, 7, 0, 1, 4):
        x = make_case("norm", (batch, *SHAPE[1:]), device, torch.float64)["input"]
        assert block(x).shape == builtin(x).shape
        torch.testing.assert_close(
            dict(block.bn.named_buffers()), dict(builtin.named_buffers()), rtol=1e-12, atol=1e-14
        )


def test_a_frozen_batch_norm_in_a_training_block(device):
    block = make_block(device)
    start_step(block, make_case("norm", SHAPE, device))()
    block.bn.eval().requires_grad_(False)
    assert block.training
    start_step(block, make_case("norm_residual", SHAPE, device))()


@pytest.mark.parametrize("first_trains", [True, False])
def test_two_forwards_before_one_backward(device, first_trains):
    block = make_block(device)
    steps = [
        start_step(block.train(training), make_case("norm_residual", SHAPE, device))
        for training in (first_trains, True)
    ]
    for finish in steps:
        finish()


def test_eval_takes_one_value_per_channel(device):
    start_step(make_block(device).eval(), make_case("norm", (1, 5, 1, 1), device))()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_statistics_are_tracked_without_autograd(device, mode):
    block, x = make_block(device), make_case("norm", SHAPE, device)["input"]
    bn = block.bn
    expected = oracle.update_running_statistics(
        oracle.compute_moments(x), bn.running_mean, bn.running_var, 0.1, x.dtype
    )
    with mode():
        block(x)
    check_all({name: getattr(bn, name) for name in RUNNING_STATISTICS}, expected)
    assert bn.num_batches_tracked == 1


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("training", [True, False])
def test_buffer_versions_change_as_in_the_builtin_batch_norm(device, training, momentum):
    block = make_block(device, momentum=momentum).train(training)

    def find_changed_buffers(module):
        versions = {name: buffer._version for name, buffer in block.bn.named_buffers()}
        module(torch.randn(SHAPE, device=device))
        return [name for name, each in block.bn.named_buffers() if each._version != versions[name]]

    expected = ["num_batches_tracked"] if training else []
    assert find_changed_buffers(block) == find_changed_buffers(block.bn) == expected


def test_an_empty_batch_has_zero_gradients(device):
    block = make_block(device)
    x = torch.empty(0, *SHAPE[1:], device=device, requires_grad=True)
    block(x).sum().backward()
    assert x.grad.shape == x.shape
    assert not any(parameter.grad.any() for parameter in block.parameters())
