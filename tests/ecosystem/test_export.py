"""torch.export, torch.fx, ONNX and TorchScript tracing."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import fx, nn

from talu_cuda import BatchNormTaLU2d, TaLU, talu

from .export_onnx import export_network
from .models import (
    BUILDERS,
    assert_close,
    make_images,
    make_oracle,
    randomize_parameters,
    run_training_step,
)


@pytest.mark.parametrize(
    ("training", "strict"),
    [
        (False, False),
        pytest.param(True, False, marks=pytest.mark.slow),
        pytest.param(False, True, marks=pytest.mark.slow),
    ],
)
def test_an_exported_program_is_saved_and_loaded_without_custom_operators(
    model, tmp_path, training, strict
):
    oracle = make_oracle(model.train(training))
    program = torch.export.export(
        model, (make_images(model),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=strict
    )
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")

    assert not any("talu" in str(node.target) for node in loaded.graph.nodes)
    x = make_images(model, 7)
    actual, expected = run_training_step(loaded.module(), x), run_training_step(oracle, x)
    assert all("num_batches" in name for name in expected.keys() - actual)  # unused in eval mode
    assert_close(actual, {name: expected[name] for name in actual})


def test_export_of_a_block_with_a_cumulative_average(device):
    block = randomize_parameters(BatchNormTaLU2d(3, momentum=None)).to(device, torch.float64).eval()
    x = make_images(block)
    assert_close(
        torch.export.export(block, (x, x.cos())).module()(x, -x), make_oracle(block)(x, -x)
    )


def test_an_fx_graph_follows_train_and_eval_and_pickles(model):
    oracle = make_oracle(model)
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(model)))
    for training in (True, False):
        x = make_images(model)
        assert_close(
            run_training_step(traced.train(training), x),
            run_training_step(oracle.train(training), x),
        )


def test_an_fx_graph_calls_the_kernels():
    graph = fx.symbolic_trace(TaLU()).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [talu]


@pytest.mark.parametrize("is_from_0_1_0", [False, True], ids=["new", "0.1.0 pickle"])
def test_talu_is_an_fx_leaf_whose_hooks_run_once(is_from_0_1_0):
    path = Path(__file__).parents[1] / "checkpoints" / "0.1.0" / "talu.module.pt"
    act = torch.load(path, weights_only=False) if is_from_0_1_0 else TaLU(3)
    act.register_forward_hook(lambda module, args, output: output * 2)
    traced, x = fx.symbolic_trace(nn.Sequential(act)), torch.randn(4, 3)
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]
    assert torch.equal(traced(x), act(x))


def test_a_traced_block_still_takes_an_optional_residual(device):
    block = randomize_parameters(BatchNormTaLU2d(3)).to(device, torch.float64)
    oracle, traced, x = make_oracle(block), fx.symbolic_trace(block), make_images(block)
    assert_close((traced(x), traced(x, -x)), (oracle(x), oracle(x, -x)))


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_onnx_has_only_standard_operators(tmp_path, name):
    path = export_network(name, tmp_path)
    proto, example = onnx.load(path), np.load(path.with_suffix(".npz"))
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    (output,) = ReferenceEvaluator(proto).run(None, {proto.graph.input[0].name: example["input"]})
    assert_close(output, example["output"], torch.float32)


def test_onnx_has_at_most_five_nodes_per_talu():
    model, x = nn.Sequential(TaLU(init=0.5), TaLU(3, 0.25)).eval(), torch.randn(2, 3, 4)
    proto = torch.onnx.export(model, (x,), dynamo=True).model_proto
    assert len(proto.graph.node) <= 2 * 5
    (output,) = ReferenceEvaluator(proto).run(None, {proto.graph.input[0].name: x.numpy()})
    assert_close(torch.from_numpy(output), make_oracle(model)(x.double()), torch.float32)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript tracer")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is (deprecated|not supported)")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # about parameters' fixed sizes
def test_torchscript_tracing(model):
    traced = torch.jit.trace(model.eval(), make_images(model))
    assert "talu_cuda::" not in str(traced.inlined_graph)
    x = make_images(model, 7)
    assert_close(traced(x), make_oracle(model)(x))
