"""convert replaces the right modules, and rejects bad input without changing anything."""

import re
import warnings

import pytest
import torch
from torch import nn

from talu_cuda import TaLU, convert, fuse, fusion_report

from .support import (
    assert_raises_without_mutation,
    get_talus,
    get_warning_lines,
    over_copy_functions,
)

pytestmark = pytest.mark.filterwarnings("error:convert")


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(2, 2), nn.ReLU(inplace=True)
        self.again = self.relu
        self.listed = nn.ModuleList([self.relu, nn.ReLU()])
        self.keyed = nn.ModuleDict({"a": nn.Sequential(nn.ReLU(), self.relu)})
        self.unregistered_list, self.unregistered_tuple = [self.relu], (1, (self.relu,))


def test_aliases_share_one_talu():
    model = Aliased()
    assert convert(model) is model
    aliases = [model.again, model.listed[0], model.keyed["a"][1]]
    aliases += [model.unregistered_list[0], model.unregistered_tuple[1][0]]
    assert all(alias is model.relu for alias in aliases)
    assert [act.inplace for act in get_talus(model).values()] == [True, False, False]
    assert not any(isinstance(module, nn.ReLU) for module in model.modules())


@pytest.mark.parametrize(("share_alpha", "talu_count"), [(True, 1), (False, 3)])
def test_share_alpha_false_gives_each_parent_a_talu(share_alpha, talu_count):
    class Conv(nn.Module):
        default_act = nn.SiLU()

        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 2, 1)
            self.act = self.alias = self.default_act
            self.steps = [self.conv, self.act]

    model = convert(nn.Sequential(Conv(), Conv(), Conv()), types=nn.SiLU, share_alpha=share_alpha)
    assert len(get_talus(model)) == talu_count
    assert all(type(block.act) is TaLU for block in model)
    assert all(block.act is block.alias is block.steps[1] for block in model)
    assert type(Conv().act) is nn.SiLU


def test_root_activation_is_returned_replaced():
    act = convert(nn.ReLU().eval(), init=0.25, trainable=False)
    assert type(act) is TaLU
    assert (act.alpha.item(), act.alpha.requires_grad, act.training) == (0.25, False, False)


def test_init_zero_keeps_the_outputs():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), torch.randn(8, 4)
    expected = model(x)
    assert torch.equal(convert(model, init=0)(x), expected)


@pytest.mark.parametrize("types", [nn.GELU, (nn.GELU,), [nn.GELU, nn.Tanh]])
def test_replaces_only_the_given_types(types):
    model = nn.Sequential(nn.GELU(), nn.ReLU())
    assert get_warning_lines(model, types=types)[1:] == ["1 x ReLU: add nn.ReLU to types"]
    assert [type(module) for module in model] == [TaLU, nn.ReLU]


@pytest.mark.parametrize("functional", [False, True])
def test_subclass_with_its_own_forward_stays_unless_named(functional):
    class Renamed(nn.ReLU):
        pass

    class Squared(nn.ReLU):
        def forward(self, x):
            return super().forward(x) ** 2

    model = nn.Sequential(Renamed(), Squared())
    assert get_warning_lines(model, functional=functional)[1:] == [
        "1 x Squared: a subclass with its own forward; add Squared to types"
    ]
    assert [type(module) for module in model] == [TaLU, Squared]
    assert type(convert(model, types=Squared)[1]) is TaLU


def test_hooks_and_their_handles_carry_over():
    model, hooked_types = nn.Sequential(nn.ReLU()), []
    handle = model[0].register_forward_hook(lambda module, *_: hooked_types.append(type(module)))
    convert(model)(torch.ones(1))
    handle.remove()
    model(torch.ones(1))
    assert hooked_types == [TaLU]


def test_child_may_refer_back_to_the_root():
    model = nn.ModuleDict({"inner": nn.ModuleDict({"act": nn.ReLU()}), "fc": nn.Linear(2, 2)})
    model.inner.root = model
    assert list(get_talus(convert(model))) == ["inner.act"]


def test_second_call_warns_and_changes_nothing():
    model = convert(Aliased())
    before = list(model.modules())
    assert get_warning_lines(model, init=3) == ["convert found no ReLU to replace"]
    assert list(model.modules()) == before


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("activation", [nn.ReLU(), "relu"], ids=["module", "function"])
def test_encoder_runs_talu_in_inference(activation):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, activation, batch_first=True)
    model = convert(nn.TransformerEncoder(layer, 2), functional=activation == "relu")
    assert list(get_talus(model)) == ["layers.0.activation", "layers.1.activation"]
    x, padding = torch.randn(2, 4, 8), torch.tensor([[False] * 4, [False, False, True, True]])
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=padding), expected)


@over_copy_functions
@pytest.mark.parametrize("activation", [nn.ReLU(), "relu"], ids=["module", "function"])
def test_decoder_keeps_talu_in_copies(copy_model, activation):
    layer = nn.TransformerDecoderLayer(8, 2, 16, 0.0, activation)
    model = convert(nn.TransformerDecoder(layer, 2), functional=activation == "relu")
    for copied in copy_model(model).layers:
        assert type(copied.activation) is TaLU
        assert copied.activation in list(copied.children())


class NormReLU(nn.BatchNorm1d):
    pass


class StarReLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))


class Stage(nn.Sequential):
    pass


@pytest.mark.parametrize(
    ("module", "key"),
    [
        (NormReLU(4), "weight"),
        (nn.BatchNorm1d(4, affine=False), "running_mean"),
        (Stage(nn.Linear(4, 4), nn.ReLU()), "0.weight"),
    ],
    ids=["parameters", "buffers", "children"],
)
def test_types_never_deletes_a_layer(module, key):
    message = rf"model\.1 \({type(module).__name__}\).*would delete '{key}'"
    model, types = nn.Sequential(nn.ReLU(), module), (nn.ReLU, type(module))
    assert_raises_without_mutation(model, ValueError, message, types=types)


def test_types_may_name_an_activation_with_parameters():
    model = convert(nn.Sequential(nn.PReLU(4), StarReLU()), types=(nn.PReLU, StarReLU))
    assert list(model.state_dict()) == ["0.alpha", "1.alpha"]


@pytest.mark.parametrize("function", [convert, fuse, fusion_report])
@pytest.mark.parametrize(
    ("model", "advice"), [(None, "NoneType"), (nn.ReLU, "Build the model"), ({}, "state dict")]
)
def test_model_must_be_a_module(function, model, advice):
    with pytest.raises(TypeError, match=f"model must be an nn.Module.*{advice}"):
        function(model)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("types", (), TypeError),
        ("types", nn.ReLU(), TypeError),
        ("types", (torch.relu,), TypeError),
        ("init", "1", ValueError),
        ("init", None, TypeError),
        ("init", float("nan"), ValueError),
        ("trainable", "no", TypeError),
        ("dtype", "float32", TypeError),
        ("dtype", torch.int32, TypeError),
        ("functional", None, TypeError),
        ("share_alpha", 0, TypeError),
        ("per_channel", 1, TypeError),
        ("include", nn.ReLU, TypeError),
        ("exclude", ["0", 1], TypeError),
    ],
)
@pytest.mark.parametrize("layer", [nn.ReLU(), nn.Identity()], ids=["match", "no match"])
def test_bad_option_changes_nothing(layer, name, value, error):
    message = f"{name} must.*{re.escape(str(value))}"
    assert_raises_without_mutation(nn.Sequential(layer), error, message, **{name: value})


def test_warning_raised_as_an_error_changes_nothing():
    with warnings.catch_warnings(action="error"):
        assert_raises_without_mutation(nn.Sequential(nn.ReLU(), nn.GELU()), UserWarning, "GELU")
