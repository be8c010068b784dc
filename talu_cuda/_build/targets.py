"""Which processors a binary is built for, and whether it runs on those of this machine.

A CPU target is an instruction set. A CUDA target is written as in TORCH_CUDA_ARCH_LIST: "9.0",
"9.0a" or "9.0+PTX".
"""

import ctypes
import os
import platform
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .errors import BuildError


class Version(NamedTuple):
    """A CUDA release or a compute capability."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
DEFAULT_ARCHITECTURES = ("7.5", "8.0", "9.0", "10.0", "12.0")
_MIN_CAPABILITY = Version(7, 5)
_ARCHITECTURE = re.compile(r"\d+\.\d[af]?(\+PTX)?")
_JETSON_ORIN = Version(8, 7)
_JETSON_THOR = (Version(10, 1), Version(11, 0))  # CUDA 13 renamed it.


def parse_version(text: str) -> Version:
    """The first two numbers in `text`, such as "13.2" or "9.0a+PTX"."""
    major, minor = re.findall(r"\d+", text)[:2]
    return Version(int(major), int(minor))


def get_required_targets(device_type: str) -> list[str]:
    """What this process runs on, or TORCH_CUDA_ARCH_LIST if no GPU is visible."""
    if device_type == "cpu":
        capability = torch.backends.cpu.get_cpu_capability().lower()
        return [capability if capability in INSTRUCTION_SETS else "baseline"]
    return _get_visible_architectures() or get_listed_architectures()


def get_portable_instruction_sets() -> Sequence[str]:
    """Every instruction set that a CPU of this machine's family may have."""
    return INSTRUCTION_SETS if platform.machine() == "x86_64" else ["baseline"]


def get_listed_architectures() -> list[str]:
    """TORCH_CUDA_ARCH_LIST, without the GPUs that are too old for the kernels."""
    entries = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if entries == ["native"]:
        return _get_visible_architectures()
    for entry in entries:
        if not _ARCHITECTURE.fullmatch(entry):
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST contains {entry!r}, which is not a compute capability.",
                'Write it like "8.0;9.0+PTX".',
            )
    return [entry for entry in dict.fromkeys(entries) if parse_version(entry) >= _MIN_CAPABILITY]


def get_default_architectures(supported: Sequence[str]) -> list[str]:
    """The default architectures that nvcc supports, with PTX for later GPUs."""
    *older, newest = (target for target in DEFAULT_ARCHITECTURES if target in supported)
    return [*older, f"{newest}+PTX"]


def select_architectures(requested: Sequence[str], supported: Sequence[str]) -> list[str]:
    """The targets to compile: a GPU that nvcc does not support gets PTX of the nearest below."""
    if not requested:
        raise BuildError(
            "no GPU is visible, so there is no architecture to compile for.",
            'Make a GPU visible, or set TORCH_CUDA_ARCH_LIST, for example to "9.0".',
        )
    capabilities = sorted(map(parse_version, supported))
    minimum = max(_MIN_CAPABILITY, capabilities[0])
    targets = []
    for target in requested:
        capability = parse_version(target)
        if capability < minimum:
            raise BuildError(
                f"a GPU has compute capability {target}, and the kernels need {minimum} or later.",
                "Hide that GPU with CUDA_VISIBLE_DEVICES.",
            )
        nearest = max(other for other in capabilities if other <= capability)
        targets.append(target if nearest == capability else f"{nearest}+PTX")
    return list(dict.fromkeys(targets))


def get_gencode_flags(targets: Sequence[str]) -> list[str]:
    flags = []
    for target in targets:
        number = target.removesuffix("+PTX").replace(".", "")
        kinds = ("sm", "compute") if target.endswith("+PTX") else ("sm",)
        flags += [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]
    return list(dict.fromkeys(flags))


def covers_targets(
    built: Sequence[str], required: Sequence[str], nvcc_version: Version | None
) -> bool:
    """Whether a binary runs on all `required` targets. A CPU binary has no `nvcc_version`."""
    if nvcc_version is None:
        return set(required) <= set(built)
    return all(
        any(_runs_on_gpu(target, parse_version(gpu), nvcc_version) for target in built)
        for gpu in required
    )


def get_driver_version() -> Version | None:
    """The newest CUDA release that the driver supports, or None if no GPU is visible."""
    if not torch.cuda.is_available():
        return None
    encoded = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(encoded))
    return Version(encoded.value // 1000, encoded.value % 1000 // 10)


def _get_visible_architectures() -> list[str]:
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    capabilities = {torch.cuda.get_device_capability(index) for index in range(device_count)}
    return [f"{major}.{minor}" for major, minor in sorted(capabilities)]


def _runs_on_gpu(target: str, gpu: Version, nvcc_version: Version) -> bool:
    code = parse_version(target)
    # An "a" target is specific to one architecture and an "f" target to one family, even as PTX.
    if "a" in target:
        return code == gpu
    if _is_cubin_compatible(code, gpu, nvcc_version):
        return True
    if not target.endswith("+PTX") or "f" in target or code > gpu:
        return False
    # Minor version compatibility covers cubins alone: a driver rejects PTX from a newer nvcc.
    driver_version = get_driver_version()
    return driver_version is None or nvcc_version <= driver_version


def _is_cubin_compatible(code: Version, gpu: Version, nvcc_version: Version) -> bool:
    """torch.cuda's table, which is private and assumes that torch's own nvcc compiled `code`."""
    if code in _JETSON_THOR or gpu in _JETSON_THOR:
        return code in _JETSON_THOR and gpu in _JETSON_THOR
    if code == _JETSON_ORIN or (gpu == _JETSON_ORIN and nvcc_version < (13, 2)):
        return code == gpu
    return code.major == gpu.major and code <= gpu
