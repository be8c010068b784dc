"""One warning names every activation that convert leaves in the model."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from talu_cuda import convert

from .support import get_talus, get_warning_lines

pytestmark = pytest.mark.filterwarnings("error:convert")


class GatedBlock(nn.Module):
    def forward(self, x):
        return F.relu(x) + F.relu(-x) + F.gelu(x) * x.sigmoid()


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


def test_lists_modules_and_calls_with_counts_and_arguments():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 6)
    layers = [encoder, nn.ReLU(), nn.SiLU(), nn.SiLU(), QuickGELU(), GatedBlock(), GatedBlock()]
    assert get_warning_lines(nn.Sequential(*layers, nn.Sigmoid())) == [
        "convert replaced 1 of the model's activations. These remain:",
        "6 x relu() in TransformerEncoderLayer.activation: pass functional=True",
        "2 x SiLU: add nn.SiLU to types",
        "1 x QuickGELU: add QuickGELU to types",
        "4 x relu() in GatedBlock.forward: pass functional=True. A call may be a clamp: keep it "
        "with exclude='5.forward_relu_0'",
        "2 x gelu() in GatedBlock.forward: add nn.GELU to types and pass functional=True",
    ]


def test_following_the_advice_ends_the_warning():
    model = nn.Sequential(nn.ReLU(), nn.SiLU(), QuickGELU(), GatedBlock(), nn.Sigmoid())
    convert(model, types=(nn.ReLU, nn.SiLU, QuickGELU, nn.GELU), functional=True)
    assert len(get_talus(model)) == 6


def test_lists_gates_only_if_nothing_matched_or_types_names_them():
    assert get_warning_lines(nn.Sequential(nn.Tanh())) == [
        "convert found no ReLU to replace. These remain:",
        "1 x Tanh: add nn.Tanh to types",
    ]
    lines = get_warning_lines(nn.Sequential(nn.Sigmoid(), GatedBlock()), types=nn.Sigmoid)
    assert "1 x sigmoid() in GatedBlock.forward: pass functional=True" in lines


def rectify(x):
    return F.relu(x)


def call_rectify(x):
    return rectify(x)


class Helper(nn.Module):
    def forward(self, x):
        return call_rectify(x)


class Static(nn.Module):
    @staticmethod
    def rectify(x):
        return x.relu()

    def forward(self, x):
        return self.rectify(x)


class Loss(nn.Module):
    def compute_hinge(self, x):
        return F.relu(1 - x)


class Default(nn.Module):
    def forward(self, x, act=F.relu):
        return act(x)


class ClassAttribute(nn.Module):
    act = staticmethod(F.relu)

    def forward(self, x):
        return self.act(x)


class Stored(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, x):
        return self.act(x, True)


def make_patched_relu():
    act = nn.ReLU()
    act.forward = partial(torch.clamp, min=0, max=1)
    return act


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize(
    ("module", "description", "reason"),
    [
        (Helper(), "relu() in rectify", "not a method"),
        (Static(), "relu() in Static.rectify", "forward does not call it"),
        (Loss(), "relu() in Loss.compute_hinge", "forward does not call it"),
        (Default(), "relu() in Default.forward", "passed on"),
        (ClassAttribute(), "relu() in ClassAttribute.act", "class attribute"),
        (Stored(F.relu), "relu() in Stored.act", "more than the input"),
        (Stored([nn.ReLU()]), "relu() in Stored.act", "collection"),
        (Stored({"act": F.relu}), "relu() in Stored.act", "collection"),
        (Stored(lambda x, _: F.relu(x)), "relu() in <lambda>", "not a method"),
        (Stored(partial(rectify)), "relu() in rectify", "not a method"),
        (nn.RNN(2, 2, nonlinearity="relu"), "relu() in RNN", "built-in kernel"),
        (make_patched_relu(), "ReLU", "replaced on the instance"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_names_a_use_that_no_argument_converts(module, description, reason, functional):
    model = nn.Sequential(nn.ReLU(), module)
    _, line = get_warning_lines(model, functional=functional)
    assert line.startswith(f"1 x {description}: ") and reason in line
    assert list(get_talus(model)) == ["0"]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_names_a_scripted_activation():
    model = nn.Sequential(nn.ReLU(), torch.jit.script(nn.Sequential(nn.ReLU())))
    assert get_warning_lines(model)[1:] == [
        "1 x relu() in TorchScript: convert the model before scripting"
    ]


def test_wrapper_of_a_converted_forward_is_not_a_remaining_call():
    compiled = torch.compile(GatedBlock(), backend="eager")
    assert len(get_talus(convert(compiled, types=(nn.ReLU, nn.GELU), functional=True))) == 3


def test_similar_names_are_not_calls():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.relu, self.inner = nn.ReLU(), nn.ModuleDict({"relu": nn.ReLU()})

        def make_layer(self):
            return nn.ReLU()

        def forward(self, x, act=None):
            return x if act is F.relu else self.inner.relu(self.relu(x))

    assert list(get_talus(convert(Block(), functional=True))) == ["relu", "inner.relu"]


def test_lists_the_call_in_a_base_class_of_the_same_name():
    library = {"__name__": "library", "F": F, "nn": nn}
    exec("class Block(nn.Module):\n def forward(self, x): return F.relu(x)", library)
    original = library["Block"]

    class Block(original):
        def forward(self, x):
            return original.forward(self, x)

    Block.forward.__qualname__ = original.forward.__qualname__
    assert "1 x relu() in Block.forward" in get_warning_lines(Block(), functional=True)[1]
