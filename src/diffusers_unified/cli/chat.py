"""Answer one question, or hold a conversation on standard input."""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from . import distributed, options

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

Messages = list[dict[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question", nargs="?", help="without it, each line read is a question; end with Ctrl-D")
    parser.add_argument(
        "--prefix-cache", default="2GiB", metavar="SIZE", help="host memory for the earlier turns (default: 2GiB)"
    )
    options.add_model_options(parser)
    distributed.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..memory.budget import parse_bytes
    from ..pipelines.loading import is_pipeline
    from .language_model import start_chat

    arguments.prefix_cache = parse_bytes(arguments.prefix_cache)
    repository = options.repository(arguments)
    if is_pipeline(repository.open()):
        _chat_with_pipeline(arguments)
    else:
        _converse(arguments, start_chat(repository, arguments), _read_questions())


def _chat_with_pipeline(arguments: argparse.Namespace) -> None:
    from ..engine.params import GenerationParams, Task

    first_call = GenerationParams(
        task=Task.TEXT,
        prompt=arguments.question or "",
        image=arguments.image,
        think=arguments.think,
        system_prompt=arguments.system_prompt,
    )
    pipeline = options.load_pipeline(arguments, lambda _: first_call, distributed.parallel_config(arguments))
    if arguments.question is None:
        pipeline.enable_prefix_cache(arguments.prefix_cache)
    generator = options.seeded_generator(arguments)

    from .printing import Printer

    def answer(messages: Messages) -> str:
        printer = Printer(pipeline.tokenizer, sys.stdout, keep_special=bool(arguments.think))
        return pipeline.generate_text(
            messages,
            arguments.image,
            think=arguments.think,
            system_prompt=arguments.system_prompt,
            max_new_tokens=arguments.max_new_tokens,
            generator=generator,
            streamer=printer if distributed.is_first() else None,
        ).texts[0]

    _converse(arguments, answer, _shared_questions(pipeline))


def _converse(arguments: argparse.Namespace, answer: Callable[[Messages], str], typed: Iterator[str]) -> None:
    """`answer` prints the text that it returns."""
    messages: Messages = []
    for question in typed if arguments.question is None else [arguments.question]:
        asked = [*messages, {"role": "user", "content": question}]
        try:
            text = answer(asked)
        except ValueError as error:
            if arguments.question is not None or not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)  # one bad question must not end the conversation
        else:
            without_thought = text.rpartition("</think>")[2].strip()
            messages = [*asked, {"role": "assistant", "content": without_thought}]


def _shared_questions(pipeline: "DiffusionPipeline") -> Iterator[str]:
    questions = _read_questions() if distributed.is_first() else iter(())
    while question := distributed.from_first(pipeline, next(questions, None)):
        yield question


def _read_questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if question := line.removeprefix("\ufeff").strip():
            yield question
