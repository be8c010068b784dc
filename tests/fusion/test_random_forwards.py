"""Generated forwards give the same results, state and exceptions when fused."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from talu_cuda import fuse

from .support import import_source, make_images, make_parent, run_training_step

# {0} is the variable that the chain passes through; {1} is any variable.
PRODUCERS = [
    "{0} = self.conv({1})",
    "{0} = self.bn({0})",
    "{0} = self.bn2(self.other({1}))",
    "{0} = self.chain({1})",
    "{0} = {0} + {1}",
    "{0} = {1} + self.bn({0})",
    "{0} += {1}",
    "{0} = {0}.add_(self.chain({1}))",
    "{0} = self.conv({1}) + {1}",
    "{0} = {0} * self.scale + self.scale",
    "{0} *= self.bn.running_var.view(3, 1, 1).clone()",
]
ACTIVATIONS = [
    "{0} = self.act({0})",
    "{0} = self.act_({0})",
    "{1} = self.act_({0})",
    "{0} = self.bn2(self.act({0}))",
    "{0} = self.act({0}) * {1}",
    "{0} = F.interpolate(F.max_pool2d(self.act({0}), 2), size=5)",
]
DISTURBANCES = [
    "{1} = {0}",
    "{1} = {0}[:]",
    "{0}, {1} = {1}, {0}",
    "{1} = {1}.sin()",
    "{0} = self.identity({0})",
    "{1} = self.chain({1})",
    "{1} = self.bn({1})",
    "{1}.mul_(0.5)",
    "{1}[0] = 1.0",
    "F.relu({1}, inplace=True)",
    "self.clamp({1})",
    "items.append({0})",
    "{1} = items[-1]",
    "{1} = {1} + mean",
    "{1} = {1} * self.bn.num_batches_tracked.item()",
    "{1} = sum([self.act({0}) for _ in range(2)])",
    "self.bn.train(not self.bn.training)",
]
# Each encloses the lines that replace `...`.
BLOCKS = [
    "if {0}.sum() > 0.01:\n...",
    "if self.training:\n...\nelse:\n    {1} = {0}",
    "for index in range(2):\n...",
    "for index in range(3):\n...\n    if index:\n        break",
    "for index in range(2):\n    if index:\n        continue\n...",
    "with torch.no_grad():\n...",
    "with self.bn.register_forward_hook(lambda module, args, output: output * 2):\n...",
    "with contextlib.suppress(KeyError):\n...\n    {0} = fail(self.bn({0}))",
    "try:\n...\n    {0} = fail(self.act({0}))\nexcept KeyError:\n    {1} = {0} * 2",
    "try:\n...\nfinally:\n    {1} = {1} + 1",
    "if {1}.mean() > 0.5:\n...\n    raise KeyError",
    "if {1}.mean() > 0.2:\n...\n    return {0}, {1}",
]


def fail(value):
    raise KeyError


def generate_source(generator):
    lines = ["b, c, items = a * 2, a.cos(), [a.sin()]", "mean = self.bn.running_mean.view(3, 1, 1)"]
    for _ in range(2):
        chosen = generator.choices(PRODUCERS, k=generator.randint(1, 2))
        chosen.append(generator.choice(ACTIVATIONS))
        for line in generator.choices(DISTURBANCES, k=generator.randint(0, 2)):
            chosen.insert(generator.randint(0, len(chosen)), line)
        if generator.random() < 0.5:
            start, stop = sorted(generator.sample(range(len(chosen) + 1), 2))
            body = "\n".join(f"    {line}" for line in chosen[start:stop])
            chosen[start:stop] = generator.choice(BLOCKS).replace("...", body).splitlines()
        variable = generator.choice("abc")
        lines += [line.format(variable, generator.choice("abc")) for line in chosen]
    lines.append(f"return {variable}, {generator.choice('abc')} * self.scale")
    return "\n    ".join(["def forward(self, a):", *lines]) + "\n"


def run_step_or_fail(model, x):
    try:
        return run_training_step(model, x)
    except KeyError:
        return {"state after the exception": model.state_dict()}


@pytest.mark.parametrize("count", [80, pytest.param(400, marks=pytest.mark.slow)])
def test_random_forwards(count, tmp_path, bias_folding, fused_call_counts):
    generator, compared_count = random.Random(count), 0
    names = {"F": F, "torch": torch, "contextlib": contextlib, "fail": fail}
    for index in range(count):
        source = generate_source(generator)
        unfused = make_parent(
            import_source(tmp_path / f"forward_{index}.py", source, **names).forward,
            chain=nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)),
            clamp=nn.Hardtanh(inplace=True),
            scale=nn.Parameter(torch.randn(3, 1, 1)),
        ).double()
        for child in unfused.children():
            child.requires_grad_(generator.random() < 0.85)
        fused, x = fuse(copy.deepcopy(unfused), recompute=index % 2 == 0), make_images()
        try:
            expected = run_step_or_fail(unfused, x)
        except RuntimeError:  # It overwrites a tensor that the separate ops save.
            continue
        try:
            torch.testing.assert_close(run_step_or_fail(fused, x), expected, rtol=1e-7, atol=1e-7)
        except Exception as error:
            error.add_note(source)
            raise
        compared_count += 1
    assert compared_count > count / 2
    assert len(fused_call_counts) >= 10
