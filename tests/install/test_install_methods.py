"""Each installer, into a fresh environment. All share one JIT build of the real kernels."""

import json
import sys
from pathlib import Path

import pytest

from talu_cuda import __version__

from .processes import run_command
from .sandbox import copy_project
from .venvs import TRAINING_SCRIPT, Venv

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def build_requirements(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """All that an isolated build may fetch."""
    directory = tmp_path_factory.mktemp("wheels")
    run_command([sys.executable, "-m", "pip", "download", "setuptools"], directory)
    return directory


def install_with_pip(venv: Venv, project: Path, wheels: Path) -> None:
    venv.pip_install("-f", wheels, f"{project}[bench]")


def install_with_uv(venv: Venv, project: Path, wheels: Path) -> None:
    options = ["--python", venv.python, "--no-cache", "--no-index", "-f", wheels]
    run_command([sys.executable, "-m", "uv", "pip", "install", *options, project], venv.root)


def install_from_sdist(venv: Venv, project: Path, wheels: Path) -> None:
    # `build` makes the sdist, then the wheel from that alone.
    venv.run("-m", "build", project, PIP_NO_INDEX=1, PIP_FIND_LINKS=wheels)
    (wheel,) = project.glob("dist/*-py3-none-any.whl")
    venv.pip_install(wheel)


def install_from_git(venv: Venv, project: Path, wheels: Path) -> None:
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run_command(git + arguments, project)
    venv.pip_install("-f", wheels, f"git+{project.as_uri()}")


def install_editable(venv: Venv, project: Path, wheels: Path) -> None:
    venv.pip_install("-f", wheels, "-e", project)


@pytest.mark.parametrize(
    "install",
    [install_with_pip, install_with_uv, install_from_sdist, install_from_git, install_editable],
)
def test_an_installed_package_trains_natively(install, tmp_path: Path, build_requirements: Path):
    venv, project = Venv(tmp_path), copy_project(tmp_path / "project")
    install(venv, project, build_requirements)

    package = (project if install is install_editable else venv.site_packages) / "talu_cuda"
    assert str(package) in venv.run("-c", TRAINING_SCRIPT).stdout
    assert (package / "py.typed").exists()
    assert all("talu_cuda" in name for name in venv.get_installed_names())
    metadata = (venv.site_packages / f"talu_cuda-{__version__}.dist-info/METADATA").read_text()
    assert "Requires-Dist: torch>=2.15\n" in metadata and "Requires-Python: >=3.15\n" in metadata
    assert "Requires-Dist: cuda-toolkit[" in metadata
    benchmark = venv.prefix / "bin/talu-benchmarks"
    assert "train" in run_command([benchmark, "--help"], tmp_path).stdout
    if install is install_with_pip:  # The only one with the `bench` extra.
        run_command([benchmark, "--only", "2^4", "--no-compile", "--output", tmp_path], tmp_path)
        results = json.loads((tmp_path / "overview-cpu.json").read_text())
        assert results["environment"]["backend"] == "native"
