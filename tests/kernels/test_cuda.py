"""Streams, graphs and host synchronization."""

import pytest
import torch

from talu_cuda import BatchNormTaLU2d, forward_backward

from .bounds import assert_identical, check_all
from .cases import GROUP_OPS, OPS, POOLED_OPS, make_case, over_layouts, over_ops

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA = torch.device("cuda")
SPIN_CYCLES = 20_000_000

# A shape that a few blocks cover, and one whose sums cross blocks.
over_sizes = pytest.mark.parametrize("shape", [(4, 5, 3, 3), (64, 32, 28, 28)], ids=str)


def copy_operands(case, source):
    case.grad.copy_(source.grad)
    for name, tensor in case.get_tensors().items():
        tensor.copy_(source[name])


def capture_cuda_graph(function):
    """A graph of `function`, and the results that each replay rewrites."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = function()
    return graph, results


@pytest.mark.usefixtures("native")
@over_ops([*OPS, *POOLED_OPS, *GROUP_OPS])
@over_sizes
@over_layouts
def test_runs_on_the_current_stream(op, shape, layout):
    case, fresh = (make_case(op, shape, CUDA, layout=layout) for _ in range(2))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        case.run()  # Loading a kernel or growing the pool would wait for the device.
        # The operands arrive late, so a launch on any other stream reads the old ones.
        torch.cuda._sleep(SPIN_CYCLES)
        copy_operands(case, fresh)
        results = case.run()
    side.synchronize()
    check_all(results, fresh.compute_expected())


@pytest.mark.usefixtures("native")
@over_ops(["bias_talu", "norm", "norm_residual"])
@over_layouts
def test_concurrent_streams_share_no_scratch_memory(op, layout):
    cases = [make_case(op, (64, 32, 28, 28), CUDA, layout=layout) for _ in range(4)]
    alone = [case.run() for case in cases]
    streams = [torch.cuda.Stream() for _ in cases]
    for _ in range(3):
        # Every stream waits on one event, so that their kernels start together.
        torch.cuda._sleep(SPIN_CYCLES)
        together = []
        for case, stream in zip(cases, streams, strict=True):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                together.append(case.run())
        torch.cuda.synchronize()
        assert_identical(together, alone)


@pytest.mark.usefixtures("native")
@over_ops([*OPS, *POOLED_OPS, *GROUP_OPS])
@over_sizes
@over_layouts
def test_a_replayed_graph_reads_the_new_operands(op, shape, layout):
    case = make_case(op, shape, CUDA, torch.bfloat16, layout=layout)
    graph, results = capture_cuda_graph(case.run)
    for _ in range(2):
        copy_operands(case, make_case(op, shape, CUDA, torch.bfloat16))
        graph.replay()
        check_all(results, case.compute_expected())


@pytest.mark.usefixtures("backend")
@over_sizes
def test_a_replayed_graph_keeps_the_cumulative_average(shape):
    replayed, eager = (BatchNormTaLU2d(shape[1], momentum=None, device=CUDA) for _ in range(2))
    x = torch.randn(shape, device=CUDA)
    with torch.no_grad():
        graph, output = capture_cuda_graph(lambda: replayed(x))
        replayed.reset_parameters()
        for step in range(3):
            x.normal_(mean=step)
            graph.replay()
            assert torch.equal(output, eager(x))
    assert_identical(replayed.state_dict(), eager.state_dict())
    assert replayed.bn.num_batches_tracked == 3


@pytest.mark.usefixtures("backend")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@over_sizes
@over_layouts
def test_the_host_never_waits(shape, layout):
    cases = [make_case(op, shape, CUDA, layout=layout) for op in (*OPS, *POOLED_OPS, *GROUP_OPS)]
    cases += [case.replace_arguments(alpha=0.5) for case in cases]
    x, grad, alpha = cases[0]["input"], cases[0].grad, cases[0]["alpha"]
    block = BatchNormTaLU2d(shape[1], momentum=None, device=CUDA)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for case in cases:
            case.run()
        forward_backward(x, grad, alpha)
        forward_backward(x, grad, 0.5)
        block(x).backward(grad)
        with pytest.raises(RuntimeError, match="synchroniz"):
            x.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.usefixtures("native")
@over_ops()
def test_a_tensor_on_a_device_that_is_not_the_current_one(op):
    with torch.cuda.device(0):
        make_case(op, (64, 32, 28, 28), torch.device("cuda:1")).check()
        assert torch.cuda.current_device() == 0
