"""TaLU alone, as a function and a module, against PyTorch's activations and the one-liner."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import product

from .arguments import add_input_arguments, add_speed_arguments, check_shapes_fit
from .cases import Case, Job, Priority, Shape, get_standard_shape
from .implementations import COMPILE_ROUTES
from .runner import run_benchmark

EAGER = ("talu", "module", "one pass", "relu", "elu", "prelu", "prelu module", "one-liner", "copy")
# With a shared alpha, every dense layout is the same work.
LAYOUTS_AND_ALPHAS = (
    ("contiguous", "shared"),
    ("contiguous", "per-channel"),
    ("channels-last", "per-channel"),
)
# The element counts, as exponents of 2. The first is the main one.
EXPONENTS = {"cuda": (24, 27, 16, 10, 20), "cpu": (20, 17, 22, 4, 24)}
COMPILED_EXPONENTS = {"cuda": (24, 27, 16, 10), "cpu": (20, 17, 22)}
DEFAULT_DTYPES = ("fp32", "bf16")


def make_jobs(device_type: str, dtypes: Sequence[str] | None = None) -> list[Job]:
    jobs = []
    for exponent in EXPONENTS[device_type]:
        is_main_size = exponent == EXPONENTS[device_type][0]
        is_main_gpu_size = is_main_size and device_type == "cuda"
        size_dtypes = dtypes or (*DEFAULT_DTYPES, *["fp16"] * is_main_gpu_size)
        for dtype, (layout, alpha) in product(size_dtypes, LAYOUTS_AND_ALPHAS):
            is_shared = alpha == "shared"
            names: tuple[str, ...] = EAGER
            if (device_type, exponent) == ("cpu", 24):  # Slow, and dominated by page faults.
                names = ("talu", "relu", "elu", "prelu", "copy")
            if exponent in COMPILED_EXPONENTS[device_type] and (is_shared or is_main_gpu_size):
                names += ("compiled one-liner",)
            if is_main_size and is_shared and dtype != "fp16":
                names += COMPILE_ROUTES
            priority = Priority(2 - is_main_size - is_shared)
            case = Case("talu", get_standard_shape(exponent), dtype, layout, alpha)
            jobs.append(Job(case, names, priority))
    return jobs


def make_custom_jobs(shapes: Sequence[Shape], dtypes: Sequence[str] | None) -> list[Job]:
    return [
        Job(Case("talu", shape, dtype, layout, alpha), (*EAGER, "compiled one-liner"))
        for shape, dtype in product(shapes, dtypes or DEFAULT_DTYPES)
        for layout, alpha in LAYOUTS_AND_ALPHAS
        if layout == "contiguous" or len(shape) > 2
    ]


def add_arguments(parser: ArgumentParser) -> None:
    add_input_arguments(parser)
    add_speed_arguments(parser)


def run_command(options: Namespace) -> None:
    if options.shape:
        check_shapes_fit(options.shape, options.device)
        jobs = make_custom_jobs(options.shape, options.dtype)
    else:
        jobs = make_jobs(options.device.type, options.dtype)
    run_benchmark("activation", jobs, options)
