"""What a step uses, apart from its time: memory, and each kernel's share."""

import itertools
import os
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity

from .timing import Step, disable_gc

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler logs each start and stop.


class MemoryUse(NamedTuple):
    """Both include the step's results and exclude its inputs and parameters."""

    peak_bytes: int
    retained_bytes: int  # Allocated while the results live. After forward: saved for backward.


def measure_memory(step: Step, device: torch.device) -> MemoryUse:
    # Saved-tensor hooks would be simpler, but `fuse(recompute=True)` is inactive under them.
    with disable_gc():
        if device.type == "cuda":
            # Requested bytes, since the allocator may return a larger cached block.
            torch.cuda.reset_peak_memory_stats(device)
            initial_bytes = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
            _results = step.run_once()
            stats = torch.cuda.memory_stats(device)
            return MemoryUse(
                stats["requested_bytes.all.peak"] - initial_bytes,
                stats["requested_bytes.all.current"] - initial_bytes,
            )
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            _results = step.run_once()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    totals = list(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return MemoryUse(max(totals), totals[-1])


def print_profile(title: str, step: Step, device: torch.device) -> None:
    """The 20 kernels that take the most time in one step."""
    with torch.profiler.profile(activities=[getattr(ProfilerActivity, device.type.upper())]) as run:
        step.run_once()
    time_name = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
    kernels = [(getattr(event, time_name), event.count, event.key) for event in run.key_averages()]
    rows = [f"{t:9.0f} µs {count:5}x {name[:80]}" for t, count, name in sorted(kernels)[:-21:-1]]
    print(title, *rows, sep="\n", end="\n\n")
