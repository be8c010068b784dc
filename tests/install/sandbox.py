"""A copy of the project whose csrc/ is a stub, with a cache and a compiler of its own."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .processes import REPOSITORY, make_environment, run_command, write_script

STUB_CSRC = Path(__file__).with_name("stub_csrc")
PRINT_ANSWER = (
    "from talu_cuda._build.loader import load_extension; print(load_extension('cpu').answer())"
)
PRINT_BACKENDS = """
import warnings
from talu_cuda._build import loader
warnings.simplefilter("always")
print(*map(loader.get_backend, ["cuda", "cpu", "cuda:0"]))
"""
# Not a ccache symlink, which needs PATH to find the real compiler.
SYSTEM_COMPILER = shutil.which("c++", path=os.defpath) or shutil.which("c++")
FALLBACK_WARNING = "RuntimeWarning: talu_cuda: the native"

# Logs its process id once per build of the CPU library, then blocks while the pause file exists.
_COMPILER_SCRIPT = """
case "$*" in *"-c "*module.cpp*)
    echo $$ >> "{root}/compiler_pids"
    while [ -e "{root}/pause" ]; do sleep 0.1; done
esac
exec "{compiler}" "$@"
"""


def make_load_script(*dtypes: str) -> str:
    """Prints each dtype's CUDA backend, then the dtype mask of the library behind every dtype."""
    return f"""
import torch, warnings
from talu_cuda._build.loader import load_extension
warnings.simplefilter("always")
for name in {dtypes}:
    print(name, "native" if load_extension("cuda", getattr(torch, name)) else "reference")
print(load_extension("cpu").get_masks())
"""


def copy_project(destination: Path, csrc: Path = REPOSITORY / "csrc") -> Path:
    ignore = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(csrc, destination / "csrc")
    for directory in ("talu_cuda", "benchmarks", "tests"):
        shutil.copytree(REPOSITORY / directory, destination / directory, ignore=ignore)
    for file in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / file, destination)
    return destination


class Sandbox:
    def __init__(self, root: Path) -> None:
        self.root = root
        # Every test has spaces in the paths of the package and the cache.
        self.project = copy_project(root / "the project", STUB_CSRC)
        self.header = self.project / "csrc/core/answer.h"
        self.cache = root / "the cache"
        self.pause_file = root / "pause"
        self.temp_directory = root / "tmp"
        self.temp_directory.mkdir()
        self._compiler = write_script(
            root / "c++", _COMPILER_SCRIPT.format(root=root, compiler=SYSTEM_COMPILER)
        )
        (root / "compiler_pids").touch()
        self._processes: list[subprocess.Popen] = []

    @property
    def compiler_pids(self) -> list[int]:
        """The compiler's process id for each build of the CPU library so far."""
        return [int(line) for line in (self.root / "compiler_pids").read_text().split()]

    def make_environment(
        self, torch_directory: Path | None = None, **overrides: object
    ) -> dict[str, str]:
        settings = {
            "PYTHONPATH": os.pathsep.join(str(p) for p in (self.project, torch_directory) if p),
            "TORCH_EXTENSIONS_DIR": self.cache,
            "TMPDIR": self.temp_directory,
            "CXX": self._compiler,
            "TORCH_NO_COMPILER_WRAPPER": 1,  # A ccache hit would not be counted as a build.
        }
        return make_environment(**settings | overrides)

    def run(
        self,
        code: str = PRINT_ANSWER,
        *,
        launcher: Sequence[str] = (),
        expected_status: int = 0,
        **settings,
    ) -> subprocess.CompletedProcess[str]:
        command = [*launcher, sys.executable, "-c", code]
        return run_command(command, self.root, self.make_environment(**settings), expected_status)

    def start(self, output: Path, **settings) -> subprocess.Popen:
        with output.open("w") as file:
            command, env = [sys.executable, "-c", PRINT_ANSWER], self.make_environment(**settings)
            self._processes.append(
                subprocess.Popen(command, cwd=self.root, env=env, stdout=file, stderr=file)
            )
        return self._processes[-1]

    def link_tools(self, *names: str) -> Path:
        """A directory to use as PATH, with only the named system tools."""
        directory = self.root / "tools"
        directory.mkdir()
        for name in names:
            (directory / name).symlink_to(shutil.which(name))
        return directory

    def edit_header(self, answer: str) -> None:
        self.header.write_text(self.header.read_text().replace("42", answer))

    def close(self) -> None:
        self.pause_file.unlink(missing_ok=True)
        for process in self._processes:
            process.kill()
            process.wait()
