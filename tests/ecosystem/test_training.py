"""Mixed precision, checkpointing, gradient modes and torch's interception modes."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from talu_cuda import BatchNormTaLU2d, TaLU, talu

from .models import (
    assert_close,
    compute_talu,
    get_trained_state,
    make_images,
    make_oracle,
    randomize_parameters,
    run_training_step,
)

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_16_bit_activations_and_float32_gradients(device, dtype):
    block = randomize_parameters(BatchNormTaLU2d(3, num_parameters=3)).to(device)
    oracle = make_oracle(block)
    x = make_images(block).to(dtype)
    with torch.autocast(device.type, dtype):
        output = block(x)
    expected = oracle(x.double())
    grad = torch.randn_like(output)
    output.backward(grad)
    expected.backward(grad.double())

    assert output.dtype == dtype
    torch.testing.assert_close(output.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)
    assert {p.grad.dtype for p in block.parameters()} == {torch.float32}
    assert_close(get_trained_state(block), get_trained_state(oracle), torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_training_under_autocast_with_a_grad_scaler(model, device, dtype):
    model.float()
    x, labels = make_images(model, 8), torch.arange(8, device=device) % 2
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler(device.type, init_scale=256.0)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            loss = nn.functional.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


def test_a_grad_scaler_sees_an_overflow_in_alphas_gradient(device):
    act = TaLU(device=device)
    optimizer = torch.optim.SGD(act.parameters(), 1.0)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**16)  # one step beyond float16
    x = torch.full((4,), -1.0, dtype=torch.float16, device=device)
    alphas = []
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(act(x).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        alphas.append(act.alpha.item())
    assert alphas == [1.0, pytest.approx(1 - 4 * x[0].double().tanh().item())]


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(model, reentrant):
    oracle, x = make_oracle(model), make_images(model)
    actual = run_training_step(model, x, partial(checkpoint, model, use_reentrant=reentrant))
    expected = run_training_step(oracle, x)
    # Recomputing updates the running statistics again, in the built-in BatchNorm too.
    for name, _ in model.named_buffers():
        del actual[name], expected[name]
    assert_close(actual, expected)


def test_selective_activation_checkpointing(model):
    oracle, x = make_oracle(model.eval()), make_images(model)
    context_fn = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    call = partial(checkpoint, model, use_reentrant=False, context_fn=context_fn)
    assert_close(run_training_step(model, x, call), run_training_step(oracle, x))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients(model, mode, training):
    oracle, x = make_oracle(model.train(training)), make_images(model)
    with mode():
        output = model(x)
    assert not output.requires_grad
    assert_close(output, oracle(x))
    assert_close(run_training_step(model, x), run_training_step(oracle, x))


@pytest.mark.parametrize("training", [True, False])
def test_gradient_penalty(model, training):
    def run_penalized_step(network):
        inputs = x.clone().requires_grad_()
        output = network(inputs)
        (gradient,) = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        (output.sum() + (gradient.flatten(1).norm(dim=1) - 1).square().sum()).backward()
        return inputs.grad, get_trained_state(network)

    oracle, x = make_oracle(model.train(training)), make_images(model)
    assert_close(run_penalized_step(model), run_penalized_step(oracle))


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.namespaces = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.namespaces.add(func.namespace)
        return func(*args, **(kwargs or {}))


def test_a_default_device_keeps_the_backend(model, device, backend):
    oracle, x = make_oracle(model), make_images(model)
    with device, Recorder() as recorder:
        actual = run_training_step(model, x)
    assert ("talu_cuda" in recorder.namespaces) == (backend == "native")
    assert_close(actual, run_training_step(oracle, x))


def test_a_tensor_subclass_keeps_its_type(device):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(5, dtype=torch.float64, device=device)
    output = talu(x.as_subclass(Tagged), 0.5)
    assert type(output) is Tagged
    assert_close(output.as_subclass(torch.Tensor), compute_talu(x, 0.5))


@pytest.mark.parametrize("inplace", [False, True])
def test_a_jagged_nested_tensor_matches_each_sequence(device, inplace):
    act = TaLU(init=0.5, inplace=inplace, device=device, dtype=torch.float64)
    values = torch.randn(7, 4, device=device, dtype=torch.float64)
    offsets = torch.tensor([0, 2, 7], device=device)

    def call_on_jagged(x):
        output = act(torch.nested.nested_tensor_from_jagged(x, offsets) * 1)
        assert [len(sequence) for sequence in output.unbind()] == [2, 5]
        return output.values()

    expected = run_training_step(make_oracle(act), values)
    assert_close(run_training_step(act, values, call_on_jagged), expected)


@pytest.mark.parametrize("child", ["bn", "act"])
@pytest.mark.parametrize("has_residual", [False, True])
def test_a_checkpointed_block_whose_hook_is_removed_before_backward(device, child, has_residual):
    block = randomize_parameters(BatchNormTaLU2d(3)).to(device, torch.float64).eval()
    oracle, x = make_oracle(block), make_images(block)

    def call_with_hook(module, x):
        with getattr(module, child).register_forward_hook(lambda *_: None):
            return checkpoint(module, x, x.cos() if has_residual else None, use_reentrant=False)

    actual = run_training_step(block, x, partial(call_with_hook, block))
    assert_close(actual, run_training_step(oracle, x, partial(call_with_hook, oracle)))
