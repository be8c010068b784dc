"""`import talu_cuda` and `python -m talu_cuda`."""

import re
import sys
from pathlib import Path

import pytest
import torch

import talu_cuda
from talu_cuda import __main__ as command
from talu_cuda._build.loader import load_extension

from .processes import requires_nvcc, run_command
from .sandbox import Sandbox

IMPORT_SCRIPT = """
import sys, torch
before = set(sys.modules)
import talu_cuda
assert not torch.cuda.is_initialized()
print(*set(sys.modules) - before)
"""


def test_importing_builds_nothing_and_loads_nothing_slow(sandbox: Sandbox):
    result = sandbox.run(IMPORT_SCRIPT)
    slow_modules = {"torch._dynamo", "torch.utils.cpp_extension", "setuptools", "sympy", "filelock"}
    assert not slow_modules & set(result.stdout.split())
    build_modules = {name for name in result.stdout.split() if name.startswith("talu_cuda._build.")}
    assert build_modules == {"talu_cuda._build.loader"}
    assert result.stderr == "" and not sandbox.cache.exists()


@pytest.fixture
def no_arguments(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sys, "argv", ["talu_cuda"])
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)


def test_the_report_describes_a_working_installation(native, no_arguments, capsys):
    assert command.main() == 0
    report = capsys.readouterr().out
    module = load_extension("cpu")
    for expected in (talu_cuda.__version__, torch.__version__, module.instruction_set()):
        assert expected in report
    assert str(Path(module.__file__).parent) in report
    assert "cpu backend      native" in report and "reference" not in report
    assert report.count("values are correct") == 1 + torch.cuda.device_count()


def test_a_wrong_value_fails_the_report(fallback, no_arguments, monkeypatch, capsys):
    monkeypatch.setattr(command, "talu", lambda x, alpha: torch.where(x > 0, x, alpha * x.tanh()))
    assert command.main() == 1
    assert "FAILED: input gradient" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "status"), [("auto", 0), ("native", 1)])
def test_the_report_gives_cause_and_hint_once(setting: str, status: int, sandbox: Sandbox):
    settings = sandbox.make_environment(CXX="no-such-compiler", TALU_BACKEND=setting)
    result = run_command([sys.executable, "-m", "talu_cuda"], sandbox.root, settings, status)
    output = result.stdout + result.stderr
    assert output.count("Cause: the C++ compiler 'no-such-compiler' was not found") == 1
    assert "Hint: Install GCC" in output and "Traceback" not in output


@pytest.mark.slow
@requires_nvcc
def test_the_report_builds_cuda_for_the_listed_gpus_when_none_is_visible(warm_sandbox: Sandbox):
    # The stub computes no TaLU to check.
    code = "from talu_cuda import __main__ as m; m.check_values = print; exit(m.main())"
    empty = warm_sandbox.temp_directory
    result = warm_sandbox.run(code, TORCH_CUDA_ARCH_LIST="8.0;9.0+PTX", CUDA_HOME=empty)
    assert re.search(r"^nvcc +/.+/nvcc \(CUDA \d+\.\d+\)$", result.stdout, re.MULTILINE)
    assert f"skipped: {empty}/bin/nvcc does not exist" in result.stdout
    assert "cuda backend     native" in result.stdout
    assert (
        len(
            list(
                warm_sandbox.cache.rglob("*-8.0_9.0+PTX-nvcc*-float64_float32_float16_bfloat16.so")
            )
        )
        == 1
    )
