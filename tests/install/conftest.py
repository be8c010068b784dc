import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest
import torch

from .sandbox import Sandbox
from .venvs import link_entries


@pytest.fixture
def sandbox(tmp_path: Path) -> Iterator[Sandbox]:
    with closing(Sandbox(tmp_path)) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def warm_cache(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A cache that holds the stub's CPU library."""
    sandbox = Sandbox(tmp_path_factory.mktemp("warm"))
    result = sandbox.run()
    assert result.stdout == "42\n"
    assert "compiling the CPU kernels" in result.stderr
    return sandbox.cache


@pytest.fixture
def warm_sandbox(sandbox: Sandbox, warm_cache: Path) -> Sandbox:
    shutil.copytree(warm_cache, sandbox.cache)
    return sandbox


@pytest.fixture(scope="session")
def other_torch(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A directory with another torch: TALU_OTHER_TORCH, or this one with another version."""
    if directory := os.environ.get("TALU_OTHER_TORCH"):
        return Path(directory)
    original, copy = Path(torch.__file__).parent, tmp_path_factory.mktemp("other") / "torch"
    link_entries(original, copy, exclude="version.py")
    version = (original / "version.py").read_text()
    (copy / "version.py").write_text(version.replace(torch.__version__, "2.99.0"))
    return copy.parent
