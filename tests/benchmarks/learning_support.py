"""Small synthetic files in the publishers' formats, and ways to run the learning commands."""

import gzip
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.__main__ import main

ROOT = Path(__file__).parents[2]
RESULTS_0_1_0 = Path(__file__).parent / "results_0_1_0"


def write_mnist(directory: Path, train: int = 12, test: int = 6) -> Path:
    """Image i has label i % 10, which the height of a bright band encodes."""
    raw = directory / "MNIST/raw"
    raw.mkdir(parents=True, exist_ok=True)
    for prefix, count in (("train", train), ("t10k", test)):
        labels = np.arange(count, dtype=np.uint8) % 10
        pixels = np.random.default_rng(count).integers(64, size=(count, 28, 28), dtype=np.uint8)
        for image, label in zip(pixels, labels, strict=True):
            image[2 * label + 4 : 2 * label + 6] = 255
        files = {
            "images-idx3": struct.pack(">4I", 2051, count, 28, 28) + pixels.tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, count) + labels.tobytes(),
        }
        for kind, content in files.items():
            (raw / f"{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(content, mtime=0))
    return directory


def write_cifar(directory: Path) -> Path:
    """Two images a batch. Batch b has labels b and b + 1, and one lit pixel: green, at (3, 5)."""
    batches = directory / "cifar-10-batches-bin"
    batches.mkdir(parents=True, exist_ok=True)
    names = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]
    for number, name in enumerate(names, 1):
        records = np.zeros((2, 3073), np.uint8)
        records[:, 0] = number, number + 1
        records[:, 1 + 1024 + 3 * 32 + 5] = 200
        (batches / f"{name}.bin").write_bytes(records.tobytes())
    return directory


def run_command(*arguments: object) -> None:
    assert main([str(word) for word in arguments]) == 0


def get_error_line(capsys: pytest.CaptureFixture[str], *arguments: object) -> str:
    """The one line with which a command rejects its input."""
    capsys.readouterr()
    try:
        status = main([str(word) for word in arguments])
    except SystemExit as stop:
        status = stop.code
    printed = capsys.readouterr()
    assert (status, printed.out) == (2, "")
    (line,) = printed.err.splitlines()
    return line


def read_report(directory: Path) -> str:
    """report.md without the padding of its tables."""
    return re.sub(" +", " ", (directory / "report.md").read_text(encoding="utf-8"))


def run_on_two_ranks(*arguments: object) -> str:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", "benchmarks", "--", *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout
