"""Settings and fixtures that the whole suite shares."""

import os
import random
import re
from collections.abc import Generator, Iterator

import hypothesis
import pytest
import torch

# `auto` would turn a broken build into a passing run of the fallback.
if os.environ.get("TALU_BACKEND") != "reference":
    os.environ["TALU_BACKEND"] = "native"

# TF32 keeps 10 bits, so the error of adjacent layers would mask that of the kernels.
torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False

# Divide the cores among the workers and their subprocesses: oversubscribed OpenMP threads spin.
if worker_count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, torch.get_num_threads() // int(worker_count)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

hypothesis.settings.register_profile(
    "talu",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.load_profile("talu")

# Skip reasons that installing a tool or a package cannot remove.
_ALLOWED_SKIP_REASON = re.compile(r"GPU|this CPU|AVX-?512|this torch|the fallback")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help=f"fail a skipped test unless its reason matches {_ALLOWED_SKIP_REASON.pattern}",
    )


def _reject_skip[R: pytest.TestReport | pytest.CollectReport](
    report: R, config: pytest.Config
) -> R:
    if config.getoption("--strict-skips") and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not _ALLOWED_SKIP_REASON.search(reason):
            report.outcome, report.longrepr = "failed", f"--strict-skips: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator:
    return _reject_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator:
    return _reject_skip((yield), collector.config)


@pytest.fixture(autouse=True)
def _seed_generators() -> None:
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request: pytest.FixtureRequest) -> torch.device:
    """The CPU, and the GPU where there is one."""
    return torch.device(request.param)


@pytest.fixture
def native() -> None:
    """Skips a test of the native kernels if TALU_BACKEND=reference."""
    if os.environ["TALU_BACKEND"] == "reference":
        pytest.skip("TALU_BACKEND=reference")


@pytest.fixture
def fallback() -> Iterator[None]:
    """Dispatches every call in the test to the fallback."""
    from talu_cuda._build.loader import load_extension

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TALU_BACKEND", "reference")
        load_extension.cache_clear()
        yield
    load_extension.cache_clear()


@pytest.fixture(params=["native", "reference"])
def backend(request: pytest.FixtureRequest) -> str:
    """Runs the test on each backend, and returns its name."""
    request.getfixturevalue("native" if request.param == "native" else "fallback")
    return request.param
