"""What lies behind the page, on every family and without a browser."""

import socket
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from diffusers_unified.cli.main import main
from diffusers_unified.cli.webui import forms, jobs, visitors
from diffusers_unified.cli.webui.calls import split_reply
from diffusers_unified.cli.webui.forms import Form
from diffusers_unified.cli.webui.picker import list_choices
from diffusers_unified.cli.webui.studio import Backend
from diffusers_unified.cli.webui.visitors import Tab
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
        backend.queue.close()


def panel(backend, tab=Tab.IMAGE, visitor="someone"):
    return backend.visitors.get(visitor).panels[tab]


def last_job(backend, tab=Tab.IMAGE, visitor="someone"):
    """Once it has ended."""
    job = panel(backend, tab, visitor).jobs[-1]
    job.future.result()
    return job


def generated(backend, text="a red fox", visitor="someone", **fields):
    backend.generate(visitor, Form(text, **SMALL | fields), 0)
    progress = last_job(backend, visitor=visitor).progress
    assert progress.succeeded, progress.status
    return np.array(Image.open(progress.images[0].file))


def answered(backend, text, **fields):
    assert backend.ask("someone", Form(text, seed="0", **fields), 0)
    progress = last_job(backend, Tab.CHAT).progress
    assert progress.succeeded, progress.status
    return progress


def upload(backend, file, tab=Tab.IMAGE, visitor="someone", image=None, **options):
    (image or tiny.photo()).save(file, **options)
    backend.upload(visitor, tab, [file])


def stored(backend):
    return len(list(backend.store.folder.iterdir()))


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "flux"])
@no_official_prompt
@small_images
def test_each_family_generates_as_its_pipeline_does_with_previews_and_adapters(backend_for, family, flux, tmp_path):
    pipe = tiny.load(flux if family == "flux" else family)
    plain = pipe("a red fox", width=64, height=32, num_inference_steps=3, generator=tiny.seeded(), think=False)
    save_file(tiny_flux.lora(pipe.transformer), tmp_path / "style-v1.0.safetensors")
    backend, previews = backend_for(pipe, list_choices([], tmp_path)), []
    render = backend.caller.previewer.render
    backend.caller.previewer.render = lambda latents: previews.append(render(latents)) or previews[-1]
    np.testing.assert_array_equal(generated(backend), plain.images[0])
    assert [preview.width / preview.height for preview in previews] == [2] * 3
    assert (generated(backend, adapters=["style-v1.0"]) != plain.images[0]).any()
    np.testing.assert_array_equal(generated(backend, adapters=["style-v1.0"], strength=0), plain.images[0])
    np.testing.assert_array_equal(generated(backend), plain.images[0])
    assert not any(pipe.get_list_adapters().values())


def test_each_family_chats_as_its_pipeline_does_and_computes_only_new_tokens(backend_for, pipe, monkeypatch, tmp_path):
    generate_text = partial(pipe.generate_text, max_new_tokens=4)
    monkeypatch.setattr(pipe, "generate_text", generate_text)
    backend, rows = backend_for(pipe), []
    upload(backend, tmp_path / "a.png", Tab.CHAT)
    (first,) = answered(backend, "what is it? " * 20).texts
    backend.queue._layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[-2]))
    (second,) = answered(backend, "where?").texts
    computed = sum(rows)

    pipe.disable_prefix_cache()
    said = "".join(part for is_thought, part in split_reply([first]) if not is_thought)  # random weights write tags
    turns = [("user", "what is it? " * 20), ("assistant", said), ("user", "where?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = generate_text(messages, tiny.photo(), generator=tiny.seeded()).token_ids[0]
    assert second == pipe.tokenizer.decode(expected).rstrip("\ufffd")
    first_question = len(pipe.tokenizer.encode(turns[0][1].strip()))
    assert computed < sum(rows) - computed - first_question  # nor the image


@pytest.mark.parametrize(
    ("texts", "parts"),
    [
        (["<think>so far"], [(True, "so far")]),
        (["<think>a</think>\n<answer>b"], [(True, "a"), (False, "b")]),
        (["<think>a", "b</think>c", ""], [(True, "a"), (True, 0), (True, "b"), (False, "c"), (False, 1)]),
    ],
)
def test_a_thought_is_told_from_its_answer(texts, parts):
    assert list(split_reply(texts)) == parts


def test_a_stop_inside_a_streamed_step_leaves_the_model_as_it_was(backend_for, name):
    backend = backend_for(pipe := tiny.load(name, device_map="disk"))
    before = generated(backend)
    first, second, *_ = backend.queue._layers
    stopper = first.register_forward_hook(lambda *_: backend.stop("someone", Tab.IMAGE, 0))
    finished = []
    counter = second.register_forward_hook(lambda *_: finished.append(1))
    backend.generate("someone", Form("a red fox", **SMALL), 0)
    assert (last_job(backend).progress.status, finished) == ("Stopped", [])
    stopper.remove(), counter.remove()
    np.testing.assert_array_equal(generated(backend), before)
    assert "Read so far" in backend.memory_plan() and pipe.hf_device_map


def test_a_full_queue_says_so(backend_for, sensenova, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_JOBS", 2)
    backend, release = backend_for(sensenova), threading.Event()
    backend.caller.generate = lambda _: release.wait()
    try:
        for visitor in "abc":
            backend.generate(visitor, Form("a fox"), 0)
    finally:
        release.set()
    assert [len(panel(backend, visitor=visitor).jobs) for visitor in "abc"] == [1, 1, 0]
    assert "full" in panel(backend, visitor="c").notices[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"text": " "}, "empty"),
        ({"text": "a" * 100_001}, "at most 100,000"),
        ({"size": "big"}, "Size: 'big' is not WIDTHxHEIGHT"),
        ({"size": "9000x9000"}, "limit"),
        ({"steps": "1001"}, "at most 1000"),
        ({"guidance": "nan"}, "Guidance"),
        ({"adapters": ["../other.safetensors"]}, "not on offer"),
    ],
)
def test_a_mistake_is_shown(backend_for, sensenova, fields, message):
    backend = backend_for(sensenova)
    backend.generate("someone", Form(**{"text": "a fox"} | fields), 0)
    (shown,) = panel(backend).notices or [last_job(backend).progress.status]
    assert shown.startswith("Error: ") and message in shown


def test_an_upload_is_read_as_any_input_image_is(backend_for, sensenova, tmp_path):
    backend, turned = backend_for(sensenova), Image.Exif()
    turned[0x0112] = 6
    upload(backend, tmp_path / "thumbnail.webp", image=tiny.photo(48, 32), exif=turned)
    (image,) = panel(backend).inputs.images
    with Image.open(image.thumbnail) as thumbnail, Image.open(image.file) as untouched:
        assert (thumbnail.size, untouched.size) == ((32, 48), (48, 32))


def test_the_mask_is_white_under_the_brush_and_goes_with_its_image(backend_for, sensenova, tmp_path):
    backend = backend_for(sensenova)
    for name in ("a.png", "b.png"):
        upload(backend, tmp_path / name, image=tiny.photo(40, 20))
    backend.toggle_brush("someone")
    backend.paint("someone", 4, [[5, 5], [1e9, 5]])
    backend.paint("someone", 6, [[20, 15]])
    inputs = panel(backend).inputs
    mask = inputs.mask()
    assert [mask.getpixel(point) for point in [(4, 5), (39, 5), (20, 15), (0, 5), (30, 15)]] == [255, 255, 255, 0, 0]
    assert inputs.without_image(inputs.images[1].id).strokes == inputs.strokes
    assert inputs.without_image(inputs.images[0].id).mask() is None


def test_an_image_stays_on_disk_as_long_as_something_refers_to_it(backend_for, sensenova, tmp_path, monkeypatch):
    monkeypatch.setattr(forms, "MAX_INPUTS", 1)
    backend = backend_for(sensenova)
    upload(backend, tmp_path / "a.png")
    upload(backend, tmp_path / "b.png")
    assert "no room for b.png" in panel(backend).notices[0]
    generated(backend)
    backend.remove_input("someone", Tab.IMAGE, panel(backend).inputs.images[0].id)
    assert stored(backend) == 2  # "Generate again" needs the input
    backend.remove("another", last_job(backend).id)
    assert stored(backend) == 2
    backend.remove("someone", last_job(backend).id)
    assert stored(backend) == 0


def test_history_visitors_and_bytes_are_bounded(backend_for, sensenova, tmp_path, monkeypatch):
    monkeypatch.setattr(visitors, "MAX_HISTORY", 3)
    monkeypatch.setattr(visitors, "MAX_VISITORS", 2)
    backend = backend_for(sensenova)
    generated(backend, visitor="absent")
    for seed in range(5):
        generated(backend, seed=str(seed), steps="1")
    assert [job.settings.seed for job in panel(backend).history] == [2, 3, 4]
    generated(backend, visitor="new")
    assert (panel(backend, visitor="absent").jobs, stored(backend)) == ((), 4)

    # The visitor who has the most gives way.
    on_disk = sum(file.stat().st_size for file in backend.store.folder.glob("*/*"))
    monkeypatch.setattr(visitors, "MAX_KEPT_BYTES", on_disk)
    backend.toggle_brush("new")
    assert ([job.settings.seed for job in panel(backend).history], stored(backend)) == ([3, 4], 3)
    assert "storage is full" in panel(backend).notices[0]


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
