"""Two ranks, each with a part of the batch, must equal one process that has all of it.

Both ranks draw the same seeded model and batch. A ``check_`` function runs on each of them.
"""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from talu_cuda import BatchNormTaLU2d, TaLU, add_talu, bias_talu, convert, fuse
from talu_cuda._shard_tracking import tracker

from ..ranks import two_ranks, use_backend
from .models import (
    assert_close,
    compute_talu,
    make_images,
    make_oracle,
    randomize_parameters,
    run_training_step,
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with two_ranks(tmp_path_factory.mktemp("ranks")) as run:
        yield run


def get_local_batch(batch, sizes=(2, 2)):
    return batch.split(sizes)[dist.get_rank()]


def make_cpu_mesh():
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (2,))


def assert_equals_one_process(model, oracle, x, sizes, call=None):
    """``model`` has SyncBatchNorm and no DDP, so its gradients are added up here."""
    actual, expected = (
        run_training_step(model, get_local_batch(x, sizes), call),
        run_training_step(oracle, x),
    )
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    for name in ("output", "input grad"):
        expected[name] = get_local_batch(expected[name], sizes)
    assert_close(actual, expected)


def make_synchronized_pair(model, device="cpu"):
    """The model with SyncBatchNorm, and its oracle without."""
    model = randomize_parameters(model).to(device, torch.float64)
    oracle = make_oracle(model)
    return nn.SyncBatchNorm.convert_sync_batchnorm(model), oracle


def check_sync_batch_norm(build, device):
    model, oracle = make_synchronized_pair(build(), device)
    for sizes in ((2, 2), (1, 4), (3, 0), (0, 3)):
        assert_equals_one_process(model, oracle, make_images(model, sum(sizes)), sizes)
    if dist.get_rank() == 0:  # evaluation has no collective, so one rank can do it alone
        x = make_images(model)
        assert_close(model.eval()(x), oracle.eval()(x))


def test_sync_batch_norm_with_uneven_and_empty_batches(run, backend, build, device):
    run(check_sync_batch_norm, build, device)


def check_sync_options(options, device):
    block, oracle = make_synchronized_pair(BatchNormTaLU2d(3, **options), device)
    for sizes, image_size in (
        ((1, 1), 1),
        ((3, 2), 2),
    ):  # first, 1 value per channel and rank
        x = make_images(block, sum(sizes), image_size).contiguous(memory_format=torch.channels_last)
        assert_equals_one_process(block, oracle, x, sizes)


@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_sync_batch_norm_options(run, backend, device, options):
    run(check_sync_options, options, device)


def check_sync_without_data(device):
    block, oracle = make_synchronized_pair(BatchNormTaLU2d(3), device)
    assert block(make_images(block, 0)).shape == oracle(make_images(block, 0)).shape
    assert_close(block.state_dict(), oracle.state_dict())


def test_sync_batch_norm_keeps_its_statistics_when_every_batch_is_empty(run, backend, device):
    run(check_sync_without_data, device)


def check_sync_with_a_large_mean(device):
    block, oracle = make_synchronized_pair(BatchNormTaLU2d(3), device)
    x = make_images(block.float(), 5) + 1e5
    assert_close(
        block(get_local_batch(x, (1, 4))),
        get_local_batch(oracle(x.double()), (1, 4)),
        torch.float32,
    )
    assert_close(block.state_dict(), oracle.state_dict(), torch.float32)


def test_sync_batch_norm_when_the_mean_is_much_larger_than_the_std(run, backend, device):
    run(check_sync_with_a_large_mean, device)


def check_sync_gradient_penalty(build):
    def make_gradient_function(network):
        def call(x):
            (gradient,) = torch.autograd.grad(network(x).sin().sum(), x, create_graph=True)
            return gradient

        return call

    model, oracle = make_synchronized_pair(build())
    x = make_images(model, 5)
    actual = run_training_step(model, get_local_batch(x, (2, 3)), make_gradient_function(model))
    expected = run_training_step(oracle, x, make_gradient_function(oracle))
    assert_close(actual["input grad"], get_local_batch(expected["input grad"], (2, 3)))


def test_sync_batch_norm_double_backward(run, backend, build):
    run(check_sync_gradient_penalty, build)


def check_sync_with_hooks_on_one_rank(build, cls):
    model, oracle = make_synchronized_pair(build())
    hooked = [m for m in model.modules() if isinstance(m, cls) and dist.get_rank() == 0]
    hooked_calls = []
    for module in hooked:
        module.register_forward_hook(lambda module, args, output: hooked_calls.append(module))
    assert_equals_one_process(model, oracle, make_images(model), (1, 3))
    assert set(hooked_calls) == set(hooked)


@pytest.mark.parametrize("cls", [nn.SyncBatchNorm, TaLU])
def test_sync_batch_norm_with_hooks_on_one_rank(run, backend, build, cls):
    run(check_sync_with_hooks_on_one_rank, build, cls)


def check_sync_with_one_fallback(build):
    use_backend(["native", "reference"][dist.get_rank()])
    model, oracle = make_synchronized_pair(build())
    assert_equals_one_process(model, oracle, make_images(model), (1, 3))


def test_sync_batch_norm_when_one_rank_has_no_kernels(run, native, build):
    run(check_sync_with_one_fallback, build)


def check_sync_in_a_subgroup():
    own_group, _ = dist.new_subgroups(1)
    block = randomize_parameters(BatchNormTaLU2d(3)).double()
    oracle, x = make_oracle(block), get_local_batch(make_images(block))
    block = nn.SyncBatchNorm.convert_sync_batchnorm(block, own_group)
    assert_close(run_training_step(block, x), run_training_step(oracle, x))


def test_sync_batch_norm_obeys_its_process_group(run):
    run(check_sync_in_a_subgroup)


def check_sync_compiled():
    block, oracle = make_synchronized_pair(BatchNormTaLU2d(3))
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert_equals_one_process(block, oracle, make_images(block, 5), (2, 3), compiled)


@pytest.mark.slow
def test_sync_batch_norm_compiles(run):
    run(check_sync_compiled)


def compute_mean_gradients(oracle, x):
    """What data parallelism without SyncBatchNorm computes: the mean over the ranks' batches."""
    oracle.zero_grad()
    for part in x.chunk(2):
        (oracle(part).square().sum() / 2).backward()
    return {name: parameter.grad for name, parameter in oracle.named_parameters()}


def check_ddp(build, device):
    model = randomize_parameters(build()).to(device, torch.float64)
    oracle, wrapped = make_oracle(model), nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        x = make_images(model)
        run_training_step(model, get_local_batch(x), wrapped)
        grads = {name: parameter.grad for name, parameter in model.named_parameters()}
        assert_close(grads, compute_mean_gradients(oracle, x))


def test_ddp(run, build, device):
    run(check_ddp, build, device)


def check_ddp_with_a_fixed_alpha():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), TaLU(init=0.5, trainable=False)).double()
    oracle, x = make_oracle(model), make_images(model)
    wrapped = nn.parallel.DistributedDataParallel(model)
    assert_close(
        run_training_step(model, x, lambda x: wrapped(wrapped(x))),
        run_training_step(oracle, x, lambda x: oracle(oracle(x))),
    )


@pytest.mark.skipif(torch.__version__ < "2.15", reason="DDP marks the buffers it syncs as modified")
def test_ddp_takes_two_forwards_before_a_backward_with_a_fixed_alpha(run, backend):
    run(check_ddp_with_a_fixed_alpha)


def shard_model(model):
    from torch.distributed.fsdp import fully_shard

    mesh = make_cpu_mesh()
    for child in model.children():
        if any(isinstance(module, nn.BatchNorm2d) for module in child.children()):
            fully_shard(child, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_fsdp(build):
    model = randomize_parameters(build()).double()
    oracle, x = make_oracle(model), make_images(model)
    run_training_step(shard_model(model), get_local_batch(x))
    grads = {name: parameter.grad.full_tensor() for name, parameter in model.named_parameters()}
    assert_close(grads, compute_mean_gradients(oracle, x))


def test_fsdp2(run, build):
    run(check_fsdp, build)


def check_checkpoint(build, directory):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    model = randomize_parameters(build()).double().eval()
    oracle, x = make_oracle(model), make_images(model)
    dcp.save(get_model_state_dict(shard_model(model)), checkpoint_id=directory)
    for restored in (shard_model(build().double()), build().double()):
        state = get_model_state_dict(restored)
        assert state.keys() == oracle.state_dict().keys()
        dcp.load(state, checkpoint_id=directory)
        set_model_state_dict(restored, state)
        assert_close(restored.eval()(x), oracle(x))


def test_a_distributed_checkpoint_loads_sharded_and_whole(run, build, tmp_path):
    run(check_checkpoint, build, tmp_path)


def check_dtensor_modules(dim):
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

    mesh = make_cpu_mesh()
    for module in (TaLU(), TaLU(3, inplace=True), BatchNormTaLU2d(3)):
        oracle = make_oracle(randomize_parameters(module).double())
        x = make_images(module, 5)
        distribute_module(module, mesh)
        distributed_input = distribute_tensor(x, mesh, [Shard(dim)])
        actual = run_training_step(
            module, distributed_input, lambda x, module=module: module(x.clone())
        )
        assert_close(
            {name: t.full_tensor() for name, t in actual.items()}, run_training_step(oracle, x)
        )


@pytest.mark.parametrize("dim", [0, 1], ids=["batch", "channels"])
def test_dtensor_modules(run, dim):
    run(check_dtensor_modules, dim)


def check_dtensor_functions():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = make_cpu_mesh()
    x, bias = torch.randn(4, 6, dtype=torch.float64), torch.randn(6, dtype=torch.float64)
    # Each rank holds one term of a sum, as after a row-parallel linear layer.
    terms = DTensor.from_local(x + (-1) ** dist.get_rank(), mesh, [Partial()])
    shared = distribute_tensor(bias, mesh, [Replicate()])
    assert_close(bias_talu(terms, shared, 0.5).full_tensor(), compute_talu(2 * x + bias, 0.5))
    rows = distribute_tensor(x, mesh, [Shard(0)])
    assert_close(add_talu(rows, terms, 0.5).full_tensor(), compute_talu(3 * x, 0.5))


def test_dtensor_functions(run):
    run(check_dtensor_functions)


class FunctionalMLP(nn.Module):
    def __init__(self, transform=lambda x: x):
        super().__init__()
        self.up, self.down, self.transform = nn.Linear(4, 6), nn.Linear(6, 4), transform

    def forward(self, x):
        return self.down(F.relu(self.transform(self.up(x))))


def parallelize_mlp(model, **colwise_options):
    from torch.distributed.tensor import parallel

    layout = colwise_options.get("output_layouts")
    plan = {
        "up": parallel.ColwiseParallel(**colwise_options),
        "down": parallel.RowwiseParallel(input_layouts=layout),
    }
    return parallel.parallelize_module(model, make_cpu_mesh(), plan)


def check_tensor_parallel(case):
    from torch.distributed.tensor import Replicate, Shard

    transform = (lambda x: (x * 2).view(x.shape)) if case == "ops between" else (lambda x: x)
    model = convert(FunctionalMLP(transform).double(), init=0.5, functional=True)
    if case.startswith("per channel"):
        model.forward_relu_0 = randomize_parameters(TaLU(6, dim=-1)).double()
    oracle, x = make_oracle(model), torch.randn(4, 4, dtype=torch.float64)
    run_training_step(oracle, x)
    expected = oracle.forward_relu_0.alpha.grad
    act, options = model.forward_relu_0, {}
    if case == "per channel, sharded":
        act.alpha = nn.Parameter(get_local_batch(act.alpha.detach(), (3, 3)))
        expected = get_local_batch(expected, (3, 3))
    elif case == "per channel, by rows":
        options = {"output_layouts": Shard(0)}
    elif case == "replicated":
        options = {"output_layouts": Replicate()}
    act.inplace = case == "in place"
    if act.inplace:  # The output of to_local cannot be overwritten.
        model.transform = torch.clone
    parallelize_mlp(model, **options)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if case == "compiled" else None
    run_training_step(model, x, call)
    assert_close(act.alpha.grad, expected)


@pytest.mark.parametrize(
    "case",
    [
        "default",
        "ops between",
        "in place",
        "replicated",
        "per channel, sharded",
        "per channel, by rows",
        pytest.param("compiled", marks=pytest.mark.slow),
    ],
)
def test_tensor_parallel_alpha_gradient_equals_that_of_one_process(run, case):
    run(check_tensor_parallel, case)


class GatedMLP(FunctionalMLP):
    def __init__(self):
        super().__init__()
        self.gate, self.act = nn.Linear(4, 6), TaLU(init=0.5)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def check_tensor_parallel_after_fuse(build):
    from torch.distributed.tensor import parallel

    model, x = build().double(), torch.randn(4, 4, dtype=torch.float64)
    oracle = make_oracle(model)
    parallelize_mlp(fuse(model))
    if isinstance(model, GatedMLP):
        parallel.parallelize_module(model.gate, make_cpu_mesh(), parallel.ColwiseParallel())
    actual, expected = run_training_step(model, x), run_training_step(oracle, x)
    (name,) = (name for name in expected if name.endswith("alpha"))
    assert_close(actual[name], expected[name])


def build_converted_mlp():
    return convert(FunctionalMLP(), init=0.5, functional=True)


@pytest.mark.parametrize("build", [build_converted_mlp, GatedMLP])
def test_tensor_parallel_alpha_gradient_is_complete_after_fuse(run, build):
    run(check_tensor_parallel_after_fuse, build)


def add_adapter(model, x):
    return model.base(x) + model.adapter(x)


def call_base(model, x):
    return model.base(x)


def call_base_without_grad(model, x):
    with torch.no_grad():
        return model.base(x)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


class AdaptedMLP(nn.Module):
    """Every size is 4 on each rank, so that no shape reveals the sharded dimension."""

    def __init__(self, project, act):
        super().__init__()
        self.base, self.adapter, self.down = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 4)
        self.project, self.act, self.last_act = project, act, TaLU(init=0.3)
        self.inner_act = TaLU(init=-0.4)

    def forward(self, x):
        hidden = self.act(self.project(self, x))
        if self.act.dim == -2:
            hidden = hidden.mT
        return self.last_act(self.down(hidden))


class LoraMLP(AdaptedMLP):
    """`fuse` sees the add."""

    def forward(self, x):
        return self.last_act(self.down(self.act(self.base(x) + self.adapter(x))))


class NormalizedMLP(AdaptedMLP):
    """`fuse` sees a norm over the sharded channels, and an add whose first term is no shard."""

    def forward(self, x):
        hidden = self.act(F.batch_norm(self.base(x).mT, None, None, training=True))
        hidden = self.inner_act(F.instance_norm(hidden))
        hidden = self.inner_act(torch.ones_like(hidden) + hidden)
        return self.last_act(self.down(hidden.mT))


# name: (the TaLU's input, the frozen layers, the dim of a per-channel alpha)
PRODUCERS = {
    "sum": (add_adapter, "", None),
    "sum with a frozen base": (add_adapter, "base", None),
    "sum with a frozen adapter": (add_adapter, "adapter", None),
    "product": (lambda m, x: m.base(x) * m.adapter(x).sigmoid(), "", None),
    "stack": (lambda m, x: torch.stack([m.base(x), m.adapter(x)]).mean(0), "", None),
    "frozen": (call_base, "base", None),
    "view of frozen": (lambda m, x: m.base(x).flatten(0, 1), "base", None),
    "frozen, then TaLU": (lambda m, x: m.inner_act(m.base(x)), "base", None),
    "norms": (None, "", None),
    "detached": (lambda m, x: m.base(x).detach(), "", None),
    "no_grad": (call_base_without_grad, "", None),
    "sum, sharded alpha": (add_adapter, "base", -1),
    "sum, replicated alpha": (add_adapter, "base", 1),
    "frozen, sharded alpha": (call_base, "base", -1),
    "frozen, replicated alpha": (call_base, "base", 1),
    "TaLU, sharded alpha": (lambda m, x: m.inner_act(m.base(x)), "", -1),
    "reshaped sum, sharded alpha": (lambda m, x: add_adapter(m, x).flatten(0, 1), "", -1),
    "permuted sum, replicated alpha": (lambda m, x: add_adapter(m, x).permute(1, 0, -1), "", 1),
    "transposed sum, sharded alpha": (lambda m, x: add_adapter(m, x).transpose(-1, 1), "", -2),
    "transposed frozen, sharded alpha": (lambda m, x: m.base(x).mT, "base", -2),
}


def make_parallel_model_and_oracle(cls, project, frozen_layers, dim):
    from torch.distributed.tensor import parallel

    act = TaLU() if dim is None else TaLU(4 if dim > 0 else 8, dim=dim)
    model = randomize_parameters(cls(project, act)).double()
    for name in frozen_layers.split():
        model.get_submodule(name).requires_grad_(False)
    oracle = make_oracle(model)
    if dim is not None:
        oracle.act.forward = lambda x: compute_talu(x.movedim(dim, 1), oracle.act.alpha).movedim(
            1, dim
        )
        if dim < 0:
            act.alpha = nn.Parameter(get_local_batch(act.alpha.detach(), (4, 4)))
    plan = {name: parallel.ColwiseParallel() for name in ("base", "adapter")}
    plan["down"] = parallel.RowwiseParallel()
    return parallel.parallelize_module(model, make_cpu_mesh(), plan), oracle


def check_alpha_gradients(name, mode):
    cls = {add_adapter: LoraMLP, None: NormalizedMLP}.get(PRODUCERS[name][0], AdaptedMLP)
    model, oracle = make_parallel_model_and_oracle(cls, *PRODUCERS[name])
    call = fuse(model) if "fused" in mode else model
    if "compiled" in mode:
        torch.compiler.reset()
        call = torch.compile(call, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        x = torch.randn(4, 4, 4, dtype=torch.float64)
        call(x).square().sum().backward()
        oracle(x).square().sum().backward()
    for act_name in ("act", "inner_act", "last_act"):
        actual, expected = (each.get_submodule(act_name).alpha.grad for each in (model, oracle))
        if expected is not None and len(expected) == 8:
            expected = get_local_batch(expected, (4, 4))
        assert_close(actual, expected)


@pytest.mark.parametrize("mode", ["eager", "fused"])
@pytest.mark.parametrize("name", PRODUCERS)
def test_tensor_parallel_alpha_gradient_is_complete_after_any_producer(run, name, mode):
    run(check_alpha_gradients, name, mode)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("sum with a frozen base", "compiled"),
        ("sum with a frozen base", "fused and compiled"),
        ("frozen", "compiled"),
        ("view of frozen", "fused and compiled"),
        ("frozen, replicated alpha", "compiled"),
        ("transposed sum, sharded alpha", "compiled"),
    ],
)
def test_compiled_tensor_parallel_alpha_gradient_is_complete(run, name, mode):
    run(check_alpha_gradients, name, mode)


# The error's reason: the arguments, as in PRODUCERS
UNKNOWN_PLACEMENTS = {
    "autograd does not record": (add_adapter, "base adapter", None),
    "custom op DoubleBackward": (lambda m, x: Double.apply(m.base(x)), "", None),
    "dim=-1 is the sharded one": (lambda m, x: m.base(x).expand(2, 4, 4, -1).sum(0), "", -1),
}


def check_unknown_placement(reason):
    model, oracle = make_parallel_model_and_oracle(AdaptedMLP, *UNKNOWN_PLACEMENTS[reason])
    x = torch.randn(4, 4, 4, dtype=torch.float64)
    with pytest.raises(RuntimeError, match=f"{reason}.*use_local_output=False.*freeze alpha"):
        model(x)
    with torch.no_grad():
        assert_close(model(x), oracle(x))
    model.act.requires_grad_(False)
    assert_close(model(x), oracle(x))


@pytest.mark.parametrize("reason", UNKNOWN_PLACEMENTS)
def test_tensor_parallel_raises_if_the_placement_is_unknown(run, reason):
    run(check_unknown_placement, reason)


def check_shard_from_another_graph(compiled_name):
    model, _ = make_parallel_model_and_oracle(AdaptedMLP, call_base, "", None)
    torch.compiler.reset()
    model.get_submodule(compiled_name).compile(backend="aot_eager")
    with pytest.raises(RuntimeError, match="placement of input is unknown"):
        model(torch.randn(4, 4, 4, dtype=torch.float64))


@pytest.mark.slow
@pytest.mark.parametrize("compiled_name", ["base", "act"])
def test_tensor_parallel_raises_if_a_shard_crosses_a_graph_boundary(run, compiled_name):
    run(check_shard_from_another_graph, compiled_name)


def check_second_user_of_a_frozen_shard():
    model, _ = make_parallel_model_and_oracle(AdaptedMLP, call_base, "base", None)
    shard = model.base(torch.randn(4, 4, dtype=torch.float64))
    model.inner_act(shard)
    with pytest.raises(RuntimeError, match="autograd does not record"):
        model.act(shard * 2)


def test_tensor_parallel_raises_for_each_user_of_an_untraceable_shard(run):
    run(check_second_user_of_a_frozen_shard)


def check_shard_as_a_graph_input():
    model, _ = make_parallel_model_and_oracle(AdaptedMLP, call_base, "", None)
    torch.compiler.reset()
    shard = model.base(torch.randn(4, 4, dtype=torch.float64))
    compiled = torch.compile(lambda x: (model.down(x), model.act(x)), backend="aot_eager")
    with pytest.raises(RuntimeError, match="outside the compiled graph"):
        compiled(shard)


@pytest.mark.slow
def test_tensor_parallel_raises_if_a_shard_enters_a_graph_with_parallel_layers(run):
    run(check_shard_as_a_graph_input)


def check_dtensor_between_frozen_layers():
    from torch.distributed.tensor import distribute_module, parallel

    model, mesh = AdaptedMLP(add_adapter, TaLU(init=0.5)).double(), make_cpu_mesh()
    for layer in (model.base, model.adapter):
        layer.requires_grad_(False)
    oracle, x = make_oracle(model), torch.randn(4, 4, dtype=torch.float64)
    plan = {name: parallel.ColwiseParallel(use_local_output=False) for name in ("base", "adapter")}
    parallel.parallelize_module(model, mesh, plan | {"down": parallel.RowwiseParallel()})
    distribute_module(model.act, mesh)
    for each in (model, oracle):
        each(x).square().sum().backward()
    assert_close(model.act.alpha.grad.full_tensor(), oracle.act.alpha.grad)


def test_a_replicated_alpha_on_dtensor_input_needs_no_tracking(run):
    run(check_dtensor_between_frozen_layers)


def check_fsdp_with_logged_gradients():
    tracker._has_seen_call = False  # The ranks have run other tests.
    model = nn.Sequential(nn.Linear(4, 4), TaLU(init=0.5)).double()
    oracle, x = make_oracle(model), torch.randn(4, 4, dtype=torch.float64)
    shard_model(model)
    for _ in range(2):
        model.zero_grad()
        model(get_local_batch(x)).square().sum().backward()
        assert_close(
            model[1].alpha.grad.full_tensor(), compute_mean_gradients(oracle, x)["1.alpha"]
        )
        assert model[0].weight.grad.to_local().shape == (2, 4)
    assert not tracker.is_active()  # So no TaLU call traverses the autograd graph.


def test_a_shard_that_is_read_outside_the_model_is_not_tensor_parallelism(run):
    run(check_fsdp_with_logged_gradients)


def check_convert_after_wrapping(wrap):
    model = FunctionalMLP()
    wrapper = wrap(model)
    for argument in (model, wrapper):
        with pytest.raises(ValueError, match="already distributed"):
            convert(argument, functional=True)
    assert not hasattr(model, "forward_relu_0")


@pytest.mark.parametrize(
    "wrap", [nn.parallel.DistributedDataParallel, shard_model, parallelize_mlp]
)
def test_convert_rejects_a_distributed_model(run, wrap):
    run(check_convert_after_wrapping, wrap)


def check_fsdp_in_bfloat16():
    model = FunctionalMLP().bfloat16()
    x = torch.randn(4, 4, dtype=torch.bfloat16)
    with pytest.raises(AssertionError, match="uniform original parameter dtype"):
        shard_model(convert(copy.deepcopy(model), functional=True))(x)
    oracle = copy.deepcopy(convert(model, functional=True, dtype=torch.bfloat16))
    assert torch.equal(shard_model(model)(x), oracle(x))


def test_fsdp2_takes_a_bfloat16_model_converted_with_its_dtype(run):
    run(check_fsdp_in_bfloat16)
