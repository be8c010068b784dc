"""The options that the training commands share."""

from argparse import ArgumentParser
from pathlib import Path

import torch

from .. import UserError
from ..options import add_device_argument, make_integer_parser


def add_device_arguments(parser: ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument(
        "--no-graphs", dest="graphs", action="store_false", help="do not use CUDA graphs"
    )


def add_image_arguments(parser: ArgumentParser, *, batch_size: int) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="holds MNIST/raw/ and cifar-10-batches-bin/ (default: download them once)",
    )
    parser.add_argument(
        "--limit",
        type=make_integer_parser(2),
        metavar="N",
        help="use the first N images of each split",
    )
    parser.add_argument(
        "--batch-size",
        type=make_integer_parser(2),
        default=batch_size,
        help="(default: %(default)s)",
    )
    parser.add_argument(
        "--precision",
        choices=["fp32", "tf32", "bf16"],
        help="bf16 is autocast (default: bf16 on a GPU that has it, else fp32)",
    )


def choose_precision(name: str | None, device: torch.device) -> str:
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if name == "tf32" and not has_tensor_cores:
        raise UserError("--precision tf32 needs an Ampere or later GPU; use fp32")
    return name or ("bf16" if has_tensor_cores else "fp32")


def add_output_arguments(parser: ArgumentParser, directory_name: str) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("results", directory_name),
        metavar="DIR",
        help="for the results and their report (default: %(default)s)",
    )
    parser.add_argument(
        "--report-only",
        action="store_true",
        help="write the report from the saved results, without data or training",
    )
