"""The hardware and software that a result was measured on."""

import platform

import torch

import talu_cuda


def get_environment(device: torch.device) -> dict[str, str]:
    """The device's name and the versions that a result depends on."""
    is_cuda = device.type == "cuda"
    environment = {
        "device": torch.cuda.get_device_name(device) if is_cuda else _get_cpu_name(),
        "backend": talu_cuda.backend(device),
        "talu_cuda": talu_cuda.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    if is_cuda:
        return environment | {
            "cuda": str(torch.version.cuda),
            "cudnn": str(torch.backends.cudnn.version()),
        }
    return environment | {
        "threads": str(torch.get_num_threads()),
        "simd": torch.backends.cpu.get_cpu_capability(),
    }


def format_environment(environment: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in environment.items())


def _get_cpu_name() -> str:
    return str(torch.cpu.get_capabilities()["cpu_name"]) or platform.machine()
