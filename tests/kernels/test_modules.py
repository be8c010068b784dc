"""`TaLU` and the blocks as `nn.Module`s: construction, state, copies and the meta device."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from talu_cuda import BatchNormTaLU1d, BatchNormTaLU2d, BatchNormTaLU3d, TaLU

from . import oracle
from .bounds import assert_identical, check_all
from .cases import compute_gradients, make_case, over_alphas, over_dtypes

over_modules = pytest.mark.parametrize(
    ("build_module", "shape"),
    [
        (lambda **options: TaLU(3, 0.5, dim=-1, **options), (4, 2, 3)),
        (lambda **options: TaLU(init=-0.5, trainable=False, **options), (4,)),
        (lambda **options: BatchNormTaLU1d(3, init=0.5, **options), (4, 3)),
        (lambda **options: BatchNormTaLU2d(3, num_parameters=3, **options), (4, 3, 2, 2)),
        (lambda **options: BatchNormTaLU3d(3, bias=False, **options), (4, 3, 2, 2, 2)),
    ],
    ids=["TaLU", "frozen", "1d", "2d", "3d"],
)


def save_and_load(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.usefixtures("backend")
@over_dtypes()
@over_alphas
@pytest.mark.parametrize("inplace", [False, True])
def test_talu_applies_its_settings(device, dtype, per_channel, inplace):
    case = make_case("talu", (2, 4, 5), device, dtype, per_channel=per_channel, dim=-1)
    module = TaLU(len(case["alpha"]), dim=-1, inplace=inplace, device=device, dtype=dtype)
    module.load_state_dict({"alpha": case["alpha"]})
    x = case["input"].requires_grad_().clone()
    output = module(x)
    assert (output is x) == inplace
    results = compute_gradients(output, {"input": case["input"], "alpha": module.alpha}, case.grad)
    check_all(
        {"output": output} | results, case.replace_arguments(alpha=module.alpha).compute_expected()
    )


@pytest.mark.usefixtures("backend")
def test_an_optimizer_recovers_alpha(device):
    x = torch.randn(64, 3, device=device)
    target = torch.tensor([-0.5, 0.0, 2.0], device=device)
    module = TaLU(3, device=device)
    optimizer = torch.optim.SGD(module.parameters(), lr=4)
    for _ in range(40):
        optimizer.zero_grad()
        (module(x) - oracle.one_liner(x, target)).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(module.alpha, target, rtol=0, atol=1e-4)


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("count", [1, 4])
def test_the_only_key_is_alpha(trainable, count):
    module = TaLU(count, 0.25, trainable=trainable)
    assert_identical(dict(module.state_dict()), {"alpha": torch.full((count,), 0.25)})
    assert module.alpha.requires_grad == trainable


def test_a_block_holds_a_real_batch_norm_and_a_talu():
    block = BatchNormTaLU2d(3, 1e-3, None, num_parameters=3, init=0.5, trainable=False)
    children = {name: type(child) for name, child in block.named_children()}
    assert children == {"bn": nn.BatchNorm2d, "act": TaLU}
    assert (block.bn.eps, block.bn.momentum) == (1e-3, None)
    assert block.act.alpha.tolist() == [0.5] * 3
    assert not block.act.alpha.requires_grad
    builtin = {f"bn.{key}" for key in nn.BatchNorm2d(3).state_dict()}
    assert block.state_dict().keys() == builtin | {"act.alpha"}


def test_an_initializer_that_matches_batch_norm_by_name_works_on_a_block():
    def initialize_module(module):
        if "BatchNormTaLU" in type(module).__name__ and module.affine:
            nn.init.constant_(module.weight, 2)
            module.bias.data.fill_(3)
            module.running_mean.fill_(4)
            module.running_var = torch.full((module.num_features,), 5.0)
            module.num_batches_tracked.fill_(6)
            module.momentum = 0.5

    block = BatchNormTaLU2d(1)
    keys = list(block.state_dict())
    block.apply(initialize_module)
    assert [value.item() for value in block.bn.state_dict().values()] == [2, 3, 4, 5, 6]
    assert block.bn.momentum == 0.5
    assert list(block.state_dict()) == keys
    assert BatchNormTaLU2d(1, bias=False).bias is None


def test_repr_shows_what_differs_from_the_defaults():
    assert repr(TaLU()) == "TaLU(num_parameters=1)"
    assert repr(TaLU(3, dim=-1, inplace=True)) == "TaLU(num_parameters=3, dim=-1, inplace=True)"


@pytest.mark.usefixtures("backend")
@over_modules
def test_builds_and_runs_on_the_meta_device(device, build_module, shape):
    with torch.device("meta"):
        by_default = build_module()
    for module in (build_module(device="meta"), by_default):
        assert all(tensor.is_meta for tensor in module.state_dict().values())
        output = module(torch.empty(shape, device="meta", dtype=torch.bfloat16))
        assert (output.is_meta, output.shape, output.dtype) == (True, shape, torch.bfloat16)
        module.to_empty(device=device).reset_parameters()
        assert_identical(module.state_dict(), build_module(device=device).state_dict())


@over_modules
def test_reset_parameters_restores_the_initial_state(build_module, shape):
    module = build_module()
    for tensor in module.state_dict().values():
        tensor.add_(3)
    module.reset_parameters()
    assert_identical(module.state_dict(), build_module().state_dict())


def test_reset_parameters_obeys_a_replaced_child():
    block = BatchNormTaLU2d(4)
    block.bn = nn.GroupNorm(2, 4)
    nn.init.zeros_(block.bn.weight)
    block.reset_parameters()
    assert block.bn.weight.tolist() == [1.0] * 4


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("momentum", [torch.tensor(0.3), True], ids=["tensor", "bool"])
def test_a_block_takes_any_momentum_that_batch_norm_takes(device, momentum):
    settings = {"momentum": momentum, "device": device, "dtype": torch.float64}
    block, builtin = BatchNormTaLU1d(3, **settings), nn.BatchNorm1d(3, **settings)
    x = torch.randn(4, 3, device=device, dtype=torch.float64)
    block(x)
    builtin(x)
    torch.testing.assert_close(block.bn.state_dict(), builtin.state_dict(), rtol=1e-12, atol=1e-12)


@pytest.mark.usefixtures("backend")
@over_modules
@pytest.mark.parametrize(
    "copy_module",
    [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), save_and_load],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_used_module_copies(device, build_module, shape, copy_module):
    module, x = build_module(device=device), torch.randn(shape, device=device)
    module(x)
    copied = copy_module(module)
    assert torch.equal(copied(x), module(x))
    assert_identical(copied.state_dict(), module.state_dict())

    before = module(x)
    for tensor in copied.state_dict().values():
        tensor.add_(1)
    assert not torch.equal(copied(x), before)
    assert torch.equal(module(x), before)


@pytest.mark.parametrize(
    ("build", "error", "name"),
    [
        (lambda: TaLU(True), TypeError, "num_parameters"),
        (lambda: TaLU(0.5), TypeError, "num_parameters"),
        (lambda: TaLU(0), ValueError, "num_parameters"),
        (lambda: TaLU(1, True), TypeError, "init"),
        (lambda: TaLU(init=float("inf")), ValueError, "init"),
        (lambda: TaLU(dtype="float32"), TypeError, "dtype"),
        (lambda: TaLU(dim=1.0), TypeError, "dim"),
        (lambda: TaLU(dtype=torch.int64), TypeError, "dtype"),
        (lambda: BatchNormTaLU2d(True), TypeError, "num_features"),
        (lambda: BatchNormTaLU2d(8, num_parameters=3), ValueError, "num_parameters"),
    ],
)
def test_bad_constructor_arguments(build, error, name):
    with pytest.raises(error, match=name):
        build()
