"""scripts/check_spills.py, which guards the real kernels in CI."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from .processes import REPOSITORY, requires_nvcc, run_command
from .sandbox import Sandbox

SCRIPT = REPOSITORY / "scripts/check_spills.py"
KERNEL_LINE = "Compiling entry function 'f' for 'sm_90'"
# 64 values that stay live, where the launch bounds leave 32 registers.
SPILLING_KERNEL = """
extern "C" __global__ void __launch_bounds__(1024, 2) spilling(volatile float* data) {
  float values[64];
  for (int i = 0; i < 64; ++i) values[i] = data[i];
  for (int i = 0; i < 64; ++i) data[i] = values[63 - i];
}
"""


@pytest.mark.slow
@requires_nvcc
def test_a_spilling_kernel_is_reported_and_compiled_once(sandbox: Sandbox):
    (sandbox.project / "csrc/cuda/spilling.cu").write_text(SPILLING_KERNEL)
    command = [sys.executable, SCRIPT, "8.0"]
    results = [run_command(command, sandbox.root, sandbox.make_environment(), 1) for _ in range(2)]
    assert ["compiling" in result.stderr for result in results] == [True, False]
    for result in results:
        assert re.search(r"1 of 2 functions spill\n +8.0: \d+ bytes in spilling", result.stdout)


@pytest.mark.parametrize(
    ("output", "passes"),
    [
        ("", False),
        (KERNEL_LINE, False),
        (f"{KERNEL_LINE}\nFunction properties for f\n 0 bytes stack, 0 bytes spill stores", True),
    ],
)
def test_a_log_passes_only_with_resource_usage(output: str, passes: bool, tmp_path: Path):
    (tmp_path / "log").write_text(output)
    assert runpy.run_path(str(SCRIPT))["check_log"](tmp_path / "log") is passes
