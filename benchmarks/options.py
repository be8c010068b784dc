"""The option types and options that the speed and the training commands share."""

import math
import os
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress

import torch

from . import UserError


def make_integer_parser(minimum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        with suppress(ValueError):
            if minimum <= int(text) < 2**31:
                return int(text)
        raise ArgumentTypeError(f"expected an integer from {minimum} to 2^31 - 1, got {text!r}")

    return parse_integer


parse_count = make_integer_parser(1)


def parse_positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"expected a positive number, got {text!r}")


def add_device_argument(parser: ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_select_device, default=default, help="cpu, cuda, cuda:N")


def _select_device(name: str) -> torch.device:
    """Make the named device current. `cuda` assigns GPUs to local ranks round-robin."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    choices = ["cpu", *(["cuda"] if gpu_count else []), *(f"cuda:{i}" for i in range(gpu_count))]
    if name not in choices:
        raise UserError(f"--device {name!r} is not available; choose from {', '.join(choices)}")
    if name == "cuda":
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpu_count}"
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
