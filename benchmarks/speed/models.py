"""Step time and activation memory of converted and fused networks, against the originals."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence

from ..options import make_integer_parser
from .arguments import add_speed_arguments
from .cases import Case, Job, Priority, Shape
from .networks import FROZEN_RESNET, PAPER_NETWORKS, is_network_name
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
MAIN_NETWORKS = ("resnet50", "resnet18", "paper-cnn-after")
MEMORY_NETWORKS = (
    *("resnet18", "resnet50", FROZEN_RESNET, "vgg16_bn", "densenet121", "mobilenet_v2"),
    *("shufflenet_v2_x1_0", "squeezenet1_1", "regnetx_008", "repvgg_a0"),
)
MEMORY_BATCH_SIZE = 2
DEFAULT_BATCH_SIZES = {"cuda": 64, "cpu": 4}
# Pairs of dtype and layout. The first is the device's main one.
FORMATS = {
    "cuda": (("bf16", "channels-last"),),
    "cpu": (("fp32", "channels-last"), ("fp32", "contiguous")),
}
COMPILED = ("compiled relu", "compiled talu", "compiled one-liner")


def make_jobs(
    device_type: str,
    networks: Sequence[str] | None = None,
    *,
    batch_size: int | None = None,
    image_size: int | None = None,
    compile_all: bool = False,
) -> list[Job]:
    def get_shape(network: str, size: int) -> Shape:
        side = image_size or (32 if network in PAPER_NETWORKS else 224)
        return (size, 3, side, side)

    jobs, formats = [], FORMATS[device_type]
    for network in networks or TIMED_NETWORKS:
        # The activation of a network outside the table may be any other than ReLU.
        baseline = "relu" if network in TIMED_NETWORKS else "original"
        size = batch_size or TIMED_NETWORKS.get(network, DEFAULT_BATCH_SIZES)[device_type]
        is_main = bool(networks) or network in MAIN_NETWORKS
        for dtype, layout in formats:
            names = ["talu", baseline]
            if (dtype, layout) == formats[0]:
                names += ["recompute", "unfused", *["one-liner"] * is_main]
                if compile_all:
                    names += [f"compiled {baseline}", *COMPILED[1:], "compiled twin"]
                elif network == "paper-cnn-after":
                    names += COMPILED
                elif network in MAIN_NETWORKS and device_type == "cuda":
                    names += COMPILED[:1]
            case = Case(network, get_shape(network, size), dtype, layout)
            jobs.append(Job(case, tuple(names), Priority.HIGH if is_main else Priority.LOW))
        if is_main:
            case = Case(network, get_shape(network, 1), *formats[0], mode="no-grad")
            jobs.append(Job(case, ("talu", "unfused", baseline), Priority.LOW))
    for network in networks or MEMORY_NETWORKS:
        case = Case(network, get_shape(network, MEMORY_BATCH_SIZE), mode="memory")
        jobs.append(Job(case, ("talu", "recompute", "unfused", "original"), Priority.LOW))
    return jobs


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        nargs="+",
        type=_parse_network_name,
        metavar="NAME",
        help="image classifiers from torchvision or timm, in place of the default networks",
    )
    add("--batch-size", type=make_integer_parser(1), help="(default: by device and network)")
    add("--image-size", type=make_integer_parser(8), help="(default: 224; the paper's CNN 32)")
    add(
        "--compile-all",
        action="store_true",
        help="add every compiled implementation of every network, at a minute or more each",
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
        raise ArgumentTypeError(f"{name!r} is not an image classifier of torchvision or timm")
    return name
