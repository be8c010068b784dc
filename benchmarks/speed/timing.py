"""Wall time and device time of a step, with the spread of each figure."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .results import MAX_STABLE_SPREAD

MIN_ROUND_COUNT = 5
MAX_ATTEMPT_COUNT = 3
# How long one implementation runs in each round. It always completes one iteration.
TIME_SLICE_SECONDS = {"cpu": 0.01, "cuda": 0.003}

type PhaseTimes = list[float]  # Forward and backward, or one figure for a single-phase step.
type Iteration = Callable[[], PhaseTimes]


class Timing(NamedTuple):
    phases: PhaseTimes  # The median iteration.
    spread: float  # The interquartile range of the rounds' mean iterations, over the median.


class Sample(NamedTuple):
    inputs: tuple[Tensor, ...]
    grad_output: Tensor | None = None


@dataclass(frozen=True)
class Step:
    """One implementation's forward and backward, and the samples that they run on."""

    input_pool: Sequence[Sample]
    forward: Callable[..., Any]
    backward: Callable[[Any, Sample], Sequence[Tensor]] | None = None

    def run_once(self) -> tuple[Tensor, ...]:
        """The output and then the gradients, for the first sample."""
        sample = self.input_pool[0]
        output = self.forward(*sample.inputs)
        if self.backward:
            return (output.detach(), *self.backward(output, sample))
        return output if isinstance(output, tuple) else (output,)

    def make_phases(self) -> list[Callable[[], None]]:
        """One iteration over the input pool. As in training, all forwards precede any backward."""
        input_pool, forward, backward = self.input_pool, self.forward, self.backward
        outputs: list[Any] = []

        # Results live until their phase ends, so that each is written to different memory.
        def run_forwards() -> None:
            outputs.extend([forward(*sample.inputs) for sample in input_pool])
            if not backward:
                outputs.clear()

        def run_backwards() -> None:
            list(map(backward, outputs, input_pool))  # type: ignore[arg-type]
            outputs.clear()

        return [run_forwards, run_backwards] if backward else [run_forwards]


def measure_wall_times(
    steps: Mapping[str, Step], device: torch.device, min_seconds: float
) -> dict[str, Timing]:
    """Seconds per iteration of eager calls, by the host's timer."""
    synchronize = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else None

    def run_iteration(phases: Sequence[Callable[[], None]]) -> PhaseTimes:
        timestamps = [time.perf_counter()]
        for phase in phases:
            phase()
            if synchronize:
                synchronize()
            timestamps.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(timestamps)]

    if synchronize:
        synchronize()
    iterations = {name: partial(run_iteration, step.make_phases()) for name, step in steps.items()}
    return repeat_until_stable(iterations, TIME_SLICE_SECONDS[device.type], min_seconds)


def measure_device_times(steps: Mapping[str, Step], device: torch.device) -> dict[str, Timing]:
    """Seconds per iteration on the GPU alone, from CUDA graph replays.

    Call it on the side stream on which every step has already run: autograd returns to the stream
    of a leaf's first use, and compilation or autotuning cannot happen during capture.
    """

    def run_iteration(graphs: Sequence[torch.cuda.CUDAGraph]) -> PhaseTimes:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
        for graph in graphs:  # Keeps the GPU busy while the host enqueues the timed replays.
            graph.replay()
        events[0].record()
        for graph, event in zip(graphs, events[1:], strict=True):
            graph.replay()
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]

    # The graphs share a memory pool, since no iteration reads what another one wrote there.
    memory_pool = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize(device)
    # Capture cannot reclaim cached memory, but releasing it for every case would be slow.
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    if torch.cuda.memory_reserved(device) > total_bytes / 8:
        torch.cuda.empty_cache()
    with ExitStack() as cleanup, disable_gc():

        def capture_graph(phase: Callable[[], None]) -> torch.cuda.CUDAGraph:
            graph = torch.cuda.CUDAGraph()
            cleanup.callback(graph.reset)
            graph.capture_begin(pool=memory_pool)
            try:
                phase()
            finally:
                graph.capture_end()
            return graph

        iterations = {
            name: partial(run_iteration, [capture_graph(phase) for phase in step.make_phases()])
            for name, step in steps.items()
        }
        return repeat_until_stable(iterations, TIME_SLICE_SECONDS[device.type])


def repeat_until_stable(
    iterations: Mapping[str, Iteration], slice_seconds: float, min_seconds: float = 0
) -> dict[str, Timing]:
    """The first attempt in which every implementation is stable, or else the most stable one."""

    def get_max_spread(attempt: dict[str, Timing]) -> float:
        return max((timing.spread for timing in attempt.values()), default=0)

    attempts = []
    for _ in range(MAX_ATTEMPT_COUNT):
        attempts.append(run_interleaved(iterations, slice_seconds, min_seconds))
        if get_max_spread(attempts[-1]) <= MAX_STABLE_SPREAD:
            break
    return min(attempts, key=get_max_spread)


def run_interleaved(
    iterations: Mapping[str, Iteration], slice_seconds: float, min_seconds: float = 0
) -> dict[str, Timing]:
    """Run the implementations round-robin, so that drift in the machine affects all equally."""
    rounds: dict[str, list[list[PhaseTimes]]] = {name: [] for name in iterations}
    names = list(iterations)
    start = time.perf_counter()
    with disable_gc():
        for round_count in itertools.count():
            if round_count >= MIN_ROUND_COUNT and time.perf_counter() - start >= min_seconds:
                break
            for name in names:
                slice_end = time.perf_counter() + slice_seconds
                times = [iterations[name]()]
                while time.perf_counter() < slice_end:
                    times.append(iterations[name]())
                rounds[name].append(times)
            names.reverse()  # Varies the predecessor whose data is in the caches.
    return {name: _summarize_rounds(own_rounds) for name, own_rounds in rounds.items()}


def _summarize_rounds(rounds: Sequence[Sequence[PhaseTimes]]) -> Timing:
    phases = [statistics.median(phase) for phase in zip(*itertools.chain(*rounds), strict=True)]
    # Means, because preemption by another process leaves a round's median almost unchanged.
    means = [statistics.fmean(map(sum, times)) for times in rounds]
    lower, _, upper = statistics.quantiles(means, method="inclusive")
    return Timing(phases, (upper - lower) / sum(phases))


@contextmanager
def disable_gc() -> Iterator[None]:
    with ExitStack() as cleanup:
        if gc.isenabled():
            cleanup.callback(gc.enable)
        gc.disable()
        yield
