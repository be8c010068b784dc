"""The order of a run, its time limit and its compile workers."""

import multiprocessing
import signal
from argparse import Namespace

import pytest
import torch

from benchmarks.speed import precompile, schedule
from benchmarks.speed.cases import Case, Job
from benchmarks.speed.results import Record

CPU = torch.device("cpu")
JOBS = [
    Job(Case("add", (2, 2)), ("talu", "compiled relu")),
    Job(Case("bias", (2, 2)), ("talu",)),
    Job(Case("norm", (2, 2)), ("compiled talu",)),
]


@pytest.mark.parametrize(
    ("seconds", "workers", "expected"),
    [
        (None, 2, ["compile", "add: talu, compiled relu", "bias: talu", "norm: compiled talu"]),
        (None, 1, ["add: talu, compiled relu", "bias: talu", "norm: compiled talu"]),
        (
            60,
            2,
            [
                "add: talu",
                "bias: talu",
                "compile",
                "add: talu, compiled relu",
                "norm: compiled talu",
            ],
        ),
    ],
    ids=["no limit", "one worker", "eager cases first under a limit"],
)
def test_compilation_never_overlaps_a_timing(
    monkeypatch, short_timings, seconds, workers, expected
):
    def measure_job(job, *_):
        events.append(f"{job.case.op}: {', '.join(job.implementations)}")
        return Record(job.case)

    events = []
    monkeypatch.setattr(schedule, "measure_job", measure_job)
    monkeypatch.setattr(schedule, "compile_jobs", lambda *_: events.append("compile"))
    options = Namespace(device=CPU, clock=None, profile=False, seconds=seconds, workers=workers)
    for index, record in schedule.measure_jobs(JOBS, options):
        assert record.case == JOBS[index].case
    assert events == expected


def test_the_time_limit_interrupts_the_compile_workers(monkeypatch, capsys):
    def expire(message):
        assert 0 < signal.getitimer(signal.ITIMER_REAL)[0] <= 5000
        workers.extend(set(multiprocessing.active_children()) - other_children)
        signal.raise_signal(signal.SIGALRM)

    workers, other_children = [], set(multiprocessing.active_children())
    handler = signal.getsignal(signal.SIGALRM)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setattr(precompile, "log_progress", expire)
    with schedule.limit_time(5000):
        precompile.compile_jobs(JOBS, CPU, worker_count=1)
    assert [worker.exitcode for worker in workers] == [-signal.SIGKILL]
    assert "Time limit of 5000 s reached" in capsys.readouterr().err
    assert (signal.getsignal(signal.SIGALRM), signal.alarm(0)) == (handler, 0)
