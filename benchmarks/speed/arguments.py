"""The options that the speed commands share, and the jobs that they select."""

import math
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from .. import UserError
from ..options import add_device_argument, parse_count
from .cases import DTYPES, TIMERS, Job, Shape, get_standard_shape
from .implementations import is_compiled
from .results import PASSES, Results
from .tables import TableData, make_detail_tables, make_error_table
from .targets import make_target_table

# Checking an implementation holds about this many float64 tensors of the input's shape.
_CHECK_TENSOR_COUNT = 10


def add_speed_arguments(parser: ArgumentParser) -> None:
    add_device_argument(parser)
    add = parser.add_argument
    add("--output", type=Path, default="benchmark-results", metavar="DIR", help="for JSON and plot")
    add("--seconds", type=parse_count, help="stop after this long and report the finished cases")
    add("--list", action="store_true", help="print the cases and their implementations, and exit")
    only_help = "keep the cases that have all these keywords, such as `norm bf16`; repeatable"
    add("--only", action="append", nargs="+", metavar="WORD", help=only_help)
    add("--contenders", nargs="+", metavar="NAME", help="keep only these implementations")
    add("--no-compile", action="store_true", help="omit the implementations under torch.compile")
    add("--compile-only", action="store_true", help="fill Inductor's cache and exit")
    add("--workers", type=parse_count, default=torch.get_num_threads(), help="compile processes")
    add("--clock", choices=TIMERS, help="on a GPU, use only this timer (default: both)")
    add_report_arguments(parser)
    add("--brief", action="store_true", help="print only the summary")
    add("--profile", action="store_true", help="print each implementation's slowest kernels")
    add("--no-plot", action="store_true", help="write only the JSON")


def add_report_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--details", action="store_true", help="add each case's spread, GB/s and peak memory")
    add("--passes", nargs="+", choices=PASSES, help="rows of the details (default: both)")
    add("--targets", action="store_true", help="add the verdicts on the project's targets")


def make_requested_tables(results: Results, options: Namespace) -> Iterator[TableData]:
    """The tables of `add_report_arguments`, then the errors. `--passes` implies `--details`."""
    if options.details or options.passes:
        yield from make_detail_tables(results.records, options.passes or ["both"])
    if options.targets:
        yield make_target_table(results)
    yield make_error_table(results.records)


def add_input_arguments(parser: ArgumentParser) -> None:
    shape_help = "input shapes with channels in dimension 1, such as 64x32x16x16 or 2^20"
    parser.add_argument("--shape", nargs="+", type=_parse_shape, help=shape_help)
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, help="(default: by device and op)")


def check_shapes_fit(shapes: Sequence[Shape], device: torch.device) -> None:
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
    else:
        total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    max_count = total_bytes // (_CHECK_TENSOR_COUNT * torch.float64.itemsize)
    for shape in shapes:
        if math.prod(shape) > max_count:
            raise UserError(
                f"--shape {'x'.join(map(str, shape))} has {math.prod(shape):,} elements; "
                f"the memory of {device} allows about {max_count:,}"
            )


def select_jobs(jobs: Sequence[Job], options: Namespace) -> list[Job]:
    """The cases and implementations that the options keep, by priority."""
    available = {name for job in jobs for name in job.implementations}
    if unknown := set(options.contenders or ()) - available:
        raise UserError(f"--contenders: {sorted(unknown)} is not among {sorted(available)}")
    requested = set(options.contenders or available)
    if options.no_compile:
        requested = {name for name in requested if not is_compiled(name)}
    for keywords in options.only or ():
        if not any(job.case.has_keywords(keywords) for job in jobs):
            raise UserError(f"--only {' '.join(keywords)} matches no case; --list shows them")

    selected = [
        job.replace_implementations(names)
        for job in dict.fromkeys(jobs)
        if any(job.case.has_keywords(keywords) for keywords in options.only or [()])
        and (names := [name for name in job.implementations if name in requested])
    ]
    if not selected:
        raise UserError("--only, --contenders and --no-compile leave nothing to run")
    return sorted(selected, key=lambda job: job.priority)


def _parse_shape(text: str) -> Shape:
    if power := re.fullmatch(r"2\^([0-9]{1,2})", text):
        return get_standard_shape(int(power[1]))
    sizes = re.split(r"\s*[xX,]\s*", text.strip("()[] "))
    if 2 <= len(sizes) <= 5 and all(re.fullmatch("[1-9][0-9]{0,17}", size) for size in sizes):
        return tuple(map(int, sizes))
    raise ArgumentTypeError(f"expected 2 to 5 positive sizes such as 64x32x16x16, got {text!r}")
