"""Build the kernels now, check a few values on each device, and describe the installation."""

import argparse
import math
import platform
import sys
import warnings

import torch

from . import __version__, talu
from ._build import cache, loader, targets
from ._build.errors import BuildError
from ._build.toolkit import find_toolkit

# Both branches, their boundary, and large negative x, where 1 - tanh² would round to zero.
_INPUT_VALUES = (-12.0, -4.0, -0.5, 0.0, 0.25, 3.0)
_ALPHA = 0.75
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-7}
_LABEL_WIDTH = 17


def check_values(device: str) -> None:
    """Raise unless the output and both gradients agree with the formula in Python's floats."""
    expected_by_name = {
        "output": [x if x > 0 else _ALPHA * math.tanh(x) for x in _INPUT_VALUES],
        "input gradient": [1.0 if x > 0 else _ALPHA / math.cosh(x) ** 2 for x in _INPUT_VALUES],
        "alpha gradient": [sum(math.tanh(x) for x in _INPUT_VALUES if x <= 0)],
    }
    for dtype, tolerance in _TOLERANCES.items():
        input = torch.tensor(_INPUT_VALUES, dtype=dtype, device=device, requires_grad=True)
        alpha = torch.tensor([_ALPHA], dtype=dtype, device=device, requires_grad=True)
        output = talu(input, alpha)
        results = (output, *torch.autograd.grad(output.sum(), (input, alpha)))
        for (name, expected), result in zip(expected_by_name.items(), results, strict=True):
            pairs = zip(result.tolist(), expected, strict=True)
            if not all(math.isclose(*pair, rel_tol=tolerance) for pair in pairs):
                raise ArithmeticError(f"{name} in {dtype} is {result.tolist()}, not {expected}")


def print_field(label: str, value: object) -> None:
    text = str(value).replace("\n", "\n" + " " * _LABEL_WIDTH)
    print(label.ljust(_LABEL_WIDTH) + text, flush=True)


def print_backend(device_type: str) -> None:
    module = loader.load_extension(device_type)
    print_field(f"{device_type} backend", "native" if module else "reference")
    if loader.get_backend_setting() == "reference":
        print_field("", BuildError("TALU_BACKEND is set to reference.", "Unset it."))
        return
    # The CUDA library is never loaded after a failure of the CPU one, which it depends on.
    state = loader.STATES["cpu" if loader.STATES["cpu"].error else device_type]
    for line in [state.error] if state.error else dict.fromkeys(state.paths.values()):
        print_field("", line)
    if module and device_type == "cpu":
        print_field("instruction set", module.instruction_set())


def print_toolkit() -> None:
    try:
        toolkit = find_toolkit()
    except BuildError as error:
        # Not a failure: a prebuilt or cached binary needs no toolkit.
        print_field("nvcc", f"unavailable: {error.cause}")
        return
    print_field("nvcc", f"{toolkit.nvcc} (CUDA {toolkit.version})")
    for reason in toolkit.skipped:
        print_field("", f"skipped: {reason}")


def print_report() -> None:
    print_field("talu_cuda", __version__)
    print_field("Python", f"{platform.python_version()} on {platform.platform()}")
    print_field("torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}")
    print_field("cache directory", cache.get_cache_directory())
    print_backend("cpu")
    check_values("cpu")
    print_field("cpu", "values are correct")
    if not loader.has_kernels("cuda"):
        return
    print_toolkit()
    if driver_version := targets.get_driver_version():
        print_field("driver", f"CUDA {driver_version}")
    if targets.get_required_targets("cuda"):
        print_backend("cuda")
    else:
        print_field("cuda backend", "not built: no visible GPU, and no TORCH_CUDA_ARCH_LIST")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        check_values(f"cuda:{index}")
        print_field(f"cuda:{index}", f"values are correct on {torch.cuda.get_device_name(index)}")


def main() -> int:
    argparse.ArgumentParser(prog="python -m talu_cuda", description=__doc__).parse_args()
    # The report itself gives the cause of a fallback.
    warnings.filterwarnings("ignore", "talu_cuda: the native", RuntimeWarning)
    try:
        print_report()
    except (ArithmeticError, RuntimeError, ValueError) as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
