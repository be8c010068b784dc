"""Which binaries run on which processors. A false positive raises "no kernel image"."""

import ctypes
import itertools
from pathlib import Path

import pytest
import torch

from talu_cuda._build import targets
from talu_cuda._build.errors import BuildError
from talu_cuda._build.targets import Version

from .processes import run_command

NVCC_ARCHITECTURES = ["7.0", "7.5", "8.0", "8.6", "8.9", "9.0"]


@pytest.mark.parametrize(
    ("built", "required", "runs"),
    [
        ("8.0", "8.6", True),
        ("8.6", "8.0", False),
        ("8.0", "8.7", False),
        ("8.0+PTX", "8.7", True),
        ("8.0", "9.0", False),
        ("8.0+PTX", "12.0", True),
        ("9.0+PTX", "8.9", False),
        ("9.0a", "9.0", True),
        ("10.0a", "10.3", False),
        ("9.0a+PTX", "10.0", False),
        ("10.0f", "10.3", True),
        ("10.0f+PTX", "12.0", False),
        ("8.0 9.0", "8.6 9.0", True),
        ("9.0", "8.6 9.0", False),
    ],
)
def test_gpu_coverage(built: str, required: str, runs: bool, monkeypatch: pytest.MonkeyPatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert targets.covers_targets(built.split(), required.split(), Version(13, 0)) is runs


def test_instruction_set_coverage():
    assert not targets.covers_targets(["avx2"], ["baseline"], None)
    assert targets.covers_targets(["baseline", "avx2", "avx512"], ["avx2"], None)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch has an outdated table")
@pytest.mark.parametrize("nvcc", ["13.0", "13.2"])
def test_cubin_coverage_matches_the_table_in_torch(nvcc: str, monkeypatch: pytest.MonkeyPatch):
    monkeypatch.setattr(torch.version, "cuda", nvcc)
    numbers = [number for number in torch.cuda.DEVICE_REQUIREMENT if number >= 75]
    assert {80, 87, 101, 110} <= set(numbers)
    for code, gpu in itertools.product(numbers, repeat=2):
        built, required = [str(code / 10)], [str(gpu / 10)]
        actual = targets.covers_targets(built, required, targets.parse_version(nvcc))
        assert actual == torch.cuda._code_compatible_with_device(gpu, code), (code, gpu)


@pytest.fixture
def driver_13_2(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    source, library = tmp_path / "driver.cpp", tmp_path / "driver.so"
    source.write_text('extern "C" int cuDriverGetVersion(int* out) { *out = 13020; return 0; }')
    run_command(["c++", "-shared", "-fPIC", source, "-o", library], tmp_path)
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": ctypes.CDLL(library)}.__getitem__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


@pytest.mark.parametrize(
    ("gpu", "nvcc", "runs"),
    [("9.0", "13.0", True), ("9.0", "13.2", True), ("9.0", "13.10", False), ("8.6", "13.4", True)],
)
def test_only_ptx_needs_a_driver_as_new_as_nvcc(gpu: str, nvcc: str, runs: bool, driver_13_2):
    assert targets.covers_targets(["8.0+PTX"], [gpu], targets.parse_version(nvcc)) is runs


def test_visible_gpus_override_the_architecture_list(monkeypatch: pytest.MonkeyPatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (8, 6), (9, 0)].__getitem__)
    assert targets.get_required_targets("cuda") == ["8.6", "9.0"]


def test_the_architecture_list_is_read_as_torch_writes_it(monkeypatch: pytest.MonkeyPatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0 8.0;9.0a; 12.0+PTX;8.0")
    assert targets.get_listed_architectures() == ["8.0", "9.0a", "12.0+PTX"]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "sm_90")
    with pytest.raises(BuildError, match="TORCH_CUDA_ARCH_LIST contains 'sm_90'"):
        targets.get_listed_architectures()


def test_a_gpu_newer_than_nvcc_gets_ptx():
    built = targets.select_architectures(["8.6", "12.0"], NVCC_ARCHITECTURES)
    assert targets.get_gencode_flags(built) == [
        "-gencode=arch=compute_86,code=sm_86",
        "-gencode=arch=compute_90,code=sm_90",
        "-gencode=arch=compute_90,code=compute_90",
    ]


def test_the_default_list_ends_in_ptx_for_any_nvcc():
    assert targets.get_default_architectures(NVCC_ARCHITECTURES) == ["7.5", "8.0", "9.0+PTX"]


@pytest.mark.parametrize(("requested", "cause"), [([], "no GPU is visible"), (["7.0"], "need 7.5")])
def test_no_compilable_architecture_is_an_error(requested: list[str], cause: str):
    with pytest.raises(BuildError, match=cause):
        targets.select_architectures(requested, NVCC_ARCHITECTURES)
