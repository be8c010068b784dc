"""The default run: a short selection from `activation`, `blocks` and `models`."""

from argparse import ArgumentParser, Namespace

from . import combined
from .arguments import add_speed_arguments
from .cases import Job
from .runner import run_benchmark

# The keywords of each case.
SELECTION = {
    "cuda": (
        "talu 2^16 bf16 shared",
        "talu 2^24 fp32 shared",
        "talu 2^24 bf16 shared",
        "norm 512x32x32x32 bf16 channels-last",
        "talu-norm-pool 512x32x32x32 bf16 channels-last",
        "paper-cnn-after train",
        "resnet18 train",
    ),
    "cpu": (
        "talu 2^4 fp32 shared",
        "talu 2^20 fp32 shared",
        "talu 2^20 bf16 shared",
        "norm 64x32x32x32 fp32 contiguous",
        "talu-norm-pool 64x32x32x32 fp32 contiguous",
        "paper-cnn-after train contiguous",
    ),
}
IMPLEMENTATIONS = ("talu", "relu", "native relu", "elu", "one-liner")


def make_jobs(device_type: str) -> list[Job]:
    all_jobs, jobs = combined.make_jobs(device_type), []
    for keywords in SELECTION[device_type]:
        (job,) = (job for job in all_jobs if job.case.has_keywords(keywords.split()))
        # A network takes a minute to compile.
        kept = (*IMPLEMENTATIONS, *["compiled one-liner"] * (not job.case.is_network))
        jobs.append(Job(job.case, tuple(name for name in job.implementations if name in kept)))
    return jobs


def add_arguments(parser: ArgumentParser) -> None:
    add_speed_arguments(parser)


def run_command(options: Namespace) -> None:
    run_benchmark("overview", make_jobs(options.device.type), options)
