"""--strict-skips, with which CI fails on a missing tool instead of skipping its tests."""

import re
import sys
from pathlib import Path

import pytest

from .processes import REPOSITORY, make_environment, run_command

SKIPPED_TESTS = """
import pytest

@pytest.mark.skipif(True, reason="needs qemu")
def test_marked(): ...

def test_missing_package(): pytest.importorskip("no_such_package")

def test_missing_hardware(): pytest.skip("needs a GPU")

@pytest.mark.xfail
def test_expected_failure(): assert False
"""


@pytest.mark.slow
def test_only_unavoidable_skips_pass(tmp_path: Path):
    (tmp_path / "test_functions.py").write_text(SKIPPED_TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('no_such_module')")
    options = ["-p", "tests.conftest", "--strict-skips", "--continue-on-collection-errors"]
    environment = make_environment(PYTHONPATH=REPOSITORY, PYTEST_ADDOPTS=None)
    result = run_command([sys.executable, "-m", "pytest", *options], tmp_path, environment, 1)
    assert "1 failed, 1 skipped, 1 xfailed, 2 errors" in result.stdout
    for name in ("qemu", "no_such_package", "no_such_module"):
        assert re.search(f"--strict-skips: .*{name}", result.stdout)
