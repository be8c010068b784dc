"""Cache hits, invalidation and the choice of cache directory."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from talu_cuda._build import description
from talu_cuda._build.description import Library

from .processes import run_command
from .sandbox import PRINT_ANSWER, STUB_CSRC, Sandbox

# Root ignores permissions until it drops this capability.
ENFORCE_PERMISSIONS = ("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()


def make_read_only(*directories: Path) -> None:
    for directory in directories:
        directory.mkdir(exist_ok=True)
        run_command(["chmod", "-R", "a-w", directory], directory)


@pytest.mark.slow
def test_a_warm_cache_loads_from_another_checkout_without_build_tools(warm_sandbox: Sandbox):
    code = f"{PRINT_ANSWER}; import sys; assert 'torch.utils.cpp_extension' not in sys.modules"
    result = warm_sandbox.run(code)
    assert (result.stdout, result.stderr, warm_sandbox.compiler_pids) == ("42\n", "", [])


@pytest.mark.slow
def test_an_edited_header_is_compiled_exactly_once(warm_sandbox: Sandbox):
    warm_sandbox.edit_header("43")
    assert [warm_sandbox.run().stdout for _ in range(2)] == ["43\n", "43\n"]
    assert len(warm_sandbox.compiler_pids) == 1


@pytest.mark.parametrize(
    ("edited", "rebuilt"),
    [("core/answer.h", {"cpu", "cuda"}), ("cpu/avx2.cpp", {"cpu"}), ("cuda/kernel.cu", {"cuda"})],
)
def test_an_edit_invalidates_the_libraries_that_read_the_file(
    edited: str, rebuilt: set[str], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
):
    csrc = shutil.copytree(STUB_CSRC, tmp_path / "csrc")
    monkeypatch.setattr(description, "CSRC", csrc)
    before = {device: Library(device).digest for device in ("cpu", "cuda")}
    with (csrc / edited).open("a") as file:
        file.write("\n")
    assert {device for device in before if Library(device).digest != before[device]} == rebuilt


@pytest.mark.slow
def test_two_torch_versions_share_a_cache(warm_sandbox: Sandbox, other_torch: Path):
    counts = []
    for torch_directory in (None, other_torch, None, other_torch):
        assert warm_sandbox.run(torch_directory=torch_directory).stdout == "42\n"
        counts.append(len(warm_sandbox.compiler_pids))
    assert counts == [0, 1, 1, 1]


@pytest.mark.slow
def test_a_cached_binary_that_does_not_load_is_rebuilt(warm_sandbox: Sandbox):
    next(warm_sandbox.cache.rglob("*.so")).write_text("not a library")
    assert warm_sandbox.run().stdout == "42\n"
    assert len(warm_sandbox.compiler_pids) == 1


@pytest.mark.slow
def test_a_cache_moved_to_a_cpu_without_avx2_is_not_used_there(warm_sandbox: Sandbox):
    result = warm_sandbox.run(
        f"{PRINT_ANSWER}; print(load_extension('cpu').instruction_set())",
        ATEN_CPU_CAPABILITY="default",
    )
    assert result.stdout == "42\nbaseline\n"


@pytest.mark.slow
def test_the_build_finds_ninja_outside_the_path(sandbox: Sandbox):
    assert sandbox.run(PATH=sandbox.link_tools("as", "ld")).stdout == "42\n"


@pytest.mark.slow
def test_a_read_only_warm_cache_loads(warm_sandbox: Sandbox):
    make_read_only(warm_sandbox.cache, warm_sandbox.project)
    assert warm_sandbox.run(launcher=ENFORCE_PERMISSIONS).stdout == "42\n"
    assert warm_sandbox.compiler_pids == []


@pytest.mark.slow
def test_a_read_only_home_builds_once_in_a_private_directory(sandbox: Sandbox):
    home = sandbox.root / "home"
    make_read_only(home, sandbox.project)
    settings = {"HOME": home, "TORCH_EXTENSIONS_DIR": None, "XDG_CACHE_HOME": None}
    for _ in range(2):
        assert sandbox.run(launcher=ENFORCE_PERMISSIONS, **settings).stdout == "42\n"
    assert len(sandbox.compiler_pids) == 1
    (binary,) = sandbox.temp_directory.rglob("*.so")
    assert stat.S_IMODE(binary.parent.stat().st_mode) == 0o700


@pytest.mark.slow
@pytest.mark.parametrize("defect", ["writable by all", "a link", "another user's"])
def test_a_directory_that_others_could_write_to_is_not_trusted(
    defect: str, sandbox: Sandbox, warm_cache: Path
):
    untrusted = shutil.copytree(warm_cache / "talu_cuda", sandbox.root / "untrusted")
    untrusted.chmod(0o777 if defect == "writable by all" else 0o700)
    if defect == "another user's":
        if os.geteuid() != 0:
            pytest.skip("changing the owner needs root")
        os.chown(untrusted, 65534, 65534)
    private_directory = sandbox.temp_directory / f"talu_cuda-{os.geteuid()}"
    if defect == "a link":
        private_directory.symlink_to(untrusted)
    else:
        untrusted.rename(private_directory)
    make_read_only(sandbox.cache)
    assert sandbox.run(launcher=ENFORCE_PERMISSIONS).stdout == "42\n"
    assert len(sandbox.compiler_pids) == 1
    assert list(sandbox.temp_directory.glob("talu_cuda*")) == [private_directory]
