"""The entry point: parse, run a command, and report mistakes in one line."""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NoReturn

from .. import __version__
from . import app, chat, check, convert, distributed, generate, plan, search, serve, train
from .mistakes import describe_mistake
from .terminal import printable, printable_streams

_COMMANDS = (generate, chat, app, serve, plan, check, convert, train, search)
_PROGRAM = "diffusers-unified"
_PACKAGE_LOGGER = "diffusers_unified"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_PROGRAM}: error: {printable(message)} (see {self.prog} --help)\n")


def build_parser() -> Parser:
    parser = Parser(
        prog=_PROGRAM, description="Generate images, edit them and chat with unified image-and-text models."
    )
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        # No abbreviations: a later flag would make one that a script relies on ambiguous.
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.add_argument(
            "-v", "--verbose", action="store_true", help="log placement, kernel choices and fallbacks on stderr"
        )
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments, left_over = parser.parse_known_args(argv)
    if left_over:
        parser.exit(2, f"{_PROGRAM}: error: {printable(_describe_left_over(arguments.command, left_over))}\n")
    return run_command(arguments)


def _describe_left_over(command: str, left_over: list[str]) -> str:
    """argparse would point to the program's help, which lists no command's options."""
    message = f"unrecognized arguments: {' '.join(left_over)}"
    flags = {word.partition("=")[0] for word in left_over if word.startswith("-")}
    if flags & {"-m", "--model"}:
        message += f". `{command}` takes the model as its first argument, without -m"
    elif not flags:
        message += ". Put quotes around a text or a path that has spaces"
    return f"{message} (see {_PROGRAM} {command} --help)"


def run_command(arguments: argparse.Namespace) -> int:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            stream.reconfigure(encoding="utf-8")
    with printable_streams():
        return _run_and_report(arguments)


def _run_and_report(arguments: argparse.Namespace) -> int:
    try:
        logs = _log_to_stderr() if arguments.verbose else nullcontext()
        with warnings.catch_warnings(), logs:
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
        mistake = describe_mistake(error)
        if mistake is None:
            raise
        print(f"{_PROGRAM}: error: {printable(mistake)}", file=sys.stderr)
        return 2


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Show the package's INFO lines. The logger is restored afterwards, as a program may call `main` again."""
    logger = logging.getLogger(_PACKAGE_LOGGER)
    previous_level = logger.level
    handler = logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)


def _show_warning(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    if str(message) not in shown:  # a call is checked twice: before loading, and as it is made
        shown.add(str(message))
        print(f"warning: {message}", file=sys.stderr)
