"""The entry point: parse, run a command, and report mistakes in one line."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from .. import __version__
from . import app, chat, check, convert, distributed, generate, plan, search, train
from .mistakes import describe_mistake

_COMMANDS = (generate, chat, app, plan, check, convert, train, search)
_PROGRAM = "diffusers-unified"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_PROGRAM}: error: {message} (see {self.prog} --help)\n")


def build_parser() -> Parser:
    parser = Parser(prog=_PROGRAM, description="Draw, edit and chat with unified image-and-text models.")
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        # No abbreviations: a later flag would make one that a script relies on ambiguous.
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(own)
        own.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(build_parser().parse_args(argv))


def run_command(arguments: argparse.Namespace) -> int:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            stream.reconfigure(encoding="utf-8")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, set())
            status = arguments.run(arguments) or 0
        if status == 0:
            distributed.record_success()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 141
    except Exception as error:
        if (mistake := describe_mistake(error)) is None:
            raise
        print(f"{_PROGRAM}: error: {mistake}", file=sys.stderr)
        return 2


def _show_warning(shown: set[str], message: Warning | str, *_: Any, **__: Any) -> None:
    if str(message) not in shown:  # a call is checked twice: before loading, and as it is made
        shown.add(str(message))
        print(f"warning: {message}", file=sys.stderr)
