"""Parameter gradients over long inputs, where a naive fp32 sum accumulates rounding error."""

import pytest
import torch

from .bounds import get_opmath_dtype
from .cases import channels_last, contiguous, make_case, make_talu_case, over_dtypes, over_ops
from .tiling import check_tiled

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def elements(device, backend):
    """CUDA divides the input among so many threads that errors need more terms to accumulate."""
    return 2**26 if (device.type, backend) == ("cuda", "native") else 2**20


@over_ops(["talu", "bias_talu", "norm_eval"])
@over_dtypes([torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((1, 1), contiguous), ((1, 2, 49), contiguous), ((1, 3, 1), channels_last)],
    ids=["one_channel", "planar", "interleaved"],
)
def test_constant_terms_of_one_sign(device, elements, op, dtype, shape, layout):
    # Equal terms round the same way at every step, so their errors add up and never cancel.
    case = make_case(op, shape, device, dtype, layout=layout)
    case["input"].fill_(-0.7)
    case.grad.fill_(0.1)
    if op != "talu":
        case["bias"].fill_(-0.1)
    if op == "norm_eval":
        case["running_mean"].fill_(0.2)
        case["weight"].fill_(0.9)
    check_tiled(case, elements // case.grad.numel())


@over_dtypes([torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", [contiguous, channels_last])
def test_batch_statistics_of_a_repeating_input(device, elements, dtype, layout):
    case = make_case("norm", (3, 2, 3), device, dtype, per_channel=False, layout=layout)
    check_tiled(case, elements // case.grad.numel())


@over_dtypes([torch.float16, torch.bfloat16])
def test_a_16_bit_sum_neither_overflows_nor_stalls(device, dtype):
    x = torch.full((1,), -3.0, dtype=dtype, device=device)
    check_tiled(make_talu_case(x, torch.ones(1, device=device), torch.full_like(x, 100)), 100_000)


@over_dtypes()
def test_every_element_is_counted_once(device, dtype):
    # tanh is exactly -1 here and the gradients are small integers, so the sum has no error at all.
    for length in (1, 255, 4097, 32_769, 100_003):
        grad = torch.randint(1, 8, (length,), device=device)
        x = torch.full((length,), -100.0, dtype=dtype, device=device)
        alpha = torch.ones(1, dtype=get_opmath_dtype(dtype), device=device)
        assert make_talu_case(x, alpha, grad.to(dtype)).run()["alpha"].item() == -grad.sum().item()
