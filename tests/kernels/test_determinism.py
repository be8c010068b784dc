"""The same operands give the same bits, run after run and on any number of threads."""

import pytest
import torch

from .bounds import assert_identical
from .cases import channels_last, contiguous, make_case, over_dtypes, over_ops

pytestmark = [
    over_ops(["talu", "bias_talu", "norm_residual", "talu_norm", "group_norm", "instance_norm"]),
    over_dtypes([torch.float32, torch.float64]),
    pytest.mark.parametrize(
        ("shape", "layout", "per_channel"),
        [
            ((200_003, 1), contiguous, False),
            ((37, 5, 33, 33), contiguous, True),
            ((37, 5, 33, 33), channels_last, True),
            ((9, 20_011), contiguous, False),
        ],
        ids=["one_channel", "planar", "interleaved", "many_channels"],
    ),
]


@pytest.fixture
def case(op, shape, dtype, layout, per_channel):
    return lambda device: make_case(
        op, shape, device, dtype, per_channel=per_channel, layout=layout
    )


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("backend")
def test_repeated_runs(device, case):
    case = case(device)
    first = case.run()
    # On a GPU this is also the test for races, which take many runs to show.
    for _ in range(10 if device.type == "cuda" else 1):
        assert_identical(case.run(), first)


# The fallback's sums are torch's, which split by thread.
@pytest.mark.usefixtures("native", "restore_threads")
def test_thread_counts(case):
    case = case(torch.device("cpu"))
    torch.set_num_threads(1)
    serial = case.run()
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert_identical(case.run(), serial)
