import os
from collections import Counter

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from talu_cuda._fusion import patterns
from talu_cuda._fusion.chains import ChainBuilder

# What may run beside a fused kernel: views, casts, and copies of its operands.
COPY_OPERATORS = {
    "aten::clone",
    "aten::_to_copy",
    "aten::empty_like",
    "aten::empty_strided",
    "aten::copy_",
}


class OperatorRecorder(TorchDispatchMode):
    """Lists the namespace of each operator that computes something."""

    def __init__(self):
        super().__init__()
        self.namespaces = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and function._schema.name not in COPY_OPERATORS:
            self.namespaces.append(function.namespace)
        return function(*args, **(kwargs or {}))


@pytest.fixture
def fused_call_counts(monkeypatch):
    """Counts, by pattern, the chains that ran as one native kernel and no other operator."""
    counts, run_pattern = Counter(), ChainBuilder.run_pattern
    has_kernels = os.environ["TALU_BACKEND"] == "native"

    def run_and_count(builder, chain, *args):
        with OperatorRecorder() as recorder:
            output = run_pattern(builder, chain, *args)
        is_one_kernel = recorder.namespaces == ["talu_cuda"] or not has_kernels
        if (pattern := " -> ".join(chain.steps)) in patterns.PATTERNS and is_one_kernel:
            counts[pattern] += 1
        return output

    monkeypatch.setattr(ChainBuilder, "run_pattern", run_and_count)
    return counts


@pytest.fixture(autouse=True)
def _disable_bias_folding(monkeypatch):
    """Gives every device the same patterns."""
    monkeypatch.setattr(patterns, "BIAS_FOLDING_DEVICE_TYPES", set())


@pytest.fixture
def bias_folding(monkeypatch):
    """Folds the convolutions' biases on every device."""
    monkeypatch.setattr(patterns, "BIAS_FOLDING_DEVICE_TYPES", {"cpu", "cuda"})
