"""Class names in types, and the patterns of include and exclude."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from talu_cuda import TaLU, convert

from .support import (
    assert_raises_without_mutation,
    compute_talu,
    get_talus,
    get_warning_lines,
    over_copy_functions,
)

pytestmark = pytest.mark.filterwarnings("error:convert")


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.stored = F.relu

    def forward(self, x):
        return torch.stack([F.relu(x), F.relu(x * 2), self.stored(x)])


def build_detector():
    body = nn.Sequential(nn.ReLU(), nn.Sequential(nn.ReLU()))
    return nn.ModuleDict({"body": body, "boxes": Head(), "scores": Head()})


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": "body.*"}, ["body.0", "body.1.0"]),
        ({"include": ["body.0", "*.stored"]}, ["body.0", "boxes.stored", "scores.stored"]),
        ({"include": "b*", "exclude": ("*_0", "*.0")}, ["boxes.forward_relu_1", "boxes.stored"]),
        ({"exclude": {"boxes.*", "s*", "body.?"}}, ["body.1.0"]),
    ],
)
def test_patterns_select_modules_and_calls_without_a_warning(options, names):
    model = convert(build_detector(), functional=True, **options)
    assert list(get_talus(model)) == names
    assert type(model.scores) is Head


def test_exclude_silences_activations_that_would_remain():
    model = nn.Sequential(nn.ReLU(), nn.GELU(), Head(), nn.SiLU())
    assert get_warning_lines(model, exclude=["1", "2.*"])[1:] == ["1 x SiLU: add nn.SiLU to types"]


@over_copy_functions
def test_excluded_call_keeps_its_name_for_a_later_conversion(copy_model):
    model, x = build_detector(), torch.randn(8)
    model = copy_model(convert(model, init=0.5, functional=True, exclude="boxes.forward_relu_0"))
    assert_close(model.boxes(x)[:2], torch.stack([x.relu(), compute_talu(x * 2, 0.5)]))
    assert_close(model.scores(x)[0], compute_talu(x, 0.5))
    model = copy_model(convert(model, init=2, functional=True))
    assert_close(model.boxes(x)[:2], torch.stack([compute_talu(x, 2), compute_talu(x * 2, 0.5)]))
    assert model.boxes.forward_relu_0.alpha.item() == 2


def test_exclude_keeps_a_shared_activation_in_one_parent():
    act = nn.ReLU()
    model = nn.Sequential(*(nn.Sequential(act) for _ in range(3)))
    model[2].steps = [act]
    convert(model, exclude="2.*")
    assert type(model[0][0]) is TaLU and model[0][0] is model[1][0]
    assert model[2][0] is model[2].steps[0] is act


@pytest.mark.parametrize("patterns", [{"exclude": "2"}, {"include": "0"}])
def test_patterns_select_among_the_names_of_an_activation_in_one_parent(patterns):
    act = nn.ReLU()
    model = convert(nn.Sequential(act, nn.Identity(), act), **patterns)
    assert type(model[0]) is TaLU and model[2] is act


def test_shared_parent_is_selected_by_any_of_its_names():
    block = nn.Sequential(nn.ReLU())
    assert list(get_talus(convert(nn.Sequential(block, block), include="1.*"))) == ["0.0"]


def test_exclude_avoids_the_error_of_an_unconvertible_call():
    class Starred(nn.Sequential):
        def forward(self, *args):
            return F.relu(F.relu(*args))

    model = convert(nn.Sequential(nn.ReLU(), Starred()), functional=True, exclude="1.*")
    assert list(get_talus(model)) == ["0"]


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


@pytest.mark.parametrize("relu", ["ReLU", "nn.ReLU", "torch.nn.ReLU", nn.ReLU])
def test_types_takes_the_names_that_the_warning_prints(relu):
    model = nn.Sequential(QuickGELU(), Head(), nn.SiLU())
    convert(model, types=["QuickGELU", relu, "nn.SiLU"], functional=True)
    assert len(get_talus(model)) == 5


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("types", "Relu", "'Relu' in types .*Candidates: 'GELU', 'ReLU'$"),
        ("types", ["ReLU", "SiLU"], "'SiLU' in types"),
        ("include", ["0", "head.*"], r"'head\.\*' in include .*Candidates: '0'$"),
        ("include", "1", "'1' in include"),
        ("exclude", "2", "'2' in exclude .*Candidates: '0', '1'$"),
    ],
)
def test_name_or_pattern_that_matches_nothing_raises(name, value, message):
    model = nn.Sequential(nn.ReLU(), nn.GELU(), nn.Linear(2, 2))
    assert_raises_without_mutation(model, ValueError, message, **{name: value})
