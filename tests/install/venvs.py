"""Fresh virtual environments that symlink the packages of this one, including torch."""

import os
import subprocess
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path

from .processes import make_environment, run_command

TRAINING_SCRIPT = """
import torch, talu_cuda
from talu_cuda._build.loader import load_extension

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 40), talu_cuda.TaLU(), torch.nn.Linear(40, 1))
x = torch.randn(64, 2)
losses = []
for _ in range(40):
    loss = (model(x) - x.abs().sum(1, keepdim=True)).square().mean()
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.05 * parameter.grad
    losses.append(loss.item())
assert losses[-1] < losses[0] / 4 and model[1].alpha.item() != 1, losses
assert talu_cuda.backend("cpu") == "native"
print(load_extension("cpu").instruction_set(), talu_cuda.__file__)
"""


def link_entries(source: Path, destination: Path, exclude: str) -> None:
    """Mirror `source` with symlinks, without the relative path `exclude`."""
    name, _, remainder = exclude.partition("/")
    destination.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        if entry.name != name:
            (destination / entry.name).symlink_to(entry)
        elif remainder:
            link_entries(entry, destination / name, remainder)


class Venv:
    """Never activated, and with a space in its path."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.prefix = root / "the environment"
        venv.create(self.prefix, symlinks=True)
        self.python = self.prefix / "bin/python"
        self.site_packages = next(self.prefix.glob("lib/python*/site-packages"))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "talu_cuda" in entry.name or entry.name == "__pycache__":
                continue
            if entry.suffix == ".dist-info":
                # uv requires a real directory. Without RECORD, it cannot uninstall through links.
                link_entries(entry, self.site_packages / entry.name, exclude="RECORD")
            else:
                (self.site_packages / entry.name).symlink_to(entry)
        self._linked_names = {"__pycache__", *os.listdir(self.site_packages)}
        (self.prefix / "bin/ninja").symlink_to(Path(sysconfig.get_path("scripts"), "ninja"))

    def get_installed_names(self) -> set[str]:
        """The top-level names that an installer has added."""
        return set(os.listdir(self.site_packages)) - self._linked_names

    def run(
        self, *arguments: str | Path, launcher: Sequence[str] = (), **settings: object
    ) -> subprocess.CompletedProcess[str]:
        return run_command(
            [*launcher, self.python, *arguments], self.root, make_environment(**settings)
        )

    def pip_install(self, *arguments: str | Path) -> None:
        # With no index, requiring another torch is an error rather than a download.
        self.run("-m", "pip", "install", "--no-index", *arguments)
