"""`fusion_report` says what runs fused, and changes nothing."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from talu_cuda import BatchNormTaLU2d, TaLU, fuse, fusion_report

from .support import (
    NORM,
    UNFUSED,
    get_patterns,
    make_images,
    make_network,
    make_parent,
)


@pytest.mark.parametrize("inputs", [(), (torch.randn(4, 3, 5, 5),)], ids=["predicted", "recorded"])
def test_report_names_every_activation(inputs):
    model = nn.Sequential(*make_network()[:3], BatchNormTaLU2d(3), nn.Dropout(), TaLU())
    assert "call fuse" in fusion_report(model, *inputs)[0].reason
    report = fusion_report(fuse(model), *inputs)
    assert (len(report.fused), len(report.unfused)) == (2, 1)
    note = "" if inputs else " (a prediction; pass example inputs to confirm it)"
    assert str(report).splitlines() == [
        f"2 of 3 sites fused{note}",
        "2: BatchNorm -> TaLU, with 1",
        "3.act: BatchNorm -> TaLU, with 3.bn",
        "5: not fused (it follows a module of class Dropout)",
    ]
    assert get_patterns(fuse(TaLU())) == [UNFUSED]


def test_example_inputs_decide_the_branch_and_the_layout():
    def forward(self, x, *, is_normalized=True):
        return self.act(self.bn(x) if is_normalized else x)

    model, x = fuse(make_parent(forward).double()), make_images()
    assert fusion_report(model, x)[0].pattern == NORM
    assert fusion_report(model, x, is_normalized=False)[0].pattern == UNFUSED
    permuted = x.permute(0, 3, 2, 1).contiguous().permute(0, 3, 2, 1)
    assert "neither contiguous nor channels-last" in fusion_report(model, x=permuted)[0].reason


def test_reason_names_the_line_that_prevents_fusion():
    def forward(self, x):
        out = self.bn(x)
        random.random()
        return self.act(out)

    line = forward.__code__.co_firstlineno + 2
    assert f"line {line} of" in fusion_report(fuse(make_parent(forward)))[0].reason


@pytest.mark.parametrize("has_inputs", [False, True])
def test_report_leaves_the_state_and_the_generators_unchanged(has_inputs):
    def forward(self, x):
        self.count += 1
        self.history.append(random.random())
        self.table["key"] = self.memory.add_(1)
        x.add_(torch.rand(()))
        return self.act(self.bn(x))

    attributes = {"count": 0, "history": [], "table": {}, "memory": nn.Buffer(torch.zeros(1))}
    model, x = fuse(make_parent(forward, **attributes)), torch.ones(2, 3, 2, 2)
    pending_loss = model.bn.eval()(x).sum()
    model.bn.train()
    state, generators = (
        copy.deepcopy(model.state_dict()),
        (random.getstate(), torch.get_rng_state()),
    )
    assert fusion_report(model, *[x] * has_inputs)[0].pattern == NORM
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.count, model.history, model.table, x.unique().item()) == (0, [], {}, 1)
    assert random.getstate() == generators[0]
    assert torch.equal(torch.get_rng_state(), generators[1])
    pending_loss.backward()


def test_error_of_the_example_call_leaves_the_state_unchanged():
    model = fuse(nn.Sequential(nn.BatchNorm2d(3), TaLU(), nn.Linear(7, 7)))
    with pytest.raises(RuntimeError, match="shapes"):
        fusion_report(model, torch.randn(2, 3, 2, 2))
    assert model[0].num_batches_tracked == 0


@pytest.mark.parametrize("inputs", [(), (make_images(),)], ids=["predicted", "recorded"])
def test_sites_below_unknown_code_are_listed_once(inputs):
    def forward(self, x):
        return checkpoint(self.network, x, use_reentrant=False)

    model = fuse(make_parent(forward, network=make_network()).double())
    report = fusion_report(model, *inputs)
    assert len(report.fused) == 5
    assert [site.activation for site in report.unfused] == ["act", "act_"]


def test_model_must_be_a_module():
    with pytest.raises(TypeError, match=r"fusion_report: model must be an nn\.Module"):
        fusion_report({})


def test_sequential_whose_items_the_parent_calls_is_predicted_once():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    model = fuse(make_parent(forward, layers=make_network()))
    assert len(fusion_report(model).fused) == 5


def test_example_inputs_do_not_initialize_a_lazy_module():
    model = fuse(nn.Sequential(nn.LazyConv2d(3, 1), nn.BatchNorm2d(3), TaLU()))
    x = make_images(dtype=torch.float32)
    with pytest.raises(ValueError, match="Call the model once first"):
        fusion_report(model, x)
    model(x)
    assert model[0].in_channels == 3
    assert len(fusion_report(model, x).fused) == 1


def test_prediction_says_where_it_needs_real_values():
    def forward(self, x):
        return self.act(self.norms[x.shape[1]](x))

    model = fuse(make_parent(forward, norms={3: nn.BatchNorm2d(3)}))
    assert "forward needs real values (KeyError" in fusion_report(model)[0].reason
    assert fusion_report(model, make_images(dtype=torch.float32))[0].pattern == NORM


def test_prediction_claims_no_site_that_a_decorator_may_bypass():
    def bypass(forward):
        return functools.wraps(forward)(lambda self, x: forward(self, x) if x is None else x)

    @bypass
    def forward(self, x):
        return self.act(self.bn(x))

    model = fuse(make_parent(forward))
    assert not fusion_report(model).fused
    assert not fusion_report(model, make_images()).fused
