"""What differs between SenseNova-U1, U1.5 and U1.6."""

import json
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import TextIteratorStreamer

from diffusers_unified.cli.main import main
from tests import tiny
from tests.marks import small_images
from tests.tiny import photo, seeded

pytestmark = small_images

U1_5 = "sensenova-u1-conv"  # it has the head of U1.5 and U1.6
QUICK = {"height": 32, "width": 64, "num_inference_steps": 2, "output_type": "pt"}


@pytest.fixture
def u1_6():
    return tiny.load(U1_5, system_prompt="Draw.", interleaved_system_prompt="Mix.")


class Started(Exception):
    pass


@pytest.mark.parametrize(
    ("checkpoint", "height", "width", "warns"),
    [
        (U1_5, 512, 512, False),
        (U1_5, 1024, 1024, False),
        (U1_5, 4096, 4096, False),
        (U1_5, 2368, 7104, False),
        (U1_5, 256, 256, True),
        (U1_5, 6144, 6144, True),
        (tiny.SENSENOVA, 1024, 1024, True),
        (tiny.SENSENOVA, 2048, 2048, False),
        (tiny.SENSENOVA, 4096, 4096, True),
    ],
)
def test_each_release_has_its_range_of_sizes(checkpoint, height, width, warns, monkeypatch):
    def stop(*_):
        raise Started

    monkeypatch.setattr("diffusers_unified.engine.admission.ALWAYS_FITS", 2**60)  # whatever this machine has free
    pipe = tiny.load(checkpoint)
    pipe.transformer.get_input_embeddings().register_forward_pre_hook(stop)
    with warnings.catch_warnings(record=True) as caught, pytest.raises(Started):
        warnings.simplefilter("always")
        tiny.draw(pipe, height=height, width=width)
    assert any("far from the area" in str(warning.message) for warning in caught) == warns


def test_the_distilled_preview_checkpoint_has_its_own_defaults(hub, tmp_path):
    folder = tiny.copy(tiny.SENSENOVA, tmp_path / "SenseNova-U1-8B-MoT-8step-preview")
    hub.publish(f"sensenova/{folder.name}", folder)
    for name in (folder, f"sensenova/{folder.name}"):
        config = tiny.load(name, cache_dir=tmp_path / "cache").config
        assert (config.num_inference_steps, config.guidance_scale) == (8, 1)


def test_self_correction_is_the_last_image_of_interleaving_with_the_prompt_for_images(u1_6, dictate):
    def interleave(**options):
        dictate(u1_6, "<img>bad<img>good<|im_end|>")
        return u1_6.generate_interleaved("a sign", think=False, generator=seeded(), **QUICK, **options).images

    attempts, with_the_other_prompt = interleave(system_prompt="Draw."), interleave()
    dictate(u1_6, "<img>bad<img>good<|im_end|>")
    output = u1_6("a sign", self_correct=True, generator=seeded(), **QUICK)
    assert torch.equal(output.images, attempts[1:])
    assert not torch.equal(output.images, with_the_other_prompt[1:])
    assert output.texts == ["<image>bad<image>good"]


def test_self_correction_ends_after_five_attempts(u1_6, dictate):
    dictate(u1_6, "<img>" * 6)
    output = u1_6("a sign", self_correct=True, **QUICK | {"num_inference_steps": 1})
    assert (len(output.images), output.texts) == (1, ["<image>" * 5])


def test_each_image_of_a_self_corrected_batch_equals_its_single_call(u1_6, dictate):
    answers = ["<img>a<img><|im_end|>", "<img><|im_end|>"] * 2
    prompts = ["a sign", [{"role": "system", "content": "Paint."}, {"role": "user", "content": "a fox"}]]
    options = {"self_correct": True, **QUICK, "output_type": "np"}
    dictate(u1_6, "".join(answers))
    batch = u1_6(prompts, num_images_per_prompt=2, generator=[seeded(i) for i in range(4)], **options)
    for index, answer in enumerate(answers):
        dictate(u1_6, answer)
        single = u1_6(prompts[index // 2], generator=seeded(index), **options)
        assert np.array_equal(batch.images[index : index + 1], single.images)
        assert batch.texts[index] == single.texts[0]


def test_self_correction_has_the_size_of_interleaving_or_the_shape_of_its_input(u1_6, dictate):
    u1_6.register_to_config(interleaved_height=32, interleaved_width=128)
    for image, size in ((None, (128, 32)), (photo(16, 64), (32, 128))):
        dictate(u1_6, "<img><|im_end|>")
        assert u1_6("a sign", image, self_correct=True, num_inference_steps=1).images[0].size == size


def test_an_interrupted_batch_of_self_corrections_has_an_image_for_each_prompt(u1_6, dictate):
    def stop(pipeline, *_):
        pipeline._interrupt = True

    dictate(u1_6, "<img>bad<img>" * 2)
    output = u1_6(["a sign", "a fox"], self_correct=True, callback_on_step_end=stop, **QUICK)
    assert (len(output.images), output.texts) == (2, ["<image>bad"] * 2)


def test_self_correction_streams_the_critique(u1_6, dictate):
    dictate(u1_6, "<img>bad<img><|im_end|>")
    streamer = TextIteratorStreamer(u1_6.tokenizer, skip_prompt=True, timeout=1)
    u1_6("a sign", self_correct=True, streamer=streamer, **QUICK)
    assert "".join(streamer) == "<img>bad<img>"


def test_what_self_correction_refuses(u1_6, hunyuan, sensenova, dictate):
    streamer = TextIteratorStreamer(hunyuan.tokenizer, timeout=1)
    with pytest.raises(ValueError, match=r"HunyuanImage-3\.0 cannot correct its own images; SenseNova-U1\.6 can"):
        hunyuan("a sign", self_correct=True, streamer=streamer)
    assert "".join(streamer) == ""
    with pytest.raises(ValueError, match="either think or self_correct"):
        u1_6("a sign", self_correct=True, think=True)
    with pytest.raises(ValueError, match="a row for each attempt"):
        u1_6(["a", "b"], self_correct=True, latents=torch.zeros(2, 3, 32, 32))
    dictate(sensenova, "no<|im_end|>")
    with pytest.warns(UserWarning, match="this checkpoint is older"), pytest.raises(ValueError, match="image: 'no'"):
        sensenova("a sign", self_correct=True, system_prompt="Draw.", **QUICK)


def test_self_correction_on_the_command_line(u1_6, dictate, tmp_path, capsys):
    call = ["generate", "a sign", "--self-correct", "--size=64x32", "--steps=2", "--seed=0", "--dtype=float32"]
    call += ["--system-prompt=Draw.", "-o", str(tmp_path / "out.png")]
    dictate(u1_6, "<img>bad<img><|im_end|>" * 2)
    assert main([*call, "-m", str(tiny.CHECKPOINTS / U1_5)]) == 0
    expected = u1_6("a sign", self_correct=True, generator=seeded(), **QUICK | {"output_type": "pil"}).images[0]
    with Image.open(tmp_path / "out.png") as image:
        assert image.tobytes() == expected.tobytes()
        assert json.loads(image.info["diffusers-unified"])["self_correct"] is True
    assert main([*call, "-m", str(tiny.CHECKPOINTS / tiny.HUNYUAN)]) == 2
    assert "cannot correct its own images" in capsys.readouterr().err
