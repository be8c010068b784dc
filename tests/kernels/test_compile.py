"""The fused ops under `torch.compile`, as operators and as formulas."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from talu_cuda import TaLU, add_talu, bias_talu, forward_backward, talu
from talu_cuda._ops import dispatch
from talu_cuda._ops.layers import run_affine_talu, run_batch_norm_talu, run_talu_batch_norm
from talu_cuda.functional import gated_talu, talu_batch_norm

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
        x = run_talu_batch_norm(self.act, self.first, x, input_bias=self.shift, pool=True)
        x = run_affine_talu(self.act, x, self.scale, self.shift, x.cos())
        x = run_batch_norm_talu(self.second, self.act, x, input_bias=self.scale, pool=True)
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
    norm = "batch_norm_talu" if training else "batch_norm_talu_eval"
    expected = [norm, "batch_norm_talu_elemt", norm, "batch_norm_talu", "gated_talu"]
    if device.type == "cuda":
        expected = [name for name in expected if name in (norm, "batch_norm_talu")]
    assert get_operator_names(counter.graphs[-1]) == expected


def test_on_cuda_only_the_batch_norm_ops_stay_opaque(monkeypatch):
    """Runs on fake tensors, so it needs no GPU."""
    assert dispatch.backend("cpu") == "native"  # Registers the schemas and the fake kernels.
    module = dispatch.load_extension("cpu")
    monkeypatch.setattr(dispatch, "load_extension", lambda device_type: module)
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
    assert get_operator_names(*graphs) == ["batch_norm_talu"] * 3
