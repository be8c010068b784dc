"""Where binaries are stored. A binary's file name records what it was built from and for."""

import atexit
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from .description import Library
from .loader import DTYPES
from .targets import Version, parse_version

# setup.py puts ahead-of-time binaries here.
PREBUILT_DIRECTORY = Path(__file__).resolve().parent
_FILE_NAME = re.compile(r"\w+-(.+)-([0-9a-f]{16})-([^-]+)(?:-nvcc(\d+\.\d+)-(\w+))?\.so")


@dataclass(frozen=True)
class Binary:
    path: Path
    torch_version: str
    digest: str
    targets: list[str]
    nvcc_version: Version | None
    dtypes: Sequence[str]


def get_file_stem(library: Library) -> str:
    """The part of a file name that all targets and dtypes of one library share."""
    return f"{library.name}-{torch.__version__}-{library.digest}"


def get_file_name(library: Library, targets: Sequence[str], nvcc_version: Version | None) -> str:
    suffix = f"-nvcc{nvcc_version}-{'_'.join(library.dtypes)}" if nvcc_version else ""
    return f"{get_file_stem(library)}-{'_'.join(targets)}{suffix}.so"


def find_binaries(library: Library, directory: Path) -> Iterator[Binary]:
    """Every build of `library` in `directory`, whatever it was built for."""
    for path in sorted(directory.glob(f"{library.name}-*.so")):
        if match := _FILE_NAME.fullmatch(path.name):
            torch_version, digest, targets, nvcc, dtype_list = match.groups()
            nvcc_version = parse_version(nvcc) if nvcc else None
            dtypes = dtype_list.split("_") if dtype_list else DTYPES
            yield Binary(path, torch_version, digest, targets.split("_"), nvcc_version, dtypes)


def get_cache_directory() -> Path:
    """Our directory in torch's extension cache. Asking torch would cost a slow import."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.path.join(user_cache, "torch_extensions")
    return Path(root, "talu_cuda").absolute()


def get_writable_directory() -> Path:
    """The cache directory or, if it is read-only, one that only this user can write to."""
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return _get_private_directory()
    return directory


@cache
def _get_private_directory() -> Path:
    directory = Path(tempfile.gettempdir(), f"talu_cuda-{os.geteuid()}")
    try:
        directory.mkdir(mode=0o700)
    except FileExistsError:
        # Any user can create this path first, and code is loaded from it.
        status = directory.lstat()
        if status.st_uid != os.geteuid() or status.st_mode & ~stat.S_ISGID != stat.S_IFDIR | 0o700:
            directory = Path(tempfile.mkdtemp(prefix="talu_cuda-"))
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
