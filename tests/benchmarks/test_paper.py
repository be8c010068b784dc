"""`python -m benchmarks paper`: what it runs, what it saves, and what it reports."""

import json
import math
import os
from argparse import ArgumentParser
from dataclasses import replace

import pytest
from matplotlib.figure import Figure

from benchmarks.learning import paper
from benchmarks.learning.images import load_images
from benchmarks.learning.loop import Epoch, build_model, train_model
from benchmarks.learning.paper.results import Result
from benchmarks.learning.paper.selection import select_runs
from benchmarks.learning.settings import ACTIVATIONS, Settings

from .learning_support import (
    RESULTS_0_1_0,
    get_error_line,
    read_report,
    run_command,
    run_on_two_ranks,
    write_mnist,
)

RUN = Settings(dataset="cifar10", batch_norm="after", learning_rate=0.01, batch_size=512, epochs=25)


def select_runs_for(*arguments):
    parser = ArgumentParser()
    paper.add_arguments(parser)
    return select_runs(parser.parse_args(arguments), "fp32")


def test_the_default_runs_are_the_papers():
    runs = select_runs_for("--seeds", "1")
    tables = {(r.dataset, r.network, r.method, r.learning_rate) for r in runs if r.epochs == 25}
    curves = [(r.dataset, r.network, r.method, r.learning_rate) for r in runs if r.epochs == 50]
    assert (len(runs), len(tables)) == (144 + 9, 144)
    assert sorted(curves) == sorted(("cifar10", "simple", name, 0.001) for name in ACTIVATIONS)


def test_the_main_claim_runs_first_and_then_one_seed_of_the_rest():
    runs = select_runs_for()
    assert [(r.dataset, r.network, r.learning_rate, r.seed, r.method) for r in runs[:18]] == [
        ("cifar10", "simple", rate, seed, method)
        for rate in (0.01, 0.1)
        for seed in range(3)
        for method in ("TaLU+BN", "ReLU+BN", "ELU+BN")
    ]
    assert [r.seed for r in runs[18:]] == [0] * 147 + [1] * 147 + [2] * 147


def test_runs_without_batch_norm_are_shared_among_its_configurations():
    arguments = "--seeds 1 --parts tables --activations talu TaLU --norm-side before after"
    positions = [r.batch_norm for r in select_runs_for(*arguments.split())]
    assert [positions.count(position) for position in (None, "before", "after")] == [8, 8, 8]


@pytest.fixture
def no_rendering(monkeypatch):
    """Rendering takes most of a report's time, so only one test does it."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


@pytest.fixture
def sweep(tmp_path, device, no_rendering):
    """The arguments of a command that makes one tiny run per seed."""
    arguments = "paper --datasets mnist --networks simple --batch-norm with --rates 0.01 --epochs 1"
    paths = ["--data", write_mnist(tmp_path / "data", 4, 2), "--output", tmp_path / "out"]
    return [*arguments.split(), "--activations", "TaLU", "--device", device, *paths]


def read_saved(tmp_path):
    return {path.name: path.read_text() for path in tmp_path.glob("out/*.json")}


def test_an_interrupted_sweep_resumes_with_nothing_lost(sweep, tmp_path, monkeypatch):
    def interrupt_the_second_save(_):
        if read_saved(tmp_path):
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(os, "fsync", interrupt_the_second_save)
        run_command(*sweep, "--seeds", 2)
    first = read_saved(tmp_path)
    assert len(first) == len(list(tmp_path.glob("out/*"))) == 1

    run_command(*sweep, "--seeds", 2)
    assert read_saved(tmp_path).items() > first.items()
    results = [json.loads(text) for _, text in sorted(read_saved(tmp_path).items())]
    assert [result["settings"]["seed"] for result in results] == [0, 1]
    assert {"device", "backend", "torch", "talu_cuda"} <= results[0]["environment"].keys()
    assert len(results[0]["alphas"]) == 7


def test_other_settings_or_data_make_another_run(sweep, tmp_path):
    run_command(*sweep, "--seeds", 1)
    run_command(*sweep, "--seeds", 1, "--pixels", "scaled")
    write_mnist(tmp_path / "data", 5, 2)
    run_command(*sweep, "--seeds", 1)
    assert len(read_saved(tmp_path)) == 3
    assert read_report(tmp_path / "out").count("| TaLU+BN | 0.01 | 100.00 | 99.23 |") == 3


def test_the_time_limit_stops_cleanly(sweep, tmp_path, capsys):
    run_command(*sweep, "--seconds", 1e-9)
    assert "Time limit reached at run 1 of 3" in capsys.readouterr().out
    assert read_saved(tmp_path) == {}
    assert "not run" in read_report(tmp_path / "out")


def test_a_non_finite_loss_ends_the_run_with_its_epoch(tmp_path, device):
    images = load_images("mnist", write_mnist(tmp_path, 8, 2), device)
    settings = replace(RUN, batch_norm=None, pixels="raw", learning_rate=1e20, batch_size=2)
    steps = []
    epochs = train_model(
        build_model(settings, images), settings, images, on_step=lambda: steps.append(1)
    )
    assert (len(epochs), len(steps)) == (1, 4)

    Result(settings, {}, epochs, [math.nan]).save(tmp_path)
    (path,) = tmp_path.glob("*.json")
    content = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert content["exploded"]
    assert Result.from_json(content).diverged


def save_result(directory, test, *, device="Device A", seconds=2.0, alphas=(), **changes):
    epoch = Epoch(math.nan if test is None else 0.1, 99.0, 1.0, test or 10.0, seconds)
    Result(replace(RUN, **changes), {"device": device}, [epoch], list(alphas)).save(directory)


def write_report(directory):
    run_command("paper", "--report-only", "--output", directory)
    return read_report(directory)


def test_the_report_puts_the_measured_figures_beside_the_papers(tmp_path):
    for seed, test in enumerate([70.0, 72.0, 74.0, None]):
        save_result(tmp_path, test, seed=seed, alphas=[0.5, 1.0 + seed])
    save_result(tmp_path, None, activation="ELU", batch_norm=None, learning_rate=0.1)
    save_result(tmp_path, 60.0, activation="ELU", batch_norm=None, learning_rate=0.001, epochs=50)
    text = write_report(tmp_path)
    for expected in [
        "| TaLU+BN | 0.01 | 100.00 | 72.62 | 99.00 ± 0.00 | 72.00 ± 2.00 | 4 (1 diverged) | 2.000",
        "| ELU | 0.1 | diverged | 10.00 | diverged | diverged | 1 | - |",
        "| ReLU+BN | 0.1 | 100.00 | 80.00 | not run | not run | 0 | - |",
        "### Table 6: residual CNN on MNIST\n\nNot run.",
        "| Table 3, TaLU+BN, learning rate 0.01 | 0.50 ± 0.00, 2.00 ± 1.00 |",
        "| 2 of 2 | 0.62 (n = 1) |",
        "| ELU | 99.00 | 60.00 | 1 | 2.000 |",
    ]:
        assert expected in text
    for name in ("accuracy-1.png", "alphas-1.png", "curves-1.png"):
        assert f"]({name})" in text
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("no_rendering")
def test_the_report_never_averages_over_settings_or_times_over_devices(tmp_path):
    changes = [
        {"epochs": 5},
        {"batch_size": 64},
        {"limit": 100},
        {"data": "other"},
        {"pixels": "raw"},
        {"weight_init": "he"},
        {"precision": "bf16"},
        {"batch_norm": "before"},
        {"dense_norm": False},
    ]
    for change in changes:
        save_result(tmp_path, 50.0, **change)
    save_result(tmp_path, 70.0)
    save_result(tmp_path, 70.0, seed=1, device="Device B", seconds=1.0)
    text = write_report(tmp_path)
    assert text.count("| 99.00 | 50.00 | 1 |") == len(changes)
    assert "| 70.00 ± 0.00 | 2 | 2.000 (Device A), 1.000 (Device B) |" in text


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--activations", "Mish"], "--activations"),
        (["--rates", "0.5"], "--rates"),
        (["--seeds", "0"], "--seeds"),
        (["--parts", "curves"], "--parts"),
        (["--datasets", "mnist", "cifar10"], "data_batch_1.bin"),
        (["--output", os.devnull], "--output"),
    ],
)
def test_bad_input_is_rejected_before_any_training(
    sweep, tmp_path, capsys, arguments, expected_text
):
    assert expected_text in get_error_line(capsys, *sweep, *arguments)
    assert not (tmp_path / "out").exists()


def test_a_corrupt_result_is_named(sweep, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/cut.json").write_text('{"settings": {')
    assert "cut.json is not a result" in get_error_line(capsys, *sweep)


@pytest.mark.slow
def test_ranks_share_the_runs(sweep, tmp_path):
    output = run_on_two_ranks(*sweep, "--seeds", 6)
    assert [output.count(f"[{number}/6]") for number in range(1, 7)] == [1] * 6
    assert output.count("Report of") == output.count("Report of 6 runs") == 1
    assert len(read_saved(tmp_path)) == 6


def test_a_result_of_version_0_1_0_is_saved_again_unchanged(tmp_path):
    (path,) = RESULTS_0_1_0.glob("paper/*.json")
    Result.from_json(json.loads(path.read_text())).save(tmp_path)
    assert (tmp_path / path.name).read_text() == path.read_text()
