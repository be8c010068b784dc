"""The CUDA kernels' logic, run on the host under AddressSanitizer and checked against float64."""

import functools
import os
import re
import subprocess
from pathlib import Path

import ninja
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
DTYPES = ("float64", "float32", "float16", "bfloat16")
STRATEGIES = ("block", "block cached", "grid", "grid cached", "two-kernel")
BARRIERS = [
    f"{path.relative_to(ROOT)}:{number}"
    for path in sorted(ROOT.glob("csrc/cuda/*.cuh"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"\bsync_(block|grid)\(\);", line)
]


@functools.cache
def run_command(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_check(name):
    run_command(Path(ninja.BIN_DIR, "ninja"), "-f", "tests/shim/build.ninja")
    return f"build/shim/{name}"


def run_check(name, *arguments):
    return run_command(build_check(name), *arguments)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_matches_float64(dtype):
    assert re.search(r"^[1-9]\d{3,} checks, 0 wrong$", run_check("check_cuda", dtype), re.MULTILINE)


@pytest.mark.parametrize("pooling", ["", "pooling "])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction_strategy_is_reached(dtype, pooling):
    output = run_check("check_cuda", dtype)
    vector_loads = ["interleaved", "paired" if pooling else "planar"]
    if pooling and dtype != "float32":
        vector_loads.append("planar")
    for loads in ["scalar"] if dtype == "float64" else ["scalar", *vector_loads]:
        reached = re.findall(rf"^launch {pooling}{loads} (.+):", output, re.MULTILINE)
        assert {name for name in reached if "replicated" not in name} == set(STRATEGIES), loads


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_replicated_channels_are_summed_across_tiles(dtype):
    output = run_check("check_cuda", dtype)
    assert "launch interleaved replicated two-kernel:" in output
    assert "launch interleaved replicated grid cached:" in output


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction_strategy_is_reached_with_several_samples(dtype):
    output = run_check("check_cuda", dtype)
    reached = re.findall(r"^launch samples \w+ (.+):", output, re.MULTILINE)
    assert set(reached) >= set(STRATEGIES)


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_missing_barrier_gives_a_wrong_result(barrier):
    result = subprocess.run(
        [build_check("check_cuda"), "float32"],
        cwd=ROOT,
        env=os.environ | {"TALU_SHIM_OMITTED_BARRIER": barrier},
        capture_output=True,
        text=True,
        check=False,
    )
    assert re.search(r"^\d+ checks, [1-9]\d* wrong$", result.stdout, re.MULTILINE), result.stderr


@pytest.mark.parametrize("gpu", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_120"])
def test_every_launch_fits_and_fills_the_device(gpu):
    assert re.fullmatch(r"[1-9]\d{6,} launches, 0 wrong\n", run_check("check_launch_config", gpu))
