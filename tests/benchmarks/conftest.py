"""Fixtures that make the benchmarks' tests short and independent of timing."""

import sys
from types import SimpleNamespace

import pytest

from benchmarks.speed import layer_trial, measure, schedule, timing

from .mock_cuda import MockCuda


@pytest.fixture
def short_timings(monkeypatch):
    """Two iterations per implementation, on a pool of two inputs."""
    monkeypatch.setattr(timing, "MIN_ROUND_COUNT", 2)
    monkeypatch.setattr(timing, "MAX_ATTEMPT_COUNT", 1)
    monkeypatch.setattr(timing, "TIME_SLICE_SECONDS", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(measure, "MIN_MATMUL_SECONDS", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(layer_trial, "MAX_INPUT_POOL_SIZE", 2)
    # A full collection is slow once the rest of the suite has been imported.
    no_gc = SimpleNamespace(collect=lambda: None, freeze=lambda: None, unfreeze=lambda: None)
    monkeypatch.setattr(schedule, "gc", no_gc)


@pytest.fixture
def mock_cuda(monkeypatch):
    """Gives every imported module of `benchmarks` a GPU that computes on the CPU."""
    with MockCuda() as cuda:
        for name, module in list(sys.modules.items()):
            if name.startswith("benchmarks.") and hasattr(module, "torch"):
                monkeypatch.setattr(module, "torch", cuda.torch_module)
        yield cuda
