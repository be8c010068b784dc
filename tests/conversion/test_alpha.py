"""A new alpha's device, dtype and requires_grad, and its optimizer group."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

from talu_cuda import BatchNormTaLU1d, TaLU, convert, get_parameter_groups

from .support import assert_raises_without_mutation, get_talus, get_warning_lines

pytestmark = pytest.mark.filterwarnings("error:convert")


def make_frozen_linear():
    return nn.Linear(2, 2).requires_grad_(False)


def get_requires_grad(model):
    return [act.alpha.requires_grad for act in get_talus(model).values()]


def test_follows_the_nearest_layer_and_each_mode(device):
    model = nn.Sequential(
        nn.ReLU(),
        nn.Linear(2, 2, device=device, dtype=torch.float64),
        nn.Sequential(nn.ReLU().eval()),
        nn.Linear(2, 2, device="meta", dtype=torch.bfloat16),
        nn.ReLU(),
    )
    acts = get_talus(convert(model)).values()
    assert [(act.alpha.device.type, act.alpha.dtype, act.training) for act in acts] == [
        (device.type, torch.float64, True),
        (device.type, torch.float64, False),
        ("meta", torch.float32, True),
    ]


def test_follows_a_buffer_in_a_model_without_parameters():
    model = convert(nn.Sequential(nn.BatchNorm1d(2, affine=False, device="meta"), nn.ReLU()))
    assert model[1].alpha.is_meta and model[1].alpha.requires_grad


def test_follows_lazy_layers():
    model = convert(nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d(), nn.ReLU()))
    model(torch.randn(4, 3)).sum().backward()
    assert model[2].alpha.grad is not None


def test_search_for_the_nearest_layer_is_linear():
    class Counting(nn.Identity):
        call_count = 0

        def parameters(self, recurse=True):
            Counting.call_count += 1
            return super().parameters(recurse)

    convert(nn.Sequential(*(layer for _ in range(100) for layer in (Counting(), nn.ReLU()))))
    assert 100 <= Counting.call_count < 1000


@pytest.mark.parametrize(("dtype", "is_trained"), [(None, True), (torch.bfloat16, False)])
def test_alpha_trains_in_a_bfloat16_model(device, dtype, is_trained):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).to(device, torch.bfloat16)
    alpha = convert(model, dtype=dtype)[1].alpha
    output = model(torch.randn(16, 4).to(device, torch.bfloat16))
    output.square().mean().backward()
    torch.optim.Adam([alpha], lr=1e-3).step()
    assert (output.dtype, alpha.dtype) == (torch.bfloat16, dtype or torch.float32)
    assert alpha.item() == pytest.approx(0.999 if is_trained else 1.0, abs=1e-6)


def test_activation_shared_across_devices_needs_share_alpha_false():
    act = nn.ReLU()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2, device=d), act) for d in ("cpu", "meta")))
    assert_raises_without_mutation(model, ValueError, r"model\.0 .*share_alpha=False")
    convert(model, share_alpha=False)
    assert [block[1].alpha.device.type for block in model] == ["cpu", "meta"]


def test_alpha_created_in_inference_mode_trains():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    with torch.inference_mode():
        convert(model)
    model(-torch.ones(2)).sum().backward()
    assert model[1].alpha.grad is not None


@pytest.mark.parametrize(
    ("trainable", "expected"), [(None, [False, True]), (True, [True] * 2), (False, [False] * 2)]
)
def test_frozen_backbone_stays_frozen_by_default(trainable, expected):
    backbone = nn.Sequential(make_frozen_linear(), nn.ReLU())
    model = convert(nn.Sequential(backbone, nn.Linear(2, 2), nn.ReLU()), trainable=trainable)
    assert get_requires_grad(model) == expected
    assert isinstance(backbone[1].alpha, nn.Parameter) == (trainable is not False)


def test_requires_grad_follows_the_weight_not_the_batch_norm_or_the_bias():
    bias_only = make_frozen_linear()
    bias_only.bias.requires_grad_()
    model = nn.Sequential(
        *(nn.Linear(2, 2), nn.BatchNorm1d(2).requires_grad_(False), nn.ReLU()),
        *(make_frozen_linear(), nn.BatchNorm1d(2), nn.ReLU()),
        *(parametrizations.weight_norm(nn.Linear(2, 2)), nn.ReLU()),
        *(bias_only, nn.ReLU()),
        nn.Sequential(nn.ReLU(), nn.Linear(2, 2)),  # Pre-activation: its own block counts.
    )
    assert get_requires_grad(convert(model)) == [True, False, True, False, True]


class Classifier(nn.Module):
    """The order of registration is not the order of execution."""

    def __init__(self):
        super().__init__()
        self.features, self.hidden = make_frozen_linear(), nn.Linear(2, 2)
        self.first, self.second, self.both = nn.ReLU(), nn.ReLU(), nn.ReLU()

    def forward(self, x):
        return self.both(F.relu(self.second(self.hidden(self.extract(x)))))

    def extract(self, x):
        return self.both(F.relu(self.first(self.features(x))))


def test_nearest_layer_is_the_one_that_runs_before_every_use():
    acts = get_talus(convert(Classifier(), functional=True))
    assert {name: act.alpha.requires_grad for name, act in acts.items()} == {
        "first": False,
        "extract_relu_0": False,
        "second": True,
        "forward_relu_0": True,
        "both": False,
    }


def test_warns_when_no_alpha_is_trainable():
    model = nn.Sequential(make_frozen_linear(), nn.ReLU(), nn.Linear(2, 2))
    (line,) = get_warning_lines(model)
    assert "no alpha trainable" in line and "trainable=True" in line


def test_parameter_groups_exempt_only_the_alphas_from_weight_decay():
    model = nn.Sequential(
        nn.Linear(2, 2), TaLU(), BatchNormTaLU1d(2), TaLU(), TaLU(trainable=False)
    )
    model.append(model[1])
    model.alpha = nn.Parameter(torch.ones(1))  # Not a TaLU's.
    parametrize.register_parametrization(model[3], "alpha", nn.Softplus())
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.AdamW(get_parameter_groups(model, 0.1), lr=1.0).step()

    exempt = {"1.alpha", "2.act.alpha", "3.parametrizations.alpha.original"}
    expected = {name: value * (1 if name in exempt else 0.9) for name, value in before.items()}
    torch.testing.assert_close(dict(model.named_parameters()), expected)


def test_parameter_groups_of_a_model_without_talu():
    optimizer = torch.optim.SGD(get_parameter_groups(nn.Linear(2, 2), 0.1))
    assert [len(group["params"]) for group in optimizer.param_groups] == [2, 0]


@pytest.mark.parametrize(
    ("model", "weight_decay", "error", "name"),
    [
        (TaLU().parameters(), 0.1, TypeError, "model"),
        (TaLU(), "0.1", TypeError, "weight_decay"),
        (TaLU(), -0.1, ValueError, "weight_decay"),
        (TaLU(), float("nan"), ValueError, "weight_decay"),
    ],
)
def test_parameter_groups_reject_bad_arguments(model, weight_decay, error, name):
    with pytest.raises(error, match=f"get_parameter_groups: {name} must"):
        get_parameter_groups(model, weight_decay)
