"""Each fused pattern, against the separate built-in ops with ReLU and with the one-liner."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from itertools import product

from .. import UserError
from ..options import parse_count
from .arguments import add_input_arguments, add_speed_arguments, check_shapes_fit
from .cases import LAYER_OPS, PER_SAMPLE_NORMS, Case, Job, Priority, Shape
from .implementations import COMPILE_ROUTES
from .runner import run_benchmark

# Layers as (channels, height and width).
PAPER_LAYERS = ((32, 32), (64, 16), (128, 8))
RESNET_NARROW_LAYERS = ((64, 112), (64, 56), (128, 28), (256, 14), (512, 7))
RESNET_WIDE_LAYERS = ((256, 56), (512, 28), (1024, 14), (2048, 7))  # These take a residual.
BATCH_SIZES = {"cuda": (512, 128), "cpu": (64, 4)}  # For the paper's layers and ResNet-50's.
# Tokens by the hidden width of the MLP: T5 v1.1 base's and Llama 2 7B's.
GATED_SHAPES = {"cuda": ((16384, 2048), (4096, 11008)), "cpu": ((512, 2048), (128, 11008))}
# A diffusion U-Net's layers. The batch sizes are ResNet-50's.
GROUP_NORM_LAYERS = ((128, 32), (320, 32), (640, 16))
TINY_SHAPE = (2, 8, 4, 4)
# The first of each is the device's main one.
DEFAULT_DTYPES = {"cuda": ("bf16", "fp32"), "cpu": ("fp32", "bf16")}
LAYOUTS = ("channels-last", "contiguous")
# With more, the weight of a convolution or linear layer takes most of a run's time and memory.
MAX_MATMUL_CHANNELS = 4096
_HEADLINE_OPS = ("norm", "norm-pool", "group-norm")
_OPS_WITH_ROUTES = ("norm", "norm-add", "talu-norm", "bias", "add", "gated")
_OPS_WITH_COMPILED_RELU = {"cuda": ("norm", "norm-add", "talu-norm", "norm-pool"), "cpu": ("norm",)}


def make_jobs(
    device_type: str, batch_size: int | None = None, dtypes: Sequence[str] | None = None
) -> list[Job]:
    jobs = [
        job
        for op, shapes in _get_default_shapes(device_type, batch_size).items()
        for job in _make_op_jobs(op, shapes, device_type, dtypes)
    ]
    # Kernels take almost no time on this input, so its wall time is the host's time per block.
    tiny_names = ("fused", "unfused", "relu module")
    for op, mode in product(("norm", "norm-add", "frozen"), ("train", "no-grad")):
        case = Case(op, TINY_SHAPE, (dtypes or ["fp32"])[0], mode=mode)
        jobs.append(Job(case, tiny_names))
    return jobs


def _get_default_shapes(device_type: str, batch_size: int | None) -> dict[str, Sequence[Shape]]:
    """Each op's shapes. The first also gets the implementations that are slow to compile."""
    paper_batch, resnet_batch = (batch_size or size for size in BATCH_SIZES[device_type])
    paper = [(paper_batch, channels, side, side) for channels, side in PAPER_LAYERS]
    narrow = [(resnet_batch, channels, side, side) for channels, side in RESNET_NARROW_LAYERS]
    wide = [(resnet_batch, channels, side, side) for channels, side in RESNET_WIDE_LAYERS]
    unet = [(resnet_batch, channels, side, side) for channels, side in GROUP_NORM_LAYERS]
    resnet = [*narrow, *wide] if device_type == "cuda" else [narrow[1], wide[1], wide[3]]
    gated = [(batch_size or tokens, width) for tokens, width in GATED_SHAPES[device_type]]
    return {
        "norm": [*paper, *resnet],
        "talu-norm": paper,
        "norm-pool": paper,
        "talu-norm-pool": paper,
        "talu-pool": paper[:2],
        "norm-add": wide[1:],
        "group-norm": unet,
        "instance-norm": [unet[0], (resnet_batch, 32, 16, 16, 16)],
        "gated": gated,
        "gated-packed": gated[1:],
        "frozen": [narrow[1], narrow[3]],
        "frozen-add": wide[1:2],
        "bias": paper[:2],
        "add": wide[1:2],
        "conv": paper[:2],
        "conv-norm": paper[1:2],
        "conv-talu-norm": paper[1:2],
        "conv-pool": paper[1:2],
        "linear": [(paper_batch, 128), (16 * paper_batch, 1024)],
    }


def _make_op_jobs(
    op: str, shapes: Sequence[Shape], device_type: str, dtypes: Sequence[str] | None
) -> Iterator[Job]:
    is_cuda, has_matmul = device_type == "cuda", Case(op, ()).has_matmul
    if not dtypes:
        dtypes = DEFAULT_DTYPES[device_type]
        if has_matmul:  # Most CPUs emulate bf16 products.
            dtypes = dtypes[:1]
        elif is_cuda and op == "norm":  # The built-in BatchNorm runs fp16 in cuDNN, but not bf16.
            dtypes = (dtypes[0], "fp16", dtypes[1])
    for shape, dtype in product(shapes, dtypes):
        layouts = LAYOUTS if len(shape) > 2 else ("contiguous",)
        for layout in layouts:
            case = Case(op, shape, dtype, layout)
            if not case.has_valid_shape() or (has_matmul and shape[1] > MAX_MATMUL_CHANNELS):
                continue
            is_main_format = (dtype, layout) == (dtypes[0], layouts[0])
            names = _get_eager_implementations(case, is_cuda)
            # Compilation takes most of a run, above all on a CPU's few cores.
            if op in _HEADLINE_OPS and (shape == shapes[0] or (is_cuda and op == "norm")):
                names.append("compiled one-liner")
            is_main_case = is_main_format and shape == shapes[0]
            if is_main_case or (is_cuda and (is_main_format or op == "norm")):
                names += ["compiled relu"] * (op in _OPS_WITH_COMPILED_RELU[device_type])
                names += ["compiled silu"] * ("mul" in case.stages)
            if is_main_case and op in _OPS_WITH_ROUTES:
                names += COMPILE_ROUTES
            if is_main_format and not has_matmul:
                priority = Priority.HIGH
            else:
                priority = Priority.NORMAL if dtype == dtypes[0] or op == "norm" else Priority.LOW
            yield Job(case, tuple(names), priority)


def _get_eager_implementations(case: Case, is_cuda: bool) -> list[str]:
    if case.has_matmul:
        return ["talu", "unfolded", "relu"]
    names = ["talu", LAYER_OPS[case.op].baseline, "one-liner"]
    names += ["relu", "elu"] * (case.op in _HEADLINE_OPS)
    names += ["fused"] * (case.op in PER_SAMPLE_NORMS)
    return list(dict.fromkeys(names + ["native relu"] * (is_cuda and "norm" in case.stages)))


def add_arguments(parser: ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument("--batch-size", type=parse_count, help="(default: by device and layer)")
    add_speed_arguments(parser)


def run_command(options: Namespace) -> None:
    device_type = options.device.type
    if not options.shape:
        jobs = make_jobs(device_type, options.batch_size, options.dtype)
    elif options.batch_size:
        raise UserError("--shape includes the batch size; omit --batch-size")
    else:
        check_shapes_fit(options.shape, options.device)
        shapes, dtypes = options.shape, options.dtype
        jobs = [job for op in LAYER_OPS for job in _make_op_jobs(op, shapes, device_type, dtypes)]
    run_benchmark("blocks", jobs, options)
