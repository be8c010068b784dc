"""The Python code that only a GPU reaches, on a mock device."""

import dataclasses
import sys

import pytest
import torch

from benchmarks.__main__ import main
from benchmarks.learning import train
from benchmarks.learning.bank.training import Network, Rows, train_networks
from benchmarks.learning.images import load_images
from benchmarks.learning.loop import build_model, train_model
from benchmarks.learning.settings import Settings
from benchmarks.speed import combined, measure, precompile
from benchmarks.speed.cases import Case, Job
from benchmarks.speed.results import Results
from benchmarks.speed.timing import Step

from .learning_support import write_mnist
from .mock_cuda import CUDA, MILLISECONDS_PER_REPLAY

pytestmark = pytest.mark.usefixtures("short_timings")


def make_small_cuda_jobs():
    """One of the GPU's jobs per layer op and one network's, on small inputs."""
    jobs = {}
    for job in combined.make_jobs("cuda"):
        case = job.case
        if not case.is_network or (case.op, case.mode) == ("paper-cnn-after", "train"):
            shape = (2, 3, 8, 8) if case.is_network else (4, 6, 4, 4)[: len(case.shape)]
            names = ("talu", "relu") if case.is_network else job.implementations
            jobs.setdefault(case.op, Job(dataclasses.replace(case, shape=shape), names))
    return [*jobs.values(), Job(Case("paper-cnn", (2, 3, 8, 8), mode="memory"), ("original",))]


@pytest.mark.slow
def test_a_run_measures_device_time_from_graphs(mock_cuda, monkeypatch, tmp_path, capsys):
    jobs = make_small_cuda_jobs()
    monkeypatch.setattr(combined, "make_jobs", lambda device_type: jobs)
    assert main(["all", "--no-compile", "--no-plot", "--output", str(tmp_path)]) == 0
    assert "all on Mock GPU" in capsys.readouterr().out

    *timed_records, memory_record = Results.load(tmp_path / "all-cuda.json").records
    assert len(timed_records) == len(jobs) - 1
    microseconds_per_call = 1e3 * MILLISECONDS_PER_REPLAY / 2  # Two inputs per replay.
    for record in timed_records:
        assert record.errors == {}, record.case
        phase_count = 1 if record.case.is_network else 2
        assert record.microseconds["device"]["talu"] == [microseconds_per_call] * phase_count
        assert record.microseconds["wall"].keys() == record.microseconds["device"].keys()
        assert record.peak_bytes["talu"] == 4000
    assert memory_record.saved_bytes == {"original": 0}
    assert all(graph.reset.call_count == 1 for graph in mock_cuda.graphs)


@pytest.mark.parametrize(
    ("case", "requested", "expected"),
    [
        (Case("talu", (2**22, 1)), ["device", "wall"], ["device", "wall"]),
        (Case("talu", (2**23, 1)), ["device", "wall"], ["device"]),
        (Case("talu", (2**23, 1)), ["wall"], ["wall"]),
        (Case("resnet18", (1, 3, 224, 224)), ["device", "wall"], ["wall"]),
        (Case("paper-cnn", (2048, 3, 32, 32)), ["device", "wall"], ["device", "wall"]),
    ],
)
def test_a_case_that_keeps_the_gpu_busy_gets_one_timer(case, requested, expected):
    assert measure.select_timers(case, "cuda", requested) == expected


def test_a_compile_worker_runs_its_task_on_the_gpu(mock_cuda, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    dtypes = []
    monkeypatch.setattr(Step, "run_once", lambda s: dtypes.append(s.input_pool[0].inputs[0].dtype))
    task = Job(Case("norm", (4, 6, 4, 4), "bf16"), ("relu",))
    precompile._compile_task(task, CUDA, 1, torch.get_num_threads())
    assert dtypes == [torch.bfloat16]
    assert mock_cuda.torch_module.cuda.empty_cache.call_count == 1


@pytest.mark.parametrize("position", ["before", "after"])
def test_graph_replays_train_as_eager_steps_do(mock_cuda, tmp_path, position):
    images = load_images("mnist", write_mnist(tmp_path, 14, 2), CUDA)
    settings = Settings(
        dataset="mnist", batch_norm=position, learning_rate=0.01, batch_size=4, epochs=2
    )
    graphed_model, eager_model = (build_model(settings, images) for _ in range(2))
    graphed = train_model(graphed_model, settings, images, graphs=True)
    eager = train_model(eager_model, settings, images, graphs=False)
    assert mock_cuda.replay_count == 3  # Six full batches, of which three are warm-up steps.
    assert [epoch[:4] for epoch in graphed] == [pytest.approx(epoch[:4]) for epoch in eager]
    torch.testing.assert_close(graphed_model.state_dict(), eager_model.state_dict())


def test_train_runs_on_a_gpu_without_the_download_library(mock_cuda, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "pooch", None)
    arguments = ["--data", str(write_mnist(tmp_path, 8, 2)), "--batch-size", "2", "--epochs", "1"]
    assert train.__name__ in sys.modules  # Or the fixture could not have given it the mock.
    assert main(["train", "--batch-norm", *arguments]) == 0
    output = capsys.readouterr().out
    assert "device Mock GPU" in output
    assert "precision bf16" in output
    assert mock_cuda.replay_count == 1


def test_graph_replays_train_the_bank_networks_as_eager_steps_do(mock_cuda):
    rows = Rows(torch.rand(20, 3), torch.arange(20.0) % 2)
    networks = [Network(2, 1.2, 0), Network(3, 0.1, 1)]
    graphed, eager = (
        train_networks(networks, "TaLU", rows, rows, steps=6, device=CUDA, graphs=graphs)
        for graphs in (True, False)
    )
    assert mock_cuda.replay_count == 3
    torch.testing.assert_close(graphed, eager)
