"""scripts/gpu_check.sh after a plain pip install: no system toolkit, and no extras."""

import re
import shutil
import sys

import pytest

from .processes import REPOSITORY, make_environment, requires_nvcc, run_command, write_script
from .sandbox import SYSTEM_COMPILER, Sandbox

_TOOLS = ["bash", "cut", "dirname", "grep", "mkdir", "nproc", "tail", "tee", "timeout", "xargs"]
# Links the stub's kernel, and needs no GPU to run.
_PROGRAM = """
#include <cstdio>
#include <cstdlib>
void launch(int* out);
int main(int argc, char** argv) {
  if (argc > 2) launch(nullptr);
  std::printf("ran %s\\n", argc > 1 ? argv[1] : "");
  return std::getenv("PROGRAM_FAILS") != nullptr;
}
"""


@pytest.fixture
def run_steps(sandbox: Sandbox):
    shutil.copytree(REPOSITORY / "scripts", sandbox.project / "scripts")
    for source in ("tests/shim/check_cuda.cpp", "scripts/sweep_launch_configs.cu"):
        (sandbox.project / source).write_text(_PROGRAM)
    tools = sandbox.link_tools(*_TOOLS, "as", "ld")

    def run(*steps: str, python_options: str = "", expected_status: int = 0, **settings) -> str:
        write_script(tools / "python", f'exec "{sys.executable}" {python_options} "$@"')
        environment = make_environment(PATH=tools, CXX=SYSTEM_COMPILER, CUDA_HOME=None, **settings)
        command = [sandbox.project / "scripts/gpu_check.sh", sandbox.root / "output", *steps]
        output = run_command(command, sandbox.root, environment, expected_status).stdout
        return re.sub(r" in \d+ s", "", output.partition("== Summary\n")[2])

    return run


def test_a_step_without_its_modules_is_skipped_by_name(run_steps):
    test, models = run_steps("test", "models", python_options="-S").splitlines()
    assert test.startswith("test: skipped: pip install '.[test]'") and "pytest" in test
    assert models.startswith("models: skipped: pip install '.[bench]'") and "timm" in models


@pytest.mark.slow
@requires_nvcc
def test_the_programs_build_from_the_wheels_and_run_without_the_sanitizer(run_steps):
    sanitize, launches = run_steps("sanitize", "launches", TORCH_CUDA_ARCH_LIST="7.5").splitlines()
    assert sanitize.startswith("sanitize: skipped: compute-sanitizer is not on PATH")
    assert launches.startswith("launches: passed: ran")

    summary = run_steps("sanitize", TORCH_CUDA_ARCH_LIST="7.5", PROGRAM_FAILS=1, expected_status=1)
    assert summary.startswith("sanitize: failed with status 123")
