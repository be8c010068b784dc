"""Draws talu.png: TaLU and its derivative, beside ELU and ReLU."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.learning.figures import open_figure
from talu_cuda.reference import talu

CURVES = [
    ("TaLU, alpha = 2", partial(talu, alpha=2.0), {"color": "#08306b"}),
    ("TaLU, alpha = 1", partial(talu, alpha=1.0), {"color": "#1f77b4", "linewidth": 2.5}),
    ("TaLU, alpha = 0.5", partial(talu, alpha=0.5), {"color": "#9ecae1"}),
    ("ELU", F.elu, {"color": "#ff7f0e", "linestyle": "--"}),
    ("ReLU (alpha = 0)", F.relu, {"color": "#555555", "linestyle": ":"}),
]
# Drawn separately, since the derivative is discontinuous at 0.
INTERVALS = torch.linspace(-4, 0, 200), torch.linspace(1e-6, 2, 2)

with open_figure(Path(__file__).with_name("talu.png"), 2, size=(4, 2.8)) as (values, derivatives):
    for name, activation, style in CURVES:
        for interval, label in zip(INTERVALS, (name, None), strict=True):
            x = interval.clone().requires_grad_()
            y = activation(x)
            values.plot(interval, y.detach(), label=label, **style)
            derivatives.plot(interval, torch.autograd.grad(y.sum(), x)[0], **style)
    values.set(title="x if x > 0, else alpha·tanh(x)", xlabel="x")
    derivatives.set(title="Derivative", xlabel="x")
    values.legend(fontsize="small")
