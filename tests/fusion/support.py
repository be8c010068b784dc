"""Small models, and the comparison of a fused model with an unfused copy."""

import copy
import importlib.util
import random

import pytest
import torch
from torch import nn

from talu_cuda import TaLU, fuse, fusion_report

NORM, NORM_ADD = "BatchNorm -> TaLU", "BatchNorm -> add -> TaLU"
ADD, BIAS, UNFUSED = "add -> TaLU", "bias -> TaLU", "TaLU"


class Residual(nn.Module):
    """torchvision's block in miniature: one shared activation, a late shortcut and `+=`."""

    def __init__(self, shortcut=True):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3)
        self.conv2, self.bn2 = nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3)
        self.act = TaLU(init=0.7, inplace=True)
        self.shortcut = None
        if shortcut:
            self.shortcut = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3))

    def forward(self, x):
        out = self.act(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        if self.shortcut is not None:
            x = self.shortcut(x)
        out += x
        return self.act(out)


def make_network():
    """A stem and two residual blocks: five sites."""
    stem = (nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3), TaLU(3, 0.4))
    return nn.Sequential(*stem, Residual(), Residual(shortcut=False))


def make_timm_resnet(**options):
    resnet = pytest.importorskip("timm.models.resnet")
    sizes = {"channels": (4, 8, 8, 8), "stem_width": 4, "stem_type": "deep", "num_classes": 3}
    return resnet.ResNet(resnet.BasicBlock, (2, 1, 1, 1), zero_init_last=False, **sizes, **options)


class Parts(nn.Module):
    """Children for a subclass's forward to use."""

    def __init__(self):
        super().__init__()
        self.conv, self.other = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
        self.bn, self.bn2 = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        self.act, self.act_ = TaLU(init=0.7), TaLU(init=-0.3, inplace=True)
        self.identity = nn.Identity()


def make_parent(forward, **attributes):
    model = type("Parent", (Parts,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def make_fused_and_unfused(model, device="cpu", dtype=torch.float64, recompute=False):
    """``model`` fused, and a copy of it that is not."""
    model.to(device, dtype)
    unfused = copy.deepcopy(model)
    return fuse(model, recompute=recompute), unfused


def make_images(device="cpu", dtype=torch.float64, batch=4):
    return torch.randn(batch, 3, 5, 5, device=device, dtype=dtype)


def get_patterns(model):
    return [site.pattern for site in fusion_report(model)]


def run_training_step(model, *inputs, **kwargs):
    """Everything that a training step gives or changes."""
    random.seed(1)
    torch.manual_seed(1)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    passed = [leaf.clone() for leaf in leaves]
    model.zero_grad()
    result = model(*passed, **kwargs)
    outputs = [result] if torch.is_tensor(result) else list(result)
    sum((output.sin() * (index + 1)).sum() for index, output in enumerate(outputs)).backward()
    return {
        "outputs": outputs,
        "strides": [output.stride() for output in outputs],
        "inputs after the call": passed,
        "input gradients": [leaf.grad for leaf in leaves],
        "gradients": [parameter.grad for parameter in model.parameters()],
        "state": list(model.state_dict().values()),
    }


def assert_same_step(fused, unfused, *inputs, tolerance=1e-9, **kwargs):
    for _ in range(2):
        actual, expected = (
            run_training_step(fused, *inputs, **kwargs),
            run_training_step(unfused, *inputs, **kwargs),
        )
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def import_source(path, source, **names):
    """Write ``source`` to ``path`` and run it as a module, since `fuse` reads the file."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(names)
    spec.loader.exec_module(module)
    return module
