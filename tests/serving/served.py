"""A server in a thread of the tests' own process, and what tests need to hold its model still."""

import base64
import io
import queue
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace

import httpx
import numpy as np
import openai
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from diffusers_unified.cli import serve
from diffusers_unified.cli.main import build_parser
from diffusers_unified.serving.options import Limits, ServerOptions
from diffusers_unified.serving.pipeline_backend import PipelineBackend
from diffusers_unified.serving.server import Server

PATIENCE = 120


@dataclass
class Served:
    server: Server
    thread: threading.Thread
    http: httpx.Client
    client: openai.OpenAI

    @property
    def scheduler(self):
        return self.server.scheduler

    @property
    def backend(self):
        return self.server.scheduler.backend

    def chat(self, content="hello", **fields):
        return self.http.post("/v1/chat/completions", json={"messages": user(content), **fields})

    def generate(self, prompt="a red circle", **fields):
        return self.http.post("/v1/images/generations", json={"prompt": prompt, **fields})

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == f"diffusers_unified_{name}")

    def wait_until_idle(self):
        wait_for(lambda: not self.scheduler.running and not self.scheduler.waiting)


@contextmanager
def _running(backend, options):
    server = Server(backend, replace(options, port=0))
    urls = queue.Queue()
    thread = threading.Thread(target=server.run, args=(urls.put,), daemon=True)
    thread.start()
    url = urls.get(timeout=PATIENCE)
    with httpx.Client(base_url=url, timeout=PATIENCE, verify=False) as http:  # certificates take long to load
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=PATIENCE)
        yield Served(server, thread, http, client)
        client.close()
    server.drain()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def serving(pipe, limits=None, **options):
    limits = Limits(**limits or {})
    return _running(PipelineBackend(pipe, "tiny", {}, limits), ServerOptions(limits=limits, **options))


def serving_command(*flags):
    arguments = build_parser().parse_args(["serve", *map(str, flags)])
    options = serve.read_server_options(arguments)
    return _running(serve.load_backend(arguments, options.limits), options)


def without_tags(pipe):
    """Random weights like to repeat a tag, which the server takes out of an answer. Nor does a text then end early."""
    predict = pipe.transformer.predict_text
    added = torch.tensor(list(pipe.tokenizer.added_tokens_decoder))

    def predict_words(hidden, token_ids=None):
        logits = predict(hidden, token_ids)
        return logits if token_ids else logits.index_fill(-1, added, -1e4)

    pipe.transformer.predict_text = predict_words
    return pipe


class Gate:
    """Holds each pass over a model until it is let through."""

    def __init__(self, model):
        self.passes = []  # the tokens of each that has arrived
        self._allowed = threading.Semaphore(0)
        self._hook = model.register_forward_pre_hook(self._arrive, with_kwargs=True)

    def _arrive(self, _, arguments, options):
        self.passes.append(len(options["batch"].hidden) if "batch" in options else None)
        self._allowed.acquire(timeout=PATIENCE)

    def hold_at(self, count):
        """Let passes through until the one with this number is held."""
        for number in range(max(len(self.passes), 1), count):
            wait_for(lambda number=number: len(self.passes) == number)
            self._allowed.release()
        wait_for(lambda: len(self.passes) == count)

    def open(self):
        self._allowed.release(1_000_000)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()
        self._hook.remove()


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def user(content):
    return [{"role": "user", "content": content}]


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def image_part(image):
    url = image if isinstance(image, str) else f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def decoded(given):
    """From base64, or from a part of a message."""
    text = given if isinstance(given, str) else given["image_url"]["url"].partition(",")[2]
    return Image.open(io.BytesIO(base64.b64decode(text)))


def distance(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int)).max()


def content_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def image_of(response):
    assert response.status_code == 200, response.text
    return decoded(response.json()["data"][0]["b64_json"])


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
