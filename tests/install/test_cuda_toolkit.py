"""The search for a CUDA toolkit, and the compilers that it is given. No test needs a GPU."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from talu_cuda._build import toolkit
from talu_cuda._build.errors import BuildError

from .processes import requires_nvcc, write_script
from .sandbox import FALLBACK_WARNING, PRINT_ANSWER, PRINT_BACKENDS, SYSTEM_COMPILER, Sandbox
from .venvs import link_entries

_STUB_NVCC = """
echo "$*" >> "{home}/calls"
case $1 in
--version) echo "Cuda compilation tools, release {release}, V{release}.1" ;;
--list-gpu-arch) echo compute_90 ;;
*) {compile_command} ;;
esac
"""


def create_stub_toolkit(home: Path, release: str = "13.2", compile_command: str = ":") -> Path:
    script = _STUB_NVCC.format(home=home, release=release, compile_command=compile_command)
    write_script(home / "bin/nvcc", script)
    (home / "lib").mkdir()
    (home / "lib/libcudart.so.13").touch()
    return home


@pytest.fixture
def isolated(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> pytest.MonkeyPatch:
    """A torch for CUDA 13.2, which searches only the subdirectories of `tmp_path`."""
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    for variable in ("CUDA_HOME", "CUDA_PATH", "CC"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("CXX", SYSTEM_COMPILER)
    monkeypatch.setenv("PATH", f"{tmp_path}/path 1/bin:{tmp_path}/path 2/bin")
    standard_library = [entry for entry in sys.path if not Path(entry, "nvidia").exists()]
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *standard_library])
    monkeypatch.setattr(toolkit, "DEFAULT_CUDA_HOME", str(tmp_path / "default"))
    return monkeypatch


def test_the_search_order(tmp_path: Path, isolated):
    isolated.setenv("CUDA_HOME", str(tmp_path / "home"))
    names = ("home", "path 1", "path 2", "site/nvidia/cu13", "default")
    for home in [create_stub_toolkit(tmp_path / name) for name in names]:
        assert toolkit.find_toolkit().nvcc == home / "bin/nvcc"
        shutil.rmtree(home)
    isolated.delenv("CUDA_HOME")
    with pytest.raises(BuildError, match="nvcc was not found"):
        toolkit.find_toolkit()


def test_unusable_toolkits_are_skipped_with_their_reasons(tmp_path: Path, isolated):
    isolated.setenv("CUDA_HOME", str(tmp_path / "home"))
    create_stub_toolkit(tmp_path / "path 1", release="12.8")
    write_script(tmp_path / "path 2/bin/nvcc", "echo corrupt file; exit 1")
    create_stub_toolkit(tmp_path / "site/nvidia/cu13", compile_command="! echo cicc: not found")
    default = create_stub_toolkit(tmp_path / "default", release="13.0")
    expected = (
        f"{tmp_path}/home/bin/nvcc does not exist; check CUDA_HOME and CUDA_PATH.",
        f"{tmp_path}/path 1/bin/nvcc is CUDA 12.8, but torch was built with CUDA 13.2.",
        f"{tmp_path}/path 2/bin/nvcc does not run:\n    corrupt file",
        f"{tmp_path}/site/nvidia/cu13/bin/nvcc cannot compile a test kernel:\n    cicc: not found",
    )
    found = toolkit.find_toolkit()
    assert (found.nvcc, found.version, found.skipped) == (default / "bin/nvcc", (13, 0), expected)

    (default / "lib/libcudart.so.13").unlink()
    with pytest.raises(BuildError, match=r"without libcudart\.so\.13") as raised:
        toolkit.find_toolkit()
    assert all(reason in raised.value.cause for reason in expected)


@pytest.mark.parametrize(("torch_cuda", "has_nvcc_wheel"), [("12.6", False), ("13.2", True)])
def test_the_hint_suggests_pip_only_if_there_is_an_nvcc_wheel(
    torch_cuda: str, has_nvcc_wheel: bool, isolated
):
    isolated.setattr(torch.version, "cuda", torch_cuda)
    with pytest.raises(BuildError, match=f"Install a CUDA {torch_cuda[:2]}.x toolkit") as raised:
        toolkit.find_toolkit()
    assert (
        f"cuda-toolkit[nvcc,nvvm,crt,cccl]=={torch_cuda}.*" in raised.value.hint
    ) is has_nvcc_wheel


@pytest.mark.parametrize("variable", ["CC", "CXX"])
def test_nvcc_gets_cc_or_else_cxx(variable: str, tmp_path: Path, isolated):
    home = create_stub_toolkit(tmp_path / "default")
    isolated.setenv(variable, "other-g++")
    with pytest.raises(BuildError, match=rf"(?s)'other-g\+\+' was not found.*set {variable} to"):
        toolkit.find_toolkit()
    compiler = write_script(tmp_path / "compilers/other-g++", "")
    isolated.setenv("PATH", str(compiler.parent))
    toolkit.find_toolkit()
    assert f"-ccbin {compiler} " in (home / "calls").read_text()


@pytest.fixture
def wheel_toolkit() -> Path:
    home = Path(sysconfig.get_path("purelib"), "nvidia/cu13")
    if not (home / "bin/nvcc").exists():
        pytest.skip("needs the nvcc wheel")
    return home


@pytest.mark.slow
@pytest.mark.parametrize("component", ["nvvm", "bin/ptxas", "include/cccl", "lib/libcudart.so.13"])
def test_a_real_toolkit_without_a_component_is_skipped(
    component: str, wheel_toolkit: Path, tmp_path: Path, isolated
):
    incomplete = tmp_path / "path 1"
    link_entries(wheel_toolkit, incomplete, exclude=component)
    if not component.startswith("bin/"):
        # nvcc locates the other components through bin/.., which a symlink would redirect.
        (incomplete / "bin").unlink()
        link_entries(wheel_toolkit / "bin", incomplete / "bin", exclude="")
    (incomplete / "bin/nvcc").unlink()
    shutil.copy(wheel_toolkit / "bin/nvcc", incomplete / "bin")
    write_script(tmp_path / "path 2/bin/nvcc", f'exec "{wheel_toolkit}/bin/nvcc" "$@"')
    found = toolkit.find_toolkit()
    assert len(found.skipped) == 1 and found.skipped[0].startswith(str(incomplete))
    assert found.nvcc.samefile(wheel_toolkit / "bin/nvcc")


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["CC", "CXX"])
def test_the_wheels_build_with_a_compiler_launcher_and_no_gcc_on_the_path(
    variable: str, wheel_toolkit: Path, warm_sandbox: Sandbox
):
    settings = {"CUDA_HOME": None, "CC": None, variable: f"env {SYSTEM_COMPILER}"}
    tools = warm_sandbox.link_tools("as", "ld", "env")
    code = f"{PRINT_BACKENDS}from talu_cuda._build import toolkit; print(toolkit.find_toolkit())"
    result = warm_sandbox.run(code, PATH=tools, TORCH_CUDA_ARCH_LIST="9.0", **settings)
    assert result.stdout.startswith("native native native\n"), result.stderr
    assert str(wheel_toolkit / "bin/nvcc") in result.stdout


@pytest.mark.slow
@requires_nvcc
def test_an_unsupported_host_compiler_warns_once_and_leaves_the_cpu_native(warm_sandbox: Sandbox):
    compiler = f"{SYSTEM_COMPILER} -w -U__GNUC__ -D__GNUC__=99"
    result = warm_sandbox.run(PRINT_BACKENDS, TORCH_CUDA_ARCH_LIST="9.0", CC=compiler)
    assert result.stdout == "reference native reference\n"
    assert result.stderr.count(FALLBACK_WARNING) == 1
    assert "unsupported GNU version" in result.stderr and "set CC to" in result.stderr


@pytest.mark.slow
@requires_nvcc
def test_cuda_kernels_are_built_once_per_gpu_family(warm_sandbox: Sandbox):
    was_compiled = []
    for gpu in ("8.0", "8.6", "9.0"):
        result = warm_sandbox.run(PRINT_BACKENDS, TORCH_CUDA_ARCH_LIST=gpu)
        assert result.stdout == "native native native\n", result.stderr
        was_compiled.append(f"compiling the CUDA kernels ({gpu})" in result.stderr)
    assert was_compiled == [True, False, True]


@pytest.mark.slow
def test_a_cpu_build_never_runs_nvcc(sandbox: Sandbox):
    home = create_stub_toolkit(sandbox.root / "toolkit")
    assert sandbox.run(PRINT_ANSWER, CUDA_HOME=home, TORCH_CUDA_ARCH_LIST="9.0").stdout == "42\n"
    assert not (home / "calls").exists()
