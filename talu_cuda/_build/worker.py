"""Runs one `cpp_extension.load` in the working directory, given as a line of JSON on stdin.

`load` reads PATH, CUDA_HOME and module globals. In a separate process these can be set without
affecting the user's program.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import ninja
from torch.utils import cpp_extension

from .._torch_compat import make_torch_library_path_relative


def terminate_with_parent() -> None:
    """Stdin closes when the parent exits, even by SIGKILL; the compilers must not outlive it."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGTERM)


def main() -> None:
    arguments = json.loads(sys.stdin.readline())
    threading.Thread(target=terminate_with_parent, daemon=True).start()
    os.environ["PATH"] = os.pathsep.join(filter(None, [ninja.BIN_DIR, *os.get_exec_path()]))
    make_torch_library_path_relative(Path.cwd())
    cpp_extension.load(**arguments, build_directory=os.getcwd(), verbose=True)


if __name__ == "__main__":
    main()
