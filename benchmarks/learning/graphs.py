"""Repeating a training step as a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

WARM_UP_STEP_COUNT = 3


@contextmanager
def capture_cuda_graph(step: Callable[[], None], *, enabled: bool) -> Iterator[Callable[[], None]]:
    """Yields a function that runs `step` once per call, after a warm-up by replaying a graph.

    `step` must read and write the same tensors each time. The warm-up steps count as steps of
    the run, so there is no state to restore after them.
    """
    if not enabled:
        yield step
        return
    graph, side_stream, call_count = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0

    def run_step() -> None:
        nonlocal call_count
        if call_count < WARM_UP_STEP_COUNT:
            side_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side_stream):
                step()
            torch.cuda.current_stream().wait_stream(side_stream)
        else:
            if call_count == WARM_UP_STEP_COUNT:
                with torch.cuda.graph(graph, stream=side_stream):
                    step()  # Recorded, not run.
            graph.replay()
        call_count += 1

    try:
        yield run_step
    finally:
        # The garbage collector could free the graph during another capture, which breaks it.
        torch.cuda.synchronize()
        graph.reset()
