"""Runs every test on the simulated CUDA backend:

scripts/test -p tests.simulated_cuda.plugin tests/kernels tests/fusion
"""

import zlib
from collections.abc import Iterator

import pytest

from .library import Device, build_library, simulate_cuda

# So small that little tensors are split among blocks, with each reduction strategy.
DEVICES = (Device(3, 64, 16 << 10), Device(5, 64, 16 << 10, supports_cooperative_launch=False))


def pytest_configure() -> None:
    build_library()


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    items[:] = filter(can_differ_on_cuda, items)


def can_differ_on_cuda(item: pytest.Function) -> bool:
    """Not the fallback's tests, nor those of the CPU's thread count."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("backend") != "reference" and item.originalname != "test_thread_counts"


@pytest.fixture(autouse=True)
def _simulate_cuda(request: pytest.FixtureRequest) -> Iterator[None]:
    with simulate_cuda(DEVICES[zlib.crc32(request.node.nodeid.encode()) % len(DEVICES)]):
        yield
