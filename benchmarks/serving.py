"""What the server gains by sharing passes over streamed weights, and what it costs one request.

python -m benchmarks.serving [images] [chats] [alone] [language]

The server is a process of its own. A unified model is streamed with a quarter of its checkpoint's size as the budget.
`language` has OpenAI's client chat with Granite, streamed with a third of its size.
"""

import argparse
import os
import re
import statistics
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import openai
import torch
from transformers import AutoTokenizer

from diffusers_unified import UnifiedPipeline, load_streamed
from diffusers_unified.memory.buffers import DIRECT_VARIABLE

from .checkpoints import DEFAULT_FOLDER, mid_size
from .language_models import GRANITE, download
from .server_process import server_process
from .small import parse_arguments
from .timing import describe_machine, in_turns, seconds

_SUBJECTS = ("a red fox", "a cold lake at dusk", "two birds in a tree", "a dog", "snow", "a blue cat", "rain", "a boat")


class Client:
    def __init__(self, http: httpx.Client, args: argparse.Namespace) -> None:
        self.http = http
        self.tokens = args.tokens
        self.image_settings = {
            "height": args.side,
            "width": args.side,
            "num_inference_steps": args.steps,
            "think": False,
            "system_prompt": "",
        }

    def image(self, index: int) -> None:
        fields = {"prompt": _SUBJECTS[index], "seed": index, **self.image_settings}
        self.http.post("/v1/images/generations", json=fields).raise_for_status()

    def chat(self, index: int, stream: bool = True) -> None:
        fields = {"messages": [{"role": "user", "content": _SUBJECTS[index]}], "max_tokens": self.tokens}
        response = self.http.post("/v1/chat/completions", json={**fields, "stream": stream}).raise_for_status()
        if '"length"' not in response.text:
            raise RuntimeError("The answer ended early, so its tokens cannot be counted on.")

    def bytes_read_by(self, work: Callable[[], object]) -> float:
        def total() -> float:
            return weight_bytes_read(self.http.get("/metrics").text)

        before = total()
        work()
        return total() - before


def weight_bytes_read(metrics: str) -> float:
    return float(re.search(r"^\w+_weight_bytes_read (.+)", metrics, re.MULTILINE)[1])


def at_once(request: Callable[[int], None], count: int) -> None:
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(request, range(count)))


def budget(checkpoint: Path, small: bool) -> int:
    return 300_000 if small else sum(file.stat().st_size for file in checkpoint.glob("*.safetensors")) // 4


@contextmanager
def served(checkpoint: Path, args: argparse.Namespace) -> Iterator[Client]:
    """Without the prefix cache, which would make a repeated request cheaper than the pipeline's."""
    flags = ["-m", checkpoint, "--device", "cpu", "--dtype", args.dtype, "--prefix-cache", 0]
    with (
        server_process(*flags, "--max-memory", budget(checkpoint, args.small)) as (_, url),
        httpx.Client(base_url=url.removesuffix("/v1"), timeout=600) as http,
    ):
        yield Client(http, args)


def compare_images(args: argparse.Namespace) -> None:
    with served(mid_size("hunyuan-image-3-instruct", args.folder, args.small), args) as client:
        counters = [partial(client.bytes_read_by, partial(at_once, client.image, count)) for count in (1, 4)]
        one, four = in_turns(counters, 1)
    print(f"One image reads {one / 1e6:.0f} MB, and four at once {four / 1e6:.0f} MB: {four / one:.2f} times as much.")


def compare_chats(client: Client, args: argparse.Namespace) -> None:
    timers = [partial(seconds, partial(at_once, client.chat, count)) for count in (1, 8)]
    one, eight = in_turns(timers, args.repeats)
    rates = f"{args.tokens / one:.1f} tokens a second, and eight at once {8 * args.tokens / eight:.1f}"
    print(f"One chat gets {rates}: {8 * one / eight:.2f} times as many.", flush=True)


def compare_alone(client: Client, checkpoint: Path, args: argparse.Namespace) -> None:
    pipe = UnifiedPipeline.from_pretrained(
        checkpoint, dtype=args.dtype, max_memory={"cpu": budget(checkpoint, args.small)}, local_files_only=True
    )
    pipe.set_progress_bar_config(disable=True)
    answer = partial(pipe.generate_text, _SUBJECTS[0], max_new_tokens=args.tokens)
    generate = partial(pipe, _SUBJECTS[0], **client.image_settings)
    pairs = {
        "Chat": (answer, partial(client.chat, 0, stream=False)),
        "Streamed chat": (answer, partial(client.chat, 0)),
        "Image": (lambda: generate(generator=torch.Generator().manual_seed(0)), partial(client.image, 0)),
    }
    print("| One request | Pipeline | Server | Ratio |")
    for name, pair in pairs.items():
        _, *rounds = [[seconds(work) for work in pair] for _ in range(args.repeats + 1)]
        direct, through_server = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(ours / peer for peer, ours in rounds)  # of each round, as the disk's rate drifts
        print(f"| {name} | {direct:.3f} s | {through_server:.3f} s | {ratio:.3f} |", flush=True)


def chat_with_granite(args: argparse.Namespace) -> None:
    """Two turns, the second of them as a stream. The first answer is compared with the model's own `generate`."""
    folder = download(GRANITE, args.small)
    memory = "220MB" if args.small else "900MB"
    messages = [{"role": "user", "content": "Name the capital of France."}]
    request = {"model": GRANITE, "max_tokens": args.tokens, "temperature": 0}
    with server_process("-m", folder, "--device", "cpu", "--max-memory", memory) as (_, url):
        client = openai.OpenAI(base_url=url, api_key="none")
        first = client.chat.completions.create(messages=messages, **request).choices[0].message
        longer = [*messages, first, {"role": "user", "content": "And that of Italy?"}]
        stream = client.chat.completions.create(
            messages=longer, stream=True, stream_options={"include_usage": True}, **request
        )
        *chunks, last = stream
        metrics = httpx.get(f"{url.removesuffix('/v1')}/metrics").text
    second = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    reused = f"{last.usage.prompt_tokens_details.cached_tokens} of its {last.usage.prompt_tokens} tokens"
    print(f"Granite in {memory} reads {weight_bytes_read(metrics) / 1e6:.0f} MB, and answers {first.content!r}.")
    print(f"The next turn reuses {reused}, and gets {second!r}.")

    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    model = load_streamed(folder, max_memory={"cpu": memory})
    tokens = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    expected = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    if first.content != expected:
        raise SystemExit(f"Without the server, the model answers {expected!r}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["images", "chats", "alone", "language"])
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the checkpoints")
    parser.add_argument("--dtype", default="bfloat16", help="the files' own; another adds a conversion to each read")
    parser.add_argument("--page-cache", action="store_true", help="let the system keep the files in memory")
    parser.add_argument("--side", type=int, default=128, help="of the images")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=15)
    args = parse_arguments(parser, side=32, steps=2, tokens=4, repeats=1)
    warnings.filterwarnings("ignore", ".*far from the area")
    os.environ[DIRECT_VARIABLE] = "0" if args.page_cache else "1"
    os.environ["HF_HUB_OFFLINE"] = "1"  # for the server, which would fetch the official system prompts
    print(describe_machine(), flush=True)
    if "images" in args.parts:
        compare_images(args)
    if {"chats", "alone"} & set(args.parts):
        checkpoint = mid_size("sensenova-u1-dense", args.folder, args.small)
        with served(checkpoint, args) as client:
            if "chats" in args.parts:
                compare_chats(client, args)
            if "alone" in args.parts:
                compare_alone(client, checkpoint, args)
    if "language" in args.parts:
        chat_with_granite(args)


if __name__ == "__main__":
    main()
