"""Subprocess helpers, and the marks for tests that require a particular tool."""

import os
import platform
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pytest
import torch

REPOSITORY = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 900
QEMU_WITHOUT_AVX2 = ("qemu-x86_64", "-cpu", "Nehalem")

# Not conditional on nvcc, which is a dependency: without it these tests fail.
requires_nvcc = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
requires_qemu = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which(QEMU_WITHOUT_AVX2[0]),
    reason="needs qemu-user on x86",
)


def make_environment(**overrides: object) -> dict[str, str]:
    """os.environ without the settings under test, and no visible GPU. None unsets a variable."""
    cleared = ("TALU_BACKEND", "TORCH_CUDA_ARCH_LIST", "ATEN_CPU_CAPABILITY", "PYTHONPATH")
    merged = {**os.environ, **dict.fromkeys(cleared), "CUDA_VISIBLE_DEVICES": "", **overrides}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_command(
    command: Sequence[str | Path],
    cwd: Path,
    env: Mapping[str, str] | None = None,
    expected_status: int = 0,
) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(
        command,
        cwd=cwd,
        env=env or make_environment(),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result


def write_script(path: Path, body: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
