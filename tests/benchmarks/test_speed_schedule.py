"""The order of a run, its time limit and its compile workers."""

import itertools
import signal
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.speed import schedule
from benchmarks.speed.cases import Case, Job, Priority
from benchmarks.speed.precompile import CompilePool
from benchmarks.speed.results import Record

CPU = torch.device("cpu")
JOBS = [
    Job(Case(op, (2, 2)), ("talu", "compiled relu"), priority)
    for op, priority in zip(("add", "bias", "norm"), Priority, strict=True)
]
EAGER = [(job.case.op, "talu") for job in JOBS]
COMPLETE = [(job.case.op, "talu", "compiled relu") for job in JOBS]


class StubPool:
    """Every job's compilation ends at `ready_time` on a simulated timer."""

    suspend = nullcontext

    def __init__(self, ready_time, errors=None):
        self.now, self._ready_time, self._errors = 0, ready_time, errors or {}

    def get_pending(self):
        return ["task"] * (self.now < self._ready_time)

    def is_compiled(self, job):
        return len(job.implementations) == 1 or not self.get_pending()

    def get_errors(self, job):
        return self._errors

    def wait_for_next(self, timeout_seconds):
        self.now = min(self._ready_time, self.now + (timeout_seconds or self._ready_time))


@pytest.fixture
def run_schedule(monkeypatch, short_timings):
    """Runs JOBS at 100 simulated seconds each, and returns what was measured."""

    def run_schedule(pool, seconds):
        measured = []

        def measure_job(job, *_):
            pool.now += 100
            measured.append((job.case.op, *job.implementations))
            return Record(job.case)

        monkeypatch.setattr(schedule, "measure_job", measure_job)
        monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: pool.now))
        records = list(schedule.measure_jobs(JOBS, pool, CPU, ["wall"], schedule.Deadline(seconds)))
        return measured, records

    return run_schedule


@pytest.mark.parametrize(
    ("ready_time", "seconds", "expected"),
    [
        (5000, None, COMPLETE),
        (0, 5000, [*EAGER[:2], COMPLETE[0], EAGER[2], *COMPLETE[1:]]),
        (1000, 5000, EAGER + COMPLETE),
        (9000, 5000, EAGER),
        (0, 200, EAGER[:2]),
    ],
    ids=["no limit", "fast compiler", "slow compiler", "compiler over the limit", "short limit"],
)
def test_compilation_never_delays_eager_cases(run_schedule, ready_time, seconds, expected):
    pool = StubPool(ready_time)
    assert run_schedule(pool, seconds)[0] == expected
    assert seconds is None or pool.now <= seconds


def test_an_implementation_that_failed_to_compile_is_reported_and_not_retried(run_schedule):
    errors = {"compiled relu": "no compiler"}
    measured, records = run_schedule(StubPool(0, errors), None)
    assert measured == EAGER
    assert [record.errors for _, record in records] == [errors] * 3


def test_the_time_limit_interrupts_a_running_case(monkeypatch, short_timings, capsys):
    def measure_job(job, *_):
        if job.case.op == "bias":
            assert 0 < signal.getitimer(signal.ITIMER_REAL)[0] <= 5000
            signal.raise_signal(signal.SIGALRM)
        return Record(job.case)

    monkeypatch.setattr(schedule, "measure_job", measure_job)
    handler = signal.getsignal(signal.SIGALRM)
    records = schedule.measure_jobs(JOBS, StubPool(0), CPU, ["wall"], schedule.Deadline(5000))
    assert [index for index, _ in records] == [0]
    assert "2 eager and 3 compiled cases were not measured" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGALRM) is handler


def test_workers_stop_during_a_timing_and_end_with_the_pool(monkeypatch):
    def wait_for_state(is_stopped):
        for attempt_count in itertools.count():
            if (stat_path.read_text().rpartition(")")[2].split()[0] == "T") == is_stopped:
                return
            assert attempt_count < 10**6

    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with CompilePool(JOBS, CPU, worker_count=1) as pool:
        (process_id,) = pool._process_ids
        stat_path = Path(f"/proc/{process_id}/stat")
        with pool.suspend():
            wait_for_state(is_stopped=True)
            assert len(pool.get_pending()) == 3
        wait_for_state(is_stopped=False)
    assert not stat_path.exists()
    assert "BrokenProcessPool" in pool.get_errors(JOBS[0])["compiled relu"]
