"""The fused ops under `torch.compile`, as operators and as formulas."""

import copy
import re

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config as inductor_config
from torch._inductor.utils import run_and_get_code
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from talu_cuda import BatchNormTaLU2d, TaLU, add_talu, bias_talu, forward_backward, reference, talu
from talu_cuda._ops import dispatch
from talu_cuda._ops.builtin_layers import make_batch_norm
from talu_cuda._ops.chain import AFFINE, TALU_FIRST, Chain, Norm
from talu_cuda._ops.runner import run_chain
from talu_cuda.functional import gated_talu, group_norm_talu, talu_batch_norm

from .bounds import check_all
from .cases import compute_gradients, make_talu_case

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture(autouse=True)
def _reset_dynamo():
    torch.compiler.reset()


class EveryChain(nn.Module):
    def __init__(self, device, dtype=torch.float64):
        super().__init__()
        options = {"device": device, "dtype": dtype}
        self.first, self.second = (nn.BatchNorm2d(4, **options) for _ in range(2))
        self.act = TaLU(init=-0.5, **options)
        self.scale, self.shift = (nn.Parameter(torch.randn(4, **options)) for _ in range(2))

    def forward(self, x):
        alpha, first, second = self.act.alpha, *map(make_batch_norm, (self.first, self.second))
        x = run_chain(x, Chain(alpha, 1, self.shift, first, order=TALU_FIRST, pool=True))
        x = run_chain(x, Chain(alpha, 1, None, Norm(AFFINE, self.scale, self.shift), x.cos()))
        x = group_norm_talu(x, 2, self.shift, self.scale, alpha=alpha)
        x = run_chain(x, Chain(alpha, 1, self.scale, second, pool=True))
        x = talu_batch_norm(x, None, None, training=True, alpha=0.5)
        return gated_talu(*x.chunk(2, 1), self.act.alpha)


def get_operator_names(graph_module):
    targets = [str(node.target) for node in graph_module.graph.nodes]
    return [target.split(".")[1] for target in targets if target.startswith("talu_cuda.")]


def run_step(model, function, x):
    output = function(x)
    grads = torch.autograd.grad(output.sin().sum(), [x, *model.parameters()])
    return output, grads, [buffer.clone() for buffer in model.buffers()]


@pytest.mark.parametrize(
    ("compiler", "training", "dynamic"),
    [
        ("aot_eager", True, True),
        ("aot_eager", False, False),
        pytest.param("inductor", True, False, marks=pytest.mark.slow),
    ],
)
def test_a_compiled_step_equals_an_eager_one(device, compiler, training, dynamic):
    model, eager = EveryChain(device).train(training), EveryChain(device).train(training)
    eager.load_state_dict(model.state_dict())
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=dynamic)
    for index, shape in enumerate([(3, 4, 9, 10), (5, 4, 12, 15)][: 1 + dynamic]):
        x = torch.randn(shape, device=device, dtype=torch.float64)
        x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = run_step(model, compiled, x)
        assert_close(actual, run_step(eager, eager, x))
    norm = "batch_norm_talu" if training else "norm_talu"
    expected = [norm, "norm_talu", "norm_talu", norm, "batch_norm_talu", "talu"]
    assert get_operator_names(counter.graphs[-1]) == expected


def test_on_cuda_every_op_stays_an_operator(monkeypatch):
    """Runs on fake tensors, so it needs no GPU."""
    assert dispatch.backend("cpu") == "native"  # Registers the schemas and the fake kernels.
    module = dispatch.load_extension("cpu")
    monkeypatch.setattr(dispatch, "load_extension", lambda device_type, dtype: module)
    graphs = []

    def record_graph(graph_module, inputs):
        graphs.append(graph_module)
        return graph_module.forward

    def run_every_op(x):
        x = add_talu(bias_talu(talu(x), model.shift), x)
        return model(forward_backward(x, x)[1])

    with FakeTensorMode(), torch.no_grad():
        model, x = EveryChain("cuda"), torch.empty(3, 4, 9, 10, device="cuda", dtype=torch.float64)
        output = torch.compile(run_every_op, backend=record_graph, fullgraph=True)(x)
    assert (output.shape, output.device.type) == ((3, 2, 2, 2), "cuda")
    pointwise = ["talu", "talu", "talu", "forward_backward"]
    chains = ["batch_norm_talu", "norm_talu", "norm_talu", *["batch_norm_talu"] * 2, "talu"]
    assert get_operator_names(*graphs) == pointwise + chains


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_the_compiled_formula_has_an_accurate_gradient(compiler):
    x = torch.cat([torch.linspace(-40, 5, 200), torch.tensor([1e30, torch.inf])])
    case = make_talu_case(x, torch.tensor([0.5]))
    leaves = case.make_leaves()
    output = torch.compile(reference.talu, backend=compiler, fullgraph=True)(**leaves)
    results = {"output": output} | compute_gradients(output, leaves, case.grad)
    check_all(results, case.compute_expected())


def test_the_compiled_formula_differentiates_twice_where_the_compiler_does():
    x = torch.linspace(-3, 2, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        torch.compile(reference.talu, backend="eager", fullgraph=True), x
    )


def test_the_forward_of_the_compiled_formula_is_one_tanh():
    targets = []

    def record_targets(graph_module, inputs):
        targets.extend(str(node.target) for node in graph_module.graph.nodes)
        return make_boxed_func(graph_module)

    backend = aot_autograd(
        fw_compiler=record_targets, partition_fn=min_cut_rematerialization_partition
    )
    torch.compile(reference.talu, backend=backend, fullgraph=True)(
        torch.randn(8, requires_grad=True), 0.5
    )
    assert targets.count("aten.tanh.default") == 1
    assert not {"aten.exp.default", "aten.div.Tensor"} & set(targets)


@pytest.mark.slow
def test_inductor_does_not_transpose_around_a_fused_op(device):
    def make_layers():
        return nn.Conv2d(32, 32, 3, padding=1, bias=False), BatchNormTaLU2d(32)

    model = nn.Sequential(*make_layers(), *make_layers(), *make_layers()).to(device)
    x = torch.randn(2, 32, 6, 6, device=device, requires_grad=True)
    eager = copy.deepcopy(model)
    with inductor_config.patch(force_layout_optimization=True):
        actual, sources = run_and_get_code(run_step, model, torch.compile(model), x)
    assert_close(actual, run_step(eager, eager, x), rtol=1e-3, atol=1e-3)
    for source, operator in zip(sources, ("batch_norm_talu", "norm_talu_backward"), strict=True):
        # The fused ops return channels-last tensors, as the convolutions do.
        strides = re.findall(rf"\(2, 32, 6, 6\), (\([\d, ]+\)),[^']*'[\w.]*{operator}\.", source)
        assert strides.count("(1152, 1, 192, 32)") == 3, strides
