"""torch.compile. The quick tests stop at AOTAutograd; the slow ones go on through Inductor."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

from talu_cuda import BatchNormTaLU2d, TaLU, add_talu, forward_backward, talu
from talu_cuda._ops import dispatch

from .models import (
    assert_close,
    compute_talu,
    get_trained_state,
    make_images,
    make_oracle,
    randomize_parameters,
    run_training_step,
)

COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
over_compile_forms = pytest.mark.parametrize("compile_form", ["opaque", "traced"], indirect=True)


@pytest.fixture(autouse=True)
def _reset_dynamo():
    torch.compiler.reset()


@pytest.fixture
def compile_form(request, monkeypatch):
    """Each form in which an op can reach the compiler."""
    if request.param == "opaque":
        request.getfixturevalue("native")
    else:
        monkeypatch.setattr(dispatch, "should_decompose", lambda: True)
    return request.param


@pytest.mark.parametrize(
    ("compile_form", "compiler"),
    [
        ("opaque", "aot_eager"),
        pytest.param("opaque", "inductor", marks=pytest.mark.slow),
        pytest.param("traced", "inductor", marks=pytest.mark.slow),
    ],
    indirect=["compile_form"],
)
def test_one_graph_serves_every_shape(model, compile_form, compiler):
    oracle = make_oracle(model)
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(model.float(), backend=counter, fullgraph=True, dynamic=True)
    for index, (batch_size, image_size) in enumerate([(5, 6), (7, 9), (2, 4)]):
        x = make_images(model, batch_size, image_size)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = run_training_step(model, x, compiled)
        assert_close(actual, run_training_step(oracle, x), torch.float32)
    assert ("ops.talu_cuda" in counter.graphs[-1].code) == (compile_form == "opaque")


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_cumulative_average_then_eval_in_channels_last(device, backend, compiler):
    block = randomize_parameters(BatchNormTaLU2d(3, momentum=None)).to(device, torch.float64)
    oracle = make_oracle(block)
    compiled = torch.compile(block, backend=compiler, fullgraph=True)
    for training in (True, True, False):
        x = make_images(block).contiguous(memory_format=torch.channels_last)
        assert_close(
            run_training_step(block.train(training), x, compiled),
            run_training_step(oracle.train(training), x),
        )


@pytest.mark.parametrize("compiler", COMPILERS)
@over_compile_forms
def test_in_place_overwrites_the_callers_tensor(device, compile_form, compiler):
    act = TaLU(init=-0.5, inplace=True, device=device, dtype=torch.float64)
    compiled = torch.compile(act, backend=compiler, fullgraph=True)

    def call_in_place(x):
        copy = x.clone()
        compiled(copy)
        return copy

    x = make_images(act)
    assert_close(run_training_step(act, x, call_in_place), run_training_step(make_oracle(act), x))


@pytest.mark.parametrize("compiler", COMPILERS)
@over_compile_forms
def test_only_the_input_is_saved_and_the_gradient_does_not_underflow(
    device, compile_form, compiler
):
    x = torch.linspace(-40, 2, 64, device=device).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = torch.compile(talu, backend=compiler, fullgraph=True)(x)
    output.sum().backward()
    gradient = torch.where(x > 0, 1, x.double().cosh() ** -2)
    torch.testing.assert_close(x.grad.double(), gradient, rtol=1e-5, atol=0)
    if compiler == "inductor" or compile_form == "opaque":  # only Inductor chooses to recompute
        assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr()]


@over_compile_forms
def test_forward_backward_and_a_broadcast_sum(device, compile_form):
    def call_both_ops(x, row):
        return forward_backward(x, x.cos(), 0.5), add_talu(x, row, 0.5)

    x = torch.randn(4, 3, dtype=torch.float64, device=device)
    row, alpha = x[0].float(), x.new_tensor(0.5)
    output, vjp_fn = torch.func.vjp(compute_talu, x, alpha)
    expected = (output, *vjp_fn(x.cos())), compute_talu(x + row, 0.5)
    assert_close(
        torch.compile(call_both_ops, backend="aot_eager", fullgraph=True)(x, row), expected
    )


def test_transforms_inside_a_compiled_function(device):
    def compute_gradients(x):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(talu(forward_ad.make_dual(x, x * 0 + 1))).tangent
        return tangent, torch.func.vmap(torch.func.grad(talu))(x)

    x = torch.randn(6, dtype=torch.float64, device=device)
    expected = torch.where(x > 0, 1, x.cosh() ** -2)
    actual = torch.compile(compute_gradients, backend="aot_eager", fullgraph=True)(x)
    assert_close(actual, (expected, expected))


@over_compile_forms
def test_a_bad_argument_is_named(device, compile_form):
    x = torch.randn(2, 3, device=device)
    with pytest.raises((ValueError, RuntimeError), match="alpha must have 1 element or one per"):
        torch.compile(talu, backend="eager")(x, x.new_ones(4))


@pytest.mark.slow
def test_compiled_autograd(model):
    oracle, x = make_oracle(model), make_images(model)
    counter = CompileCounterWithBackend("inductor")
    loss = model(x).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=counter, fullgraph=True)):
        loss.backward()
    oracle(x).square().sum().backward()
    assert counter.graphs
    assert_close(get_trained_state(model), get_trained_state(oracle))


FIRST_CALL = """
import torch, talu_cuda
from torch._dynamo.testing import CompileCounterWithBackend

counter = CompileCounterWithBackend("aot_eager")
compiled = torch.compile(talu_cuda.TaLU(init=0.5), backend=counter, fullgraph=True)
x = torch.randn(8)
for _ in range(2):
    torch.testing.assert_close(compiled(x), torch.where(x > 0, x, 0.5 * x.tanh()))
assert counter.frame_count == 1 and "ops.talu_cuda" in counter.graphs[0].code
"""


@pytest.mark.usefixtures("native")
@pytest.mark.slow
def test_the_first_call_of_a_process_is_a_compiled_one():
    result = subprocess.run(
        [sys.executable, "-c", FIRST_CALL],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
