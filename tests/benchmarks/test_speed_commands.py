"""The speed commands as a user runs them, on their smallest cases."""

import itertools
import os
import subprocess
import sys

import pytest

import talu_cuda
from benchmarks.__main__ import COMMANDS, main
from benchmarks.speed import comparison, networks, schedule
from benchmarks.speed.results import Record, Results

USER_MODULE = "tests.benchmarks.user_networks"
SMALLEST = ["--device", "cpu", "--only", "2^4"]


@pytest.fixture(autouse=True)
def _run_in_temporary_directory(monkeypatch, tmp_path, short_timings):
    monkeypatch.setattr(comparison, "MAX_STABLE_SPREAD", float("inf"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def load_saved(tmp_path):
    return lambda name: Results.load(tmp_path / "benchmark-results" / name)


def list_cases(capsys, arguments):
    assert main([*arguments.split(), "--device", "cpu", "--list", "--no-compile"]) == 0
    return capsys.readouterr().out.splitlines()


def test_the_default_command_prints_one_table_and_saves_its_results(tmp_path, load_saved, capsys):
    assert main(SMALLEST) == 0
    output, progress = capsys.readouterr()
    assert "[1/1" in progress
    assert sum(line.startswith("───") for line in output.splitlines()) == 1
    assert "talu_cuda is faster" in output
    saved = load_saved("overview-cpu.json")
    assert saved.environment["backend"] == talu_cuda.backend("cpu")
    assert {"device", "torch", "python", "threads"} <= set(saved.environment)
    assert {"talu", "relu", "elu"} <= set(saved.records[0].microseconds["wall"])
    assert (tmp_path / "benchmark-results" / "overview-cpu.png").is_file()
    assert "Saved benchmark-results/overview-cpu.png" in output


def test_details_are_printed_on_request(capsys):
    assert main(["activation", *SMALLEST, "fp32", "shared", "--details", "--no-plot"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    for expected in ("GB/s", "Spread", "Peak memory", "copy moves the same bytes"):
        assert expected in output


@pytest.mark.parametrize("option", ["--no-compile", "--brief", "--targets"])
def test_only_the_targets_option_prints_verdicts(capsys, option):
    assert main(["activation", *SMALLEST, "fp32", "shared", "--no-plot", option]) == 0
    assert ("Verdict" in capsys.readouterr().out) == (option == "--targets")


def test_a_users_shape_gets_no_verdict_from_its_saved_results(capsys):
    arguments = "blocks --device cpu --shape 4x3x4x4 --only norm fp32 --no-compile --no-plot"
    assert main(arguments.split()) == 0
    assert main(["summary", "--targets", "benchmark-results/blocks-cpu.json"]) == 0
    output = capsys.readouterr().out
    assert "| BatchNorm → TaLU" in output
    assert "Verdict" not in output


def test_the_profile_lists_each_implementations_kernels(capsys):
    assert main([*SMALLEST, "--contenders", "elu", "--profile", "--no-plot"]) == 0
    output = capsys.readouterr().out
    assert "talu 2^4 fp32: elu" in output
    assert "1x aten::elu_backward" in output


def test_a_second_run_keeps_the_first_ones_results(load_saved):
    for name in ("relu", "elu"):
        assert main([*SMALLEST, "--contenders", name, "--no-plot"]) == 0
    assert list(load_saved("overview-cpu.json").records[0].peak_bytes) == ["relu"]
    assert list(load_saved("overview-cpu-2.json").records[0].peak_bytes) == ["elu"]


@pytest.mark.parametrize("finished_count", [0, 2])
def test_an_interrupted_run_keeps_the_finished_cases(monkeypatch, tmp_path, finished_count):
    measure_job, call_counter = schedule.measure_job, itertools.count()

    def measure_or_interrupt(*arguments):
        if next(call_counter) == finished_count:
            raise KeyboardInterrupt
        return measure_job(*arguments)

    monkeypatch.setattr(schedule, "measure_job", measure_or_interrupt)
    assert main(["activation", *SMALLEST, "--contenders", "talu", "--output", "."]) == 130
    record_counts = [len(Results.load(path).records) for path in tmp_path.iterdir()]
    assert record_counts == ([finished_count] if finished_count else [])


def test_a_repeated_case_replaces_its_record_unless_it_failed(monkeypatch, load_saved, capsys):
    def measure_jobs(jobs, *_):
        yield from ((i, Record(jobs[i].case, {"wall": {"talu": [1]}})) for i in (1, 0))
        yield 0, Record(jobs[0].case, {"wall": {"talu": [2]}})
        yield 1, Record(jobs[1].case, errors={"compiled relu": "out of memory"})

    monkeypatch.setattr("benchmarks.speed.runner.measure_jobs", measure_jobs)
    assert main(["activation", *SMALLEST, "--no-plot"]) == 0
    assert "2 of 6 cases" in " ".join(capsys.readouterr().out.split())
    records = load_saved("activation-cpu.json").records
    assert [(r.get_time("talu", "wall"), list(r.errors)) for r in records] == [
        (2, []),
        (1, ["compiled relu"]),
    ]


def test_a_wrong_result_fails_the_run(monkeypatch, load_saved):
    monkeypatch.setattr(talu_cuda, "talu", lambda x, alpha, inplace: x * alpha)
    with pytest.raises(SystemExit, match="talu_cuda failed"):
        main([*SMALLEST, "--no-plot"])
    assert list(load_saved("overview-cpu.json").records[0].errors) == ["talu"]


def test_options_select_cases_and_implementations(capsys):
    arguments = "blocks --only norm 7x64x16x16 bf16 contiguous --only linear 7x128 --batch-size 7"
    assert list_cases(capsys, arguments) == [
        "norm 7x64x16x16 bf16: talu, relu, one-liner, elu",
        "linear 7x128 fp32: talu, unfolded, relu",
    ]


def test_a_user_selects_the_shape_and_dtype(capsys):
    assert list_cases(capsys, "activation --shape 3,5 --dtype fp16 --contenders talu") == [
        "talu 3x5 fp16: talu",
        "talu 3x5 fp16 per-channel: talu",
    ]
    # Two values per channel are too few for BatchNorm, and pooling needs four dimensions.
    lines = list_cases(capsys, "blocks --shape 2x5 --dtype fp64")
    assert {line.split(":")[0] for line in lines} == {
        f"{op} 2x5 fp64" for op in ("talu", "bias", "add", "gated", "gated-packed", "linear")
    }
    assert {line.split()[2] for line in list_cases(capsys, "blocks --dtype fp16 --only bias")} == {
        "fp16",
        "fp16:",
    }


@pytest.mark.parametrize(
    ("name", "activation", "timed_shapes"),
    [
        ("squeezenet1_1", "ReLU", [(2, 3, 32, 32)] * 2 + [(1, 3, 32, 32)]),
        ("test_efficientnet", "SiLU", [(2, 3, 32, 32)] * 2 + [(1, 3, 32, 32)]),
        (f"{USER_MODULE}:build_image_network", "SiLU", [(2, 3, 32, 32)] * 2 + [(1, 3, 32, 32)]),
        (f"{USER_MODULE}:build_token_network", "GELU", [(3, 7)] * 2),
    ],
)
@pytest.mark.slow
def test_a_user_selects_a_network(load_saved, capsys, name, activation, timed_shapes):
    arguments = f"--model {name} --image-size 32 --batch-size 2 --contenders talu original"
    assert main(["models", "--device", "cpu", "--no-plot", *arguments.split()]) == 0
    *timed_records, memory_record, coverage_record = load_saved("models-cpu.json").records
    assert [record.case.shape for record in timed_records] == timed_shapes
    assert {tuple(r.microseconds["wall"]) for r in timed_records} == {("talu", "original")}
    assert list(memory_record.saved_bytes) == ["talu", "original"]
    assert list(coverage_record.sites) == ["fused", "fusable"]
    lines = capsys.readouterr().out.splitlines()
    assert ["Case", "talu_cuda", activation] in [line.split() for line in lines]
    assert max(map(len, lines)) <= 100


def test_the_default_networks_exist(capsys):
    pytest.importorskip("diffusers")
    names = {line.split()[0] for line in list_cases(capsys, "models")}
    assert all(map(networks.is_network_name, names))
    assert len(list_cases(capsys, "models --only memory")) == 13


def test_a_sweep_without_compilation_evaluates_every_case(load_saved, capsys):
    arguments = "--seed 2 --cases 12 --max-elements 100 --no-growth --no-compile --no-plot"
    assert main(["sweep", "--device", "cpu", *arguments.split()]) == 0
    assert "worst first" in capsys.readouterr().out
    saved = load_saved("sweep-cpu.json")
    assert saved.environment["seed"] == "2"
    assert len(comparison.SWEEP_RANDOM.compute_ratios(saved.records)) == 12


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("overview", "--only 2^99"),
        ("overview", "--contenders gelu"),
        ("overview", "--seconds 0"),
        ("overview", "--workers many"),
        ("overview", "--device tpu"),
        ("overview", "--device cuda:99"),
        ("overview", "--clock device"),
        ("overview", "--output file"),
        ("overview", "--unknown"),
        ("activation", "--shape 64"),
        ("activation", "--shape 4x0x3"),
        ("activation", "--shape 4x1.5"),
        ("activation", "--shape 2^60"),
        ("activation", "--dtype int8"),
        ("blocks", "--shape 99999x99999x999"),
        ("blocks", "--shape 4x4 --batch-size 2"),
        ("models", "--model resnet0"),
        ("models", "--model fasterrcnn_resnet50_fpn"),
        ("models", "--image-size 0"),
        ("models", "--model missing_module:build"),
        ("models", f"--model {USER_MODULE}:missing_function"),
        ("models", f"--model {USER_MODULE}:build_nothing"),
        ("blocks", "--shape 4x4 --targets"),
    ],
)
def test_a_bad_option_gets_one_line_that_names_it(command, arguments, tmp_path, capsys):
    (tmp_path / "file").write_text("content")
    assert main([command, "--device", "cpu", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert arguments.split()[0] in line
    assert [path.read_text() for path in tmp_path.iterdir()] == ["content"]


def test_an_unknown_command_gets_one_line_that_lists_the_commands(capsys):
    assert main(["block"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "'block'" in line
    assert "blocks" in line


def test_the_top_level_help_has_the_commands_and_the_default_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    output = capsys.readouterr().out
    for expected in (*COMMANDS, "--device", "--only", "--seconds", "--details"):
        assert f"  {expected} " in output


def test_a_closed_pipe_ends_the_output_silently(monkeypatch, capsys):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["--list"]) == 141
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_all_measures_the_import_time(monkeypatch, pytestconfig, load_saved, capsys):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    assert main(["all", *SMALLEST, "--contenders", "talu", "--no-plot", "--brief"]) == 0
    assert load_saved("all-cpu.json").import_microseconds > 0
    assert "import talu_cuda" in capsys.readouterr().out


@pytest.mark.slow
def test_workers_leave_the_timed_run_nothing_to_compile(
    monkeypatch, pytestconfig, tmp_path, load_saved
):
    cache_directory = tmp_path / "inductor"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache_directory))
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))

    def run_and_list_cache(arguments):
        # In a new process, since this suite's TF32 settings are part of Inductor's cache keys.
        command = "-m benchmarks activation --device cpu --only 2^17 fp32 shared --no-plot "
        subprocess.run([sys.executable, *(command + arguments).split()], check=True)
        return set(cache_directory.glob("fxgraph/*/*"))

    entries = run_and_list_cache("--compile-only")
    assert len(entries) >= 2  # Forward and backward.
    assert run_and_list_cache("--workers 1") == entries
    [record] = load_saved("activation-cpu.json").records
    assert record.get_time("compiled one-liner", "wall")
