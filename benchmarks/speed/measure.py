"""Run one job: check each implementation's results, then measure its memory and time."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from . import timing
from .cases import MODES, TIMERS, Case, Job
from .implementations import computes_talu, is_compiled
from .layer_trial import LayerTrial
from .model_trial import ModelTrial
from .networks import PAPER_NETWORKS
from .profiling import measure_memory, print_profile
from .results import Record
from .sites import count_sites

# Where convolutions or matrix products dominate, implementations differ by a few percent.
MIN_MATMUL_SECONDS = {"cpu": 1.5, "cuda": 0.3}
MAX_WALL_ELEMENTS = 2**22  # A larger layer's kernels take longer than their launches.

type Trial = LayerTrial | ModelTrial


def use_side_stream(device: torch.device) -> AbstractContextManager[None]:
    """CUDA graphs cannot be captured on the default stream."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext()


@contextmanager
def open_trial(job: Job, device: torch.device, *, tune_cudnn: bool) -> Iterator[Trial]:
    """The job's data, under the global settings that the job needs."""
    case, cudnn = job.case, torch.backends.cudnn
    with ExitStack() as stack:
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = tune_cudnn
        if case.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(case.threads)
        if any(map(is_compiled, job.implementations)):
            # Cases share code objects, which would soon reach Dynamo's recompile limit.
            stack.callback(torch.compiler.reset)
        stack.enter_context(torch.set_grad_enabled(case.mode != "no-grad"))
        yield ModelTrial(case, device) if case.is_network else LayerTrial(case, device)


def measure_job(
    job: Job, device: torch.device, timers: Sequence[str] = TIMERS, profile: bool = False
) -> Record:
    """An implementation that raises or is wrong gets an error instead of a time."""
    record, is_timed = Record(job.case), job.case.mode in MODES
    try:
        with open_trial(job, device, tune_cudnn=is_timed) as trial:
            if isinstance(trial, ModelTrial) and job.case.mode == "coverage":
                record.sites = count_sites(trial)
                return record
            steps = _make_checked_steps(trial, job.implementations, record)
            record.original_activation = getattr(trial, "activation", "")
            for name, step in steps.items():
                memory_use = measure_memory(step, device)
                if is_timed:
                    record.peak_bytes[name] = memory_use.peak_bytes
                else:
                    record.saved_bytes[name] = memory_use.retained_bytes
                if profile and is_timed:
                    print_profile(f"{job.case}: {name}", step, device)
            if is_timed and steps:
                _record_times(record, steps, device, timers)
    except Exception as error:  # Usually out of memory, and a smaller case may still fit.
        record.errors = dict.fromkeys(job.implementations, _format_error(error)) | record.errors
    return record


def log_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]


def select_timers(case: Case, device_type: str, requested: Sequence[str]) -> list[str]:
    """Where a case keeps the GPU busy both timers agree, so it gets only the cheaper one."""
    if device_type != "cuda" or (case.is_network and case.op not in PAPER_NETWORKS):
        return ["wall"]
    if "device" in requested and not case.is_network and case.element_count > MAX_WALL_ELEMENTS:
        return ["device"]
    return list(requested)


def _record_times(
    record: Record, steps: Mapping[str, timing.Step], device: torch.device, timers: Sequence[str]
) -> None:
    def store_timings(timer: str, timings: Mapping[str, timing.Timing]) -> None:
        record.microseconds[timer] = {
            name: [float(f"{seconds * 1e6 / len(steps[name].input_pool):.4g}") for seconds in times]
            for name, (times, _) in timings.items()
        }
        record.spread[timer] = {name: round(spread, 3) for name, (_, spread) in timings.items()}

    timers = select_timers(record.case, device.type, timers)
    if "wall" in timers:
        min_seconds = MIN_MATMUL_SECONDS[device.type] if record.case.has_matmul else 0
        store_timings("wall", timing.measure_wall_times(steps, device, min_seconds))
    if "device" in timers:
        store_timings("device", timing.measure_device_times(steps, device))


def _make_checked_steps(
    trial: Trial, names: Sequence[str], record: Record
) -> dict[str, timing.Step]:
    torch.manual_seed(0)  # For a network's functional dropout.
    expected = trial.compute_expected()
    steps = {}
    for name in names:
        try:
            step = trial.make_step(name)
            torch.manual_seed(0)
            actual = step.run_once()
            error = _compute_max_error(trial, actual, expected) if computes_talu(name) else 0
        except Exception as exception:  # Compilers raise many types.
            record.errors[name] = _format_error(exception)
            continue
        if error <= trial.tolerance:
            steps[name] = step
        else:
            record.errors[name] = f"wrong result: error {error:.2g}, over {trial.tolerance:g}"
    return steps


@torch.no_grad()
def _compute_max_error(trial: Trial, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest root-mean-square error among the results, each relative to its magnitude."""
    errors = []
    for result, reference in zip(actual, expected, strict=True):
        sqrt_count = reference.numel() ** 0.5
        magnitude = reference.double().norm() / sqrt_count
        error = (result.double().reshape(reference.shape) - reference).norm() / sqrt_count
        errors.append(error / magnitude.clamp(min=trial.get_noise_floor(reference)))
    return torch.stack(errors).max().item()  # Unlike Python's max, this propagates NaN.
