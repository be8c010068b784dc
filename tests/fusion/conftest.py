from collections import Counter

import pytest

from talu_cuda._fusion import patterns


@pytest.fixture
def fused_call_counts(monkeypatch):
    """Counts the fused ops that run, by pattern."""
    counts = Counter()

    def count_calls(pattern, runner):
        def run_counted(*args):
            counts[pattern] += 1
            return runner(*args)

        return run_counted

    for pattern, runner in patterns.PATTERNS.items():
        monkeypatch.setitem(patterns.PATTERNS, pattern, count_calls(pattern, runner))
    return counts


@pytest.fixture(autouse=True)
def _disable_bias_folding(monkeypatch):
    """Gives every device the same patterns."""
    monkeypatch.setattr(patterns, "BIAS_FOLDING_DEVICE_TYPES", set())


@pytest.fixture
def bias_folding(monkeypatch):
    """Folds the convolutions' biases on every device."""
    monkeypatch.setattr(patterns, "BIAS_FOLDING_DEVICE_TYPES", {"cpu", "cuda"})
