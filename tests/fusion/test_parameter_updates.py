"""What the separate ops do not save may be updated between forward and backward."""

import pytest
import torch
from torch import nn

from talu_cuda import TaLU
from talu_cuda._fusion.patterns import PATTERNS

from .support import make_fused_and_unfused, make_images, make_parent
from .test_patterns import Chain


def compute_gradients(model, x, get_tensors, uses_data):
    loss = model(x).sin().sum()
    with torch.no_grad():
        for tensor in get_tensors(model):
            (tensor.data if uses_data else tensor).sub_(0.5)
    parameters = [each for each in model.parameters() if each.requires_grad]
    return torch.autograd.grad(loss, [x, *parameters], allow_unused=True)


def assert_same_gradients(models, x, get_tensors, uses_data):
    gradients = [
        compute_gradients(each, x.requires_grad_(), get_tensors, uses_data) for each in models
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("uses_data", "recompute"), [(False, False), (True, True)])
def test_bias_and_shift(pattern, uses_data, recompute, device, bias_folding, fused_call_counts):
    def get_tensors(model):
        tensors = model.conv.bias, model.shift, model.bn.bias, model.gn.bias
        return [each for each in tensors if each is not None]

    models = make_fused_and_unfused(Chain(pattern), device, recompute=recompute)
    assert_same_gradients(models, make_images(device), get_tensors, uses_data)
    assert fused_call_counts == {pattern: 1}


@pytest.mark.parametrize("uses_data", [False, True])
def test_parameter_that_is_a_residual(uses_data, fused_call_counts):
    def forward(self, x):
        return self.act(self.bn(x) + self.embedding)

    models = make_fused_and_unfused(make_parent(forward, embedding=nn.Parameter(make_images())))
    assert_same_gradients(models, make_images(), lambda model: [model.embedding], uses_data)
    assert fused_call_counts == {"BatchNorm -> add -> TaLU": 1}


@pytest.mark.parametrize("uses_data", [False, True])
def test_buffers_and_input_of_a_frozen_batch_norm(uses_data, fused_call_counts):
    norm = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(3)
    for buffer in norm.buffers():
        buffer.uniform_(1, 2)
    x, gradients = make_images(), []
    for model in make_fused_and_unfused(nn.Sequential(norm, TaLU())):
        input = x.clone().requires_grad_()
        tensors = [input, *model.buffers()]
        gradients.append(compute_gradients(model, input, lambda _, t=tensors: t, uses_data))
    torch.testing.assert_close(*gradients)
    assert fused_call_counts == {"scale -> shift -> TaLU": 1}
