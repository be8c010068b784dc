"""Random cases from a seed, each against the fastest baseline that computes TaLU."""

import math
import random
from argparse import ArgumentParser, Namespace

from ..options import parse_count
from .arguments import add_speed_arguments
from .cases import DTYPES, LAYER_OPS, LAYOUTS, MIN_NORM_COUNT, MODES, VALUES, Case, Job, Shape
from .comparison import GROWTH_FACTOR
from .implementations import get_base_name, is_compiled
from .runner import run_benchmark

# The interfaces of each op besides "talu" and "compiled talu". Where an op has no function of its
# own, "talu" is already the fused module.
EXTRA_INTERFACES = {
    "talu": ("module", "one pass"),
    **dict.fromkeys(("norm", "norm-add"), ("module", "fused")),
    **dict.fromkeys(("add", "talu-norm", "gated", "gated-packed", "conv"), ("fused",)),
    **dict.fromkeys(("group-norm", "instance-norm"), ("fused",)),
}
OPS = tuple(op for op in LAYER_OPS if op != "linear")  # `fuse` has no pattern of its own for it.
MAX_CHANNELS = 70_000
# A convolution's cost grows with the square of its channels, and would hide the fused op's.
MAX_CONV_CHANNELS, MAX_CONV_ELEMENTS = 32, 2**20
DEFAULT_CASE_COUNTS = {"cuda": 3 * len(OPS), "cpu": len(OPS)}
DEFAULT_MAX_ELEMENTS = {"cuda": 2**27, "cpu": 2**23}
GROWTH_OPS = ("talu", "norm")
GROWTH_SHAPES = {"cuda": (512, 64, 16, 16), "cpu": (128, 32, 32, 32)}


def make_random_jobs(device_type: str, seed: int, count: int, max_elements: int) -> list[Job]:
    """Every op is drawn once before any is drawn again."""
    rng = random.Random(seed)
    ops = rng.sample(OPS, len(OPS))
    return [_draw_job(rng, ops[i % len(ops)], device_type, max_elements) for i in range(count)]


def make_growth_jobs(device_type: str) -> list[Job]:
    cases = [Case(op, GROWTH_SHAPES[device_type]) for op in GROWTH_OPS]
    return [Job(c.scale_batch_size(n), ("talu", "relu")) for c in cases for n in (1, GROWTH_FACTOR)]


def _draw_job(rng: random.Random, op: str, device_type: str, max_elements: int) -> Job:
    stages = LAYER_OPS[op].stages
    interface = rng.choice(("talu", "talu", *EXTRA_INTERFACES.get(op, ()), "compiled talu"))
    # TaLU saturates on the other distributions, which leaves BatchNorm no variance to divide by.
    needs_variance = "conv" in stages or stages[:2] == ("act", "norm")
    is_emulated = "conv" in stages and device_type == "cpu"  # Most CPUs lack 16-bit products.
    case = Case(
        op,
        _draw_shape(rng, stages, max_elements),
        dtype=rng.choice(("fp64", "fp32") if is_emulated else list(DTYPES)),
        layout=rng.choice(LAYOUTS),
        alpha=rng.choice(("shared", "per-channel")),
        mode="train" if interface == "one pass" else rng.choices(MODES, weights=(2, 1, 1))[0],
        values="normal" if needs_variance else rng.choices(VALUES, weights=(3, 1, 1, 1))[0],
        inplace=op == "talu" and interface != "one pass" and rng.random() < 1 / 3,
        threads=rng.choice((1, None)) if device_type == "cpu" else None,
    )
    eager_baselines = () if is_compiled(interface) else ("one-liner",)
    return Job(case, (interface, *eager_baselines, "compiled one-liner"))


def _draw_shape(rng: random.Random, stages: tuple[str, ...], max_elements: int) -> Shape:
    def draw_log_uniform(limit: int) -> int:
        return min(int((limit + 1) ** rng.random()), max(limit, 1))

    max_channels = MAX_CHANNELS
    if "conv" in stages:
        max_channels, max_elements = MAX_CONV_CHANNELS, min(max_elements, MAX_CONV_ELEMENTS)
    rank = 2 if {"conv", "pool", "frozen"} & set(stages) else rng.choice((0, 1, 2, 2, 3))
    min_side = 2 if "pool" in stages else 1
    if stages[0].endswith("-norm"):  # Each sample has its own statistics.
        rank = rank or 2
        min_side = math.ceil(MIN_NORM_COUNT ** (1 / rank))
    min_per_channel = max(MIN_NORM_COUNT if "norm" in stages else 1, min_side**rank)

    element_count = max(draw_log_uniform(max_elements), min_per_channel)
    channels = draw_log_uniform(min(max_channels, element_count // min_per_channel))
    remaining_count = element_count // channels
    spatial = []
    for remaining_rank in range(rank, 0, -1):
        limit = int(remaining_count ** (1 / remaining_rank))
        spatial.append(max(draw_log_uniform(limit), min_side))
        remaining_count //= spatial[-1]
    batch_size = max(remaining_count, math.ceil(min_per_channel / math.prod(spatial)))
    return (batch_size, channels, *spatial)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--cases", type=parse_count, help="(default: three per op on a GPU, else one)")
    add("--max-elements", type=parse_count, help="(default: 2**27 on a GPU, else 2**23)")
    add("--no-growth", action="store_true", help="omit the cases at ten times the batch size")
    add_speed_arguments(parser)


def run_command(options: Namespace) -> None:
    device_type = options.device.type
    count = options.cases or DEFAULT_CASE_COUNTS[device_type]
    max_elements = options.max_elements or DEFAULT_MAX_ELEMENTS[device_type]
    jobs = make_random_jobs(device_type, options.seed, count, max_elements)
    if options.no_compile:  # The same cases, each through its eager interface.
        jobs = [
            job.replace_implementations(dict.fromkeys(map(get_base_name, job.implementations)))
            for job in jobs
        ]
    if not options.no_growth:
        jobs += make_growth_jobs(device_type)
    run_benchmark("sweep", jobs, options, seed=str(options.seed))
