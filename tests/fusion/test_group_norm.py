"""GroupNorm and InstanceNorm are fused as modules and as functions, with the built-in results."""

import itertools
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from talu_cuda import TaLU, fuse, fusion_report
from talu_cuda._fusion import patterns

from .support import assert_same_step, make_fused_and_unfused, make_images, make_parent

GROUP, INSTANCE = "GroupNorm -> TaLU", "InstanceNorm -> TaLU"
INSTANCE_NORMS = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}


def call_group_norm(self, x):
    return self.act(self.group(x))


def call_instance_norm(self, x):
    return self.act_(self.instance(x))


def call_group_norm_function(self, x):
    return self.act(F.group_norm(x, 2, self.group.weight, bias=self.group.bias, eps=0.1))


def call_instance_norm_function(self, x):
    return self.act(F.instance_norm(x, weight=self.group.weight, eps=0.1))


def add_to_group_norm(self, x):
    return self.act(x + self.group(x))


def add_to_instance_norm(self, x):
    return self.act(self.instance(x) + x)


FORWARDS = {
    call_group_norm: GROUP,
    call_instance_norm: INSTANCE,
    call_group_norm_function: GROUP,
    call_instance_norm_function: INSTANCE,
    add_to_group_norm: "GroupNorm -> add -> TaLU",
    add_to_instance_norm: "InstanceNorm -> add -> TaLU",
}


def make_model(forward, rank):
    model = make_parent(forward, group=nn.GroupNorm(2, 4), instance=INSTANCE_NORMS[rank](4))
    for parameter in model.group.parameters():
        nn.init.normal_(parameter)
    return model


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("shape", [(2, 4, 5), (1, 4, 3, 5), (2, 4, 2, 3, 5)])
def test_site_is_fused(forward, shape, device, fused_call_counts):
    fused, unfused = make_fused_and_unfused(make_model(forward, len(shape)), device)
    x = torch.randn(shape, device=device, dtype=torch.float64)
    for training in (True, False):
        assert_same_step(fused.train(training), unfused.train(training), x)
    assert fused_call_counts == {FORWARDS[forward]: 4}
    assert fusion_report(fused, x.requires_grad_())[0] == fusion_report(fused)[0]


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("shape", [(2, 4, 5), (2, 4, 3, 5), (1, 4, 3, 5), (2, 4, 1, 5)])
def test_every_order_of_dims_keeps_the_layout(forward, shape, device):
    fused, unfused = make_fused_and_unfused(make_model(forward, len(shape)), device)
    for order in itertools.permutations(range(len(shape))):
        x = torch.empty_permuted(shape, order, device=device, dtype=torch.float64).normal_()
        actual, expected = fused(x), unfused(x)
        torch.testing.assert_close(actual, expected)
        assert actual.squeeze().stride() == expected.squeeze().stride(), order


@pytest.mark.parametrize("weight_layout", [torch.contiguous_format, torch.channels_last])
def test_input_is_not_copied_to_a_layout_that_the_next_layer_undoes(weight_layout, device):
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.InstanceNorm2d(4), TaLU(), nn.Conv2d(4, 4, 3)
    model = nn.Sequential(*layers).to(memory_format=weight_layout)
    fused, unfused = make_fused_and_unfused(model, device, torch.float32)
    x = torch.randn(2, 3, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    assert_same_step(fused, unfused, x, tolerance=1e-3)
    producer = fused(x).grad_fn.next_functions[0][0].next_functions[0][0]
    is_copied = not producer.name().startswith("ConvolutionBackward")
    assert is_copied == (weight_layout == torch.contiguous_format)


def test_caller_may_overwrite_an_input_of_which_the_built_in_op_saves_a_copy():
    def forward(self, x):
        x += self.layers(x)
        return x

    layers = nn.Sequential(nn.InstanceNorm2d(3), TaLU(), nn.Conv2d(3, 3, 3, padding=1))
    model = make_parent(forward, layers=layers).to(memory_format=torch.channels_last)
    x = make_images().contiguous(memory_format=torch.channels_last)
    assert_same_step(*make_fused_and_unfused(model), x)


@pytest.mark.parametrize("has_head", [False, True])
def test_autocast_to_float32_gives_the_same_dtype(has_head, device, monkeypatch, fused_call_counts):
    layers = [nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4), TaLU(), nn.Conv2d(4, 4, 1)][: 3 + has_head]
    fused, unfused = make_fused_and_unfused(nn.Sequential(*layers), device, torch.float32)
    # CUDA's rule, on every device.
    monkeypatch.setattr(patterns, "FLOAT32_GROUP_NORM_DEVICE_TYPES", {device.type})
    unfused[1].register_forward_pre_hook(lambda module, args: args[0].float())
    x = make_images(device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = fused(x), unfused(x)
    torch.testing.assert_close(actual, expected)
    assert fused_call_counts == {GROUP: 1}
    # A convolution would cast the result back, so the op runs in the input's dtype.
    activation = actual.grad_fn.next_functions[0][0] if has_head else actual.grad_fn
    assert "Talu" in activation.name()


@pytest.mark.parametrize(
    ("make_norm", "shape", "reason"),
    [
        (partial(nn.InstanceNorm1d, 4, track_running_stats=True), (2, 4, 5), "running statistics"),
        (partial(nn.InstanceNorm1d, 4), (4, 4), "no batch"),
        (partial(nn.InstanceNorm1d, 2), (2, 4, 5), "no batch"),
    ],
)
@pytest.mark.filterwarnings("ignore:input's size at dim")
def test_other_instance_norm_runs_separately(make_norm, shape, reason, fused_call_counts):
    fused, unfused = make_fused_and_unfused(nn.Sequential(make_norm(), TaLU()))
    x = torch.randn(shape, dtype=torch.float64)
    assert_same_step(fused, unfused, x)
    assert not fused_call_counts
    assert reason in fusion_report(fused, x)[0].reason


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 4, 1), (4,)])
@pytest.mark.filterwarnings("ignore:input's size at dim")
def test_bad_shape_gives_the_built_in_outcome(forward, shape):
    fused, unfused = make_fused_and_unfused(make_model(forward, 3))
    x = torch.randn(shape, dtype=torch.float64)
    try:
        expected = unfused(x)
    except (RuntimeError, ValueError) as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            fused(x)
    else:
        torch.testing.assert_close(fused(x), expected)


def test_negative_eps_is_left_to_the_built_in_op():
    model = nn.Sequential(nn.GroupNorm(1, 3, eps=-0.01), TaLU())
    assert_same_step(*make_fused_and_unfused(model), make_images())


def test_output_of_an_attention_block_is_fused_at_batch_size_1(fused_call_counts):
    def forward(self, x):
        return self.act(self.group(x.transpose(1, 2).reshape(1, 4, 3, 3)))

    x = torch.randn(1, 9, 4, dtype=torch.float64)
    assert_same_step(*make_fused_and_unfused(make_model(forward, 4)), x)
    assert fused_call_counts == {GROUP: 2}


@pytest.mark.slow
@pytest.mark.parametrize("forward", FORWARDS)
def test_site_compiles_fused(forward, native):
    graphs = []
    torch.compiler.reset()
    fused, unfused = make_fused_and_unfused(make_model(forward, 3))
    compiled = torch.compile(
        fuse(fused), backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True
    )
    assert_same_step(compiled, unfused, torch.randn(2, 4, 5, dtype=torch.float64))
    assert "norm_talu" in graphs[0].code


class GatedInstanceNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.norm = TaLU(), nn.InstanceNorm2d(4)

    def forward(self, x):
        return self.act(x) * self.norm(x)


def test_gate_gradient_is_right_after_instance_norm_of_one_sample():
    x, grad_output = torch.randn(2, 1, 4, 5, 5).double()

    def compute_gradient(function):
        input = x.contiguous(memory_format=torch.channels_last).requires_grad_()
        return torch.autograd.grad(function(input), input, grad_output)[0]

    def apply_formula(x):
        variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
        return torch.where(x > 0, x, x.tanh()) * (x - mean) / (variance + 1e-5).sqrt()

    expected, model = compute_gradient(apply_formula), GatedInstanceNorm().double()
    torch.testing.assert_close(compute_gradient(model), expected, msg="unfused")
    torch.testing.assert_close(compute_gradient(fuse(model)), expected, msg="fused")


def test_instance_norm_of_one_pooled_pixel_raises():
    model = fuse(nn.Sequential(TaLU(), nn.MaxPool2d(2), nn.InstanceNorm2d(4), TaLU()))
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        model(torch.randn(2, 4, 2, 2))
