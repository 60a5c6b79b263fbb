"""What lies behind the page, on every family and without a browser."""

import socket
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from diffusers_unified.cli.main import main
from diffusers_unified.cli.webui import jobs
from diffusers_unified.cli.webui.picker import list_choices
from diffusers_unified.cli.webui.studio import Backend, Exchange, Form
from diffusers_unified.engine.image_input import to_tensor
from diffusers_unified.engine.previews import LatentPreviewer, extrapolate_clean
from tests import tiny, tiny_flux
from tests.marks import no_official_prompt, small_images

SMALL = {"size": "64x32", "steps": "3", "seed": "0"}


@pytest.fixture
def backend_for(tmp_path):
    made = []

    def backend_for(pipe, choices=()):
        made.append(Backend(pipe, dict(choices), "some/model", None, tmp_path))
        return made[-1]

    yield backend_for
    for backend in made:
        backend.jobs.close()


def drawn(backend, text="a red fox", **fields):
    *_, last = backend.generate("someone", Form(text, **SMALL | fields))
    assert last.finished, last.status
    return np.array(Image.open(last.image))


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "flux"])
@no_official_prompt
@small_images
def test_each_family_draws_as_its_pipeline_does_with_previews_and_adapters(backend_for, family, flux, tmp_path):
    pipe = tiny.load(flux if family == "flux" else family)
    plain = pipe("a red fox", width=64, height=32, num_inference_steps=3, generator=tiny.seeded(), think=False)
    save_file(tiny_flux.lora(pipe.transformer), tmp_path / "style-v1.0.safetensors")
    backend, previews = backend_for(pipe, list_choices([], tmp_path)), []
    render = backend.previewer.render
    backend.previewer.render = lambda latents: previews.append(render(latents))
    np.testing.assert_array_equal(drawn(backend), plain.images[0])
    assert [preview.width / preview.height for preview in previews] == [2] * 3
    assert (drawn(backend, adapters=["style-v1.0"]) != plain.images[0]).any()
    np.testing.assert_array_equal(drawn(backend, adapters=["style-v1.0"], strength=0), plain.images[0])
    np.testing.assert_array_equal(drawn(backend), plain.images[0])
    assert not any(pipe.get_list_adapters().values())


@pytest.mark.filterwarnings("ignore:The text was cut off")
def test_each_family_chats_as_its_pipeline_does(backend_for, pipe, tmp_path):
    pipe.transformer.config.max_position_embeddings = 400
    tiny.photo().save(file := tmp_path / "a.png")
    past = [Exchange("what is it?", (str(file),), "<think>hm</think>a fox")]
    *_, (progress, exchange) = backend_for(pipe).chat("someone", Form("where?", [str(file)], seed="0"), past)
    turns = {"user": "what is it?", "assistant": "a fox"}
    messages = [{"role": role, "content": text} for role, text in [*turns.items(), ("user", "where?")]]
    expected = pipe.generate_text(messages, file, generator=tiny.seeded()).token_ids[0]
    assert progress.finished, progress.status
    assert (exchange.images, exchange.reply) == ((), pipe.tokenizer.decode(expected).rstrip("\ufffd"))


@pytest.mark.parametrize(
    ("written", "parts"),
    [("<think>so far", ("so far", "")), ("<think>a</think>\n<answer>b", ("a", "b")), ("plain", ("", "plain"))],
)
def test_a_thought_is_told_from_its_answer(written, parts):
    assert Exchange("", (), written).thought_and_answer == parts


def test_a_stop_inside_a_streamed_step_leaves_the_model_as_it_was(backend_for, name):
    backend = backend_for(pipe := tiny.load(name, device_map="disk"))
    before = drawn(backend)
    first, second, *_ = backend.jobs._layers
    stopper = first.register_forward_hook(lambda *_: backend.jobs.stop("someone"))
    finished = []
    counter = second.register_forward_hook(lambda *_: finished.append(1))
    *_, last = backend.generate("someone", Form("a red fox", **SMALL))
    assert (last.status, finished) == ("Stopped", [])
    stopper.remove(), counter.remove()
    np.testing.assert_array_equal(drawn(backend), before)
    assert "Read so far" in backend.memory_plan() and pipe.hf_device_map


def test_requests_wait_their_turn_and_each_visitor_stops_only_their_own(monkeypatch):
    monkeypatch.setattr(jobs, "MAX_JOBS", 3)
    queue, release, ran = jobs.JobQueue(torch.nn.Identity()), threading.Event(), []

    def work(job):
        release.wait()
        job.raise_if_stopped()
        ran.append(job.visitor)

    a, b, c, d = (queue.run(visitor, work) for visitor in "abcd")
    try:
        statuses = [next(watch).status for watch in (a, b, c, d)]
        queue.stop("b")
        assert [progress.status for progress in b] == ["Stopped"]
    finally:
        release.set()
    list(a), list(c), queue.close()
    assert statuses[1:3] == [f"Waiting for {count} earlier request(s)" for count in (1, 2)]
    assert "full" in statuses[3]
    assert ran == ["a", "c"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"text": " "}, "empty"),
        ({"size": "big"}, "Size: 'big' is not WIDTHxHEIGHT"),
        ({"size": "9000x9000"}, "limit"),
        ({"steps": "1001"}, "at most 1000"),
        ({"guidance": "nan"}, "Guidance"),
        ({"adapters": ["../other.safetensors"]}, "not on offer"),
        ({"images": [__file__]}, "cannot be read as an image"),
    ],
)
def test_a_mistake_shows_as_the_status(backend_for, sensenova, fields, message):
    *_, last = backend_for(sensenova).generate("someone", Form(**{"text": "a fox"} | fields))
    assert not last.finished
    assert last.status.startswith("Error: ") and message in last.status


def test_the_picker_lists_only_what_was_named(tmp_path):
    files = ["a.safetensors", ".b.safetensors", "c.bin", "a/adapter_model.safetensors", "d/e/f.safetensors"]
    for file in [*files, "g.safetensors"]:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    choices = list_choices([(str(tmp_path / "g.safetensors"), 0.5)], str(tmp_path))
    assert {label: (own.scale, own.preloaded) for label, own in choices.items()} == {
        "g": (0.5, True),
        "a": (1, False),
        "a (2)": (1, False),
    }


def test_a_preview_looks_past_the_noise_and_learns_the_colours_of_latents():
    picture, generator = tiny.photo(16, 8), tiny.seeded()
    latents = torch.einsum("lc,chw->lhw", torch.randn(6, 3, generator=generator), to_tensor(picture)) + 1
    noise = torch.randn(latents.shape, generator=generator)
    clean = extrapolate_clean(latents.lerp(noise, 0.9), latents.lerp(noise, 0.8), [0.9, 0.8])
    previewer = LatentPreviewer()
    previewer.fit(latents, picture)
    np.testing.assert_allclose(np.array(previewer.render(clean), dtype=int), np.array(picture), atol=1)


def test_without_gradio_the_error_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert main(["app"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert 'pip install ".[app]"' in line


def test_a_taken_port_or_an_empty_folder_is_found_before_the_model_is_looked_for(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("diffusers_unified.cli.app.find_spec", lambda _: True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["app", "-m", "./none", "--port", str(taken.getsockname()[1])]) == 2
    assert main(["app", "-m", "./none", "--lora-folder", str(tmp_path)]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "--port" in first and "--lora-folder" in second
