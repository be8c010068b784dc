"""Runs the CPU kernels without torch: this CPU's, and Arm's under an emulator.

tests/install/test_ahead_of_time.py runs the narrower x86 kernels, which its wheel has compiled.
"""

import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from talu_cuda._build.description import CSRC, Library
from talu_cuda._build.targets import get_required_targets

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SHIM = ROOT / "tests" / "shim"
DTYPES = ("float64", "float32", "float16", "bfloat16")


def run_command(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_in_parallel(commands):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda command: run_command(*command), commands))


def find_tool(name):
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def check_against_float64(directory, instruction_set, compiler, emulator=()):
    """Builds the kernels with the library's flags, and runs tests/shim/check_cpu.cpp on them."""
    kernels, checker, program = (directory / name for name in ("kernels.o", "checker.o", "check"))
    compile_command = [*compiler, *Library("cpu").get_cxx_flags([]), f"-I{CSRC}", "-c"]
    checker_flags = ["-O1", f"-I{SHIM}", f"-DTALU_ISA={instruction_set}"]
    if emulator:
        checker_flags.append("-DTALU_EMULATED")
    run_in_parallel(
        [
            [*compile_command, CSRC / "cpu" / f"{instruction_set}.cpp", "-o", kernels],
            [*compile_command, *checker_flags, SHIM / "check_cpu.cpp", "-o", checker],
        ]
    )
    run_command(*compiler, kernels, checker, "-o", program)
    for output in run_in_parallel([*emulator, program, dtype] for dtype in DTYPES):
        assert re.fullmatch(r"[1-9]\d{3,} checks, 0 wrong\n", output)


def test_the_widest_kernels_of_this_cpu_match_float64(tmp_path):
    """These are the AVX-512 kernels wherever they can run: qemu does not emulate them."""
    (instruction_set,) = get_required_targets("cpu")
    check_against_float64(tmp_path, instruction_set, [find_tool("c++")])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this CPU runs the Arm kernels itself")
def test_the_arm_kernels_match_float64(tmp_path):
    # The checker uses _Float16, which GCC has in C++ for Arm only from version 13.
    compiler = [find_tool("aarch64-linux-gnu-g++"), "-static", "-D_Float16=__fp16"]
    check_against_float64(tmp_path, "baseline", compiler, [find_tool("qemu-aarch64")])
