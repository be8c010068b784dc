"""Build the programs that gpu_check.sh runs without torch, with the toolkit of the JIT build."""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

import ninja

from talu_cuda._build import targets
from talu_cuda._build.compilers import find_host_compiler
from talu_cuda._build.description import NVCC_FLAGS, Library
from talu_cuda._build.errors import BuildError
from talu_cuda._build.toolkit import find_toolkit

ROOT = Path(__file__).resolve().parents[1]
BUILD_DIRECTORY = Path("build/gpu")
PROGRAMS = {
    "check_cuda": "tests/shim/check_cuda.cpp",
    "sweep_launch_configs": "scripts/sweep_launch_configs.cu",
}


def write_ninja_file(path: Path) -> None:
    toolkit = find_toolkit()
    required = targets.get_required_targets("cuda")
    architectures = targets.select_architectures(required, toolkit.architectures)
    nvcc = [str(toolkit.nvcc), "-ccbin", find_host_compiler(path.parent.resolve())]
    nvcc += targets.get_gencode_flags(architectures)
    compile_command = shlex.join([*nvcc, *NVCC_FLAGS, "-x", "cu", "-lineinfo", "-Icsrc"])
    # The profile of some wheels names lib64, but they install into lib.
    link_command = shlex.join([*nvcc, f"-L{toolkit.runtime_library.parent}"])
    lines = [
        f"builddir = {BUILD_DIRECTORY}",
        "rule compile",
        f"  command = {ninja.escape(compile_command)} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  description = $in",
        "rule link",
        f"  command = {ninja.escape(link_command)} $in -o $out",
        "  description = $out",
    ]
    objects = []
    for name, text in Library("cuda").get_units(architectures).items():
        if name.startswith("cuda-"):
            unit = BUILD_DIRECTORY / name
            if not unit.exists() or unit.read_text() != text:  # A write would make ninja rebuild.
                unit.write_text(text)
            lines.append(f"build {unit}.o: compile {unit}")
            objects.append(f"{unit}.o")
    for name, source in PROGRAMS.items():
        lines.append(f"build $builddir/{name}.o: compile {source}")
        lines.append(f"build $builddir/{name}: link $builddir/{name}.o {' '.join(objects)}")
    path.write_text("\n".join(lines) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=PROGRAMS, help=f"written to {BUILD_DIRECTORY}")
    program = BUILD_DIRECTORY / parser.parse_args().program
    os.chdir(ROOT)
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    ninja_file = BUILD_DIRECTORY / "build.ninja"
    try:
        write_ninja_file(ninja_file)
    except BuildError as error:
        sys.exit(str(error))
    return subprocess.call([Path(ninja.BIN_DIR, "ninja"), "-f", ninja_file, program])


if __name__ == "__main__":
    sys.exit(main())
