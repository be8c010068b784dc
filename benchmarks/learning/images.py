"""MNIST and CIFAR-10, from their publishers' files."""

import gzip
import hashlib
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import UserError
from .networks import CLASS_COUNT

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_DOWNLOADS = {
    "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}
CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR_HASH = "md5:c32a1d4ab5d03f1284b67883e8d87530"
CIFAR_DIRECTORY = "cifar-10-batches-bin"
CIFAR_BATCHES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32

# Size and MD5 after decompression. A file of another size is accepted as a subset.
PUBLISHED_CHECKSUMS = {
    "train-images-idx3-ubyte": (47_040_016, "6bbc9ace898e44ae57da46a324031adb"),
    "train-labels-idx1-ubyte": (60_008, "a25bea736e30d166cdddb491f175f624"),
    "t10k-images-idx3-ubyte": (7_840_016, "2646ac647ad5339dbf082846283269ea"),
    "t10k-labels-idx1-ubyte": (10_008, "27ae3e4e09519cfbb04c329615203637"),
    "data_batch_1.bin": (30_730_000, "5dd7e06a14cb22eb9f671a540d1b7c25"),
    "data_batch_2.bin": (30_730_000, "5ea93a67294ea407fff1d09f752e9692"),
    "data_batch_3.bin": (30_730_000, "942cd6a4bcdd0dd3c604fbe906cb4421"),
    "data_batch_4.bin": (30_730_000, "ae636b3ba5c66a11e91e8cb52e771fcb"),
    "data_batch_5.bin": (30_730_000, "53f37980c15c3d472c316c40844f3f0d"),
    "test_batch.bin": (30_730_000, "803d5f7f4d78ea53de84dbe85f74fb6d"),
}


class Split(NamedTuple):
    pixels: Tensor  # uint8 [images, height, width, channels]
    labels: Tensor


@dataclass(frozen=True)
class Images:
    train: Split
    test: Split
    fingerprint: str  # Distinguishes results on other data.


type _Arrays = tuple[np.ndarray, np.ndarray]


def load_images(
    dataset: str, directory: Path | None, device: torch.device, limit: int | None = None
) -> Images:
    """Loads `dataset` onto `device` from `directory`, or downloads it if that is None."""
    splits, checksum = [], 0
    for pixels, labels in READERS[dataset](directory):
        pixels, labels = pixels[:limit].copy(), labels[:limit].astype(np.int64)
        checksum = zlib.crc32(labels.data, zlib.crc32(pixels.data, checksum))
        splits.append(Split(*(torch.from_numpy(array).to(device) for array in (pixels, labels))))
    train, test = splits
    return Images(train, test, f"{len(train.labels)} + {len(test.labels)} images, {checksum:08x}")


def _read_mnist(directory: Path | None) -> tuple[_Arrays, _Arrays]:
    from torchvision.datasets import mnist  # Slow to import.

    def read_idx(name: str, parse: Callable[[str], Tensor]) -> tuple[Path, np.ndarray]:
        if directory is None:
            path = _download_file(f"{MNIST_URL}{name}.gz", MNIST_DOWNLOADS[f"{name}.gz"])
        else:
            # Archive tools restore the name in the gzip header, such as train-images.idx3-ubyte,
            # and some put the file in a directory named after the archive.
            pattern = name.replace("-idx", "[-.]idx")
            patterns = (f"{name}.gz", pattern, f"{pattern}.gz", f"{pattern}/{pattern}")
            path = _find_file(directory, ("MNIST/raw", "MNIST", "raw", "."), patterns)
        with tempfile.NamedTemporaryFile() as file:  # The parser reads only uncompressed files.
            file.write(_verify_checksum(path, name, _read_file(path)))
            file.flush()
            try:
                return path, parse(file.name).numpy()
            except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise _make_corrupt_file_error(path, "it does not match its IDX header") from error

    def read_split(prefix: str) -> _Arrays:
        images_path, pixels = read_idx(f"{prefix}-images-idx3-ubyte", mnist.read_image_file)
        labels_path, labels = read_idx(f"{prefix}-labels-idx1-ubyte", mnist.read_label_file)
        if pixels.shape[1:] != (28, 28):
            raise _make_corrupt_file_error(images_path, f"images of shape {pixels.shape[1:]}")
        if len(labels) != len(pixels):
            cause = f"{len(labels)} labels for {len(pixels)} images"
            raise _make_corrupt_file_error(labels_path, cause)
        _check_labels(labels_path, labels)
        return pixels[..., None], labels

    return read_split("train"), read_split("t10k")


def _read_cifar(directory: Path | None) -> tuple[_Arrays, _Arrays]:
    if directory is None:
        archive = _download_file(CIFAR_URL, CIFAR_HASH)
        with tarfile.open(archive) as tar:  # Read in place: nothing can be left half unpacked.
            members = {
                Path(member.name).name: file.read()
                for member in tar
                if (file := tar.extractfile(member))
            }
        files = {archive / name: members[name] for name in CIFAR_BATCHES}
    else:
        paths = [_find_file(directory, (CIFAR_DIRECTORY, "."), [name]) for name in CIFAR_BATCHES]
        files = {path: _read_file(path) for path in paths}

    # The format has no header, so truncation at a record boundary shows only in the sizes.
    batch_bytes = max(map(len, files.values())) // CIFAR_RECORD_BYTES * CIFAR_RECORD_BYTES
    batches = []
    for path, content in files.items():
        if len(content) != batch_bytes:
            raise _make_corrupt_file_error(path, f"{len(content)} bytes are not a whole batch")
        _verify_checksum(path, path.name, content)
        batch = np.frombuffer(content, np.uint8).reshape(-1, CIFAR_RECORD_BYTES)
        _check_labels(path, batch[:, 0])
        batches.append(batch)

    def unpack_records(records: np.ndarray) -> _Arrays:
        return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0]

    return unpack_records(np.concatenate(batches[:-1])), unpack_records(batches[-1])


READERS: dict[str, Callable[[Path | None], tuple[_Arrays, _Arrays]]] = {
    "cifar10": _read_cifar,
    "mnist": _read_mnist,
}


def _download_file(url: str, known_hash: str) -> Path:
    import pooch  # Only here, so that machines that bring their data need not have it.

    name, cache = url.rpartition("/")[2], pooch.os_cache("talu_cuda")
    try:
        return Path(str(pooch.retrieve(url, known_hash, name, cache, progressbar=True)))
    except (OSError, ValueError) as error:  # ValueError is pooch's "wrong checksum".
        cause = " ".join(str(error).split())
        raise UserError(
            f"could not download {url}; retry, or download it yourself and pass --data ({cause})"
        ) from error


def _find_file(directory: Path, subdirectories: Sequence[str], patterns: Sequence[str]) -> Path:
    """The first match of the glob patterns. The first of each sequence is the published name."""
    for subdirectory, pattern in product(subdirectories, patterns):
        for path in sorted((directory / subdirectory).glob(pattern)):
            if path.is_file():
                return path
    expected_path = directory / subdirectories[0] / patterns[0]
    raise UserError(f"{expected_path} is missing; put it there, or omit --data to download it")


def _read_file(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise _make_corrupt_file_error(path, str(error)) from error
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); check its permissions") from error


def _verify_checksum(path: Path, name: str, content: bytes) -> bytes:
    size, md5 = PUBLISHED_CHECKSUMS[name]
    if len(content) == size and hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise _make_corrupt_file_error(path, "its checksum is not the published one")
    return content


def _check_labels(path: Path, labels: np.ndarray) -> None:
    if len(labels) < 2:
        raise _make_corrupt_file_error(path, "fewer than 2 images")
    if labels.max() >= CLASS_COUNT:
        raise _make_corrupt_file_error(path, f"label {labels.max()}")


def _make_corrupt_file_error(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} is truncated or corrupt ({cause}); replace it, or omit --data to download it"
    )
