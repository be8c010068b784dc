"""The speed harness runs the right work and rejects wrong results. No test depends on a time."""

import dataclasses
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import talu_cuda
from benchmarks.speed import combined, measure, model_trial, sweep, timing
from benchmarks.speed.cases import (
    DTYPES,
    LAYER_OPS,
    LAYOUTS,
    MODES,
    VALUES,
    Case,
    Job,
    get_standard_shape,
    make_random_input,
)
from benchmarks.speed.implementations import is_compiled
from benchmarks.speed.layer_trial import LayerTrial
from benchmarks.speed.profiling import measure_memory
from benchmarks.speed.targets import MIN_FUSED_FRACTION

SHAPE = (4, 6, 5, 3)
INPUTS = [torch.ones(4, 8)]
EXTRA_IMPLEMENTATIONS = {
    "talu": ("twin", "module", "one pass", "elu", "prelu", "prelu module", "copy"),
    "bias": ("twin",),
    "add": ("twin", "fused"),
    "norm": ("twin", "module", "fused", "unfused", "native relu", "relu module"),
    "norm-add": ("twin", "module", "fused", "unfused", "native relu", "relu module"),
    "talu-norm": ("twin", "fused", "native relu"),
    "group-norm": ("twin", "fused", "unfused", "silu", "elu"),
    "instance-norm": ("twin", "fused", "unfused", "leaky relu"),
    "gated": ("twin", "fused", "silu"),
    "gated-packed": ("fused", "silu"),
}


@pytest.fixture
def measure_case(device, short_timings):
    def measure_case(case, *names):
        with measure.use_side_stream(device):
            return measure.measure_job(Job(case, names), device)

    return measure_case


@pytest.mark.parametrize("op", LAYER_OPS)
@pytest.mark.parametrize(
    "properties", [("fp32", "contiguous", "shared"), ("bf16", "channels-last", "per-channel")]
)
def test_every_implementation_passes_its_check_and_is_measured(
    measure_case, device, op, properties
):
    case = Case(op, SHAPE[:2] if op == "linear" else SHAPE, *properties)
    names = ["talu", "one-liner", "relu", *EXTRA_IMPLEMENTATIONS.get(op, ())]
    names += ["unfolded"] * case.has_matmul
    record = measure_case(case, *names)
    assert record.errors == {}
    assert list(record.peak_bytes) == names
    assert set(record.microseconds) == ({"wall", "device"} if device.type == "cuda" else {"wall"})
    for timer, times in record.microseconds.items():
        phase_counts = {name: len(phases) for name, phases in times.items()}
        assert phase_counts == {name: 1 if name == "one pass" else 2 for name in names}
        assert list(record.spread[timer]) == names


def test_a_baseline_runs_its_stages_in_order(device):
    def run_baseline(op, name):
        step = LayerTrial(Case(op, SHAPE), device).make_step(name)
        return step.run_once()[0], *step.input_pool[0].inputs

    output, packed = run_baseline("gated-packed", "silu")
    torch.testing.assert_close(output, F.silu(packed[:, :6]) * packed[:, 6:])
    output, input = run_baseline("talu-pool", "relu")
    torch.testing.assert_close(output, F.max_pool2d(input.relu(), 2))
    assert run_baseline("talu-norm", "relu")[0].min() < run_baseline("norm", "relu")[0].min() == 0


def test_random_cases_pass_their_checks(measure_case, device):
    for job in sweep.make_random_jobs(device.type, 1, 2 * len(sweep.OPS), max_elements=500):
        interface = job.implementations[0].removeprefix("compiled ")
        assert measure_case(job.case, interface, "one-liner").errors == {}, job


@pytest.mark.parametrize(
    "wrong_talu",
    [
        lambda x, alpha, inplace: torch.where(x > 0, x, (alpha + 0.25) * x.tanh()),
        lambda x, alpha, inplace: talu_cuda.reference.talu(x, alpha.detach()) + 0 * alpha,
        lambda x, alpha, inplace: talu_cuda.reference.talu(x, alpha) * torch.nan,
    ],
    ids=["output", "alpha's gradient", "NaN"],
)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_wrong_result_is_reported_and_not_timed(measure_case, monkeypatch, wrong_talu, dtype):
    monkeypatch.setattr(talu_cuda, "talu", wrong_talu)
    record = measure_case(Case("talu", SHAPE, dtype), "talu", "one-liner")
    assert list(record.errors) == ["talu"]
    assert record.errors["talu"].startswith("wrong result")
    assert list(record.microseconds["wall"]) == ["one-liner"]


def test_a_pooling_gradient_in_the_wrong_position_is_rejected(measure_case, monkeypatch):
    class WrongGradientPool(nn.Module):
        def forward(self, x):
            average = F.avg_pool2d(x, 2)
            return average + (F.max_pool2d(x, 2) - average).detach()

    monkeypatch.setattr(nn, "MaxPool2d", lambda _: WrongGradientPool())
    record = measure_case(Case("norm-pool", SHAPE, "bf16"), "unfused")
    assert record.errors["unfused"].startswith("wrong result")


def test_an_implementation_that_raises_does_not_stop_the_others(measure_case):
    record = measure_case(Case("talu", SHAPE), "gelu", "relu")
    assert record.errors == {"gelu": "ValueError: talu has no implementation 'gelu'"}
    assert list(record.microseconds["wall"]) == ["relu"]


def test_a_case_restores_the_global_settings(measure_case):
    def get_settings():
        cudnn = torch.backends.cudnn
        return torch.get_num_threads(), torch.is_grad_enabled(), cudnn.enabled, cudnn.benchmark

    initial = get_settings()
    record = measure_case(Case("talu", SHAPE, mode="no-grad", threads=initial[0] + 1), "talu")
    assert len(record.microseconds["wall"]["talu"]) == 1
    assert get_settings() == initial


@pytest.mark.parametrize("op", sweep.OPS)
@pytest.mark.slow
def test_every_compiled_implementation_is_one_graph(measure_case, native, monkeypatch, op):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    jobs = [job for job in combined.make_jobs("cuda") if job.case.op == op]
    names = {name for job in jobs for name in job.implementations if is_compiled(name)}
    names |= {"compiled talu", "compiled one-liner"}  # The sweep's.
    assert measure_case(Case(op, SHAPE), *sorted(names)).errors == {}


@pytest.mark.parametrize(
    ("network", "mode"), [("paper-cnn-after", "train"), ("paper-cnn", "no-grad")]
)
def test_network_implementations_compute_the_same_logits(measure_case, device, network, mode):
    dtype = "bf16" if device.type == "cuda" else "fp32"
    names = ["talu", "recompute", "unfused", "relu", "elu", "twin"]
    record = measure_case(Case(network, (4, 3, 8, 8), dtype, "channels-last", mode=mode), *names)
    assert record.errors == {}
    assert list(record.microseconds["wall"]) == names


def test_a_network_that_kept_its_relus_is_rejected(measure_case, monkeypatch):
    monkeypatch.setattr(talu_cuda, "convert", lambda model, **_: model)
    record = measure_case(Case("paper-cnn", (4, 3, 8, 8)), "unfused")
    assert record.errors["unfused"].startswith("wrong result")


def test_activation_memory_is_what_backward_needs(measure_case, monkeypatch):
    layers = (nn.Linear(8, 100), nn.ReLU(), nn.Dropout(), nn.Linear(100, 10))
    monkeypatch.setattr(model_trial, "build_network", lambda *_: (nn.Sequential(*layers), INPUTS))
    record = measure_case(Case("mlp", (4, 8), mode="memory"), "original")
    # ReLU and the last layer save the same tensor. The logits are alive too.
    assert (record.saved_bytes, record.microseconds) == ({"original": 4 * 4 * (100 + 10)}, {})


def test_a_network_without_activations_is_reported(measure_case, monkeypatch):
    monkeypatch.setattr(model_trial, "build_network", lambda *_: (nn.Linear(8, 10), INPUTS))
    assert "no activation" in measure_case(Case("linear model", (4, 8)), "talu").errors["talu"]


def test_sites_are_counted_from_what_ran(measure_case, native):
    case = Case("tests.benchmarks.user_networks:SiteNetwork", (2, 3, 4, 4), mode="coverage")
    assert measure_case(case, "talu").sites == {"fused": 2, "fusable": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "shape", "activation", "site_count"),
    [
        # Two sites per residual block, and one before each output convolution.
        ("diffusers-unet", (2, 3, 16, 16), "SiLU", 2 * (8 + 2 + 12) + 1),
        ("diffusers-vae", (2, 3, 16, 16), "SiLU", 2 * (8 + 2 + 2 + 12) + 2),
        ("unet-3d", (1, 3, 8, 8, 8), "LeakyReLU", 7),
    ],
)
def test_per_sample_norms_are_fused(measure_case, native, network, shape, activation, site_count):
    sites = measure_case(Case(network, shape, mode="coverage"), "talu").sites
    assert sites["fusable"] == site_count
    assert sites["fused"] >= MIN_FUSED_FRACTION * site_count
    record = measure_case(Case(network, shape, mode="memory"), "talu", "recompute")
    assert (record.errors, record.activation) == ({}, activation)


def make_iteration(times, name="", calls=None):
    """An iteration that returns each of `times` in sequence, and appends `name` to `calls`."""
    remaining = iter(times)

    def run_iteration():
        if calls is not None:
            calls.append(name)
        return next(remaining)

    return run_iteration


def test_implementations_alternate_and_get_their_median_and_spread(monkeypatch):
    monkeypatch.setattr(timing, "MIN_ROUND_COUNT", 3)
    calls = []
    iterations = {
        "a": make_iteration([[9, 1], [2, 5], [1, 4]], "a", calls),
        "b": make_iteration([[7], [71], [8]], "b", calls),
    }
    assert timing.run_interleaved(iterations, 0) == {"a": ([2, 4], 2.5 / 6), "b": ([8], 32 / 8)}
    assert "".join(calls) == "abbaab"


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        ([(10, 10, 10, 10, 99)], ([10], 0)),
        ([(1, 2, 3, 4, 5), (20, 20, 20, 21, 21)], ([20], 0.05)),
        ([(1, 2, 3, 4, 5), (3, 3, 4, 4, 4), (1, 1, 5, 9, 9)], ([4], 0.25)),
    ],
    ids=["one outlier", "stable when repeated", "never stable"],
)
def test_an_unstable_case_is_repeated(attempts, expected):
    iteration = make_iteration([time] for time in itertools.chain(*attempts))
    assert timing.repeat_until_stable({"a": iteration}, 0) == {"a": expected}
    with pytest.raises(StopIteration):
        iteration()


def test_an_iteration_runs_every_forward_before_any_backward():
    calls = []
    step = timing.Step(
        [timing.Sample((index,)) for index in range(2)],
        lambda index: calls.append(f"forward {index}") or index,
        lambda output, sample: calls.append(f"backward {output} of {sample.inputs[0]}"),
    )
    for phase in step.make_phases() * 2:
        phase()
    assert calls == ["forward 0", "forward 1", "backward 0 of 0", "backward 1 of 1"] * 2


def test_peak_memory_counts_temporaries_but_not_inputs(device):
    x = torch.ones(1000, device=device)
    input_pool = [timing.Sample((x,))]
    assert measure_memory(timing.Step(input_pool, torch.exp), device) == (x.nbytes, x.nbytes)
    chain = timing.Step(input_pool, lambda x: x.exp().sin().cos())
    assert measure_memory(chain, device) == (2 * x.nbytes, x.nbytes)


def test_inputs_have_the_named_layout(device):
    generator = torch.Generator(device)
    inputs = {
        name: make_random_input(Case("talu", SHAPE, layout=name), generator) for name in LAYOUTS
    }
    assert {x.shape for x in inputs.values()} == {SHAPE}
    assert {name: (x.stride(), x.data_ptr() % 16) for name, x in inputs.items()} == {
        "contiguous": ((90, 15, 3, 1), 0),
        "channels-last": ((90, 1, 18, 6), 0),
        "transposed": ((90, 15, 1, 5), 0),
        "sliced": ((180, 30, 6, 2), 0),
        "misaligned": ((90, 15, 3, 1), 4),
    }


@pytest.mark.parametrize("dtype", DTYPES)
def test_inputs_have_the_named_distribution(device, dtype):
    generator = torch.Generator(device).manual_seed(0)
    inputs = {
        name: make_random_input(Case("talu", SHAPE, dtype, values=name), generator)
        for name in VALUES
    }
    assert inputs["normal"].min() < 0 < inputs["normal"].max()
    assert inputs["negative"].max() < 0
    assert inputs["tail"].max() <= -10
    assert 0 < inputs["denormal"].abs().median() < torch.finfo(DTYPES[dtype]).tiny


def test_standard_shapes_have_their_element_count():
    for exponent in range(28):
        assert Case("talu", get_standard_shape(exponent)).element_count == 2**exponent


def test_the_sweep_follows_its_seed_and_draws_every_op():
    def draw_jobs(seed):
        return sweep.make_random_jobs("cpu", seed, sweep.DEFAULT_CASE_COUNTS["cpu"], 2**20)

    assert draw_jobs(3) == draw_jobs(3) != draw_jobs(4)
    assert {job.case.op for job in draw_jobs(3)} == set(LAYER_OPS) - {"linear"}


def test_the_sweep_covers_every_property_and_stays_in_bounds():
    jobs = sweep.make_random_jobs("cpu", 0, 5000, 2**27)
    cases = [job.case for job in jobs]
    drawn = {f.name: {getattr(c, f.name) for c in cases} for f in dataclasses.fields(Case)}
    assert {len(shape) for shape in drawn.pop("shape")} == {2, 3, 4, 5}
    assert drawn == {
        "op": set(sweep.OPS),
        "dtype": set(DTYPES),
        "layout": set(LAYOUTS),
        "alpha": {"shared", "per-channel"},
        "mode": set(MODES),
        "values": set(VALUES),
        "inplace": {False, True},
        "threads": {1, None},
    }
    eager_baselines = ("one-liner", "compiled one-liner")
    assert {job.implementations for job in jobs} == {
        ("compiled talu", "compiled one-liner"),
        *((name, *eager_baselines) for name in ("talu", "module", "fused", "one pass")),
    }
    assert all(case.has_valid_shape() for case in cases)
    assert min(case.element_count for case in cases) == 1
    assert 2**26 < max(case.element_count for case in cases) <= 2**27
    assert 50_000 < max(case.shape[1] for case in cases) <= 70_000
