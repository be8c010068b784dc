"""The results and the warning when there are no native kernels."""

import math
from collections.abc import Iterator

import pytest
import torch

import talu_cuda
from talu_cuda._build.loader import load_extension

from .sandbox import FALLBACK_WARNING, Sandbox

THREE_CALLS = """
import warnings, torch, talu_cuda
warnings.simplefilter("always")
for _ in range(3):
    print(*talu_cuda.talu(torch.tensor([-1.0, 2.0]), 0.5).tolist())
assert talu_cuda.backend("cpu") == talu_cuda.backend("cuda") == "reference"
"""


def assert_correct_with_one_warning(result, cause: str, hint: str) -> None:
    values = [float(word) for word in result.stdout.split()]
    assert values == pytest.approx([0.5 * math.tanh(-1), 2] * 3)
    assert result.stderr.count(FALLBACK_WARNING) == 1
    assert cause in result.stderr.partition("Cause:")[2]
    assert hint in result.stderr.partition("Hint:")[2]


def test_a_missing_compiler_falls_back(sandbox: Sandbox):
    result = sandbox.run(THREE_CALLS, CXX=None, PATH=sandbox.temp_directory)
    assert_correct_with_one_warning(result, "'c++' was not found", "Install GCC or Clang")


@pytest.mark.slow
def test_a_failing_build_is_tried_once_per_process(sandbox: Sandbox):
    sandbox.edit_header("undeclared_name")
    assert_correct_with_one_warning(sandbox.run(THREE_CALLS), "undeclared_name", ".log")
    assert len(sandbox.compiler_pids) == 1


@pytest.mark.slow
def test_a_failure_is_not_cached_across_processes(sandbox: Sandbox):
    failed = sandbox.run(CXX="false", TALU_BACKEND="native", expected_status=1)
    assert "TALU_BACKEND=native forbids the fallback" in failed.stderr
    assert sandbox.run().stdout == "42\n"
    assert not list(sandbox.cache.rglob("*.failure.log"))


@pytest.fixture
def uncached_loader(monkeypatch: pytest.MonkeyPatch) -> Iterator[pytest.MonkeyPatch]:
    load_extension.cache_clear()
    yield monkeypatch
    load_extension.cache_clear()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("setting", ["auto", "native", "reference"])
@pytest.mark.parametrize("name", ["meta", "mps", "xpu"])
def test_a_device_without_kernels_falls_back_silently(
    name: str, setting: str, uncached_loader, capfd
):
    uncached_loader.setenv("TALU_BACKEND", setting)
    assert talu_cuda.backend(name) == "reference"
    assert talu_cuda.talu(torch.empty(3, device="meta")).is_meta
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("error")
def test_a_torch_without_cuda_has_no_cuda_kernels(uncached_loader):
    uncached_loader.setattr(torch.version, "cuda", None)
    assert talu_cuda.backend("cuda") == "reference"


def test_a_mistyped_setting_is_rejected(uncached_loader):
    uncached_loader.setenv("TALU_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"TALU_BACKEND must be one of auto, .*'fast'"):
        talu_cuda.backend("cpu")
