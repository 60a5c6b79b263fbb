"""Send a server thousands of mixed requests, and check every answer against the pipeline's own.

python -m benchmarks.serving_soak

A tenth of the requests are cut off, and a tenth are invalid. The model is the built-in one.
"""

import argparse
import base64
import io
import json
import random
import socket
import statistics
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import numpy as np
import psutil
import torch
from PIL import Image

from diffusers_unified import UnifiedPipeline

from .server_process import server_process
from .small import parse_arguments

CHAT, GENERATIONS, EDITS = "/chat/completions", "/images/generations", "/images/edits"
_COLOURS = ("red", "green", "blue", "yellow")
_SHAPES = ("circle", "square", "triangle")
_LONG_REQUEST = {"prompt": "a red circle", "num_inference_steps": 200}
_INVALID = [
    (CHAT, {"json": {"messages": []}}),
    (CHAT, {"json": {"messages": [{"role": "assistant", "content": "hi"}], "stream": True}}),
    (CHAT, {"content": b'{"messages": ['}),
    (GENERATIONS, {"json": {"prompt": "a red circle", "size": "9000x9000"}}),
    (GENERATIONS, {"json": {"prompt": "a red circle", "cfg_norm": "loud"}}),
    (GENERATIONS, {"json": {"prompt": "a red circle", "colour": "red"}}),
    (EDITS, {"data": {"prompt": "make it blue"}, "files": {"image": b"not an image"}}),
]


@dataclass(frozen=True)
class Case:
    route: str
    fields: dict
    expected: str | Image.Image
    file: bytes | None = None


def mixed_cases(pipe: UnifiedPipeline, count: int) -> list[Case]:
    """Generations, questions, edits and sampled chats in turn, of several sizes, step counts and guidance scales."""
    choose = random.Random(0).choice
    cases = []
    for seed in range(count):
        generator = torch.Generator().manual_seed(seed)
        settings = {"num_inference_steps": choose([2, 3, 5]), "guidance_scale": choose([1.0, 2.5])}
        if seed % 4 == 0:
            prompt = f"a {choose(_COLOURS)} {choose(_SHAPES)}"
            settings |= {"height": choose([48, 64]), "width": choose([64, 80])}
            image = pipe(prompt, generator=generator, **settings).images[0]
            cases.append(Case(GENERATIONS, {"prompt": prompt, "seed": seed, **settings}, image))
            file = io.BytesIO()
            image.save(file, "PNG")
        elif seed % 4 == 1:
            question = choose(["what colour is it", "describe the image"])
            url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
            fields = {"messages": [{"role": "user", "content": content}], "max_tokens": 12}
            cases.append(Case(CHAT, fields, pipe.generate_text(question, image, max_new_tokens=12).texts[0]))
        elif seed % 4 == 2:
            prompt = f"make it {choose(_COLOURS)}"
            settings |= {"height": 64, "width": 64}
            edited = pipe(prompt, image, generator=generator, **settings).images[0]
            cases.append(Case(EDITS, {"prompt": prompt, "seed": seed, **settings}, edited, file.getvalue()))
        else:
            question = choose(["hello", "who are you", "help"])
            fields = {"messages": [{"role": "user", "content": question}], "max_tokens": 8, "temperature": 2.0}
            text = pipe.generate_text(question, max_new_tokens=8, temperature=2.0, generator=generator).texts[0]
            cases.append(Case(CHAT, {**fields, "seed": seed}, text))
    return cases


def _arguments(case: Case, stream: bool) -> dict:
    fields = {**case.fields, "stream": stream}
    return {"json": fields} if case.file is None else {"data": fields, "files": {"image": case.file}}


def is_answered_rightly(http: httpx.Client, case: Case, stream: bool) -> bool:
    """A text must be the pipeline's, and an image within one level of 255 of it."""
    response = http.post(case.route, **_arguments(case, stream)).raise_for_status()
    events = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    if case.route == CHAT and stream:
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events) == case.expected
    if case.route == CHAT:
        return response.json()["choices"][0]["message"]["content"] == case.expected
    entry = events[-1] if stream else response.json()["data"][0]
    image = Image.open(io.BytesIO(base64.b64decode(entry["b64_json"])))
    return image.size == case.expected.size and np.abs(np.asarray(image, int) - np.asarray(case.expected)).max() <= 1


def begin(request: httpx.Request, share: float = 1.0) -> socket.socket:
    """Send a request, or a share of its body, on a connection that the caller closes."""
    body = request.read()
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    connection = socket.create_connection((request.url.host, request.url.port))
    head = f"POST {request.url.path} HTTP/1.1\r\n{headers}\r\n".encode()
    connection.sendall(head + body[: round(len(body) * share)])
    return connection


def send_one(http: httpx.Client, cases: list[Case], number: int) -> str:
    chance = random.Random(number)
    case = chance.choice(cases)
    stream = chance.random() < 0.5
    if number % 10 == 3:
        if chance.random() < 0.5:  # it would hold its place in the batch for a long time, if it were not cancelled
            request = http.build_request("POST", GENERATIONS, json={**_LONG_REQUEST, "stream": stream})
        else:
            request = http.build_request("POST", case.route, **_arguments(case, stream))
        with begin(request, chance.choice([0.5, 1, 1, 1])):
            time.sleep(chance.uniform(0, 0.3))
        return "cut off"
    if number % 10 == 7:
        route, arguments = chance.choice(_INVALID)
        response = http.post(route, **arguments)
        return "refused" if response.status_code == 400 and response.json()["error"]["message"] else "WRONG"
    return "right" if is_answered_rightly(http, case, stream) else "WRONG"


def soak(url: str, cases: list[Case], numbers: range, clients: int) -> Counter[str]:
    with httpx.Client(base_url=url, timeout=600) as http, ThreadPoolExecutor(clients) as pool:
        return Counter(pool.map(lambda number: send_one(http, cases, number), numbers))


def seconds_to_refuse(url: str) -> list[float]:
    """Fill the queue with long requests, and time the refusals that follow."""
    connections = []
    seconds = []
    with httpx.Client(base_url=url, timeout=600) as http:
        while len(seconds) < 20:
            request = http.build_request("POST", GENERATIONS, json={**_LONG_REQUEST, "stream": True})
            started = time.perf_counter()
            connections.append(begin(request))
            if connections[-1].recv(12).endswith(b"429"):
                seconds.append(time.perf_counter() - started)
    for connection in connections:
        connection.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--cases", type=int, default=200, help="how many different requests there are")
    args = parse_arguments(parser, requests=50, clients=8, cases=8)
    warnings.simplefilter("ignore")
    pipe = UnifiedPipeline.from_pretrained()
    pipe.set_progress_bar_config(disable=True)
    cases = mixed_cases(pipe, args.cases)

    outcomes: Counter[str] = Counter()
    with server_process("--prefix-cache", "8MiB") as (process, url):
        server = psutil.Process(process.pid)
        print("| Requests | Memory | Threads | Open files |")
        for tenth in range(10):
            numbers = range(args.requests * tenth // 10, args.requests * (tenth + 1) // 10)
            outcomes += soak(url, cases, numbers, args.clients)
            time.sleep(0.2)  # for the last connections to close
            memory = server.memory_info().rss / 2**20
            print(f"| {numbers.stop} | {memory:.0f} MiB | {server.num_threads()} | {server.num_fds()} |", flush=True)
        refusals = seconds_to_refuse(url)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    print(f"A full queue answers 429 in {statistics.median(refusals) * 1e3:.1f} ms, at most {max(refusals) * 1e3:.1f}.")
    if outcomes["WRONG"]:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
