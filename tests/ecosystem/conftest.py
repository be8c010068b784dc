from collections.abc import Callable

import pytest
import torch
from torch import nn

from .models import BUILDERS, randomize_parameters


@pytest.fixture(params=BUILDERS)
def build(request: pytest.FixtureRequest) -> Callable[[], nn.Module]:
    """Builds a network: one written with the modules, then one that was converted and fused."""
    return BUILDERS[request.param]


@pytest.fixture
def model(build: Callable[[], nn.Module], device: torch.device) -> nn.Module:
    """Each network in float64 and training mode."""
    return randomize_parameters(build()).to(device, torch.float64)
