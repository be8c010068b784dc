"""`convert` and `fuse` on a model that is, or will be, distributed over several ranks."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parallel import DistributedDataParallel

from talu_cuda import TaLU, convert, fuse

from ..ranks import two_ranks
from .support import (
    NORM,
    NORM_ADD,
    Residual,
    assert_same_step,
    get_patterns,
    make_fused_and_unfused,
    make_images,
    make_network,
    make_parent,
)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def shard(module):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=init_device_mesh("cpu", (1,)))


@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard])
@pytest.mark.parametrize("given", ["wrapper", "model", "part"])
def test_convert_rejects_a_wrapped_model(one_rank, wrap, given):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU()))
    wrapper = wrap(model)
    with pytest.raises(ValueError, match="Call convert first"):
        convert({"wrapper": wrapper, "model": model, "part": model[1]}[given])
    assert type(model[1][0]) is nn.ReLU


def test_convert_accepts_a_model_whose_wrapper_is_gone(one_rank):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    cycle = [DistributedDataParallel(model)]
    cycle.append(cycle)
    del cycle
    assert type(convert(model)[1]) is TaLU


def test_fuse_adds_no_parameter_so_it_may_follow_ddp(one_rank, fused_call_counts):
    model = make_network().double()
    unfused = copy.deepcopy(model)
    assert_same_step(fuse(DistributedDataParallel(model)), unfused, make_images())
    assert fused_call_counts == {NORM: 6, NORM_ADD: 4}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("shards_first", [False, True])
def test_sharding_keeps_every_site(one_rank, shards_first, recompute, fused_call_counts):
    model = make_network().double()
    unfused, x = copy.deepcopy(model), make_images()
    expected = unfused(x)
    if not shards_first:
        fuse(model, recompute=recompute)
    shard(model[3]), shard(model)
    if shards_first:
        fuse(model, recompute=recompute)
    actual = model(x)
    torch.testing.assert_close(actual, expected)
    actual.sin().sum().backward(), expected.sin().sum().backward()
    gradients = [parameter.grad.full_tensor() for parameter in model.parameters()]
    torch.testing.assert_close(gradients, [parameter.grad for parameter in unfused.parameters()])
    assert fused_call_counts == {NORM: 3, NORM_ADD: 2}


def check_one_rank_differs(difference):
    layers = (nn.BatchNorm2d(3), nn.Identity(), TaLU(), Residual())
    unfused = nn.Sequential(*layers).double()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(fuse(copy.deepcopy(unfused)))
    assert get_patterns(model) == [NORM, NORM, NORM_ADD]
    whole, rank = make_images().requires_grad_(), dist.get_rank()
    part = whole.detach().chunk(2)[rank].clone()
    hook = nullcontext()
    if rank == 0 and difference == "layout":
        part = part.transpose(2, 3).contiguous().transpose(2, 3)
    elif rank == 0:
        is_global = difference == "global hook"
        module = None if is_global else model.get_submodule(difference)
        register = register_module_forward_hook if is_global else module.register_forward_hook
        hook = register(lambda *_: None)
    with hook:
        actual = model(part.requires_grad_())
    expected = unfused(whole)
    actual.sin().sum().backward(), expected.sin().sum().backward()
    torch.testing.assert_close(actual, expected.chunk(2)[rank])
    torch.testing.assert_close(part.grad, whole.grad.chunk(2)[rank])
    torch.testing.assert_close(model.state_dict(), unfused.state_dict())


def run_gated_mlp(self, x):
    return self.down(self.act(self.gate(x)) * self.up(x))


def check_tensor_parallel_gated_product():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    torch.manual_seed(0)
    layers = {name: nn.Linear(4, 4) for name in ("gate", "up", "down")}
    fused, unfused = make_fused_and_unfused(make_parent(run_gated_mlp, **layers))
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(fused, init_device_mesh("cpu", (2,)), plan)
    x = torch.randn(5, 4, dtype=torch.float64)
    for model in (fused, unfused):
        model(x).square().sum().backward()
    torch.testing.assert_close(fused.act.alpha.grad, unfused.act.alpha.grad)


@pytest.mark.slow
def test_ranks_issue_the_same_collectives(tmp_path):
    with two_ranks(tmp_path) as run:
        for difference in ("1", "3.shortcut", "3.shortcut.0", "global hook", "layout"):
            run(check_one_rank_differs, difference)
        run(check_tensor_parallel_gated_product)
