"""The options that the training commands share."""

from argparse import ArgumentParser
from pathlib import Path

import torch

from .. import UserError
from ..options import add_device_argument, make_integer_parser, parse_count


def add_device_arguments(parser: ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument(
        "--no-graphs", dest="graphs", action="store_false", help="do not use CUDA graphs"
    )


def add_image_arguments(parser: ArgumentParser, *, batch_size: int) -> None:
    add, parse_size = parser.add_argument, make_integer_parser(2)
    data_help = "holds MNIST/raw/ and cifar-10-batches-bin/ (default: download them once)"
    add("--data", type=Path, metavar="DIR", help=data_help)
    add("--limit", type=parse_size, metavar="N", help="use the first N images of each split")
    add("--batch-size", type=parse_size, default=batch_size)
    precision_help = "bf16 is autocast (default: bf16 on a GPU that has it, else fp32)"
    add("--precision", choices=["fp32", "tf32", "bf16"], help=precision_help)


def choose_precision(name: str | None, device: torch.device) -> str:
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if name == "tf32" and not has_tensor_cores:
        raise UserError("--precision tf32 needs an Ampere or later GPU; use fp32")
    return name or ("bf16" if has_tensor_cores else "fp32")


def add_experiment_arguments(parser: ArgumentParser, name: str, *, seed_count: int) -> None:
    add, directory = parser.add_argument, Path("results", name)
    add("--seeds", type=parse_count, default=seed_count, metavar="N", help="run seeds 0 to N - 1")
    add_device_arguments(parser)
    add("--output", type=Path, default=directory, metavar="DIR", help="for results and report")
    add("--report-only", action="store_true", help="write the report from the saved results")
