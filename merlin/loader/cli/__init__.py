"""The `merlin-loader` command, with one file for each of its commands."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from merlin.loader.cli import bench, convert, inspect, warm
from merlin.loader.cli.flags import add_source_flags
from merlin.loader.cli.messages import describe_error, report, warnings_as_lines
from merlin.loader.storage.urls import without_secrets

__all__ = ["main"]

_COMMANDS = {"inspect": inspect, "convert": convert, "bench": bench, "warm": warm}
# As a shell reports a death by SIGINT and by SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings_as_lines():
            _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return _PIPE_CLOSED
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        report("error", describe_error(error))
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = without_secrets(message)
        self.exit(2, f"merlin-loader: error: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a flag is added.
    parser = _Parser(
        "merlin-loader", description="Look at, rewrite and time training data.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        if module is warm:  # The one that reads no data.
            module.add_arguments(command)
            continue
        command.add_argument("source", nargs="+", metavar="SRC", help="a file, folder, glob or URL")
        module.add_arguments(command)
        add_source_flags(command)
    return parser
