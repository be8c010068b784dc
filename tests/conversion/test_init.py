"""init="match" is the least-squares alpha, and init=0 warns where it changes the outputs."""

from functools import partial

import mpmath
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from talu_cuda import convert

from .support import assert_raises_without_mutation, get_talus, get_warning_lines

pytestmark = pytest.mark.filterwarnings("error:convert")

SLOPE = 0.4


def integrate_alpha(function):
    def integrate(factor):
        return mpmath.quad(lambda x: mpmath.npdf(x) * mpmath.tanh(x) * factor(x), [-10, -3, 0])

    return float(integrate(function) / integrate(mpmath.tanh))


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (nn.SiLU(inplace=True), lambda x: x / (1 + mpmath.exp(-x))),
        (nn.GELU(), lambda x: x * mpmath.ncdf(x)),
        (nn.ELU(2.0), lambda x: 2 * mpmath.expm1(x)),
        (nn.RReLU(0.1, 0.3), lambda x: 0.2 * x),
        (nn.PReLU(3).double(), lambda x: 0.25 * x),
        (nn.Tanh(), mpmath.tanh),
    ],
    ids=lambda value: type(value).__name__,
)
def test_match_is_the_least_squares_alpha(module, function):
    hooked, generator_state = [], torch.get_rng_state()
    module.register_forward_hook(lambda *args: hooked.append(args))
    act = convert(module, types=type(module), init="match")
    assert act.alpha.item() == pytest.approx(integrate_alpha(function), rel=1e-5)
    assert module.training and not hooked and torch.equal(torch.get_rng_state(), generator_state)


def test_match_is_exactly_zero_for_rectifiers():
    model = convert(nn.Sequential(nn.ReLU(), nn.ReLU6()), types=(nn.ReLU, nn.ReLU6), init="match")
    assert [act.alpha.item() for act in model] == [0, 0]


class Slopes(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope, self.stored = 0.2, partial(F.leaky_relu, negative_slope=0.6)

    def forward(self, x, inplace=False):
        x = F.leaky_relu(F.leaky_relu(x, 0.1, inplace), negative_slope=self.slope)
        x = F.leaky_relu(F.leaky_relu_(x, 0.3), SLOPE)
        return self.stored(nn.LeakyReLU(1 / 2)(x))


def test_match_uses_the_arguments_of_each_call():
    model = convert(Slopes(), types=nn.LeakyReLU, functional=True, init="match")
    alphas, unit = (
        [act.alpha.item() for act in get_talus(model).values()],
        integrate_alpha(lambda x: x),
    )
    assert alphas == pytest.approx([unit * tenths / 10 for tenths in range(1, 7)], rel=1e-5)


def test_match_fits_each_channel_of_a_prelu():
    prelu = nn.PReLU(2)
    prelu.weight.data = torch.tensor([0.0, 0.5])
    act = convert(prelu, types=nn.PReLU, init="match", per_channel=True)
    assert act.alpha.tolist() == pytest.approx([0, integrate_alpha(lambda x: x / 2)], rel=1e-5)


def test_match_survives_the_meta_device():
    with torch.device("meta"):
        act = convert(nn.Sequential(nn.Linear(2, 2), nn.SiLU()), types=nn.SiLU, init="match")[1]
    act.to_empty(device="cpu").reset_parameters()
    assert act.alpha.item() == pytest.approx(0.33, abs=0.005)


def test_match_raises_for_what_it_cannot_evaluate():
    class Dynamic(nn.Module):
        def forward(self, x, slope):
            return F.leaky_relu(x, slope)

    options = {"types": (nn.LeakyReLU, nn.GLU), "functional": True, "init": "match"}
    message = "init='match' .*'forward_leaky_relu_0': slope is known only at run time"
    assert_raises_without_mutation(Dynamic(), ValueError, message, **options)
    assert_raises_without_mutation(nn.Sequential(nn.GLU()), ValueError, "GLU at '0'", **options)


def test_init_zero_warns_unless_it_replaces_relu():
    model = nn.Sequential(nn.ReLU(), nn.SiLU(), nn.ReLU6())
    (line,) = get_warning_lines(model, types=(nn.ReLU, nn.SiLU, nn.ReLU6), init=0)
    assert "turns ReLU6 and SiLU into ReLU, so the outputs will change" in line
    assert 'init="match"' in line
