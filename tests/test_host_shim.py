"""The CUDA kernels' logic, run on the host under AddressSanitizer and checked against float64."""

import functools
import re
import subprocess
from pathlib import Path

import ninja
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
DTYPES = ("float64", "float32", "float16", "bfloat16")
STRATEGIES = ("block", "block cached", "cluster cached", "grid cached", "two-kernel")


@functools.cache
def run_command(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_check(name, *arguments):
    run_command(Path(ninja.BIN_DIR, "ninja"), "-f", "tests/shim/build.ninja")
    return run_command(f"build/shim/{name}", *arguments)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_matches_float64(dtype):
    assert re.search(r"^[1-9]\d{3,} checks, 0 wrong$", run_check("check_cuda", dtype), re.MULTILINE)


@pytest.mark.parametrize("pooling", ["", "pooling "])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction_strategy_is_reached(dtype, pooling):
    output = run_check("check_cuda", dtype)
    for loads in ["scalar"] if dtype == "float64" else ["scalar", "planar", "interleaved"]:
        reached = re.findall(rf"^launch {pooling}{loads} (.+):", output, re.MULTILINE)
        assert set(reached) == set(STRATEGIES), loads


def test_every_channel_count_fills_the_device_and_odd_shapes_are_vectorized():
    assert run_check("check_launch_config") == "0 wrong\n"
