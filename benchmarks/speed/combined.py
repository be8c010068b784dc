"""`activation`, `blocks` and `models` in one run, which shares its time limit and compile pool."""

from argparse import ArgumentParser, Namespace

from . import activation, blocks, models
from .arguments import add_speed_arguments
from .cases import Job, Priority
from .runner import run_benchmark


def make_jobs(device_type: str) -> list[Job]:
    jobs = [
        *activation.make_jobs(device_type),
        *blocks.make_jobs(device_type),
        *models.make_jobs(device_type),
    ]

    def is_secondary_network(job: Job) -> bool:
        return job.priority is Priority.LOW and job.case.is_network and job.case.mode == "train"

    # Within their priority, training steps matter more than the layers' remaining dtypes.
    return sorted(jobs, key=is_secondary_network, reverse=True)


def add_arguments(parser: ArgumentParser) -> None:
    add_speed_arguments(parser)


def run_command(options: Namespace) -> None:
    run_benchmark("all", make_jobs(options.device.type), options)
