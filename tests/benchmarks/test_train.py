"""The paper's networks, the training loop, and `python -m benchmarks train`."""

import copy
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.learning.images import load_images
from benchmarks.learning.loop import build_model, get_batch_sizes, train_model
from benchmarks.learning.networks import ResidualCNN, build_simple_cnn
from benchmarks.learning.settings import Settings
from talu_cuda import TaLU

from .learning_support import get_error_line, run_command, run_on_two_ranks, write_mnist

SETTINGS = Settings(dataset="mnist", learning_rate=0.01, batch_size=5, epochs=2)


@pytest.fixture
def data(tmp_path):
    return write_mnist(tmp_path)


def count_parameters(model):
    layers = [layer for layer in model.modules() if not list(layer.children())]
    return [count for layer in layers if (count := sum(p.numel() for p in layer.parameters()))]


def test_the_simple_network_is_table_1():
    counts = count_parameters(build_simple_cnn(TaLU))
    assert counts == [896, 1, 9248, 1, 18496, 1, 36928, 1, 73856, 1, 147584, 1, 262272, 1, 1290]
    assert sum(counts) == 550_577


def test_the_residual_network_is_table_2():
    model = ResidualCNN(TaLU)
    assert count_parameters(model) == [896, 1, *[9248, 1] * 6, 4_194_432, 1, 1290]
    # With silent blocks, only the shortcuts carry the stem's output to the classifier.
    for block in model.blocks:
        nn.init.zeros_(block[2].weight)
    images = torch.randn(2, 3, 32, 32)
    expected = model.classifier(model.stem(images).permute(0, 2, 3, 1).flatten(1))
    torch.testing.assert_close(model(images), expected)


@pytest.mark.parametrize(
    ("position", "order"),
    [("before", [nn.BatchNorm2d, nn.ELU]), ("after", [nn.ELU, nn.BatchNorm2d])],
)
@pytest.mark.parametrize("dense_norm", [True, False])
def test_batch_norm_has_the_requested_position(position, order, dense_norm):
    kinds = [
        type(layer)
        for layer in build_simple_cnn(nn.ELU, batch_norm=position, dense_norm=dense_norm)
    ]
    assert kinds[1:3] == order
    assert (kinds.count(nn.BatchNorm2d), kinds.count(nn.BatchNorm1d)) == (6, dense_norm)


@pytest.mark.parametrize(
    ("count", "ranks", "expected"),
    [(8, 1, [4, 4]), (9, 1, [4, 5]), (10, 1, [4, 4, 2]), (11, 2, [4, 7]), (3, 1, [3])],
)
def test_no_image_is_dropped_and_no_batch_is_too_small(count, ranks, expected):
    assert get_batch_sizes(count, 4, ranks) == expected


def test_the_loop_is_sgd_with_momentum(data):
    images = load_images("mnist", data, torch.device("cpu"))
    model = build_model(SETTINGS, images)
    reference = copy.deepcopy(model).double()
    last = train_model(model, SETTINGS, images)[-1]

    def compute_logits(pixels):
        return reference(pixels.permute(0, 3, 1, 2).double() / 255)

    optimizer = torch.optim.SGD(reference.parameters(), lr=0.01, momentum=0.9)
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):
        losses = []
        for batch in torch.randperm(12, generator=generator).split(5):
            optimizer.zero_grad()
            loss = F.cross_entropy(
                compute_logits(images.train.pixels[batch]), images.train.labels[batch]
            )
            loss.backward()
            optimizer.step()
            losses.append(loss.item() * len(batch))
    tested, labels = compute_logits(images.test.pixels), images.test.labels
    assert last.train_loss == pytest.approx(sum(losses) / 12, rel=1e-4)
    assert last.test_loss == pytest.approx(F.cross_entropy(tested, labels).item(), rel=1e-4)
    assert last.test_accuracy == pytest.approx(100 * (tested.argmax(1) == labels).sum().item() / 6)


def test_a_seed_gives_each_activation_the_same_weights(data):
    images = load_images("mnist", data, torch.device("cpu"))
    talu, relu, reseeded = (
        build_model(replace(SETTINGS, **change), images)[-1].weight
        for change in ({}, {"activation": "ReLU"}, {"seed": 1})
    )
    assert torch.equal(talu, relu)
    assert not torch.equal(talu, reseeded)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("position", ["before", "after"])
def test_a_graph_takes_the_steps_of_an_eager_run(tmp_path, position):
    images = load_images("mnist", write_mnist(tmp_path, 72, 16), torch.device("cuda"))
    settings = replace(SETTINGS, batch_norm=position, batch_size=16, learning_rate=0.001)
    models = [build_model(settings, images) for _ in range(2)]
    graphed, eager = (
        train_model(model, settings, images, graphs=graphs)
        for model, graphs in zip(models, (True, False), strict=True)
    )
    for actual, expected in zip(graphed, eager, strict=True):
        assert actual.train_loss == pytest.approx(expected.train_loss, rel=1e-2)
        assert actual.test_loss == pytest.approx(expected.test_loss, rel=1e-2)
    counters = [count.item() for count in models[0].buffers() if count.dtype == torch.int64]
    assert counters == [10] * 7


def parse_printed_numbers(label, output):
    (line,) = re.findall(f"^{label}: (.*?)%?$", output, re.MULTILINE)
    return [float(word) for word in line.split()]


def test_train_learns_and_prints_its_alphas(tmp_path, capsys, device):
    data = write_mnist(tmp_path, 60, 10)
    run_command("train", "--data", data, "--batch-size", 10, "--rate", 0.01, "--device", device)
    output = capsys.readouterr().out
    assert parse_printed_numbers("Test accuracy", output)[0] >= 80
    learned = parse_printed_numbers("Learned alphas", output)
    assert len(learned) == 7
    assert 1.0 not in learned


def test_train_takes_batch_norm(data, capsys, device):
    run_command("train", "--data", data, "--batch-norm", "--epochs", 1, "--device", device)
    assert "TaLU+BN on mnist, 435,889 parameters" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--epochs", "0"], "--epochs"),
        (["--rate", "nan"], "--rate"),
        (["--batch-size", "1"], "--batch-size"),
        (["--device", "cuda:99"], "--device"),
        (["--device", "cpu", "--precision", "tf32"], "--precision"),
        (["--colour"], "--colour"),
        (["--dataset", "cifar10"], "data_batch_1.bin"),
    ],
)
def test_bad_input_is_rejected_in_one_line(data, capsys, arguments, expected_text):
    assert expected_text in get_error_line(capsys, "train", "--data", data, *arguments)


@pytest.mark.slow
def test_two_ranks_train_as_one_process_does(tmp_path, capsys):
    # The last batch, of 5, does not divide evenly.
    arguments = ["train", "--data", write_mnist(tmp_path, 21), "--batch-size", 8, "--device", "cpu"]
    run_command(*arguments)
    single, distributed = capsys.readouterr().out, run_on_two_ranks(*arguments)
    assert "ranks 2" in distributed
    for label in ("Test accuracy", "Learned alphas"):
        expected = parse_printed_numbers(label, single)
        assert parse_printed_numbers(label, distributed) == pytest.approx(expected, abs=2e-4)
