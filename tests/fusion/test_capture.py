"""A fused model under torch.compile, torch.export, torch.fx and torch.func."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint

from talu_cuda import TaLU, convert, fuse, fusion_report

from .support import (
    UNFUSED,
    Parts,
    Residual,
    assert_same_step,
    get_patterns,
    import_source,
    make_fused_and_unfused,
    make_images,
    make_network,
    make_parent,
    make_timm_resnet,
    run_training_step,
)


@pytest.fixture
def graphs():
    """The graphs that ``graphs.backend`` has been handed."""

    class Graphs(list):
        def backend(self, graph, inputs):
            self.append(graph)
            return graph.forward

        def count_fused_ops(self):
            """The number of fused norms in the last graph."""
            return sum("norm_talu" in str(node.target) for node in self[-1].graph.nodes)

    torch.compiler.reset()
    return Graphs()


def test_copy_compiles_whole_and_fused_in_both_modes(graphs, device):
    fused, unfused = make_fused_and_unfused(Residual(), device)
    compiled = torch.compile(copy.deepcopy(fused), backend=graphs.backend, fullgraph=True)
    for training in (True, False):
        assert_same_step(compiled.train(training), unfused.train(training), make_images(device))
        assert graphs.count_fused_ops()
    assert len(graphs) == 2


def test_compiled_code_follows_a_changed_layer_option(graphs):
    def forward(self, x):
        y = self.act(self.bn(self.conv(x)))
        self.bn.training, self.bn.eps = False, 0.5
        z = self.act(self.bn(x))
        self.bn.training, self.bn.eps = True, 1e-5
        return y, z

    fused, unfused = make_fused_and_unfused(make_parent(forward))
    compiled = torch.compile(fused, backend=graphs.backend, fullgraph=True)
    for stride in (1, 2):
        for model in (fused, unfused):
            model.conv.stride, model.bn.momentum = (stride, stride), 0.3 * stride
        assert_same_step(compiled, unfused, make_images())
        assert graphs.count_fused_ops() == 2


@pytest.mark.slow
def test_dynamic_shapes_do_not_recompile(graphs):
    fused, unfused = make_fused_and_unfused(Residual())
    compiled = torch.compile(fused, backend=graphs.backend, fullgraph=True, dynamic=True)
    for batch in (4, 6, 9):
        assert_same_step(compiled, unfused, make_images(batch=batch))
    assert len(graphs) == 1


@pytest.mark.slow
def test_methods_properties_and_super_compile(graphs, bias_folding):
    scale = 2

    class Base(Parts):
        @property
        def norm(self):
            return self.bn

        def forward(self, x, flip=False):
            _, channels, _, _ = x.shape
            out = self.identity(self.norm(x / channels))
            return -out if flip is True or not hasattr(self, "conv") else out

    class Derived(Base):
        def run_tail(self, x):
            return self.act(torch.add(x, self.act_(self.conv(x)))) * scale

        def forward(self, x):
            return self.run_tail(self.act(super().forward(x)))

    fused, unfused = make_fused_and_unfused(Derived())
    assert_same_step(
        torch.compile(fused, backend=graphs.backend, fullgraph=True), unfused, make_images()
    )
    assert graphs.count_fused_ops()


@pytest.mark.slow
def test_later_change_compiles(graphs):
    fused, unfused = make_fused_and_unfused(Residual())
    for model in (fused, unfused):
        del model.act
        model.act = torch.tanh
        model.bn1.register_forward_hook(lambda module, args, output: output.sin())
    assert_same_step(
        torch.compile(fused, backend=graphs.backend, fullgraph=True), unfused, make_images()
    )


@pytest.mark.slow
def test_hook_below_a_child_before_a_branch_compiles(graphs):
    def forward(self, x):
        out = self.act(self.bn(self.inner(x)))
        return out if self.training else -out

    model = make_parent(forward, inner=nn.Sequential(nn.Tanh()))
    model.inner[0].register_forward_hook(lambda module, args, output: output.sin())
    fused, unfused = make_fused_and_unfused(model)
    assert_same_step(
        torch.compile(fused, backend=graphs.backend, fullgraph=True), unfused, make_images()
    )
    assert graphs.count_fused_ops()


@pytest.mark.slow
def test_graph_break_in_a_child(graphs):
    class Breaks(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            return x.sin()

    fused, unfused = make_fused_and_unfused(
        nn.Sequential(nn.BatchNorm2d(3), TaLU(), Breaks(), TaLU())
    )
    assert_same_step(torch.compile(fused, backend=graphs.backend), unfused, make_images())
    assert graphs


def branch_on_a_tensor(self, x):
    x = self.act(self.bn(self.conv(x)))
    x = x if x.sum() > 0 else -x
    return self.act(self.bn2(x))


@torch.enable_grad()
def break_with_a_pending_chain(self, x):
    out = self.bn(self.conv(x))
    scale = 2 if x.sum() else 3
    return self.act(self.bn2(self.act(out) * scale))


def break_in_a_child(self, x):
    return self.act(self.bn2(self.eager(self.act(self.bn(self.conv(x))))))


def break_in_a_method(self, x):
    return self.branch(x).sin()


def break_in_a_loop(self, x):
    for bn in (self.bn, self.bn2):
        x = self.act(bn(x))
        x = x if x.sum() > 0 else -x
    return x


@pytest.mark.parametrize(
    "forward",
    [
        branch_on_a_tensor,
        pytest.param(break_with_a_pending_chain, marks=pytest.mark.slow),
        pytest.param(break_in_a_child, marks=pytest.mark.slow),
        pytest.param(break_in_a_method, marks=pytest.mark.slow),
        pytest.param(break_in_a_loop, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("native")
def test_graph_break_keeps_every_site_fused(forward, graphs):
    class Eager(Parts):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x.sin()

    model = type("Parent", (Parts,), {"forward": forward, "branch": branch_on_a_tensor})()
    model.eager = Eager()
    fused, unfused = make_fused_and_unfused(model)
    compiled, x = torch.compile(fused, backend=graphs.backend), make_images()
    assert_same_step(compiled, unfused, x)
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        run_training_step(compiled, x)
    names = [event.name for event in profile.events()]
    assert not [name for name in names if name.startswith("aten::") and "batch_norm" in name]
    # Dynamo runs a frame eagerly if the break is in a loop.
    nodes = [node for graph in graphs for node in graph.graph.nodes]
    targets = [str(node.target) for node in nodes if node.op == "call_function"]
    assert sum("talu" in target for target in targets) == (0 if forward is break_in_a_loop else 2)


@pytest.mark.slow
def test_fusing_another_model_does_not_recompile(graphs):
    compiled = torch.compile(fuse(Residual().double()), backend=graphs.backend, fullgraph=True)
    compiled(make_images())
    other = fuse(make_parent(branch_on_a_tensor))
    compiled(make_images())
    assert len(graphs) == 1
    assert fusion_report(other).fused


@pytest.mark.slow
def test_compiled_model_follows_reloaded_code(graphs):
    def forward(self, x):
        return self.act(self.normalize(x))

    def normalize(self, x):
        return self.bn(x)

    model = type("Parent", (Parts,), {"forward": forward, "normalize": normalize})()
    fused, unfused = make_fused_and_unfused(model)
    compiled, x = torch.compile(fused, backend=graphs.backend, fullgraph=True), make_images()
    edits = {
        normalize: lambda self, x: self.bn(x.sin()),
        forward: lambda self, x: -self.act(self.normalize(x)),
    }
    for function, edited in edits.items():
        compiled(x)
        function.__code__ = edited.__code__
        torch.testing.assert_close(compiled(x), unfused(x))


@pytest.mark.slow
def test_like_blocks_share_one_compilation(graphs):
    model = fuse(nn.Sequential(*(Residual(shortcut=False) for _ in range(3))).double())
    for block in model:
        block.compile(backend=graphs.backend, fullgraph=True)
    model(make_images().requires_grad_())
    assert len(graphs) == 1


@pytest.mark.slow
def test_timm_compiles_through_autograd():
    torch.compiler.reset()
    fused, unfused = make_fused_and_unfused(
        convert(make_timm_resnet(block_args={"attn_layer": "se"}))
    )
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    assert_same_step(
        compiled, unfused, torch.randn(4, 3, 33, 33, dtype=torch.float64), tolerance=1e-7
    )


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_export(strict):
    fused, unfused = make_fused_and_unfused(Residual().eval())
    x = make_images()
    exported = torch.export.export(fused, (x,), strict=strict)
    assert exported.state_dict.keys() == unfused.state_dict().keys()
    torch.testing.assert_close(exported.module()(x), unfused(x))
    paths = [node.meta.get("nn_module_stack", {}).values() for node in exported.graph.nodes]
    # Strict export names the root's children after the bound method that it reached them through.
    names = {
        path.removeprefix("forward.__self__.get_module()." * strict)
        for stack in paths
        for path, _ in stack
    }
    assert {"bn1", "act", "shortcut.1"} <= names


def test_fx_gives_the_graph_of_the_unfused_model():
    fused, unfused = make_fused_and_unfused(make_network())
    traced = torch.fx.symbolic_trace(fused)
    assert traced.code == torch.fx.symbolic_trace(unfused).code
    x = make_images()
    torch.testing.assert_close(traced.eval()(x), unfused.eval()(x))


def test_fx_follows_the_mode_when_proxies_are_inside_an_argument():
    def inner(self, xs):
        return self.drop(self.act(self.bn(xs[0])))

    def outer(self, x):
        return self.block([x])

    block = make_parent(inner, drop=nn.Dropout())
    fused, unfused = make_fused_and_unfused(make_parent(outer, block=block))
    x = make_images()
    torch.testing.assert_close(torch.fx.symbolic_trace(fused).eval()(x), unfused.eval()(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripted_child():
    scripted = torch.jit.script(nn.Sequential(nn.Tanh()))
    layers = (scripted, nn.ReLU(), nn.BatchNorm2d(3), nn.ReLU())
    fused, unfused = make_fused_and_unfused(convert(nn.Sequential(*layers)))
    assert_same_step(fused, unfused, make_images())
    assert get_patterns(fused) == ["TaLU -> BatchNorm", UNFUSED]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_per_sample_gradients(layout):
    def compute_gradients(model):
        def compute_loss(parameters, sample):
            return functional_call(model, parameters, (sample[None],)).sin().sum()

        return vmap(grad(compute_loss), in_dims=(None, 0))(dict(model.named_parameters()), x)

    x = make_images().contiguous(memory_format=layout)
    fused, unfused = make_fused_and_unfused(make_network().eval())
    torch.testing.assert_close(compute_gradients(fused), compute_gradients(unfused))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=reentrant)

    assert_same_step(*make_fused_and_unfused(make_parent(forward, block=Residual())), make_images())


def test_autocast_keeps_dtypes_and_accuracy(device):
    fused, unfused = make_fused_and_unfused(make_network(), device, torch.float32)
    x = make_images(device, torch.float32, batch=32)
    (exact,) = run_training_step(unfused, x)["outputs"]
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = fused(x), unfused(x)
        # `out += x` with a float32 x must not promote.
        assert fused[4](x).dtype == unfused[4](x).dtype == torch.bfloat16
    assert actual.dtype == expected.dtype
    assert (actual - exact).norm() <= 1.5 * (expected - exact).norm()


def test_meta_construction(fused_call_counts):
    unfused = make_network().double()
    with torch.device("meta"):
        fused = fuse(make_network().double())
        assert fused(torch.empty(4, 3, 5, 5, dtype=torch.float64)).shape == (4, 3, 5, 5)
    fused.load_state_dict(copy.deepcopy(unfused.state_dict()), assign=True)
    fused_call_counts.clear()
    assert_same_step(fused, unfused, make_images())
    assert fused_call_counts.total() == 10


@pytest.mark.parametrize("name", ["bn1", "act", "conv2", "shortcut", "shortcut.1"])
def test_checkpoint_recomputes_as_forward_ran_although_a_hook_is_gone(name):
    x, gradients = make_images(), []
    for model in make_fused_and_unfused(Residual()):
        with model.get_submodule(name).register_forward_hook(lambda *_: None):
            hooked = checkpoint(model, x, use_reentrant=False)
        unhooked = checkpoint(model, x, use_reentrant=False)
        gradients.append(torch.autograd.grad((hooked * unhooked).sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_graph_breaks_leave_every_block_compiled(tmp_path, graphs, monkeypatch):
    # More classes than Dynamo's limit of cache entries for one code object.
    source = "".join(
        f"class Block{index}(Parts):\n    def forward(self, x):\n"
        f"        x = {'run_eagerly(x)' if index < 2 else 'x'}\n"
        "        return self.act(self.bn(self.conv(x)))\n"
        for index in range(11)
    )
    run_eagerly = torch.compiler.disable(lambda x: x.sin())
    module = import_source(tmp_path / "blocks.py", source, Parts=Parts, run_eagerly=run_eagerly)
    monkeypatch.setitem(sys.modules, module.__name__, module)  # An older Dynamo imports it.
    model = fuse(nn.Sequential(*(getattr(module, f"Block{index}")() for index in range(11))))
    torch.compile(model.double(), backend=graphs.backend)(make_images().requires_grad_())
    assert sum("conv2d" in graph.code for graph in graphs) == 11
    assert graphs.count_fused_ops()


@pytest.mark.slow
def test_every_pattern_family_compiles(graphs, bias_folding):
    timm_layers = pytest.importorskip("timm.layers")
    frozen = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(3)

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x) if index < len(self.layers) else x
        x = self.act(self.conv(x)) * self.other(x)
        return torch.nn.functional.max_pool2d(self.act(self.frozen(self.conv(x))), 2)

    layers = nn.ModuleList([nn.Conv2d(3, 3, 1), TaLU(), nn.BatchNorm2d(3), nn.MaxPool2d(2)])
    layers.append(convert(timm_layers.BatchNormAct2d(3)))
    fused, unfused = make_fused_and_unfused(make_parent(forward, layers=layers, frozen=frozen))
    compiled = torch.compile(fused, backend=graphs.backend, fullgraph=True)
    assert_same_step(compiled, unfused, make_images())
    assert graphs.count_fused_ops()


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_callees_that_dynamo_cannot_inspect_compile(graphs):
    def forward(self, x):
        table = {"key": self.bn2(x)}
        with torch.no_grad():
            scale = torch.ops.aten.sin.default(x)
        return self.act(self.bn(Double.apply(table.get("key")))) * scale

    fused, unfused = make_fused_and_unfused(make_parent(forward))
    compiled = torch.compile(fused, backend=graphs.backend, fullgraph=True)
    assert_same_step(compiled, unfused, make_images())
    assert graphs.count_fused_ops()
