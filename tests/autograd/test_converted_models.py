"""With ``init=0``, a converted model has the gradients of the original ReLU model."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from talu_cuda import TaLU, convert, fuse, fusion_report

from .networks import BUILDERS

QUICK_FAMILIES = ("instance_norm_unet", "yolo", "torchvision_resnet")
OTHER_ACTIVATIONS = (nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.Hardswish)


def build_relu_model(family):
    model = BUILDERS[family]()
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, OTHER_ACTIVATIONS):
                setattr(parent, name, nn.ReLU(child.inplace))
            elif isinstance(child, nn.Dropout):
                child.inplace = False  # Unlike Hardswish, ReLU saves its output.
    # A zero weight hides its branch's gradients. A zero bias puts a constant channel at x = 0.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.detach().uniform_(0.2, 0.8)
    return model


def compute_gradients(model, images):
    torch.manual_seed(1)  # For dropout.
    model.zero_grad()
    images = images.clone().requires_grad_()
    outputs = [each for each in tree_leaves(model(images)) if torch.is_tensor(each)]
    sum((output + 1).sin().mean() for output in outputs).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"images": images.grad, **gradients}


@pytest.mark.parametrize(
    "family",
    [
        family if family in QUICK_FAMILIES else pytest.param(family, marks=pytest.mark.slow)
        for family in BUILDERS
    ],
)
def test_converted_model_has_the_original_gradients(device, family):
    original = build_relu_model(family).to(device, torch.float64).train()
    images = torch.randn(4, 3, 32, 32, device=device, dtype=torch.float64)
    with warnings.catch_warnings(action="ignore"):  # About the gates, which stay as they are.
        model = convert(copy.deepcopy(original), init=0, functional=True, dtype=torch.float64)
    called_activations = set()
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: called_activations.add(name))
        for name, module in model.named_modules()
        if isinstance(module, TaLU)
    ]
    expected, unfused = compute_gradients(original, images), compute_gradients(model, images)
    for hook in hooks:
        hook.remove()
    fused = compute_gradients(fuse(model), images)

    assert called_activations
    scale = max(gradient.abs().max().item() for gradient in expected.values())
    for actual in (unfused, fused):
        assert actual.keys() - expected.keys() == {f"{name}.alpha" for name in called_activations}
        actual = {name: actual[name] for name in expected}
        torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-10 * scale)
    assert fusion_report(model, images).fused
