"""The `minimr` command. Each subcommand is a module with `configure(parser)` and `execute(arguments)`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from minimr.errors import InvalidJob, MinimrError
from minimr.terminal import inert
from minimr.version import VERSION

_COMMANDS = {
    "run": "run a job file",
    "report": "draw the timeline of one run, or compare several",
    "demo": "join two skewed tables under each partitioner, and compare",
    "store": "keep files as blocks on several nodes",
    "plugins": "list the installed partitioners and placements",
}


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="minimr", description="MapReduce for ordinary Python functions.")
    parser.add_argument("--version", action="version", version=f"minimr {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        # Only the chosen command is imported, to start quickly.
        if name == chosen:
            import_module(f"minimr.cli.{name}").configure(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = _parser(argv[0] if argv else None).parse_args(argv)
        status: int | None = import_module(f"minimr.cli.{arguments.command}").execute(arguments)
        sys.stdout.flush()
        return status or 0
    except MinimrError as error:
        print(inert(f"{error.traceback}minimr: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InvalidJob) else 1
    except KeyboardInterrupt:
        print("minimr: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
