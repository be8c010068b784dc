"""The tables of the README and docs/benchmarks.md. Each answers one question."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from .cases import LAYER_OPS
from .comparison import NOT_MEASURED, ORIGINAL, RELU, SWEEP_GROWTH, SWEEP_RANDOM, Comparison
from .implementations import BASELINE_TITLES, is_compiled
from .networks import NON_CLASSIFIERS
from .results import Record, Results
from .tables import SPEEDUP_NOTE, TableData, format_duration, format_size, format_time

# The keywords of each row of the README's table.
HEADLINE_SIZES = {
    "cpu": {"TaLU, 2^17 to 2^22 elements": "talu 2^17|2^20|2^22"},
    "cuda": {"TaLU, 2^24 elements and up": "talu 2^24|2^27"},
}
HEADLINE_ROWS = {
    "BatchNorm → TaLU": "norm",
    "BatchNorm → TaLU → max-pool": "norm-pool",
    "GroupNorm → TaLU": "group-norm",
    "ResNet-18, training step": "resnet18 train",
}
# The columns of each table.
ACTIVATION_COLUMNS = {"ReLU": Comparison("", RELU), "ELU": Comparison("", ("elu",))}
ONE_LINER_COLUMNS = {
    "One-liner": Comparison("", ["one-liner"]),
    "Compiled one-liner": Comparison("", ["compiled one-liner"]),
}
NETWORK_COLUMNS = {
    "Contiguous": Comparison("train contiguous", ORIGINAL),
    "Channels-last": Comparison("train channels-last", ORIGINAL),
    "Without fuse": Comparison("train", ORIGINAL, "unfused"),
    "Recompute": Comparison("train", ORIGINAL, "recompute"),
    "Inference": Comparison("no-grad", ORIGINAL),
}
COMPILED_ORIGINAL = ("compiled relu", "compiled original")
COMPILE_COLUMNS = {
    "talu_cuda, eager": Comparison("", COMPILED_ORIGINAL),
    "talu_cuda, compiled": Comparison("", COMPILED_ORIGINAL, "compiled talu"),
}
MEMORY_COLUMNS = {
    "convert": Comparison("", ORIGINAL, "unfused", "saved_bytes"),
    "fuse": Comparison("", ORIGINAL, "talu", "saved_bytes"),
    "fuse(recompute=True)": Comparison("", ORIGINAL, "recompute", "saved_bytes"),
}

type Rows = Mapping[str, Sequence[Record]]  # The records of each row, by its first cell.


def make_summary_tables(results: Results) -> Iterator[TableData]:
    records = results.records
    if results.command == "sweep":
        yield _make_sweep_table(records)
        return
    headline = HEADLINE_SIZES[results.device_type] | HEADLINE_ROWS
    sizes, networks = defaultdict(list), defaultdict(list)
    for record in sorted(_select(records, "talu"), key=lambda record: record.case.element_count):
        sizes[record.case.size_name].append(record)
    for record in _select(records, "network train|no-grad"):
        networks[f"{record.case.op} ({record.activation})"].append(record)

    rows = {title: _select(records, keywords) for title, keywords in headline.items()}
    title = f"Speedup over each baseline {SPEEDUP_NOTE}:"
    yield _make_table(title, "Speedup over", rows, ACTIVATION_COLUMNS | ONE_LINER_COLUMNS)
    columns = ACTIVATION_COLUMNS | {"PReLU": Comparison("", ("prelu",))}
    yield _make_table("Speedup of TaLU alone:", "Input size", sizes, columns)
    yield _make_fused_op_table(records)
    yield _make_host_time_table(records)
    yield _make_table("Speedup over the original network:", "Network", networks, NETWORK_COLUMNS)
    yield _make_table("Speedup over torch.compile:", "Compiled network", networks, COMPILE_COLUMNS)
    yield make_memory_table(records)
    yield make_coverage_table(records)
    if time := results.import_microseconds:
        import_row = ("import talu_cuda, after torch", format_duration(time))
        yield TableData("Start-up:", ("Statement", "Time"), [import_row])


def make_memory_table(records: Sequence[Record]) -> TableData:
    rows = {
        f"{r.case.op} ({r.activation}, {format_size(size / r.case.shape[0])})": [r]
        for r in records
        if (size := r.saved_bytes.get("original"))
    }
    if len(rows) > 1:
        rows["Geometric mean"] = [record for (record,) in rows.values()]
    title = "Memory saved for backward, against the original network's:"
    return _make_table(title, "Original, per sample", rows, MEMORY_COLUMNS)


def make_coverage_table(records: Sequence[Record]) -> TableData:
    """The total, then the networks that are not classifiers or have an unfused site."""
    counts = [(r.case.op, r.sites["fused"], r.sites["fusable"]) for r in records if r.sites]
    if len(counts) > 1:
        _, fused, fusable = zip(*counts, strict=True)
        listed = [row for row in counts if row[0] in NON_CLASSIFIERS or row[1] < row[2]]
        counts = [(f"All {len(counts)} networks", sum(fused), sum(fusable)), *listed]
    rows = [list(map(str, row)) for row in counts]
    return TableData("Normalization → TaLU sites:", ("Sites in", "Fused", "Fusable"), rows)


def _select(records: Sequence[Record], keywords: str) -> list[Record]:
    return [record for record in records if record.case.has_keywords(keywords.split())]


def _make_table(title: str, corner: str, rows: Rows, columns: dict[str, Comparison]) -> TableData:
    """Each cell is a mean over its row's records. Rows without any figure are omitted."""
    cells = ([name, *(c.format_mean(rows[name]) for c in columns.values())] for name in rows)
    return TableData(title, (corner, *columns), [r for r in cells if set(r[1:]) != {NOT_MEASURED}])


def _make_fused_op_table(records: Sequence[Record]) -> TableData:
    records = [r for r in records if r.case.op != "talu" and not r.case.has_matmul]
    rows = []
    for name, (title, _, _, baseline) in LAYER_OPS.items():
        comparison = Comparison(name, (baseline, f"native {baseline}"))
        if ratios := comparison.compute_ratios(records):
            layouts = (_select(records, layout) for layout in ("contiguous", "channels-last"))
            means = map(comparison.format_mean, layouts)
            rows.append((title, BASELINE_TITLES[baseline], *means, str(ratios[0])))
    header = ("Fused op", "Baseline", "Contiguous", "Channels-last", "Slowest case")
    return TableData("Speedup over the separate built-in ops:", header, rows)


def _make_host_time_table(records: Sequence[Record]) -> TableData:
    passes = {"train": "forward + backward", "no-grad": "forward"}
    rows = [
        [LAYER_OPS[record.case.op].title, passes[record.case.mode]]
        + [format_time(record, name, "wall") for name in ("relu module", "unfused", "fused")]
        for record in records
        if record.get_time("relu module", "wall")
    ]
    return TableData("Host time:", ("Tiny block", "Pass", "ReLU", "convert", "fuse"), rows)


def _make_sweep_table(records: Sequence[Record]) -> TableData:
    compiled = [record for record in records if is_compiled(record.subject)]
    groups = {
        "Eager calls": (SWEEP_RANDOM, [record for record in records if record not in compiled]),
        "Compiled calls": (SWEEP_RANDOM, compiled),
        "Growth with the batch size": (SWEEP_GROWTH, list(records)),
    }
    rows = [
        [title, str(len(ratios)), comparison.format_mean(group), str(ratios[0])]
        for title, (comparison, group) in groups.items()
        if (ratios := comparison.compute_ratios(group))
    ]
    title = f"Speedup over the one-liner, and growth against ReLU's {SPEEDUP_NOTE}:"
    return TableData(title, ("Sweep", "Cases", "Speedup", "Slowest case"), rows)
