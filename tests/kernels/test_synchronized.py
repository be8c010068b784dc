"""Two ranks with a SyncBatchNorm equal one process with the whole batch, whichever ranks fuse."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import max_pool2d

from talu_cuda import TaLU
from talu_cuda._ops.builtin_layers import call_batch_norm, make_batch_norm
from talu_cuda._ops.chain import NORM_FIRST, TALU_FIRST, Chain
from talu_cuda._ops.runner import run_chain

from ..ranks import two_ranks, use_backend
from . import oracle
from .cases import compute_gradients, make_case

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture(scope="module")
def run_on_ranks(tmp_path_factory):
    with two_ranks(tmp_path_factory.mktemp("ranks")) as run:
        yield run


def compute_step_results(output, leaves, grad, bn, second_order):
    grads = compute_gradients(output, leaves, grad, create_graph=second_order)
    if second_order:
        grads = compute_gradients(grads["input"].sin().sum(), leaves, materialize_grads=True)
    return grads, {"output": output} | dict(bn.named_buffers())


def check_step(device, talu_first, pool, batch_sizes, hooked=False, frozen=(), second_order=False):
    case = make_case("bias_norm", (sum(batch_sizes), 3, 4, 5), device, torch.float64)
    leaves = {name: leaf for name, leaf in case.make_leaves().items() if name not in frozen}
    tensors = case.get_tensors() | leaves
    act, bn, sync_bn = TaLU(), nn.BatchNorm2d(3), nn.SyncBatchNorm(3)
    for module in (bn, sync_bn):
        module.to(device, torch.float64)._parameters |= {n: tensors[n] for n in ("weight", "bias")}
    act._parameters["alpha"] = tensors["alpha"]
    rank = dist.get_rank()
    if hooked and rank == 0:
        sync_bn.register_forward_hook(lambda *_: None)

    x, alpha = (
        tensors["input"] + tensors["input_bias"].view(-1, 1, 1),
        tensors["alpha"].view(-1, 1, 1),
    )
    whole = bn(oracle.one_liner(x, alpha)) if talu_first else oracle.one_liner(bn(x), alpha)
    whole, grad = (max_pool2d(whole, 2), max_pool2d(case.grad, 2)) if pool else (whole, case.grad)
    expected_grads, expected = compute_step_results(whole, leaves, grad, bn, second_order)
    expected["output"] = whole.split(batch_sizes)[rank]

    x, bias = tensors["input"].split(batch_sizes)[rank], tensors["input_bias"]
    if hooked and rank == 0:  # As `fuse` runs a site that it cannot fuse.
        x = x + bias.view(-1, 1, 1)
        output = (
            call_batch_norm(sync_bn, act(x)) if talu_first else act(call_batch_norm(sync_bn, x))
        )
        output = max_pool2d(output, 2) if pool else output
    else:
        order = TALU_FIRST if talu_first else NORM_FIRST
        output = run_chain(
            x, Chain(act.alpha, 1, bias, make_batch_norm(sync_bn), order=order, pool=pool)
        )
    grad = grad.split(batch_sizes)[rank]
    actual_grads, actual = compute_step_results(output, leaves, grad, sync_bn, second_order)
    for name, term in actual_grads.items():
        actual_grads[name] = term.detach().clone()
        dist.all_reduce(actual_grads[name])
    torch.testing.assert_close(
        actual | actual_grads, expected | expected_grads, rtol=1e-10, atol=1e-10
    )


def check_every_chain(device, backends, options):
    use_backend(backends[dist.get_rank()])
    for talu_first, pool, batch_sizes in itertools.product((0, 1), (0, 1), ((1, 3), (0, 3))):
        check_step(device, bool(talu_first), bool(pool), batch_sizes, **options)


@pytest.mark.parametrize("backends", [("native", "native"), ("native", "reference")], ids="_".join)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hooked": True},
        {"frozen": ["input"], "hooked": True},
        {"frozen": ["input", "input_bias"], "hooked": True},
        {"frozen": ["input", "input_bias", "alpha"], "hooked": True},
    ],
    ids=str,
)
def test_a_step_equals_that_of_one_process(run_on_ranks, device, backends, options):
    run_on_ranks(check_every_chain, device, backends, options)


def test_double_backward_equals_that_of_one_process(run_on_ranks, device):
    run_on_ranks(check_every_chain, device, ("native", "native"), {"second_order": True})
