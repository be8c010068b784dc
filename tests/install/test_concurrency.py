"""Builds that overlap, fail or are killed."""

from pathlib import Path

import pytest

from .processes import TIMEOUT_SECONDS, wait_until
from .sandbox import Sandbox

pytestmark = pytest.mark.slow

FOUR_THREADS = """
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from talu_cuda._build.loader import load_extension

def get_answer(barrier):
    barrier.wait()
    try:
        return load_extension("cpu").answer()
    except RuntimeError as error:
        return error

for result in ThreadPoolExecutor(4).map(get_answer, [Barrier(4)] * 4):
    print(result, end="\\f")
"""


def run_four_ranks(sandbox: Sandbox) -> list[str]:
    """Each rank's output. The one that compiles is paused until the other three are waiting."""
    sandbox.pause_file.touch()
    logs = [sandbox.root / f"rank{rank}" for rank in range(4)]
    ranks = [sandbox.start(log, TALU_BACKEND="native") for log in logs]
    wait_until(lambda: sum("waiting for another" in log.read_text() for log in logs) == 3)
    sandbox.pause_file.unlink()
    for rank in ranks:
        rank.wait(TIMEOUT_SECONDS)
    return [log.read_text() for log in logs]


def run_four_threads(sandbox: Sandbox) -> list[str]:
    return sandbox.run(FOUR_THREADS, TALU_BACKEND="native").stdout.split("\f")[:-1]


@pytest.mark.parametrize("run_concurrently", [run_four_ranks, run_four_threads])
def test_concurrent_callers_share_one_build(sandbox: Sandbox, run_concurrently):
    assert [output.splitlines()[-1] for output in run_concurrently(sandbox)] == ["42"] * 4
    assert len(sandbox.compiler_pids) == 1


@pytest.mark.parametrize("run_concurrently", [run_four_ranks, run_four_threads])
def test_concurrent_callers_share_one_failure_and_its_cause(sandbox: Sandbox, run_concurrently):
    sandbox.edit_header("undeclared_name")
    assert ["undeclared_name" in output for output in run_concurrently(sandbox)] == [True] * 4
    assert len(sandbox.compiler_pids) == 1


def test_a_killed_build_leaves_no_process_lock_or_directory(sandbox: Sandbox):
    sandbox.pause_file.touch()
    process = sandbox.start(sandbox.root / "killed")
    wait_until(lambda: sandbox.compiler_pids)
    process.kill()
    process.wait()
    # Left running, the compiler would take cores from the next build.
    wait_until(lambda: not is_running(sandbox.compiler_pids[0]))
    sandbox.pause_file.unlink()

    result = sandbox.run()
    assert result.stdout == "42\n" and "waiting" not in result.stderr
    assert len(sandbox.compiler_pids) == 2
    assert not list(sandbox.cache.rglob("*.build-*"))


def is_running(process_id: int) -> bool:
    try:
        # An unreaped zombie has no command line.
        return bool(Path(f"/proc/{process_id}/cmdline").read_bytes())
    except OSError:
        return False
