"""The command line. Each command is a module with `add_arguments` and `run_command`."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from . import UserError

DEFAULT_COMMAND = "overview"
COMMANDS = {
    DEFAULT_COMMAND: ("speed.overview", "one short table of layers and a model (the default)"),
    "activation": ("speed.activation", "TaLU against ReLU, ELU, PReLU and the one-liner"),
    "blocks": ("speed.blocks", "each fused pattern against the separate ops"),
    "models": ("speed.models", "step time, activation memory and fused sites of whole networks"),
    "all": ("speed.combined", "activation, blocks and models in one run, main cases first"),
    "sweep": ("speed.sweep", "random cases from a seed, worst speedup first"),
    "summary": ("speed.summary", "Markdown tables from saved speed results"),
    "train": ("learning.train", "train the paper's CNN"),
    "paper": ("learning.paper", "reproduce the TaLU paper (nine activations)"),
    "bank": ("learning.bank", "reproduce the bank telemarketing paper"),
}


class _Parser(argparse.ArgumentParser):
    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        """Appends any default to the help, unless that describes it."""
        description = settings.get("help", "")
        if (
            settings.get("default") not in (None, argparse.SUPPRESS)
            and "default" not in description
        ):
            settings["help"] = f"{description} (default: %(default)s)".strip()
        return super().add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def _create_parser(command: str | None) -> _Parser:
    """The parser of a command. That of None also lists the commands in its help."""
    if command:
        parser = _Parser(description=COMMANDS[command][1])
        parser.prog += f" {command}"
        return parser
    lines = "\n".join(f"  {name:12}{purpose}" for name, (_, purpose) in COMMANDS.items())
    return _Parser(
        usage="%(prog)s [command] [options]",
        description=f"Benchmarks and experiments for talu_cuda.\n\ncommands:\n{lines}\n\n"
        f"Each command has its own --help. The options below are those of {DEFAULT_COMMAND}.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _run_command(arguments: list[str]) -> None:
    command = arguments.pop(0) if arguments and not arguments[0].startswith("-") else None
    if command is not None and command not in COMMANDS:
        raise UserError(f"unknown command {command!r}; choose from {', '.join(COMMANDS)}")
    # Imported on demand, since each command needs other libraries.
    module = importlib.import_module(f".{COMMANDS[command or DEFAULT_COMMAND][0]}", __package__)
    parser = _create_parser(command)
    module.add_arguments(parser)
    try:
        module.run_command(parser.parse_args(arguments))
    finally:
        sys.stdout.flush()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` name, and return the exit status."""
    try:
        _run_command(list(sys.argv[1:] if arguments is None else arguments))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The interpreter flushes stdout again at exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


if __name__ == "__main__":
    sys.exit(main())
