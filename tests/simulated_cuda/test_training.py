"""The paper's CNN trains on the CUDA path as it does with the plain formula in float64."""

import copy

import pytest
import torch
from torch import nn

import talu_cuda
from benchmarks.learning.networks import CLASS_COUNT, build_simple_cnn

from .library import Device, simulate_cuda

pytestmark = pytest.mark.slow

# The block size and shared memory of sm_86.
DEVICE = Device(multiprocessors=4, threads_per_block=512, smem_per_block=101_376)
IMAGE_SHAPE = (1, 28, 28)  # MNIST's, which pools at widths 28, 14 and 7.
STEP_COUNT, BATCH_SIZE, TALU_COUNT = 3, 4, 7
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4}
MIN_POOLING_MARGIN = 5e-6  # In standard deviations: well above the rounding error of float32.


class PlainTaLU(nn.Module):
    def __init__(self, talu):
        super().__init__()
        self.alpha = talu.alpha

    def forward(self, x):
        return torch.where(x > 0, x, self.alpha * x.tanh())


@torch.no_grad()
def has_ambiguous_argmax(model, x):
    """Whether rounding could change a window's argmax, where the gradient is discontinuous."""
    for layer in model:
        if isinstance(layer, nn.MaxPool2d):
            windows = nn.functional.unfold(x.flatten(0, 1).unsqueeze(1), 2, stride=2)
            first, second = windows.topk(2, dim=1).values.unbind(1)
            if (first - second).min() < MIN_POOLING_MARGIN * x.std():
                return True
        x = layer(x)
    return False


def compute_step(model, images, labels):
    """The loss, each gradient and each buffer after one forward and backward."""
    model.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    # One alpha's gradient can cancel to almost 0, so the alphas are compared as a vector.
    alphas = torch.cat([gradients.pop(name) for name in list(gradients) if "alpha" in name])
    return {"loss": loss.detach(), "alphas": alphas, **gradients, **dict(model.named_buffers())}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("batch_norm", [None, "before", "after"])
def test_each_training_step_matches_float64(batch_norm, memory_format, dtype, native):
    model = build_simple_cnn(talu_cuda.TaLU, input_shape=IMAGE_SHAPE, batch_norm=batch_norm)
    expected_model = copy.deepcopy(model).double()
    for index, layer in enumerate(expected_model):
        if isinstance(layer, talu_cuda.TaLU):
            expected_model[index] = PlainTaLU(layer)
    model.to(dtype, memory_format=memory_format)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    with simulate_cuda(DEVICE) as library:
        talu_cuda.fuse(model)
        for step in range(STEP_COUNT):
            expected_model.load_state_dict(model.state_dict())
            batches = (torch.randn(BATCH_SIZE, *IMAGE_SHAPE) for _ in range(100))
            probe = copy.deepcopy(expected_model)
            images = next(x for x in batches if not has_ambiguous_argmax(probe, x.double()))
            labels = torch.randint(CLASS_COUNT, [BATCH_SIZE])
            expected = compute_step(expected_model, images.double(), labels)
            call_count = library.get_call_count()
            with torch.profiler.profile() as profile:
                actual = compute_step(model, images.to(dtype, memory_format=memory_format), labels)
            assert library.get_call_count() - call_count >= 2 * TALU_COUNT
            unfused = {"aten::batch_norm", "aten::max_pool2d", "aten::tanh"}
            assert not unfused & {event.name for event in profile.events()}
            for name, value in expected.items():
                error = (actual[name] - value).double().norm()
                assert error <= TOLERANCES[dtype] * value.double().norm(), (step, name)
            optimizer.step()
