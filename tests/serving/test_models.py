"""What the command can serve: adapters, FLUX.1, language models, and a model on several ranks."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from benchmarks.server_process import server_process
from benchmarks.serving_soak import begin
from diffusers_unified.cli.main import main
from tests import cases, tiny, tiny_flux
from tests.long_context.language_models import build
from tests.marks import no_official_prompt, small_images
from tests.ranks import forks, free_port, on_ranks, slow
from tests.serving.served import (
    PATIENCE,
    Gate,
    content_of,
    decoded,
    distance,
    error_of,
    image_of,
    image_part,
    serving_command,
    user,
    wait_for,
)

pytestmark = [small_images, no_official_prompt]

DENSE = tiny.CHECKPOINTS / "sensenova-u1-dense"
LORA = cases.CASES / "sensenova-u1-dense-lora" / "lora.safetensors"
ON_CPU = ["--device", "cpu", "--dtype", "float32"]
SMALL = {"height": 32, "width": 32, "num_inference_steps": 2}


def test_adapters_are_models_and_run_side_by_side():
    pipe = tiny.load(DENSE)
    pipe.load_lora_weights(LORA, "ink")
    expected = {}
    for scale in (0, 0.5, 1, 1.5):
        pipe.set_adapters("ink", scale)
        expected[scale] = pipe("a red circle", generator=tiny.seeded(1), **SMALL).images[0]
    assert distance(expected[0], expected[0.5]) > 2 and distance(expected[0.5], expected[1]) > 2
    requests = [
        ({"model": "sensenova-u1-dense"}, 0),
        ({"model": "lora"}, 1),
        ({"model": "faint"}, 0.5),
        ({"lora": {"name": "faint", "scale": 1.5}}, 1.5),
        ({"model": "lora", "lora": [{"name": "faint"}]}, 1.5),
    ]
    with serving_command("-m", DENSE, *ON_CPU, "--lora", LORA, "--lora", f"faint={LORA}:0.5") as served:
        assert [model.id for model in served.client.models.list()] == ["sensenova-u1-dense", "lora", "faint"]
        with ThreadPoolExecutor(5) as pool, Gate(served.backend.model) as gate:
            answers = [pool.submit(served.generate, seed=1, **SMALL, **fields) for fields, _ in requests]
            wait_for(lambda: len(served.scheduler.waiting) + len(served.scheduler.running) == 5)
            gate.open()
    for answer, (_, scale) in zip(answers, requests, strict=True):
        assert distance(image_of(answer.result()), expected[scale]) <= 1
    assert answers[2].result().json()["model"] == "faint"


def test_flux_takes_one_request_at_a_time(flux):
    options = {"height": 16, "width": 32, "num_inference_steps": 4, "negative_prompt": "blur", "true_cfg_scale": 2.0}
    expected = tiny_flux.stock(flux)("a fox", generator=tiny.seeded(1), **options).images[0]
    with serving_command("-m", flux, *ON_CPU) as served, ThreadPoolExecutor(1) as pool:
        extra = {"seed": 1, **options}
        preview, last = served.client.images.generate(prompt="a fox", stream=True, partial_images=1, extra_body=extra)
        assert preview.size == "8x4" and distance(decoded(last.b64_json), expected) <= 1
        assert "cannot give text" in error_of(served.chat())["message"]
        assert "takes no `image`" in error_of(served.chat([image_part(expected)], modalities=["image"]))["message"]
        assert served.backend.pipeline.tokenizer.backend_tokenizer.padding  # checking a request has not reset it

        long = {"prompt": "a fox", "size": "16x16", "num_inference_steps": 100}
        with Gate(served.backend.model) as gate:
            with begin(served.http.build_request("POST", "/v1/images/generations", json=long)):
                gate.hold_at(1)
                second = pool.submit(served.chat, "a fox", modalities=["image"], **extra)
                wait_for(lambda: served.scheduler.waiting)
                gate.hold_at(2)
                (first,) = served.scheduler.running
            wait_for(first.job.interrupt.is_set)
            gate.open()
            assert distance(decoded(content_of(second.result())[0]), expected) <= 1
            assert len(gate.passes) == 2 + 4 * 2


def test_a_streamed_language_model(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.CHECKPOINTS / "sensenova-u1-dense", tokenizer_type="qwen2")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    model = build("mixtral", vocab_size=len(tokenizer), eos_token_id=None)
    model.save_pretrained(tmp_path / "chat")
    tokenizer.save_pretrained(tmp_path / "chat")
    messages = [{"role": "system", "content": "Answer."}, *user("a red dog")]

    def answer(model, **options):
        inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")
        torch.manual_seed(1)
        tokens = model.generate(**inputs, max_new_tokens=8, **options)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    greedy, sampled = answer(model), answer(model, do_sample=True, temperature=1.5)
    tuned = get_peft_model(model, LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "tuned")
    assert len({greedy, sampled, answer(tuned)}) == 3

    size = (tmp_path / "chat" / "model.safetensors").stat().st_size
    flags = ["-m", tmp_path / "chat", *ON_CPU, "--max-memory", size // 2, "--lora", tmp_path / "tuned"]
    with serving_command(*flags) as served:
        request = {"messages": messages, "max_tokens": 8}
        chunks = list(served.client.chat.completions.create(model="chat", stream=True, **request))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == greedy
        assert chunks[-1].choices[0].finish_reason == "length"
        assert content_of(served.chat(model="tuned", **request)) == answer(tuned)
        again = served.chat(temperature=1.5, seed=1, **request)
        assert content_of(again) == sampled
        usage = again.json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
        assert served.metric("weight_bytes_read") > 0
        assert "only text" in error_of(served.generate())["message"]

        with Gate(served.backend.model) as gate:
            with begin(served.http.build_request("POST", "/v1/chat/completions", json={"messages": messages})):
                gate.hold_at(2)
                (ticket,) = served.scheduler.running
            wait_for(ticket.job.interrupt.is_set)
            gate.open()
            served.wait_until_idle()
            assert len(gate.passes) == 2


def use_and_stop(url, stop):
    """Mixed requests at once, one that fails on all ranks, one that is cut off, and one that outlasts the signal."""
    pipe = tiny.load(DENSE)
    expected = [pipe("a fox", generator=tiny.seeded(seed), **SMALL).images[0] for seed in range(3)]
    text = pipe.generate_text("hello", max_new_tokens=5, temperature=5, generator=tiny.seeded(1)).texts[0]
    with httpx.Client(base_url=url, timeout=PATIENCE) as http, ThreadPoolExecutor(4) as pool:

        def generate(seed, **fields):
            return http.post("/images/generations", json={"prompt": "a fox", "seed": seed, **SMALL, **fields})

        def chat(content):
            fields = {"messages": user(content), "max_tokens": 5, "temperature": 5, "seed": 1}
            return http.post("/chat/completions", json=fields)

        long = {"prompt": "a fox", **SMALL, "num_inference_steps": 200, "stream": True}
        with begin(http.build_request("POST", "/images/generations", json=long)) as connection:
            connection.recv(1)
            images = pool.map(generate, range(3))
            assert content_of(chat("hello")) == text
        assert "without an image" in error_of(generate(0, self_correct=True, max_tokens=1))["message"]
        assert all(distance(image_of(got), image) <= 1 for got, image in zip(images, expected, strict=True))
        with http.stream("POST", "/images/generations", json=long | {"num_inference_steps": 8}) as response:
            stop()
            assert b"image_generation.completed" in response.read()


@forks
def test_two_ranks_serve_and_drain():
    port = free_port()
    processes = on_ranks(2, os.getpid)
    flags = ["-m", DENSE, *ON_CPU, "--port", port, "--parallel", "tensor=2"]

    def is_listening():
        with socket.socket() as connection:
            return statuses.done() or connection.connect_ex(("127.0.0.1", port)) == 0

    def stop():
        for process in processes:
            os.kill(process, signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        statuses = pool.submit(on_ranks, 2, main, ["serve", *map(str, flags)])
        wait_for(is_listening)
        use_and_stop(f"http://127.0.0.1:{port}/v1", stop)
        assert statuses.result() == [0, 0]


@slow
def test_torchrun_serves_and_drains():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    with server_process("-m", DENSE, *ON_CPU, "--parallel", "guidance=2", launcher=launcher) as (process, url):
        use_and_stop(url, process.terminate)
        process.wait(PATIENCE)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-key", ""], "The API key is empty"),
        (["--max-body-size", "lots"], "not an amount of memory"),
        (["--allow-image-folder", "absent"], "not a folder"),
        (["--allow-image-host", "http://127.0.0.1/"], "Give only the host"),
        (["--lora", LORA, "--lora", LORA], "Two models would be named 'lora'"),
    ],
)
def test_a_mistake_in_the_flags_is_one_line(capsys, flags, message):
    assert main(["serve", "--port", str(free_port()), *map(str, flags)]) == 2
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_found_before_the_model_is_loaded(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "-m", "absent", "--port", str(taken.getsockname()[1])]) == 2
    assert "Cannot listen" in capsys.readouterr().err


def test_the_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("DIFFUSERS_UNIFIED_API_KEY", "sesame")
    with serving_command("-m", DENSE, *ON_CPU) as served:
        error_of(served.http.get("/v1/models"), 401)
        assert served.client.with_options(api_key="sesame").models.list().data
