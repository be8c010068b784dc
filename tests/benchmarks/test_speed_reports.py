"""Targets, tables and JSON, from synthetic measurements whose correct summary is known."""

from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from benchmarks.__main__ import main
from benchmarks.speed import (
    combined,
    measure,
    overview,
    plot,
    summary_tables,
    sweep,
    tables,
    targets,
)
from benchmarks.speed.cases import TIMERS, Case, get_standard_shape
from benchmarks.speed.results import Record, Results

from .learning_support import RESULTS_0_1_0

ROOT = Path(__file__).parents[2]
RESULTS_0_2_0 = RESULTS_0_1_0.with_name("results_0_2_0")
WIDE, NARROW = Case("norm", (8, 64, 4, 4), "bf16"), Case("norm", (8, 4, 4, 4), "bf16")
DEVICE_NAME = "Test [b]GPU[/b] $x$ <i>"
ERROR = "<class 'a|b'> in __init__: *out* of `memory`"


def make_gpu_results(*records, command="blocks", **environment):
    return Results(command, "cuda", {"device": DEVICE_NAME} | environment, len(records), [*records])


def make_record(speedup, spread=0.0):
    times = {"talu": [1], "relu": [speedup]}
    return Record(WIDE, {"device": times}, spread={"device": {"talu": 0.0, "relu": spread}})


def get_summary_rows(results):
    """Each table's rows, by its first header cell."""
    summary = summary_tables.make_summary_tables(results)
    return {table.header[0]: [tuple(row) for row in table.rows] for table in summary}


def make_uniform_results(command, device_type, jobs):
    """Every implementation of every job at the same cost."""
    records = []
    for job in jobs:
        sizes = dict.fromkeys(job.implementations, 1)
        times = {name: [1.0] for name in job.implementations}
        if job.case.mode == "memory":
            records.append(Record(job.case, saved_bytes=sizes))
        elif job.case.mode == "coverage":
            records.append(Record(job.case, sites={"fused": 1, "fusable": 1}))
        else:
            timers = measure.select_timers(job.case, device_type, TIMERS)
            records.append(Record(job.case, dict.fromkeys(timers, times), sizes))
    return Results(command, device_type, {}, len(records), records, 1000)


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


def test_the_summary_shows_the_mean_and_the_worst_case(results):
    assert get_summary_rows(results)["Fused op"] == [
        ("BatchNorm → TaLU", "ReLU", "3.00x", "-", "0.50x")
    ]
    assert targets.make_target_table(results).rows == [
        ("norm", "relu", "3.00x", "2.00x", "met"),
        ("norm, worst", "relu", "0.50x", "1.00x", "missed"),
    ]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([make_record(3)] * 4, ("3.00x", "met")),
        ([make_record(1.5)] * 3 + [make_record(45, 0.5)], ("1.50x", "missed")),
        ([make_record(2), make_record(8, 0.5)], ("4.00x ±50%", "unstable")),
        ([make_record(45, 0.5)], ("45.00x ±50%", "unstable")),
    ],
)
def test_an_unstable_mean_is_printed_with_its_spread_and_gets_no_verdict(records, expected):
    results = make_gpu_results(*records)
    assert targets.make_target_table(results).rows[0][2::2] == expected
    assert get_summary_rows(results)["Speedup over"][0][1] == expected[0]


@pytest.mark.parametrize(("elu_spread", "expected"), [(0.1, 0.1), (0.5, 0.5)])
def test_a_case_with_mostly_unstable_implementations_is_unstable(elu_spread, expected):
    spreads = {"talu": 0.1, "relu": 0.1, "elu": elu_spread, "copy": 0.5}
    assert Record(WIDE, spread={"wall": spreads}).get_spread("wall", "talu", "relu") == expected


def test_an_unstable_case_is_printed_with_its_spread_and_a_legend(capsys):
    results = make_gpu_results(make_record(2), make_record(45, 0.5))
    tables.print_report(results, tables.make_case_tables(results.records))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith("norm")] == [
        "norm 8x64x4x4 bf16 1 µs 2.00x",
        "norm 8x64x4x4 bf16 1 µs ±50% 45.00x ±50%",
    ]
    assert any(line.startswith("± gives") for line in lines)


def test_a_plots_panel_names_its_shapes_and_dtype(results):
    [(title, speedups)] = plot.collect_speedups(results).items()
    assert title == "BatchNorm → TaLU: 8x4x4x4, 8x64x4x4, bf16"
    assert {name: [r.value for r in ratios] for name, ratios in speedups.items()} == {
        "ReLU": [18, 0.5]
    }


def test_memory_is_worded_as_more_or_less_than_the_originals():
    sizes = {"original": 2000, "unfused": 2080, "talu": 2001, "recompute": 1000}
    case = Case("diffusers-vae", (2, 3, 8, 8), mode="memory")
    results = make_gpu_results(Record(case, saved_bytes=sizes, original_activation="SiLU"))
    assert get_summary_rows(results)["Original, per sample"] == [
        ("diffusers-vae (SiLU, 0.977 KiB)", "4% more", "the same", "50% less")
    ]
    assert [row[2:] for row in targets.make_target_table(results).rows[2:]] == [
        ("the same", "20% less", "missed"),
        ("50% less", "45% less", "met"),
    ]


def test_coverage_gives_the_total_and_each_network_with_an_unfused_site():
    counts = {"resnet18": (17, 17), "hrnet": (1, 3)}
    records = [
        Record(Case(name, (2, 3)), sites={"fused": fused, "fusable": fusable})
        for name, (fused, fusable) in counts.items()
    ]
    results = make_gpu_results(*records)
    assert get_summary_rows(results)["Sites in"] == [
        ("All 2 networks", "18", "20"),
        ("hrnet", "1", "3"),
    ]
    assert [row[2:] for row in targets.make_target_table(results).rows] == [
        ("90.0%", "95%", "missed")
    ]


def test_details_give_time_speedup_and_bandwidth_for_each_pass(results):
    table, _ = tables.make_detail_tables(results.records, ["forward", "backward", "both"])
    assert [(*row[1:3], row[5]) for row in table.rows if row[0] == "talu"] == [
        ("forward", "1 µs", "32.8"),  # Two tensors of 16,384 bytes,
        ("backward", "3 µs", "16.4"),  # three,
        ("both", "4 µs", "20.5"),  # and five.
    ]
    speedups = [row[4] for row in table.rows if row[0] == "native relu"]
    assert speedups == ["12.00x", "20.00x", "18.00x"]


def test_terminal_rows_fit_100_columns_and_lose_no_text(capsys):
    jobs = [*combined.make_jobs("cuda")[::7], *sweep.make_random_jobs("cuda", 0, 20, 2**27)]
    results = make_uniform_results("all", "cuda", jobs)
    results.records[0].errors["talu"] = "§" * 400
    records = results.records
    report = [*tables.make_case_tables(records), *summary_tables.make_summary_tables(results)]
    report += [tables.make_sweep_table(records), tables.make_error_table(records)]
    tables.print_report(results, [*report, targets.make_target_table(results)])
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= 100
    assert output.count("§") == 400


def test_units_scale_with_the_value():
    durations = map(tables.format_duration, (0.1234, 999.4, 999.6, 15_960, 1_013_000, 2e9))
    assert list(durations) == ["0.123 µs", "999 µs", "1 ms", "16 ms", "1.01 s", "2000 s"]
    sizes = map(tables.format_size, (16, 1000, 2**20 + 2**19, 2**32))
    assert list(sizes) == ["16 B", "0.977 KiB", "1.5 MiB", "4 GiB"]


def test_the_sweep_compares_a_compiled_call_only_with_compiled_baselines():
    baselines = {"one-liner": [2], "compiled one-liner": [8]}
    records = [
        Record(WIDE, {"device": {"module": [1], **baselines}}),
        Record(NARROW, {"device": {"fused": [4], **baselines}}),
        Record(WIDE, {"device": {"compiled talu": [2], **baselines}}),
    ]
    assert tables.make_sweep_table(records).rows == [
        ["0.50x", str(NARROW), "fused"],
        ["2.00x", str(WIDE), "module"],
        ["4.00x", str(WIDE), "compiled talu"],
    ]
    assert get_summary_rows(make_gpu_results(*records, command="sweep"))["Sweep"] == [
        ("Eager calls", "2", "1.00x", "0.50x"),
        ("Compiled calls", "1", "4.00x", "4.00x"),
    ]


def test_growth_is_relus_over_talu_cudas():
    results = make_gpu_results(
        Record(WIDE, {"device": {"talu": [2], "relu": [1]}}),
        Record(WIDE.scale_batch_size(10), {"device": {"talu": [40], "relu": [30]}}),
        # A second run, whose smaller case must not serve the first.
        Record(WIDE, {"device": {"talu": [4], "relu": [1]}}),
        Record(WIDE.scale_batch_size(10), {"device": {"talu": [40], "relu": [20]}}),
        command="sweep",
    )
    assert targets.make_target_table(results).rows == [
        ("growth, worst", "relu", "1.50x", "1.00x", "met")
    ]


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_the_default_cases_cover_every_target_and_every_headline_cell(device_type):
    pytest.importorskip("diffusers")
    jobs = combined.make_jobs(device_type)
    assert not any({"compiled op", "compiled talu"} <= set(job.implementations) for job in jobs)
    results = make_uniform_results("all", device_type, jobs)
    for target in targets.TARGETS:
        if getattr(target, device_type):
            assert target.comparison.compute_ratios(results.records), target
    assert [row[1:] for row in get_summary_rows(results)["Speedup over"]] == [("1.00x",) * 4] * 5
    assert targets.make_target_table(results).rows[-1][2:] == ("1 ms", "30 ms", "met")


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_the_overview_is_short_and_has_a_whole_network(device_type):
    cases = [job.case for job in overview.make_jobs(device_type)]
    assert len(cases) <= 8
    assert any(case.is_network for case in cases)


def test_results_round_trip_through_json(results, tmp_path):
    shape = get_standard_shape(9)
    case = Case("talu", shape, "fp16", "sliced", "per-channel", "eval", "tail", True, 1)
    results.records += [Record(case, peak_bytes={"a": 7}, saved_bytes={"b": 8}), make_record(2, 1)]
    results.records += [Record(case, sites={"fused": 0, "fusable": 2}, original_activation="SiLU")]
    results.import_microseconds = 5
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
    assert {"3.00x", "0.50x", ERROR} <= set(texts)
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
    texts = render_summary(capsys, "--details", "--targets", *sorted(RESULTS_0_1_0.glob("speed/*")))
    assert {"0.59x", "0.51x", "1.47x", "1.23x", "0.95x"} <= set(texts)


def test_results_of_version_0_2_0_give_their_published_figures(capsys):
    texts = render_summary(capsys, "--targets", *sorted(RESULTS_0_2_0.iterdir()))
    assert {"0.83x", "0.61x", "1.76x", "1.14x", "1.23x", "42% more", "32% less"} <= set(texts)
    assert "Eager calls" in texts


def test_the_manuals_figures_are_those_of_the_stored_results(capsys):
    def get_rows(text):
        rows = ([cell.strip() for cell in line.split("|")] for line in text.splitlines())
        return [row for row in rows if len(row) > 2 and set("".join(row)) != {"-"}]

    # Sorted as a shell does, since a later file's result replaces an earlier one of the same case.
    assert main(["summary", *sorted(map(str, (ROOT / "benchmarks/results").glob("*.json")))]) == 0
    summary_rows = get_rows(capsys.readouterr().out)
    page = (ROOT / "docs/benchmarks.md").read_text("utf-8")
    rows = get_rows(page[: page.index("\n## Running")])
    assert rows
    assert [row for row in rows if row not in summary_rows] == []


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
