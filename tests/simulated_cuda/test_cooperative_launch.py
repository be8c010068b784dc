"""A cooperative launch needs the whole GPU. Without that, separate launches give its results."""

import pytest
import torch
from torch import distributed

from tests.kernels.bounds import assert_identical
from tests.kernels.cases import make_case, over_layouts, over_ops

from .library import Device, simulate_cuda

pytestmark = pytest.mark.slow


@over_ops(["talu", "norm"])
@over_layouts
def test_a_process_group_changes_the_launches_but_no_result(op, layout, native):
    case = make_case(op, (16, 8, 12, 12), torch.device("cpu"), layout=layout)
    with simulate_cuda(Device(16, 64, 16 << 10)) as library:
        initial_count = library.get_cooperative_launch_count()
        expected = case.run()
        count = library.get_cooperative_launch_count()
        assert count > initial_count
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        try:
            assert_identical(case.run(), expected)
        finally:
            distributed.destroy_process_group()
        assert library.get_cooperative_launch_count() == count


@over_ops(["talu", "norm"])
@over_layouts
@pytest.mark.parametrize("shape", [(16, 8, 12, 12), (2, 16, 4, 4)], ids=["split", "one block"])
def test_a_rejected_launch_changes_no_result(op, layout, shape, native):
    case = make_case(op, shape, torch.device("cpu"), layout=layout)
    case = case.replace_arguments(alpha=torch.tensor([0.7]))
    with simulate_cuda(Device(16, 64, 16 << 10)) as library:
        expected = case.run()
        library.reject_cooperative_launches(True)
        try:
            assert_identical(case.run(), expected)
            case.check()
        finally:
            library.reject_cooperative_launches(False)
