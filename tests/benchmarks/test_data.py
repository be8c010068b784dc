"""MNIST and CIFAR-10: what is read, what is rejected, and what a download leaves behind."""

import gzip
import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch

from benchmarks import UserError
from benchmarks.learning import images
from benchmarks.learning.images import load_images

from .learning_support import write_cifar, write_mnist

CPU = torch.device("cpu")
IMAGES = "MNIST/raw/train-images-idx3-ubyte.gz"
LABELS = "MNIST/raw/t10k-labels-idx1-ubyte.gz"
BATCH = "cifar-10-batches-bin/data_batch_3.bin"


@pytest.fixture
def directory(tmp_path):
    return write_cifar(write_mnist(tmp_path / "data"))


def test_mnist_is_read_row_by_row(directory, device):
    mnist = load_images("mnist", directory, device)
    assert mnist.train.pixels.shape == (12, 28, 28, 1)
    assert mnist.train.pixels.device.type == device.type
    assert mnist.test.labels.tolist() == [0, 1, 2, 3, 4, 5]
    assert (mnist.test.pixels[3, :, 0, 0] == 255).nonzero().flatten().tolist() == [10, 11]


def test_cifar_planes_become_channels(directory):
    cifar = load_images("cifar10", directory, CPU)
    assert cifar.train.labels.tolist() == [1, 2, 2, 3, 3, 4, 4, 5, 5, 6]
    assert cifar.test.labels.tolist() == [6, 7]
    assert cifar.train.pixels.is_contiguous()
    assert cifar.train.pixels[4].nonzero().tolist() == [[3, 5, 1]]


def test_the_fingerprint_follows_the_images_and_not_their_packing(directory):
    packed = load_images("mnist", directory, CPU).fingerprint
    for path in list(directory.glob("MNIST/raw/*.gz")):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    assert load_images("mnist", directory / "MNIST/raw", CPU).fingerprint == packed
    assert load_images("mnist", directory, CPU, limit=8).fingerprint.startswith("8 + 6 images")
    path = directory / IMAGES.removesuffix(".gz")
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    assert load_images("mnist", directory, CPU).fingerprint != packed


def change_gzip_content(change):
    return lambda content: gzip.compress(change(gzip.decompress(content)))


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        (IMAGES, lambda content: b""),
        (IMAGES, lambda content: content[:-100]),
        (IMAGES, lambda content: content[:100] + bytes(8) + content[108:]),
        (IMAGES, lambda content: b"<html>Not found</html>"),
        (IMAGES, change_gzip_content(lambda content: content[:-784])),
        (IMAGES, change_gzip_content(lambda content: content[:10])),
        (LABELS, change_gzip_content(lambda content: content[:-1] + b"\x0a")),
        (LABELS, change_gzip_content(lambda content: content[:7] + b"\x05" + content[8:-1])),
        (BATCH, lambda content: b""),
        (BATCH, lambda content: content[:-1]),
        (BATCH, lambda content: content + b"\n"),
        (BATCH, lambda content: content[:3073]),
        (BATCH, lambda content: b"\x0a" + content[1:]),
    ],
)
def test_a_corrupt_file_is_named(directory, name, corrupt):
    (directory / name).write_bytes(corrupt((directory / name).read_bytes()))
    with pytest.raises(UserError, match=f"{name} is truncated or corrupt .*; replace it"):
        load_images("cifar10" if name == BATCH else "mnist", directory, CPU)


def test_a_full_size_file_must_have_the_published_checksum(directory):
    for path in directory.glob("cifar-10-batches-bin/*"):
        with path.open("r+b") as file:
            file.truncate(30_730_000)
    with pytest.raises(UserError, match=r"data_batch_1\.bin .*not the published one"):
        load_images("cifar10", directory, CPU)


@pytest.mark.parametrize(("dataset", "name"), [("mnist", LABELS), ("cifar10", BATCH)])
def test_a_missing_file_is_named(directory, dataset, name):
    (directory / name).unlink()
    with pytest.raises(UserError, match=f"{name} is missing; .*--data"):
        load_images(dataset, directory, CPU)


@pytest.fixture
def server_directory(directory, tmp_path, monkeypatch):
    """A directory that a loopback server offers in place of the publishers' servers."""
    pooch = pytest.importorskip("pooch")
    served = shutil.copytree(directory / "MNIST/raw", tmp_path / "server_directory")
    shutil.make_archive(served / "cifar", "gztar", directory, "cifar-10-batches-bin")
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in served.iterdir()}
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as http:
        url = f"http://127.0.0.1:{http.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
        monkeypatch.setattr(images, "MNIST_URL", url)
        monkeypatch.setattr(images, "MNIST_DOWNLOADS", hashes)
        monkeypatch.setattr(images, "CIFAR_URL", f"{url}cifar.tar.gz")
        monkeypatch.setattr(images, "CIFAR_HASH", hashes["cifar.tar.gz"])
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield served
        http.shutdown()


@pytest.mark.parametrize("dataset", ["mnist", "cifar10"])
def test_data_is_downloaded_once(directory, server_directory, dataset):
    expected = load_images(dataset, directory, CPU).fingerprint
    assert load_images(dataset, None, CPU).fingerprint == expected
    shutil.rmtree(server_directory)
    assert load_images(dataset, None, CPU).fingerprint == expected


@pytest.mark.parametrize("fail", [lambda path: path.unlink(), lambda path: path.write_text("cut")])
def test_a_failed_download_leaves_nothing_behind(server_directory, tmp_path, fail):
    fail(server_directory / "cifar.tar.gz")
    with pytest.raises(UserError, match=r"\Acould not download \S+cifar\.tar\.gz; .*--data.*\Z"):
        load_images("cifar10", None, CPU)
    assert list(tmp_path.glob("cache/*")) == []


@pytest.mark.parametrize(
    "relative_path",
    [
        "{prefix}.{kind}",
        "{prefix}.{kind}.gz",
        "MNIST/{prefix}-{kind}",
        "{prefix}-{kind}/{prefix}.{kind}",
        "MNIST/raw/{prefix}-{kind}/{prefix}-{kind}",
    ],
)
def test_mnist_is_found_as_archive_tools_unpack_it(directory, tmp_path, relative_path):
    unpacked_directory = tmp_path / "unpacked [1]"
    for archive in directory.glob("MNIST/raw/*.gz"):
        prefix, kind = archive.stem.split("-idx")
        path = unpacked_directory / relative_path.format(prefix=prefix, kind=f"idx{kind}")
        path.parent.mkdir(parents=True, exist_ok=True)
        content = archive.read_bytes()
        path.write_bytes(content if path.suffix == ".gz" else gzip.decompress(content))
    expected = load_images("mnist", directory, CPU).fingerprint
    assert load_images("mnist", unpacked_directory, CPU).fingerprint == expected
