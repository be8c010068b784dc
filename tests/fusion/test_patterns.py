"""Each pattern gives the separate layers' results, and runs only where it can."""

from functools import partial
from operator import attrgetter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from talu_cuda import BatchNormTaLU2d, TaLU, fusion_report
from talu_cuda._fusion.patterns import PATTERNS

from .support import assert_same_step, make_fused_and_unfused, make_images, make_parent

LAYOUTS = [torch.contiguous_format, torch.channels_last]


class Chain(nn.Module):
    """A convolution, and then the steps of a pattern."""

    def __init__(self, pattern):
        super().__init__()
        self.steps = pattern.split(" -> ")
        self.conv = nn.Conv2d(3, 3, 1, bias="bias" in self.steps)
        self.bn, self.act, self.pool = nn.BatchNorm2d(3), TaLU(3), nn.MaxPool2d(2)
        self.gn, self.inorm = nn.GroupNorm(1, 3), nn.InstanceNorm2d(3, affine=True)
        self.scale, self.shift = (nn.Parameter(torch.empty(3, 1, 1)) for _ in range(2))
        self.head = nn.Conv2d(3, 3, 1, bias=False)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        out = self.conv(x)
        for step in self.steps:
            if step == "BatchNorm":
                out = self.bn(out)
            elif step == "GroupNorm":
                out = self.gn(out)
            elif step == "InstanceNorm":
                out = self.inorm(out)
            elif step == "TaLU":
                out = self.act(out)
            elif step == "max-pool":
                out = self.pool(out)
            elif step == "scale":
                out = out * self.scale
            elif step == "shift":
                out = self.shift + out
            elif step == "add":
                out += x
            elif step == "multiply":
                out = x * out
        return self.head(out)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recompute", [False, True])
def test_pattern(pattern, layout, recompute, device, bias_folding, fused_call_counts):
    model = Chain(pattern).to(memory_format=layout)
    fused, unfused = make_fused_and_unfused(model, device, recompute=recompute)
    x = make_images(device).contiguous(memory_format=layout)
    x = torch.empty_like(unfused.conv(x)).copy_(x)  # cuDNN's float64 output may be contiguous.
    for training in (True, False):
        assert_same_step(fused.train(training), unfused.train(training), x)
    assert fused_call_counts == {pattern: 4}
    assert [site.pattern for site in fusion_report(fused)] == [pattern]
    assert fusion_report(fused, x) == fusion_report(fused)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_pattern_keeps_the_dtype_under_autocast(pattern, device, bias_folding):
    fused, unfused = make_fused_and_unfused(Chain(pattern), device, torch.float32)
    x = make_images(device, torch.float32, batch=16)
    fused.head = unfused.head = nn.Identity()
    exact = unfused(x)
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = fused(x), unfused(x)
    assert actual.dtype == expected.dtype
    assert (actual - exact).norm() <= 1.5 * (expected - exact).norm()


@pytest.mark.parametrize(
    ("arguments", "is_fused"),
    [
        ({"kernel_size": 2}, True),
        ({"kernel_size": (2, 2), "stride": [2, 2], "padding": (0, 0)}, True),
        ({"kernel_size": 2, "stride": 1}, False),
        ({"kernel_size": (2, 1)}, False),
        ({"kernel_size": 3, "stride": 2}, False),
        ({"kernel_size": 2, "padding": 1}, False),
        ({"kernel_size": 2, "dilation": 2}, False),
        ({"kernel_size": 2, "ceil_mode": True}, False),
        ({"kernel_size": 2, "return_indices": True}, False),
    ],
)
@pytest.mark.parametrize("is_module", [True, False])
def test_only_2x2_pooling_is_fused(arguments, is_fused, is_module, fused_call_counts):
    def forward(self, x):
        out = self.act(self.conv(x))
        return self.pool(out) if is_module else F.max_pool2d(out, **arguments)

    model = make_parent(forward, pool=nn.MaxPool2d(**arguments))
    assert_same_step(*make_fused_and_unfused(model), make_images())
    assert fused_call_counts == ({"TaLU -> max-pool": 2} if is_fused else {})


@pytest.mark.parametrize("op", ["convolution.default", "native_batch_norm.default", "mul.Tensor"])
def test_incomplete_chain_does_not_overwrite_what_a_checkpoint_caches(op, bias_folding):
    def run_layers(self, x):
        out = self.other(self.bn(self.conv(x)) + x)
        return self.conv(out * self.scale + self.scale)

    context_fn = partial(create_selective_checkpoint_contexts, [attrgetter(op)(torch.ops.aten)])

    def forward(self, x):
        return checkpoint(self.layers, x, use_reentrant=False, context_fn=context_fn)

    layers = make_parent(run_layers, scale=nn.Parameter(torch.randn(3, 1, 1)))
    assert_same_step(*make_fused_and_unfused(make_parent(forward, layers=layers)), make_images())


def test_pooling_of_unbatched_input_runs_separately(fused_call_counts):
    model = nn.Sequential(TaLU(), nn.MaxPool2d(2))
    assert_same_step(*make_fused_and_unfused(model), make_images()[0])
    assert not fused_call_counts


def test_packed_projection_is_gated(device, fused_call_counts):
    def forward(self, x):
        gate, up = self.linear(x).chunk(2, dim=-1)
        return up * self.act(gate)

    model = make_parent(forward, linear=nn.Linear(5, 8))
    assert_same_step(*make_fused_and_unfused(model, device), make_images(device))
    assert fused_call_counts == {"TaLU -> multiply": 2}


@pytest.mark.parametrize("shape", [(5,), (3, 1, 5), (4, 3, 1, 1), (1,), ()])
def test_operand_on_other_dims_is_not_a_scale(shape, fused_call_counts):
    def forward(self, x, factor):
        return self.act(self.conv(x) * factor + factor)

    factor = torch.randn(shape, dtype=torch.float64)
    assert_same_step(*make_fused_and_unfused(make_parent(forward)), make_images(), factor)
    assert not fused_call_counts


def test_shift_may_be_overwritten_before_backward(fused_call_counts):
    def forward(self, x):
        out = self.act(self.conv(x) + self.shift)
        self.shift.add_(1)
        return out

    model = make_parent(forward, shift=nn.Buffer(torch.randn(3, 1, 1)))
    assert_same_step(*make_fused_and_unfused(model), make_images())
    assert fused_call_counts == {"shift -> TaLU": 2}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(4, 4), (3, 4, 4)), (nn.Conv1d(4, 4, 1), (4, 4))],
    ids=["another axis", "unbatched convolution"],
)
def test_bias_off_the_channel_dim_keeps_its_gradient(layer, shape, bias_folding):
    fused, unfused = make_fused_and_unfused(nn.Sequential(layer, nn.BatchNorm1d(4), TaLU()))
    assert_same_step(fused, unfused, torch.randn(shape, dtype=torch.float64))
    assert fused[0].bias.grad.abs().max() > 0.01


def test_batch_norm_subclass_without_its_own_forward_is_fused(fused_call_counts):
    class Subclass(nn.BatchNorm2d):
        pass

    assert_same_step(*make_fused_and_unfused(nn.Sequential(Subclass(3), TaLU())), make_images())
    assert fused_call_counts == {"BatchNorm -> TaLU": 2}


def test_block_joins_a_longer_chain(bias_folding, fused_call_counts):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), BatchNormTaLU2d(3), nn.MaxPool2d(2))
    fused, unfused = make_fused_and_unfused(model)
    assert_same_step(fused, unfused, make_images())
    assert fused_call_counts == {"bias -> BatchNorm -> TaLU -> max-pool": 2}
    with fused[1].act.register_forward_hook(lambda module, args, output: output * 0):
        assert not fused(make_images()).any()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_pattern_runs_as_one_native_op(pattern, device, native, bias_folding):
    model = make_fused_and_unfused(Chain(pattern), device)[0]
    op = get_producers(model(make_images(device)).grad_fn)[0]
    assert get_producers(op)[0].name().startswith("ConvolutionBackward")


def get_producers(node):
    return [producer for producer, _ in node.next_functions if producer is not None]
