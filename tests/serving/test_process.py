"""The command in a process of its own, with the built-in model, as its clients reach it."""

import json
import re
import signal
import sys
from types import SimpleNamespace

import httpx
import openai
import pytest
from PIL import Image

from benchmarks.server_process import server_process
from diffusers_unified import UnifiedPipeline
from diffusers_unified.cli.main import build_parser
from diffusers_unified.cli.serve import read_server_options
from diffusers_unified.serving.options import Limits
from tests.serving.served import PATIENCE, content_of, decoded, distance, error_of, image_of, image_part, png, user
from tests.test_docs import PAGES, snippets
from tests.tiny import seeded

KEY = "sesame"


@pytest.fixture(scope="module")
def toy():
    pipe = UnifiedPipeline.from_pretrained()
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture(scope="module")
def circle(toy):
    return toy("a red circle", generator=seeded(1)).images[0]


@pytest.fixture(scope="module")
def running():
    with server_process("--api-key", KEY, "--device", "cpu") as (process, url):
        client = openai.OpenAI(base_url=url, api_key=KEY)
        with client, httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=PATIENCE) as http:
            yield SimpleNamespace(process=process, url=url, client=client, http=http)


def test_it_listens_on_the_loopback_address_and_lists_the_built_in_model(running):
    assert running.url.startswith("http://127.0.0.1:")
    assert [model.id for model in running.client.models.list()] == ["builtin"]
    assert running.client.models.retrieve("builtin").object == "model"
    with pytest.raises(openai.NotFoundError, match="No model is named 'other'"):
        running.client.models.retrieve("other")


def test_the_key_guards_every_route_but_health(running):
    root = running.url.removesuffix("/v1")
    routes = ["GET /v1/models", "GET /v1/models/builtin", "GET /metrics", "GET /docs", "POST /v1/chat/completions"]
    for route in [*routes, "POST /v1/images/generations", "POST /v1/images/edits"]:
        method, path = route.split()
        for wrong in ("", "Bearer other", KEY, "Bearer sésame".encode()):
            response = running.http.request(method, root + path, headers={"Authorization": wrong})
            assert error_of(response, 401)["code"] == "invalid_api_key"
    assert running.http.get(f"{root}/health", headers={"Authorization": ""}).status_code == 200
    assert running.http.get(f"{root}/metrics").status_code == 200
    with pytest.raises(openai.AuthenticationError):
        running.client.with_options(api_key="other").models.list()


def test_openais_client_generates(running, circle):
    request = {"prompt": "a red circle", "extra_body": {"seed": 1}}
    answer = running.client.images.generate(**request)
    assert answer.size == "64x64" and distance(decoded(answer.data[0].b64_json), circle) <= 1

    *partial, last = running.client.images.generate(**request, stream=True, partial_images=2)
    assert [(event.type, event.partial_image_index) for event in partial] == [
        ("image_generation.partial_image", 0),
        ("image_generation.partial_image", 1),
    ]
    red, green, _ = decoded(partial[-1].b64_json).getpixel((32, 32))
    assert red > green + 100
    assert last.type == "image_generation.completed" and distance(decoded(last.b64_json), circle) <= 1


def test_openais_client_edits(running, toy, circle):
    request = {"prompt": "make it blue", "image": png(circle), "extra_body": {"seed": 2}}
    blue = toy("make it blue", circle, generator=seeded(2)).images[0]
    assert distance(decoded(running.client.images.edit(**request).data[0].b64_json), blue) <= 1
    (event,) = running.client.images.edit(**request, stream=True)
    assert event.type == "image_edit.completed" and distance(decoded(event.b64_json), blue) <= 1

    both = running.client.images.edit(**request | {"image": [png(circle), png(blue)]})
    expected = toy("make it blue", [circle, blue], generator=seeded(2)).images[0]
    assert distance(decoded(both.data[0].b64_json), expected) <= 1

    mask = Image.new("RGBA", circle.size, "white")
    mask.paste((255, 255, 255, 0), (0, 0, 32, 64))
    masked = decoded(running.client.images.edit(**request, mask=png(mask)).data[0].b64_json)
    assert distance(masked.crop((32, 0, 64, 64)), circle.crop((32, 0, 64, 64))) == 0
    assert distance(masked, circle) > 100


def test_openais_client_chats(running, toy, circle):
    messages = user([image_part(circle), {"type": "text", "text": "what colour is it"}])
    expected = toy.generate_text("what colour is it", circle)
    answer = running.client.chat.completions.create(model="builtin", messages=messages)
    assert answer.choices[0].message.content == expected.texts[0] and "red" in expected.texts[0]
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.completion_tokens == len(expected.token_ids[0])

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = running.client.chat.completions.create(model="builtin", messages=messages, **options)
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "stop"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.texts[0]
    assert last.choices == [] and last.usage.total_tokens == answer.usage.total_tokens
    assert len({chunk.id for chunk in [*chunks, last]}) == 1

    follow_up = [*messages, answer.choices[0].message.model_dump(), *user("where is it")]
    with running.client.chat.completions.stream(model="builtin", messages=follow_up) as stream:
        assert stream.get_final_completion().choices[0].message.content


def test_open_webuis_requests(running, circle):
    http = running.http
    defaults = {"model": "dall-e-2", "n": 1, "size": "512x512", "response_format": "b64_json"}
    response = http.post("/images/generations", json={**defaults, "prompt": "a red circle", "num_inference_steps": 1})
    assert image_of(response).size == (512, 512) and "url" not in response.json()["data"][0]
    assert "far from the area" in response.json()["warnings"][0]

    form = {"model": "", "prompt": "make it blue", "n": "1", "response_format": "b64_json"}
    assert image_of(http.post("/images/edits", data=form, files={"image": png(circle)})).size == (64, 64)

    tools = [{"type": "function", "function": {"name": "now", "parameters": {}}}]
    request = {"model": "builtin", "messages": user("a red circle"), "tools": tools}
    stream = http.post("/chat/completions", json={**request, "stream": True})
    assert stream.text.endswith("data: [DONE]\n\n") and '"images"' not in stream.text
    title = http.post("/chat/completions", json={**request, "stream": False, "max_completion_tokens": 1000})
    assert isinstance(content_of(title), str)


def test_vllm_omnis_requests(running, toy, circle):
    theirs = {"cfg_scale": 2.0, "img_cfg_scale": 1.5, "cfg_norm": "global", "cfg_interval": [0.1, 0.9], "t_eps": 0.7}
    ours = {"guidance_scale": 2.0, "image_guidance_scale": 1.5, "guidance_norm": "global", "t_eps": 0.7}
    shared = {"height": 48, "width": 64, "num_inference_steps": 3, "timestep_shift": 2.0}
    ours |= {"guidance_interval": (0.1, 0.9), "num_images_per_prompt": 2, "generator": seeded(42), **shared}
    theirs |= {"num_outputs_per_prompt": 2, "seed": 42, **shared}
    prompt = [{"type": "text", "text": "make it blue"}, image_part(circle)]
    expected = toy(user([prompt[0], {"type": "image", "image": circle}]), **ours).images
    request = {"messages": user(prompt), "modalities": ["image"]}
    for fields in (theirs, {"extra_body": theirs}, {"extra_body": {"extra_args": theirs}}):
        parts = content_of(running.http.post("/chat/completions", json=request | fields))
        assert [distance(decoded(part), image) <= 1 for part, image in zip(parts, expected, strict=True)] == [True] * 2

    request = {"prompt": "a red circle", "seed": 1, "extra_params": {"flow_shift": 9, "t_eps": 0.7}}
    expected = toy("a red circle", generator=seeded(1), timestep_shift=9, t_eps=0.7).images[0]
    assert distance(image_of(running.http.post("/images/generations", json=request)), expected) <= 1
    assert distance(expected, circle) > 5

    text = {"messages": user("hello"), "modalities": ["text"], "seed": 42}
    assert content_of(running.http.post("/chat/completions", json=text)) == toy.generate_text("hello").texts[0]


def test_the_publishers_interleaved_request(running, toy):
    prompt = "draw a green square and describe it"
    config = {"aspect_ratio": "16:9", "image_size": "2K", "image_type": "jpeg", "seed": 42, "height": 64, "width": 64}
    request = {"messages": user(prompt), "modalities": ["text", "image"], "stream": True, "n": 1, "seed": 42}
    request |= {"chat_template_kwargs": {"enable_thinking": False}, "image_config": config, "max_tokens": 4096}
    lines = running.http.post("/chat/completions", json=request).text.split("\n\n")
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]

    expected = toy.generate_interleaved(prompt, generator=seeded(42))
    assert "".join(delta.get("content", "") for delta in deltas) == expected.texts[0]
    (place,) = [index for index, delta in enumerate(deltas) if "images" in delta]
    assert deltas[place - 1]["content"] == "<image>" and deltas[place + 1]["content"]
    image = decoded(deltas[place]["images"][0])
    assert image.format == "JPEG" and image.getpixel((32, 32)) == pytest.approx(
        expected.images[0].getpixel((32, 32)), abs=3
    )


def test_the_manuals_example(running, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = snippets("serving.md", "python")
    exec(example.replace("http://127.0.0.1:8000/v1", running.url).replace('"none"', repr(KEY)), {})
    assert "blue" in capsys.readouterr().out


def test_the_manual_states_the_limits_in_force():
    rows = re.findall(r"^\| `(--max-[\w-]+)` \| (\d\S*) \|", PAGES["serving.md"].read_text("utf-8"), re.MULTILINE)
    stated = build_parser().parse_args(["serve", *(f"{flag}={value.replace(',', '')}" for flag, value in rows)])
    assert len(rows) == 8 and read_server_options(stated).limits == Limits()


@pytest.mark.skipif(sys.platform == "win32", reason="there SIGTERM ends a process at once")
def test_sigterm_drains(running):
    """It is the last test, as it stops the server."""
    request = {"prompt": "a red circle", "stream": True, "extra_body": {"num_inference_steps": 60}}
    stream = running.client.images.generate(**request)
    running.process.send_signal(signal.SIGTERM)
    assert [event.type for event in stream] == ["image_generation.completed"]
    assert running.process.wait(PATIENCE) == 0
