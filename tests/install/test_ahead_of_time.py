"""Wheels built with --no-build-isolation, on a host with no visible GPU."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from talu_cuda._build.targets import INSTRUCTION_SETS, get_required_targets

from .processes import (
    QEMU_WITHOUT_AVX2,
    REPOSITORY,
    make_environment,
    requires_nvcc,
    requires_qemu,
    run_command,
)
from .sandbox import (
    FALLBACK_WARNING,
    PRINT_BACKENDS,
    STUB_CSRC,
    SYSTEM_COMPILER,
    Sandbox,
    copy_project,
    make_load_script,
)
from .venvs import TRAINING_SCRIPT, Venv

pytestmark = [pytest.mark.slow, requires_nvcc]

CUDA_IS_NATIVE = (
    "from talu_cuda._build import loader; assert loader.get_backend('cuda') == 'native'"
)
PRINT_INSTRUCTION_SET = """
from talu_cuda._build.loader import load_extension
print(load_extension("cpu").instruction_set())
"""
_MOCK_DRIVER = """
from talu_cuda._build import targets
targets.get_driver_version = lambda: targets.Version({}, 0)
"""
OLD_DRIVER, NEW_DRIVER = _MOCK_DRIVER.format(1), _MOCK_DRIVER.format(99)


def build_wheel(venv: Venv, project: Path, **settings: object) -> Path:
    venv.run("-m", "pip", "wheel", "--no-build-isolation", "--no-deps", project, **settings)
    (wheel,) = venv.root.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def prebuilt_venv(tmp_path_factory: pytest.TempPathFactory) -> Venv:
    """An environment with prebuilt kernels, and no checkout."""
    venv = Venv(tmp_path_factory.mktemp("real"))
    project = copy_project(venv.root / "the project")
    # The real CUDA kernels take minutes, and CI compiles them just in time.
    shutil.rmtree(project / "csrc/cuda")
    shutil.copytree(STUB_CSRC / "cuda", project / "csrc/cuda")
    for name in ("core/answer.h", "torch/cuda_backend.cpp"):
        shutil.copy(STUB_CSRC / name, project / "csrc" / name)
    venv.pip_install(build_wheel(venv, project, TORCH_CUDA_ARCH_LIST="9.0"))
    shutil.rmtree(project)
    return venv


@pytest.fixture
def no_tools(tmp_path: Path) -> dict[str, object]:
    return {"PATH": tmp_path, "CXX": None, "CUDA_HOME": tmp_path, "TORCH_EXTENSIONS_DIR": tmp_path}


def test_the_wheel_needs_no_compiler(prebuilt_venv: Venv, no_tools, tmp_path: Path):
    result = prebuilt_venv.run(
        "-c", TRAINING_SCRIPT + CUDA_IS_NATIVE, TORCH_CUDA_ARCH_LIST="9.0", **no_tools
    )
    assert result.stderr == "" and not list(tmp_path.iterdir())


@requires_qemu
def test_the_wheel_runs_on_a_cpu_without_avx2(prebuilt_venv: Venv, no_tools):
    checks = "from talu_cuda.__main__ import check_values; check_values('cpu')"
    emulator = [shutil.which(QEMU_WITHOUT_AVX2[0]), *QEMU_WITHOUT_AVX2[1:]]
    result = prebuilt_venv.run("-c", TRAINING_SCRIPT + checks, launcher=emulator, **no_tools)
    assert result.stdout.startswith("baseline ")


@pytest.mark.parametrize(
    ("capability", "instruction_set"), [("default", "baseline"), ("avx2", "avx2")]
)
def test_a_narrower_instruction_set_passes_the_kernel_tests(
    capability: str, instruction_set: str, prebuilt_venv: Venv, tmp_path: Path
):
    (widest,) = get_required_targets("cpu")
    if INSTRUCTION_SETS.index(instruction_set) >= INSTRUCTION_SETS.index(widest):
        pytest.skip(f"{instruction_set} is not narrower than this CPU's {widest}")
    # The checkout finds the wheel's binary in its cache, and so compiles nothing.
    (binary,) = prebuilt_venv.site_packages.glob("talu_cuda/_build/talu_cuda_cpu-*.so")
    (tmp_path / "talu_cuda").mkdir()
    shutil.copy(binary, tmp_path / "talu_cuda")
    environment = make_environment(ATEN_CPU_CAPABILITY=capability, TORCH_EXTENSIONS_DIR=tmp_path)

    result = run_command([sys.executable, "-c", PRINT_INSTRUCTION_SET], REPOSITORY, environment)
    assert (result.stdout, result.stderr) == (f"{instruction_set}\n", "")
    # The deselected tests run the fallback, or torch.compile around kernels that the rest cover.
    selection = ["-m", "not slow", "-k", "not reference and not test_compile", "tests/kernels"]
    run_command([sys.executable, "-m", "pytest", "-q", *selection], REPOSITORY, environment)


@pytest.fixture(scope="module")
def stub_wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    sandbox = Sandbox(tmp_path_factory.mktemp("stub"))
    return build_wheel(Venv(sandbox.root), sandbox.project, CXX=f"env {SYSTEM_COMPILER}")


@pytest.fixture
def prebuilt(sandbox: Sandbox, stub_wheel: Path) -> Sandbox:
    """The sandbox with the unpacked wheel in place of the project."""
    shutil.rmtree(sandbox.project)
    with zipfile.ZipFile(stub_wheel) as wheel:
        wheel.extractall(sandbox.project)
    return sandbox


def test_the_default_architectures_cover_old_and_future_gpus(prebuilt: Sandbox):
    result = prebuilt.run(CUDA_IS_NATIVE, TORCH_CUDA_ARCH_LIST="7.5 8.0 8.9 9.0 20.0")
    assert result.stderr == "" and not prebuilt.cache.exists()


def test_the_wheel_has_every_dtype(prebuilt: Sandbox):
    result = prebuilt.run(make_load_script("float16"), TORCH_CUDA_ARCH_LIST="9.0")
    assert (result.stdout, result.stderr) == ("float16 native\n(15, 15, 15, 15)\n", "")


@pytest.mark.parametrize(
    ("target", "driver", "is_rebuilt"),
    [("8.0", NEW_DRIVER, True), ("8.0+PTX", OLD_DRIVER, True), ("8.0+PTX", NEW_DRIVER, False)],
    ids=["another GPU", "PTX newer than the driver", "PTX older than the driver"],
)
def test_a_cuda_binary_is_rebuilt_only_if_it_cannot_run(
    target: str, driver: str, is_rebuilt: bool, prebuilt: Sandbox
):
    (binary,) = prebuilt.project.rglob("talu_cuda_cuda-*.so")
    binary.rename(binary.with_name(re.sub(r"[^-]+(?=-nvcc)", target, binary.name)))
    result = prebuilt.run(driver + CUDA_IS_NATIVE, TORCH_CUDA_ARCH_LIST="9.0")
    assert ("compiling the CUDA kernels (9.0)" in result.stderr) is is_rebuilt
    assert prebuilt.compiler_pids == []


def test_ptx_newer_than_the_driver_falls_back_if_nvcc_has_no_alternative(prebuilt: Sandbox):
    result = prebuilt.run(OLD_DRIVER + PRINT_BACKENDS, TORCH_CUDA_ARCH_LIST="20.0")
    assert result.stdout == "reference native reference\n"
    assert result.stderr.count(FALLBACK_WARNING) == 1 and "compiling" not in result.stderr
    assert "(20.0, driver for CUDA 1.0)" in result.stderr
    assert "PTX, which is too new for the driver (CUDA 1.0)" in result.stderr


def test_a_binary_for_another_torch_is_rebuilt(prebuilt: Sandbox, other_torch: Path):
    assert prebuilt.run(torch_directory=other_torch).stdout == "42\n"
    assert len(prebuilt.compiler_pids) == 1


def test_a_failed_rebuild_names_both_versions(prebuilt: Sandbox, other_torch: Path):
    code = "import torch, talu_cuda; print(talu_cuda.backend('cpu'), torch.__version__)"
    result = prebuilt.run(code, torch_directory=other_torch, CXX="no-such-compiler")
    backend, other_version = result.stdout.split()
    assert backend == "reference" and result.stderr.count(FALLBACK_WARNING) == 1
    assert f"built for torch {torch.__version__} " in result.stderr
    assert f"cannot run with torch {other_version} " in result.stderr


@pytest.mark.parametrize("architectures", [None, "9.0"])
def test_a_missing_toolkit_is_an_error_only_if_architectures_are_listed(
    architectures: str | None, sandbox: Sandbox
):
    # No toolkit matches this version, wherever one is installed.
    code = "import runpy, torch; torch.version.cuda = '99.0'; runpy.run_path('setup.py')"
    command = [sys.executable, "-c", code, "build_ext", "--inplace"]
    environment = make_environment(CUDA_HOME=sandbox.cache, TORCH_CUDA_ARCH_LIST=architectures)
    result = run_command(command, sandbox.project, environment, 1 if architectures else 0)
    assert "no CUDA toolkit is usable" in result.stderr
    built = [path.name.partition("-")[0] for path in sandbox.project.rglob("*.so")]
    assert built == ([] if architectures else ["talu_cuda_cpu"])
