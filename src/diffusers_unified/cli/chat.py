"""Answer one question, or hold a conversation on standard input."""

import argparse
import sys
from collections.abc import Iterator

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question", nargs="?", help="without it, each line read is a question; end with Ctrl-D")
    options.add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..pipelines.request import Task

    first = Task.TEXT, arguments.question or "", arguments.image, bool(arguments.think), arguments.system_prompt
    pipeline = options.load_pipeline(arguments, lambda empty: empty._read_request(*first))
    generator = options.seeded_generator(arguments)

    from .printing import Printer

    messages: list[dict[str, str]] = []
    for question in _read_questions() if arguments.question is None else [arguments.question]:
        asked = [*messages, {"role": "user", "content": question}]
        try:
            answer = pipeline.generate_text(
                asked,
                arguments.image,
                think=arguments.think,
                system_prompt=arguments.system_prompt,
                max_new_tokens=arguments.max_new_tokens,
                generator=generator,
                streamer=Printer(pipeline.tokenizer, sys.stdout, keep_special=bool(arguments.think)),
            ).texts[0]
        except ValueError as error:
            if arguments.question is not None or not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)  # a slip must not cost the conversation
        else:
            messages = [*asked, {"role": "assistant", "content": answer.rpartition("</think>")[2].strip()}]


def _read_questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if question := line.removeprefix("\ufeff").strip():
            yield question
