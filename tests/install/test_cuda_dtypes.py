"""Each dtype's CUDA kernels are built on its first use."""

import re
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

import talu_cuda
from talu_cuda._build import binaries, loader
from talu_cuda._build.description import Library
from talu_cuda._build.errors import BuildError
from talu_cuda._build.loader import load_extension
from talu_cuda._ops import dispatch

from .processes import requires_nvcc
from .sandbox import FALLBACK_WARNING, PRINT_BACKENDS, Sandbox, make_load_script

GPU = {"TORCH_CUDA_ARCH_LIST": "9.0"}
CONCURRENT_LOADS = """
import torch
from concurrent.futures import ThreadPoolExecutor
from talu_cuda._build.loader import load_extension
dtypes = [torch.float32, torch.float16] * 2
assert all(ThreadPoolExecutor(4).map(load_extension, ["cuda"] * 4, dtypes))
print(load_extension("cpu").get_masks())
"""


def get_compiled_dtypes(stderr: str) -> list[str]:
    return re.findall(r"compiling the CUDA kernels \(9\.0\) for (.+), which", stderr)


def test_a_library_compiles_only_its_dtypes_and_gives_nvcc_only_kernels():
    units = Library("cuda", ["float16"]).get_units(["9.0"])
    assert [name for name in units if "float" in name] == ["cuda-float16-0.cu", "cuda-float16-1.cu"]
    assert {"cuda-launch.cpp", "cuda-runtime.cu", "torch-cuda_backend.cpp"} <= set(units)


def test_the_cuda_library_does_not_compile_the_operators():
    """Their headers alone would take half of the first call's time."""
    headers = [name for name in Library("cuda").files if name.startswith("torch/")]
    assert sorted(headers) == ["torch/backend.h", "torch/cuda_backend.cpp"]


def test_a_captured_graph_loads_the_dtype_of_its_input(native, monkeypatch):
    assert talu_cuda.backend("cpu") == "native"
    module, requests = load_extension("cpu"), set()
    monkeypatch.setattr(dispatch, "load_extension", lambda *key: requests.add(key) or module)
    with FakeTensorMode(), torch.no_grad():
        model = talu_cuda.BatchNormTaLU1d(4, device="cuda")
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        for dtype in (torch.float32, torch.float16):
            compiled(torch.empty(3, 4, device="cuda", dtype=dtype))
    assert requests == {("cuda", torch.float32), ("cuda", torch.float16)}


def test_an_operator_requests_the_dtype_that_it_finds_missing(native, monkeypatch):
    module, float32, requests = load_extension("cpu"), loader.DTYPES.index("float32"), []
    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    loss = talu_cuda.talu(x, 0.0).sum()
    address = module.set_backend(False, float32, 0)

    def load_kernels(device_type, dtypes):
        requests.append((device_type, dtypes))
        if len(requests) == 1:
            raise BuildError("no nvcc.", "Install it.")
        module.set_backend(False, float32, address)
        loader.STATES["cuda"].paths["float32"] = Path()

    monkeypatch.setattr(binaries, "load_kernels", load_kernels)
    try:
        monkeypatch.setitem(loader.STATES, "cuda", loader.LoadState())
        with pytest.raises(RuntimeError, match=r"this call needs float32\.\nCause: no nvcc"):
            loss.backward(retain_graph=True)
        monkeypatch.setitem(loader.STATES, "cuda", loader.LoadState())
        loss.backward()
    finally:
        module.set_backend(False, float32, address)
    assert x.grad.tolist() == [0, 1] and requests == [("cuda", ["float32"])] * 2


@pytest.mark.slow
@requires_nvcc
def test_each_dtype_is_built_once_and_the_backend_query_builds_the_rest(warm_sandbox: Sandbox):
    result = warm_sandbox.run(make_load_script("int64") + CONCURRENT_LOADS, **GPU)
    assert result.stdout == "int64 native\n(0, 0, 0, 0)\n(0, 2, 4, 0)\n"
    assert sorted(get_compiled_dtypes(result.stderr)) == ["float16", "float32"]

    result = warm_sandbox.run(PRINT_BACKENDS + make_load_script(), **GPU)
    assert result.stdout == "native native native\n(9, 2, 4, 9)\n"
    assert get_compiled_dtypes(result.stderr) == ["float64, bfloat16"]


@pytest.mark.slow
@requires_nvcc
def test_a_dtype_that_cannot_be_built_falls_back_alone(warm_sandbox: Sandbox):
    warm_sandbox.run(make_load_script("float32"), **GPU)
    script, settings = make_load_script("float16", "float32", "float64"), GPU | {"CC": "no-such-cc"}
    result = warm_sandbox.run(script, **settings)
    assert result.stdout == "float16 reference\nfloat32 native\nfloat64 reference\n(0, 2, 0, 0)\n"
    assert result.stderr.count(FALLBACK_WARNING) == 1
    assert "unavailable for float64, float16, bfloat16," in result.stderr

    result = warm_sandbox.run(script, TALU_BACKEND="native", expected_status=1, **settings)
    assert "forbids the fallback" in result.stderr and "'no-such-cc' was not found" in result.stderr
