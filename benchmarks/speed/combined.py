"""`activation`, `blocks` and `models` in one run, which shares its time limit and compile pool."""

from argparse import ArgumentParser, Namespace

from . import activation, blocks, models
from .arguments import add_speed_arguments
from .cases import Job
from .runner import run_benchmark


def make_jobs(device_type: str) -> list[Job]:
    return [job for module in (activation, models, blocks) for job in module.make_jobs(device_type)]


def add_arguments(parser: ArgumentParser) -> None:
    add_speed_arguments(parser)


def run_command(options: Namespace) -> None:
    run_benchmark("all", make_jobs(options.device.type), options)
