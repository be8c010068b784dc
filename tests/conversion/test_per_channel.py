"""per_channel=True never guesses: a site has its input's width and dimension, or one alpha."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from talu_cuda import convert, fuse, fusion_report

from .support import ReluAsTalu, get_talus, get_warning_lines

pytestmark = pytest.mark.filterwarnings("error:convert")


def get_channels(model):
    return [(act.num_parameters, act.dim) for act in get_talus(model).values()]


def test_sequential_follows_each_kind_of_layer():
    model = nn.Sequential(
        *(nn.Conv1d(2, 3, 1), nn.MaxPool1d(2), nn.Sequential(nn.Dropout(0), nn.ReLU())),
        *(nn.ConvTranspose1d(3, 4, 1), nn.GroupNorm(2, 4), nn.ReLU()),
        *(nn.Linear(5, 6), nn.ReLU(inplace=True), nn.LayerNorm([4, 6]), nn.ReLU()),
        *(nn.Linear(6, 7), nn.BatchNorm1d(4), nn.ReLU()),
    )
    x = torch.randn(2, 2, 10)
    with ReluAsTalu(0.5):
        expected = model(x)
    convert(model, init=0.5, per_channel=True)
    assert get_channels(model) == [(3, 1), (4, 1), (6, -1), (6, -1), (4, 1)]
    torch.testing.assert_close(fuse(model)(x), expected)
    assert "BatchNorm -> TaLU" in [site.pattern for site in fusion_report(model, x).fused]


class Layers(nn.Module):
    """The order of registration says nothing about the producer."""

    def __init__(self):
        super().__init__()
        self.narrow, self.wide, self.gate = (
            nn.Conv1d(2, 2, 1),
            nn.Conv1d(2, 4, 1),
            nn.Conv1d(2, 1, 1),
        )
        self.act, self.optional = nn.ReLU(), None

    def project(self, x):
        return self.wide(x)


class Residual(Layers):
    def forward(self, x):
        y = self.narrow(x)
        self.wide(x)
        if self.optional is not None and self.act:
            y = self.optional(y)
        y += x
        return self.act(y * self.gate(x))


class ThroughMethods(Layers):
    def project(self, x):
        return F.dropout(super().project(x), 0.1).contiguous()

    def forward(self, x):
        return self.act(self.project(x))


class Concatenated(Layers):
    def forward(self, x):
        return self.act(torch.cat([x, self.wide(x)], 1))


class Transposed(Layers):
    def forward(self, x):
        return self.act(self.wide(x).transpose(1, 2))


class Split(Layers):
    def forward(self, x):
        x = self.wide(x)
        x, _ = x.chunk(2, 1)
        return self.act(x)


class Broadcast(Layers):
    def forward(self, x):
        return self.act(self.gate(x) * x)


class Branch(Layers):
    def forward(self, x):
        y = self.narrow(x)
        if self.training:
            y = self.wide(x)
        return self.act(y)


class Loop(Layers):
    def forward(self, x):
        y = self.narrow(x)
        for _ in range(2):
            y = self.act(y).repeat(1, 2, 1)
        return y


class Checkpointed(Layers):
    def forward(self, x):
        return checkpoint(self.act, self.wide(self.act(self.narrow(x))), use_reentrant=False)


class OtherMethod(Layers):
    def forward(self, x):
        return self.act(self.narrow(x))

    def encode(self, x):
        return self.act(self.wide(x))


class TwoWidths(Layers):
    def forward(self, x):
        return self.act(self.wide(self.act(self.narrow(x))))


@pytest.mark.parametrize(("cls", "width"), [(Residual, 2), (ThroughMethods, 4)])
def test_width_is_that_of_the_producer(cls, width):
    model = convert(cls(), per_channel=True)
    assert get_channels(model) == [(width, 1)]
    assert model(torch.randn(3, 2, 5)).shape == (3, width, 5)


@pytest.mark.parametrize(
    "cls",
    [
        Concatenated,
        Transposed,
        Split,
        Broadcast,
        Branch,
        Loop,
        Checkpointed,
        OtherMethod,
        TwoWidths,
    ],
)
def test_other_sites_keep_one_alpha_and_are_listed(cls):
    model = nn.Sequential(cls())
    reason = "each serves several widths" if cls is TwoWidths else "their width is unknown"
    lines = get_warning_lines(model, per_channel=True)
    assert lines[1:] == [f"These keep one alpha, since {reason}: 0.act"]
    assert get_channels(model) == [(1, 1)]


def test_activation_that_parents_share_needs_share_alpha_false():
    def build():
        act = nn.ReLU()
        return nn.Sequential(*(nn.Sequential(nn.LazyLinear(width), act) for width in (2, 3)))

    assert get_warning_lines(build(), per_channel=True)[1].endswith("several widths: 0.1")
    assert get_channels(convert(build(), per_channel=True, share_alpha=False)) == [(2, -1), (3, -1)]


def test_calls_and_stored_functions_follow_their_producer():
    class Model(Layers):
        def forward(self, x):
            return self.act(self.wide(F.relu(self.narrow(x))).relu())

    options = {"functional": True, "per_channel": True}
    assert get_channels(convert(Model(), **options)) == [(4, 1), (2, 1), (4, 1)]
    assert get_channels(convert(nn.TransformerEncoderLayer(4, 2, 6), **options)) == [(6, -1)]


@pytest.mark.filterwarnings("ignore")
def test_per_channel_ignores_unused_num_features():
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.InstanceNorm2d(4), nn.ReLU())
    x = torch.randn(2, 4, 3, 3)
    expected = model(x)
    torch.testing.assert_close(convert(model, per_channel=True, init=0)(x), expected)
