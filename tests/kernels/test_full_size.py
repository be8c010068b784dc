"""Tensors beyond 32-bit indexing, exhaustive sweeps, and the layer sizes of real networks."""

import math
import os

import filelock
import pytest
import torch

from . import oracle
from .cases import (
    channels_last,
    check_elements,
    contiguous,
    make_case,
    make_talu_case,
    over_dtypes,
    over_layouts,
    over_ops,
)
from .tiling import check_tiled

pytestmark = pytest.mark.usefixtures("native")

# Batch, channels and the side of a plane.
PAPER_LAYERS = [(512, 32, 32), (512, 64, 16), (512, 128, 8)]
RESNET_50_LAYERS = [
    (64, 64, 112),
    (64, 64, 56),
    (64, 256, 56),
    (64, 128, 28),
    (64, 512, 28),
    (64, 256, 14),
    (64, 1024, 14),
    (64, 512, 7),
    (64, 2048, 7),
]
# From this input to 0, tanh(x) is x and its slope is 1, within 0.01 ulp of float32.
LINEARITY_LIMIT = -(2**-16)
# From this input down, tanh(x) is -1 in float64, and its slope is negligible in its tolerance.
SATURATION_LIMIT = -64

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(*values):
    return pytest.param(torch.device("cuda"), *values, marks=needs_gpu)


def on_cpu(*values):
    return pytest.param(torch.device("cpu"), *values, marks=pytest.mark.slow)


@pytest.fixture
def reserve_memory(device, tmp_path_factory):
    """`reserve_memory(gib)` serializes parallel workers, or skips if the device has too little."""
    lock = filelock.FileLock(tmp_path_factory.getbasetemp().parent / f"{device.type}_memory.lock")

    def reserve(gib):
        if device.type == "cuda":
            total_bytes = torch.cuda.get_device_properties(device).total_memory
        else:
            total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if total_bytes < gib * 2**30:
            pytest.skip(f"needs {gib} GiB of {device.type} memory")
        lock.acquire()

    yield reserve
    torch.cuda.empty_cache()
    lock.release()


@pytest.mark.parametrize(
    ("device", "op", "tile", "layout", "per_channel"),
    [
        on_cpu("talu", (7, 3, 331), contiguous, False),
        on_cpu("norm", (7, 24, 41), channels_last, True),
        on_cpu("bias_talu_norm_pool", (7, 3, 18, 64), contiguous, True),
        on_gpu("talu", (7, 3, 331), contiguous, False),
        on_gpu("talu", (7, 3, 331), contiguous, True),
        on_gpu("bias_talu", (7, 24, 41), channels_last, True),
        on_gpu("gated_talu", (7, 3, 328), contiguous, False),
        on_gpu("norm", (7, 3, 328), contiguous, True),
        on_gpu("norm", (7, 24, 41), channels_last, False),
        on_gpu("norm", (7001, 1), contiguous, False),
        on_gpu("bias_norm_pool", (7, 24, 6, 10), channels_last, True),
        on_gpu("bias_talu_norm_pool", (7, 3, 19, 16), contiguous, True),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_more_than_2_to_the_31_elements(device, reserve_memory, op, tile, layout, per_channel):
    # No tile divides a power of two, so an index that wraps reads a different value.
    reserve_memory(32 if device.type == "cuda" else 14)
    case = make_case(op, tile, device, torch.bfloat16, per_channel=per_channel, layout=layout)
    if device.type == "cpu" and "pool" not in op:
        case = case.replace_arguments(grad=case["input"])  # 4 GiB less.
    check_tiled(case, (2**31 + 2**24) // math.prod(tile) + 1)


def generate_negative_fp32_values(device, step):
    """Every `step`-th finite value, in chunks of increasing magnitude."""
    chunk_size = step * (2**24 if device.type == "cuda" else 2**18)
    infinity = torch.tensor(math.inf).view(torch.int32).item()
    for start in range(0, infinity, chunk_size):
        stop = min(start + chunk_size, infinity)
        yield -torch.arange(start, stop, step, dtype=torch.int32, device=device).view(torch.float32)


def check_tail_elements(x, alpha):
    """`check_elements` at a fraction of its cost, for `x` in the linear or the saturated tail.

    The slope is constant there, so only its extremes are compared. The output is `alpha * x` or
    constant.
    """
    case = make_talu_case(x, torch.tensor([alpha], device=x.device))
    results, alpha = case.run(), case["alpha"].item()
    expected = oracle.elementwise(case.grad[:2], x[:1].expand(2), alpha)
    expected["input"].check(torch.stack(results["input"].aminmax()), "input")
    if x[0] <= SATURATION_LIMIT:
        expected["output"].check(torch.stack(results["output"].aminmax()), "output")
        return
    max_error = x.double().mul_(alpha).sub_(results["output"]).abs_().max()
    # The tolerance is smallest at x[0], so only an error above it needs a check of each element.
    if not max_error <= expected["output"].tolerance[0]:
        check_elements(x, alpha)


@pytest.mark.parametrize(
    ("device", "alpha"), [on_cpu(1.99), on_gpu(1.99), on_gpu(1.0), on_gpu(-0.7)], ids=str
)
def test_every_finite_negative_fp32_value(device, alpha):
    for x in generate_negative_fp32_values(device, step=1):
        is_tail = x[-1] >= LINEARITY_LIMIT or x[0] <= SATURATION_LIMIT
        (check_tail_elements if is_tail else check_elements)(x, alpha)


@pytest.mark.parametrize("alpha", [1.0, 1.99, -0.7])
def test_a_sample_of_the_negative_fp32_values(device, alpha):
    for x in generate_negative_fp32_values(device, step=4099):
        check_elements(x, alpha)


@over_ops(["norm", "norm_residual", "bias_talu_norm_pool"])
@over_dtypes([torch.bfloat16, torch.float32])
@over_layouts
@pytest.mark.parametrize("layer", PAPER_LAYERS + RESNET_50_LAYERS, ids=str)
def test_layer_shapes(device, reserve_memory, op, dtype, layout, layer):
    # The launch configuration depends on the size. The CPU has none, and runs smaller tensors.
    batch, channels, side = layer
    if device.type == "cpu":
        batch, channels, side = 2, channels // 32, min(side, 28)
    shape = (batch, channels, side, side)
    if math.prod(shape) > 2**24:
        reserve_memory(16)  # For the oracle.
    make_case(op, shape, device, dtype, per_channel=op != "norm", layout=layout).check()
