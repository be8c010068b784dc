"""Which sites fuse, which do not, and that the results are the same either way."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from talu_cuda import BatchNormTaLU2d, TaLU, fuse, fusion_report
from talu_cuda._fusion import patterns

from .support import (
    ADD,
    BIAS,
    NORM,
    NORM_ADD,
    UNFUSED,
    assert_same_step,
    get_patterns,
    make_fused_and_unfused,
    make_images,
    make_network,
    make_parent,
)

CASES = []


def register_case(pattern, reason=None):
    def register(forward):
        CASES.append(pytest.param(forward, pattern, reason, id=forward.__name__))
        return forward

    return register


@register_case(NORM)
def adjacent(self, x):
    return self.act_(self.bn(x))


@register_case(NORM)
def through_an_identity(self, x):
    return self.act(self.identity(self.bn(x)))


@register_case(NORM_ADD)
def norm_on_the_left(self, x):
    return self.act(self.bn(self.conv(x)) + x)


@register_case(NORM_ADD)
def norm_on_the_right(self, x):
    return self.act(torch.add(x, self.bn(self.conv(x))))


@register_case(NORM_ADD)
def norm_on_both_sides(self, x):
    return self.act(self.bn(x).add_(self.bn2(self.other(x))))


@register_case(NORM_ADD)
def padded_shortcut(self, x):
    out = self.bn(self.conv(x))
    out += F.pad(x[:, :2], (0, 0, 0, 0, 0, 1))
    return self.act_(out)


@register_case(NORM_ADD)
def shortcut_read_afterwards(self, x):
    out = self.act(self.bn(self.conv(x)) + x)
    return torch.cat([out, x.flip(1)], dim=1)


@register_case(ADD)
def sum_with_saved_input(self, x):
    return self.act_(self.conv(x).add(x))


@register_case(UNFUSED, "more memory")
def chain_of_sums(self, x):
    out = self.conv(x)
    out += x
    out += x.cos()
    return self.act(out)


@register_case(UNFUSED, "second reader")
def norm_is_returned(self, x):
    out = self.bn(x)
    return self.act(out), out


@register_case(UNFUSED, "second reader")
def in_place_result_is_dropped(self, x):
    out = self.bn(x)
    self.act_(out)
    return out


@register_case(UNFUSED, "second reader")
def tensor_hook(self, x):
    out = self.bn(x)
    out.retain_grad()
    return self.act(out)


@register_case(UNFUSED, "may overwrite")
def norm_is_read_beside_the_sum(self, x):
    out = self.bn(x)
    return self.act(out + x) - out


@register_case(UNFUSED, "second reader")
def alias_sees_the_sum(self, x):
    out = alias = self.bn(x)
    out += x
    return self.act(out) + alias


@register_case(UNFUSED, "follows no")
def caller_sees_the_sum(self, x):
    x += 2 * x
    return self.act(x)


@register_case(UNFUSED, "follows no")
def view_sees_the_sum(self, x):
    whole = self.conv(x)
    part = whole[:2]
    part += x[:2]
    return self.act(part), whole


@register_case(UNFUSED, "follows no")
def caller_sees_the_activation(self, x):
    return self.act_(self.identity(x))


@register_case(NORM_ADD)
def term_is_overwritten_later(self, x):
    term = x.clone()
    out = self.act(self.bn(x) + term)
    term[0].mul_(2)
    return out, term


@register_case(UNFUSED, "other code")
def input_is_overwritten_in_between(self, x):
    out = self.frozen(x.detach())
    F.relu(x, inplace=True)
    return self.act(out) - x


@register_case(UNFUSED, "more memory")
def statistics_are_read_in_between(self, x):
    out = self.bn(self.conv(x))
    return self.act(out + (x - self.bn.running_var.view(3, 1, 1)))


@register_case(UNFUSED, "other code")
def mode_is_switched_in_between(self, x):
    out = self.bn(self.conv(x))
    torch.set_grad_enabled(False)
    out = self.act(out)
    torch.set_grad_enabled(True)
    return out * x


@register_case(UNFUSED, "follows no")
def scaled_sum(self, x):
    return self.act(torch.add(self.bn(x), x, alpha=2))


@register_case(UNFUSED, "keyword")
def keyword_call(self, x):
    return self.act(self.bn(input=x))


@pytest.mark.parametrize(("forward", "pattern", "reason"), CASES)
def test_site(forward, pattern, reason, device, fused_call_counts):
    fused, unfused = make_fused_and_unfused(
        make_parent(forward, frozen=nn.BatchNorm2d(3, affine=False)), device
    )
    predicted = fusion_report(fused)[0]
    site = fusion_report(fused, make_images(device))[0]
    assert site.pattern == predicted.pattern == pattern
    assert site.reason is None if reason is None else reason in site.reason
    fused_call_counts.clear()
    assert_same_step(fused, unfused, make_images(device))
    assert fused_call_counts == ({} if pattern == UNFUSED else {pattern: 2})


def test_norm_does_not_overtake_a_child_that_shares_it():
    def forward(self, x):
        return self.act(self.bn(self.conv(x)) + self.shortcut(x))

    model = make_parent(forward, shortcut=nn.Sequential(nn.BatchNorm2d(3)))
    fused, unfused = make_fused_and_unfused(model)
    assert get_patterns(fused)[0] == NORM_ADD
    for each in (fused, unfused):
        each.shortcut[0] = each.bn
    assert_same_step(fused, unfused, make_images())


def test_buffer_that_the_forward_updates_is_not_saved_for_backward():
    def forward(self, x):
        self.memory.mul_(0.5)
        return self.act(self.bn(x) + self.memory)

    fused, unfused = make_fused_and_unfused(make_parent(forward, memory=nn.Buffer(make_images())))
    x = make_images()
    for model in (fused, unfused):
        (model(x) + model(x)).sum().backward()
    torch.testing.assert_close(fused.bn.weight.grad, unfused.bn.weight.grad)


@pytest.mark.parametrize("position", [0, 1])
def test_subclass_with_its_own_forward_is_called(position, fused_call_counts):
    layers = [nn.BatchNorm2d(3), TaLU()]

    class Doubled(type(layers[position])):
        def forward(self, x):
            return 2 * super().forward(x).sin()

    layers[position].__class__ = Doubled
    fused, unfused = make_fused_and_unfused(nn.Sequential(*layers))
    assert_same_step(fused, unfused, make_images())
    assert not fused_call_counts
    assert not fusion_report(fused).fused


def sum_in_place(self, x, other):
    out = self.bn(x)
    out += other
    return self.act(out)


def sum_reversed(self, x, other):
    return self.act(other + self.bn(x))


def sum_alone(self, x, other):
    return self.act(other + x)


@pytest.mark.parametrize("forward", [sum_in_place, sum_reversed, sum_alone])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.double(),
        lambda t: t[:1, :, :1],
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t.transpose(2, 3),
    ],
    ids=["wider", "broadcast", "channels-last", "transposed"],
)
def test_unlike_terms_keep_dtype_shape_and_layout(forward, change, device):
    fused, unfused = make_fused_and_unfused(make_parent(forward), device, torch.float32)
    x, other = make_images(device, torch.float32), make_images(device, torch.float32)
    assert_same_step(fused, unfused, x, change(other), tolerance=1e-4)
    torch.testing.assert_close(fused(x, other=1.5), unfused(x, other=1.5))


def test_transposed_input_keeps_the_layout_that_batch_norm_gives(device):
    fused, unfused = make_fused_and_unfused(nn.Sequential(nn.BatchNorm1d(3), TaLU()), device)
    assert_same_step(
        fused, unfused, make_images(device)[..., 0].transpose(1, 2).contiguous().transpose(1, 2)
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [True, False])
def test_network(layout, training, device, fused_call_counts):
    fused, unfused = make_fused_and_unfused(
        make_network().train(training).to(memory_format=layout), device
    )
    assert_same_step(fused, unfused, make_images(device).contiguous(memory_format=layout))
    assert fused_call_counts == {NORM: 6, NORM_ADD: 4}


@pytest.mark.parametrize(
    ("layer", "act", "shape", "folds"),
    [
        (lambda: nn.Conv1d(4, 6, 3, 2, 1, 2, groups=2), lambda: TaLU(6), (2, 4, 9), True),
        (lambda: nn.Conv2d(3, 3, 3, padding="same"), TaLU, (1, 3, 3, 3), True),
        (lambda: nn.Conv3d(2, 3, 1), lambda: TaLU(inplace=True), (2, 2, 2, 2, 2), True),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2, dilation=2), TaLU, (2, 4, 3, 3), True),
        (lambda: nn.Conv2d(3, 3, 1), lambda: TaLU(3, dim=-1), (3, 3, 3, 3), False),
        (lambda: nn.Linear(3, 3), lambda: TaLU(3), (3, 3, 3), False),
        (lambda: nn.Conv2d(3, 3, 1), lambda: TaLU(3), (3, 3, 3), False),
        (lambda: nn.Conv2d(3, 6, 3, groups=3), TaLU, (2, 3, 4, 4), False),
        (lambda: nn.Conv2d(3, 3, 1, bias=False), TaLU, (2, 3, 3, 3), False),
        (lambda: nn.Conv2d(3, 3, 3, 1, 1, padding_mode="reflect"), TaLU, (2, 3, 3, 3), False),
    ],
)
def test_bias(layer, act, shape, folds, device, bias_folding, fused_call_counts):
    model = nn.Sequential(layer(), act())
    nn.init.normal_(model[1].alpha)
    fused, unfused = make_fused_and_unfused(model, device)
    assert_same_step(fused, unfused, torch.randn(shape, device=device, dtype=torch.float64))
    assert fused_call_counts == ({BIAS: 2} if folds else {})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_folded_bias_under_autocast_is_as_accurate(dtype, device, bias_folding, fused_call_counts):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), TaLU(), nn.Linear(5, 8), TaLU())
    fused, unfused = make_fused_and_unfused(model, device, torch.float32)
    x = make_images(device, torch.float32)
    exact = unfused(x)
    with torch.autocast(device.type, dtype):
        actual, expected = fused(x), unfused(x)
    assert (actual.dtype, fused_call_counts) == (expected.dtype, {BIAS: 1})
    assert (actual - exact).norm() <= 1.5 * (expected - exact).norm()


def residual_is_an_argument(self, x):
    return self.act(self.bn(self.conv(x.flip(0))) + x)


def residual_is_a_view(self, x):
    return self.act(self.bn(self.conv(2 * x)) + self.identity(x[:]))


def term_is_an_argument(self, x):
    return self.act(x + self.conv(2 * x))


def both_terms_are_arguments(self, x):
    return self.act(x + x.detach())


def layer_saves_a_padded_copy(self, x):
    return self.act(self.bn(self.circular(x)) + x)


def layer_is_frozen(self, x):
    return self.act(self.linear(x) + x)


def norm_is_frozen(self, x):
    return self.act(self.frozen(x.detach()))


@pytest.mark.parametrize(
    ("forward", "pattern"),
    [
        (residual_is_an_argument, NORM_ADD),
        (residual_is_a_view, NORM_ADD),
        (term_is_an_argument, None),
        (both_terms_are_arguments, None),
        (layer_saves_a_padded_copy, NORM_ADD),
        (layer_is_frozen, None),
        (norm_is_frozen, None),
    ],
)
@pytest.mark.parametrize("unseen", [False, True], ids=["in place", "through data"])
def test_caller_may_overwrite_the_input(forward, pattern, unseen, device, fused_call_counts):
    def outer(self, x):
        out = self.block(x)
        target = x.data if unseen else x
        target += out
        return x * out

    block = make_parent(
        forward,
        circular=nn.Conv2d(3, 3, 3, padding=1, padding_mode="circular"),
        linear=nn.Linear(5, 5).requires_grad_(False),
        frozen=nn.BatchNorm2d(3, affine=False),
    )
    assert_same_step(
        *make_fused_and_unfused(make_parent(outer, block=block), device), make_images(device)
    )
    assert fused_call_counts == ({pattern: 2} if pattern else {})


def test_caller_may_overwrite_a_term_that_is_returned():
    def inner(self, x):
        term = self.other(x)
        return self.act(self.bn(self.conv(x)) + term), term

    def outer(self, x):
        out, term = self.block(x)
        return term.mul_(2) + out

    assert_same_step(
        *make_fused_and_unfused(make_parent(outer, block=make_parent(inner))), make_images()
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_residual_that_a_layer_saves_anyway_is_not_copied(frozen, device):
    model = fuse(make_network().to(device).requires_grad_(not frozen))
    x = make_images(device, torch.float32).requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    top_level = [event.name for event in profile.events() if event.cpu_parent is None]
    assert "aten::conv2d" in top_level
    assert "aten::clone" not in top_level


def test_alphas_along_another_dim_are_reported_as_unfused():
    block = BatchNormTaLU2d(3)
    block.act = TaLU(2, dim=0)
    model = fuse(nn.Sequential(nn.BatchNorm2d(3), TaLU(2, dim=0), block))
    assert ["another dim" in site.reason for site in fusion_report(model).unfused] == [True, True]


def norm_alone(self, x, other):
    return self.act(self.bn(x))


def norm_plus_other(self, x, other):
    return self.act(self.bn(x) + other)


def other_plus_norm(self, x, other):
    return self.act(other + self.bn(x))


NORMS_BY_RANK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


@pytest.mark.parametrize("forward", [norm_alone, norm_plus_other])
@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 5), (2, 3, 4, 5), (2, 3, 2, 4, 5)])
def test_transposed_input_is_fused_on_the_cpu(shape, forward, fused_call_counts):
    fused, unfused = make_fused_and_unfused(make_parent(forward, bn=NORMS_BY_RANK[len(shape)](3)))
    x = torch.randn(shape, dtype=torch.float64).mT.contiguous().mT
    assert_same_step(fused, unfused, x, x)
    assert fused_call_counts == {NORM if forward is norm_alone else NORM_ADD: 2}


@pytest.mark.parametrize("forward", [norm_alone, norm_plus_other, other_plus_norm])
@pytest.mark.parametrize("shape", [(4, 3, 5), (2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 4, 1)])
def test_every_order_of_dims_keeps_the_layout(shape, forward, device):
    fused, unfused = make_fused_and_unfused(
        make_parent(forward, bn=NORMS_BY_RANK[len(shape)](shape[1])), device
    )
    for order, step in itertools.product(itertools.permutations(range(len(shape))), (1, 2)):
        whole = torch.empty_permuted((*shape[:-1], step * shape[-1]), order, device=device)
        x = whole.double().normal_()[..., ::step]
        actual, expected = fused(x, x), unfused(x, x)
        torch.testing.assert_close(actual, expected)
        # The stride of a dimension of size 1 means nothing.
        assert actual.squeeze().stride() == expected.squeeze().stride(), (order, step)


def test_bias_is_folded_only_on_the_listed_devices(device, monkeypatch, fused_call_counts):
    monkeypatch.setattr(patterns, "BIAS_FOLDING_DEVICE_TYPES", {"cuda"})
    model = fuse(nn.Sequential(nn.Conv2d(3, 3, 1), TaLU())).to(device)
    model(make_images(device, torch.float32))
    expected = (1, [BIAS]) if device.type == "cuda" else (0, [UNFUSED])
    assert (fused_call_counts[BIAS], get_patterns(model)) == expected


def test_in_place_activation_overwrites_only_what_other_code_can_read():
    model = fuse(nn.Sequential(TaLU(inplace=True), nn.LayerNorm(5), TaLU(inplace=True)))
    x = make_images(dtype=torch.float32)
    expected = torch.where(x > 0, x, x.tanh())
    assert model(x)._version == 0
    torch.testing.assert_close(x, expected)
    with torch.no_grad():
        assert model(x)._version > 0
