"""Step time and activation memory of converted and fused networks, against the originals."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from importlib.util import find_spec

from ..options import make_integer_parser, parse_count
from .arguments import add_speed_arguments
from .cases import Case, Job, Priority, Shape
from .networks import FROZEN_RESNET, NON_CLASSIFIERS, PAPER_NETWORKS, build_network, is_network_name
from .runner import run_benchmark

# The batch size by device type. ResNet-50 is first because it takes the longest to compile.
TIMED_NETWORKS = {
    "resnet50": {"cuda": 128, "cpu": 4},
    "resnet18": {"cuda": 256, "cpu": 4},
    "paper-cnn-after": {"cuda": 512, "cpu": 64},
    "paper-cnn": {"cuda": 512, "cpu": 64},
    "vgg16_bn": {"cuda": 64, "cpu": 1},
    "regnetx_008": {"cuda": 128, "cpu": 4},  # From timm, with BatchNormAct2d.
    "densenet121": {"cuda": 64, "cpu": 2},
}
MEMORY_NETWORKS = (
    *("resnet18", "resnet50", FROZEN_RESNET, "vgg16_bn", "densenet121", "mobilenet_v2"),
    *("shufflenet_v2_x1_0", "squeezenet1_1", "regnetx_008", "repvgg_a0", *NON_CLASSIFIERS),
)
# Of torchvision, then of timm. Their images are 96x96.
COVERAGE_NETWORKS = """
    resnet18 resnet50 resnext50_32x4d vgg16_bn densenet121 googlenet inception_v3 mobilenet_v2
    mobilenet_v3_large efficientnet_b0 mnasnet1_0 regnet_y_400mf shufflenet_v2_x1_0 fcn_resnet50
    deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large resnet26d seresnet18 resnetv2_50
    res2net50_26w_4s regnety_004 mobilenetv3_large_100 dla34 ese_vovnet19b_dw cspdarknet53 repvgg_a0
    ghostnet_100 hrnet_w18_small timm.models:efficientnet_b0 timm.models:densenet121
"""
MEMORY_BATCH_SIZE = 2
DEFAULT_BATCH_SIZES = {"cuda": 64, "cpu": 4}
# Pairs of dtype and layout. The first is the device's main one.
FORMATS = {
    "cuda": (("bf16", "channels-last"),),
    "cpu": (("fp32", "channels-last"), ("fp32", "contiguous")),
}
# The networks that run first and with more baselines, and their compiled implementations.
MAIN_NETWORKS = {
    "resnet50": {"cuda": ["compiled relu"], "cpu": []},
    "resnet18": {"cuda": ["compiled relu", "compiled one-liner"], "cpu": ["compiled one-liner"]},
    "paper-cnn-after": {device: ["compiled relu", "compiled talu"] for device in ("cuda", "cpu")},
}


def make_jobs(
    device_type: str,
    networks: Sequence[str] | None = None,
    *,
    batch_size: int | None = None,
    image_size: int | None = None,
    compile_all: bool = False,
) -> list[Job]:
    def get_shape(network: str, size: int, side: int = 224) -> Shape:
        side = image_size or (32 if network in (*PAPER_NETWORKS, *NON_CLASSIFIERS) else side)
        shape = (size, 3, *[side] * (3 if network == "unet-3d" else 2))
        is_own = networks and ":" in network  # Its function may return its inputs too.
        return tuple(build_network(network, shape)[1][0].shape) if is_own else shape

    jobs = []
    for network in networks or TIMED_NETWORKS:
        # The activation of a network outside the table may be any other than ReLU.
        baseline = "relu" if network in TIMED_NETWORKS else "original"
        size = batch_size or TIMED_NETWORKS.get(network, DEFAULT_BATCH_SIZES)[device_type]
        is_main, shape = bool(networks) or network in MAIN_NETWORKS, get_shape(network, size)
        formats = FORMATS[device_type]
        if len(shape) != 4:
            formats = ((formats[0][0], "contiguous"),)
        names = ["talu", baseline, "recompute", "unfused", *["one-liner"] * is_main]
        names += ["elu"] * (network == "resnet18")  # For the README's table.
        if compile_all:
            names += [f"compiled {name}" for name in (baseline, "talu", "one-liner", "twin")]
        elif network in MAIN_NETWORKS:
            names += MAIN_NETWORKS[network][device_type]
        for index, (dtype, layout) in enumerate(formats):
            case = Case(network, shape, dtype, layout)
            priority = Priority.HIGH if is_main else Priority.NORMAL
            jobs.append(Job(case, tuple(names[:2] if index else names), priority))
        case = Case(network, get_shape(network, 1), *formats[0], mode="no-grad")
        jobs.append(Job(case, ("talu", "unfused", baseline), Priority.LOW))
    for network in networks or MEMORY_NETWORKS:
        case = Case(network, get_shape(network, MEMORY_BATCH_SIZE), mode="memory")
        jobs.append(Job(case, ("talu", "recompute", "unfused", "original"), Priority.LOW))
    for network in networks or (*COVERAGE_NETWORKS.split(), *NON_CLASSIFIERS):
        shape = get_shape(network, MEMORY_BATCH_SIZE, 224 if networks else 96)
        jobs.append(Job(Case(network, shape, mode="coverage"), ("talu",), Priority.LOW))
    has_diffusers = networks or find_spec("diffusers")
    return [job for job in jobs if has_diffusers or not job.case.op.startswith("diffusers-")]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    model_help = "networks of torchvision or timm, or module:function that returns your own"
    add("--model", nargs="+", type=_parse_network_name, metavar="NAME", help=model_help)
    add("--batch-size", type=parse_count, help="(default: by device and network)")
    add("--image-size", type=make_integer_parser(8), help="(default: 224; the paper's CNN 32)")
    add(
        "--compile-all", action="store_true", help="compile every network, at a minute or more each"
    )
    add_speed_arguments(parser)


def run_command(options: Namespace) -> None:
    jobs = make_jobs(
        options.device.type,
        options.model,
        batch_size=options.batch_size,
        image_size=options.image_size,
        compile_all=options.compile_all,
    )
    run_benchmark("models", jobs, options)


def _parse_network_name(name: str) -> str:
    if not is_network_name(name):
        raise ArgumentTypeError(
            f"{name!r} is no network of torchvision or timm, nor module:function"
        )
    return name
