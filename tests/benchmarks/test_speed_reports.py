"""Targets, tables and JSON, from synthetic measurements whose correct summary is known."""

import pytest
from markdown_it import MarkdownIt

from benchmarks.__main__ import main
from benchmarks.speed import combined, overview, plot, tables, targets
from benchmarks.speed.cases import Case, get_standard_shape
from benchmarks.speed.results import Record, Results

from .learning_support import RESULTS_0_1_0

WIDE, NARROW = Case("norm", (8, 64, 4, 4), "bf16"), Case("norm", (8, 4, 4, 4), "bf16")
DEVICE_NAME = "Test [b]GPU[/b] $x$ <i>"
ERROR = "<class 'a|b'> in __init__: *out* of `memory`"


def make_gpu_results(*records, command="blocks", **environment):
    return Results(command, "cuda", {"device": DEVICE_NAME} | environment, len(records), [*records])


def make_record(speedup, spread=0.0):
    times = {"talu": [1], "relu": [speedup]}
    return Record(WIDE, {"device": times}, spread={"device": {"talu": 0.0, "relu": spread}})


def get_summary_rows(results):
    return [table.rows for table in tables.make_summary_tables(results)]


@pytest.fixture
def results():
    """talu_cuda is 18x the faster built-in BatchNorm in one case, and 0.5x in the other."""
    return make_gpu_results(
        Record(WIDE, {"device": {"talu": [1, 3], "relu": [20, 60], "native relu": [12, 60]}}),
        Record(
            NARROW,
            {"device": {"talu": [4, 4], "relu": [1, 3], "native relu": [5, 5]}},
            errors={"one-liner": ERROR},
        ),
    )


def test_the_summary_shows_the_mean_the_worst_case_and_the_errors(results):
    speedups, *_, errors = get_summary_rows(results)
    assert speedups == [
        (
            *("BatchNorm → TaLU", "relu", "device time"),
            *("3.00x", "2x, 1x each", "MISSED", "2", "0.50x", "norm 8x4x4x4 bf16"),
        )
    ]
    assert errors == [("norm 8x4x4x4 bf16", "one-liner", ERROR)]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([make_record(3)] * 4, ("3.00x", "met", "4")),
        ([make_record(1.5)] * 3 + [make_record(45, 0.5)], ("1.50x", "MISSED", "3 + 1 unstable")),
        ([make_record(3)] * 3 + [make_record(0.1, 0.5)], ("3.00x", "no verdict", "3 + 1 unstable")),
        ([make_record(1.5), make_record(45, 0.5)], ("", "no verdict", "1 + 1 unstable")),
        ([make_record(45, 0.5)], ("", "no verdict", "0 + 1 unstable")),
    ],
)
def test_an_unstable_case_decides_no_verdict(records, expected):
    [row] = get_summary_rows(make_gpu_results(*records))[0]
    assert (row[3], row[5], row[6]) == expected


@pytest.mark.parametrize(("elu_spread", "expected"), [(0.1, True), (0.5, False)])
def test_a_case_with_mostly_unstable_implementations_is_unstable(elu_spread, expected):
    spreads = {"talu": 0.1, "relu": 0.1, "elu": elu_spread, "copy": 0.5}
    assert Record(WIDE, spread={"wall": spreads}).is_stable("wall", "talu", "relu") == expected


def test_an_unstable_figure_is_marked_explained_and_not_plotted(capsys):
    records = [make_record(2), make_record(45, 0.5)]
    tables.print_tables([tables.make_case_table(records)])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[-1] for line in lines if line[:1] == ["norm"]] == ["2.00x", "45.00x?"]
    assert ["?", "marks"] in [line[:2] for line in lines]
    assert plot.collect_speedups(make_gpu_results(*records)) == {"BatchNorm → TaLU": {"relu": [2]}}


def test_activation_memory_is_talu_cudas_over_the_originals():
    sizes = {"original": 2**21, "unfused": 2**22, "talu": 2**21, "recompute": 2**20}
    record = Record(Case("resnet18", (2, 3, 8, 8), mode="memory"), saved_bytes=sizes)
    _, memory_targets, _, per_network, _ = get_summary_rows(make_gpu_results(record))
    assert [row[3:6] for row in memory_targets] == [
        ("1.00x", "0.95x", "MISSED"),
        ("0.50x", "1x each", "met"),
        ("0.50x", "0.6x", "met"),
    ]
    assert per_network == [("resnet18", "1 MiB", "2.00x", "1.00x", "0.50x")]


def test_details_give_time_bandwidth_and_speedups_for_each_pass(results):
    times, _ = tables.make_detail_tables(results, ["forward", "backward", "both"])
    assert times.header[-2:] == ("speedup over relu", "speedup over native relu")
    assert [(*row[1:3], row[4], *row[-2:]) for row in times.rows[:3]] == [
        ("forward", "1 µs", "32.8", "20.00x", "12.00x"),  # Two tensors of 16,384 bytes,
        ("backward", "3 µs", "16.4", "20.00x", "20.00x"),  # three,
        ("both", "4 µs", "20.5", "20.00x", "18.00x"),  # and five.
    ]


def test_units_scale_with_the_value():
    durations = map(tables.format_duration, (0.1234, 999.4, 999.6, 15_960, 1_013_000, 2e9))
    assert list(durations) == ["0.123 µs", "999 µs", "1 ms", "16 ms", "1.01 s", "2000 s"]
    sizes = map(tables.format_size, (16, 1000, 2**20 + 2**19, 2**32))
    assert list(sizes) == ["16 B", "0.977 KiB", "1.5 MiB", "4 GiB"]


def test_the_sweep_compares_a_compiled_call_only_with_compiled_baselines():
    baselines = {"one-liner": [2], "compiled one-liner": [8]}
    unscaled = Case("add", (2, 3))
    results = make_gpu_results(
        Record(WIDE, {"device": {"module": [1], **baselines}}),
        Record(NARROW, {"device": {"fused": [4], **baselines}}),
        Record(WIDE, {"device": {"compiled talu": [4], **baselines}}),
        Record(unscaled, {"device": {"talu": [1]}}, {"talu": 100}),
        Record(targets.scale_batch_size(unscaled), {"device": {"talu": [20]}}, {"talu": 1000}),
        command="sweep",
    )
    assert [table.rows for table in tables.make_sweep_tables(results)] == [
        [("0.50x", str(NARROW), "fused", "one-liner"), ("2.00x", str(WIDE), "module", "one-liner")],
        [("2.00x", str(WIDE), "compiled talu", "compiled one-liner")],
    ]
    assert [(r.ratios[0].value, r.is_met) for r in targets.evaluate_targets(results)] == [
        (0.5, False),
        (2, True),
        (0.5, False),
        (1, True),
    ]
    assert results.records[2].get_speedup("one-liner", "device") is None


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_the_default_cases_cover_every_target(device_type):
    records = []
    for job in combined.make_jobs(device_type):
        sizes = dict.fromkeys(job.implementations, 1)
        times = {name: [1.0] for name in job.implementations}
        if job.case.mode == "memory":
            records.append(Record(job.case, saved_bytes=sizes))
        else:
            records.append(Record(job.case, {"wall": times, "device": times}, sizes))
        assert not {"compiled op", "compiled talu"} <= set(job.implementations)
    evaluated = targets.evaluate_targets(Results("all", device_type, {}, 0, records))
    covered = {(r.target.scope.title, r.target.baselines, r.target.metric) for r in evaluated}
    for target in targets.get_targets("all", device_type):
        if target.baselines != ("compiled twin",):
            assert (target.scope.title, target.baselines, target.metric) in covered


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_the_overview_is_short_and_has_a_whole_network(device_type):
    cases = [job.case for job in overview.make_jobs(device_type)]
    assert len(cases) <= 8
    assert any(case.is_network for case in cases)


def test_results_round_trip_through_json(results, tmp_path):
    shape = get_standard_shape(9)
    case = Case("talu", shape, "fp16", "sliced", "per-channel", "eval", "tail", True, 1)
    results.records += [Record(case, peak_bytes={"a": 7}, saved_bytes={"b": 8}), make_record(2, 1)]
    results.save(tmp_path / "saved.json")
    assert Results.load(tmp_path / "saved.json") == results
    assert '"faults":{"one-liner"' in (tmp_path / "saved.json").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["saved.json"]


def render_summary(capsys, *arguments):
    """The text of each paragraph and table cell, as a Markdown reader sees it."""
    assert main(["summary", *map(str, arguments)]) == 0
    tokens = MarkdownIt().enable("table").parse(capsys.readouterr().out)
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} == {"text"}
    return ["".join(child.content for child in children) for children in inlines]


def test_summary_prints_markdown_with_literal_text_and_plots(results, tmp_path, capsys):
    results.save(tmp_path / "saved.json")
    texts = render_summary(capsys, tmp_path / "saved.json", "--plot")
    assert texts[0].startswith(f"blocks on {DEVICE_NAME}")
    assert {"3.00x", "MISSED", ERROR} <= set(texts)
    assert (tmp_path / "saved.png").read_bytes().startswith(b"\x89PNG")


def test_summary_merges_runs_from_one_environment_only(tmp_path, capsys):
    for index, (speedup, version) in enumerate([(2, "a"), (8, "a"), (5, "b")]):
        make_gpu_results(make_record(speedup), torch=version).save(tmp_path / f"{index}.json")
    texts = render_summary(capsys, *sorted(tmp_path.iterdir()))
    assert [text.split(": ")[-1] for text in texts if " on " in text] == [
        "2 of 2 cases.",
        "1 of 1 cases.",
    ]
    assert {"4.00x", "5.00x"} <= set(texts)


def test_results_of_version_0_1_0_give_their_published_figures(capsys):
    texts = render_summary(capsys, "--details", *sorted(RESULTS_0_1_0.glob("speed/*")))
    assert {"0.59x", "0.51x", "1.47x", "1.23x", "0.95x", "1.37x"} <= set(texts)


@pytest.mark.parametrize(
    "change",
    [
        None,
        lambda text: "",
        lambda text: "[1]",
        lambda text: text[:-40],
        lambda text: "\udcff",
        lambda text: text.replace("[149000.0]", '"fast"'),
        lambda text: text.replace('"layout"', '"dtype"'),
        lambda text: text.replace("[64,3,32,32]", '["large"]'),
    ],
)
def test_summary_rejects_what_is_not_a_result(change, tmp_path, capsys):
    path = tmp_path / "other.json"
    if change:
        text = (RESULTS_0_1_0 / "speed/models-cpu.json").read_text()
        path.write_text(change(text), errors="surrogateescape")
    assert main(["summary", str(path)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert str(path) in line
