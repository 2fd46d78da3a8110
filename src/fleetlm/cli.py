"""The `fleetlm` command. A failure ends in one message and a non-zero exit status."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .commands import build_kernels, chat, convert, inspect

# Each module has `add_arguments(parser)` and `run(arguments)`, which gives the exit status. Its docstring is the help.
COMMANDS = {"convert": convert, "inspect": inspect, "chat": chat, "build-kernels": build_kernels}
INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fleetlm", description="Convert, inspect and chat with checkpoints.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return COMMANDS[arguments.command].run(arguments)
        except KeyboardInterrupt:
            print(f"\nfleetlm {arguments.command}: interrupted", file=sys.stderr)
            return INTERRUPTED
        except Exception as error:
            if arguments.traceback:
                raise
            kind = "" if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: "
            print(f"fleetlm {arguments.command}: error: {kind}{error}", file=sys.stderr)
            return 1
