"""Packages the sources, and compiles them ahead of time when the build can import torch.

An isolated build (pip's default) has no torch, so the kernels are compiled on first use. With
--no-build-isolation they are compiled here, against the user's own torch.
"""

import importlib.util
import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from setuptools import find_packages, setup


def get_extension_arguments(build_directory: Path) -> dict[str, Any]:
    sys.path.insert(0, os.getcwd())
    from talu_cuda._build import cache, loader, targets
    from talu_cuda._build.description import LINK_FLAGS, Library
    from talu_cuda._build.errors import BuildError
    from talu_cuda._build.toolkit import create_build_environment, find_toolkit

    targets_by_device = {"cpu": targets.get_portable_instruction_sets()}
    toolkit = None
    if loader.has_kernels("cuda"):
        listed = targets.get_listed_architectures()
        try:
            toolkit = find_toolkit()
        except BuildError as error:
            if listed:
                raise
            print(f"talu_cuda: skipping the CUDA kernels.\n{error}", file=sys.stderr)
        else:
            supported = toolkit.architectures
            requested = listed or targets.get_default_architectures(supported)
            targets_by_device["cuda"] = targets.select_architectures(requested, supported)
    os.environ |= create_build_environment(toolkit, build_directory)
    # ninja is not on PATH in an environment that has not been activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])

    # Imported last, since it reads CUDA_HOME at import time.
    from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

    extensions, file_names = [], {}
    for device_type, library_targets in targets_by_device.items():
        library = Library(device_type)
        source_directory = build_directory / library.name
        extension = (CUDAExtension if library.is_cuda else CppExtension)(
            f"talu_cuda._build.{library.name}",
            library.write_sources(library_targets, source_directory),
            include_dirs=[str(source_directory)],
            extra_compile_args={
                "cxx": library.get_cxx_flags(library_targets),
                "nvcc": library.get_nvcc_flags(library_targets),
            },
            extra_link_args=LINK_FLAGS,
        )
        nvcc_version = None
        if library.is_cuda and toolkit:
            extension.include_dirs += toolkit.include_directories
            nvcc_version = toolkit.version
        extensions.append(extension)
        file_names[library.name] = cache.get_file_name(library, library_targets, nvcc_version)

    class BuildWithCacheFileNames(BuildExtension):
        def get_ext_filename(self, ext_name: str) -> str:
            *package, name = ext_name.split(".")
            return os.path.join(*package, file_names[name])

        def get_source_files(self) -> list[str]:
            return []  # They are temporary copies. MANIFEST.in lists csrc/.

    return {"ext_modules": extensions, "cmdclass": {"build_ext": BuildWithCacheFileNames}}


# A stale build directory could contain deleted sources, or another torch's objects.
with tempfile.TemporaryDirectory(prefix="talu_cuda-build-") as build_base:
    setup(
        packages=[
            *find_packages(include=["talu_cuda*"]),
            *(f"talu_cuda.{name}" for name in find_packages(include=["benchmarks*"])),
            "talu_cuda.csrc",
        ],
        package_dir={
            "talu_cuda": "talu_cuda",
            "talu_cuda.benchmarks": "benchmarks",
            "talu_cuda.csrc": "csrc",
        },
        package_data={"talu_cuda": ["py.typed"], "talu_cuda.csrc": ["**/*"]},
        include_package_data=False,
        options={"build": {"build_base": build_base}},
        **(get_extension_arguments(Path(build_base)) if importlib.util.find_spec("torch") else {}),
    )
