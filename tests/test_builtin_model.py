import argparse
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from builtin_model import examples, language, score, train
from builtin_model.checker import read_scene
from builtin_model.scenes import HELD_OUT, picture, random_scene
from diffusers_unified import UnifiedPipeline
from diffusers_unified.engine.text_codec import TextCodec
from diffusers_unified.pipelines.loading import BUILTIN_MODEL
from tests import tiny


@pytest.fixture(scope="module")
def toy():
    pipe = UnifiedPipeline.from_pretrained()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def test_it_is_under_8_mb():
    assert 1e6 < sum(file.stat().st_size for file in BUILTIN_MODEL.rglob("*")) < 8e6


@pytest.mark.parametrize("task", score.TASKS)
def test_it_scores_at_least_90_percent_on_held_out_prompts(toy, task):
    assert score.score(toy, task, trials=20 if "inpainting" in task else 50) >= 0.9


def test_it_thinks_and_interleaves(toy):
    prompt = "a large red circle in the middle on a black background"
    output = toy(prompt, think=True, generator=tiny.seeded())
    assert output.texts == [f"{prompt}\n</think>"]
    assert language.caption(read_scene(output.images[0])) == prompt
    output = toy.generate_interleaved(f"draw {prompt} and describe it", generator=tiny.seeded())
    assert output.texts == [f"<image>{prompt}"]
    assert language.caption(read_scene(output.images[0])) == prompt


def test_a_model_with_blank_heads_scores_nothing():
    broken = UnifiedPipeline.from_pretrained()
    broken.set_progress_bar_config(disable=True)
    for head in (broken.transformer.fm_modules.fm_head[2], broken.transformer.language_model.lm_head):
        head.weight.data.zero_()
    assert [score.score(broken, task, trials=2) for task in score.TASKS] == [0] * len(score.TASKS)


def test_unknown_words_are_named(toy):
    with pytest.warns(UserWarning, match=r"'lighthouse', '猫': outside the vocabulary of this toy.* -m .*circle"):
        toy("a red lighthouse 猫", num_inference_steps=1)


def test_training_never_meets_a_held_out_shape():
    rng = random.Random(1)
    for script in (examples.random_script(rng) for _ in range(3000)):
        texts = [script.answer, *(message["content"] for message in script.messages)]
        texts += [language.caption(scene) for scene in (script.seen, script.drawn) if scene]
        assert not any(
            f"{colour} {form} {language.WHERE[place]}" in text for colour, form, place in HELD_OUT for text in texts
        )


@pytest.mark.parametrize("seed", range(20))
def test_the_checker_reads_right_pictures_and_rejects_wrong_ones(seed):
    scene = random_scene(random.Random(seed))
    image = picture(scene)
    assert read_scene(image) == scene
    assert read_scene(picture(language.edit(random.Random(seed), scene)[1])) not in (scene, None)
    stained = image.copy()
    stained.paste("magenta", (0, 0, 20, 20))
    noise = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    for wrong in (stained, noise, image.filter(ImageFilter.GaussianBlur(6)), picture(replace(scene, shapes=()))):
        assert read_scene(wrong) is None


def test_the_training_script_changes_every_weight_and_exports_a_pipeline(toy, tmp_path):
    torch.manual_seed(0)
    codec = TextCodec(toy.tokenizer)
    model = train.build_model(len(toy.tokenizer))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    train.train(model, codec, argparse.Namespace(seed=0, steps=2, batch_size=12, log_every=1), lambda: None)
    assert [name for name, weight in model.state_dict().items() if torch.equal(weight, before[name])] == []
    train.export(model, codec, ["a red circle"], tmp_path / "toy")
    exported = UnifiedPipeline.from_pretrained(tmp_path / "toy")
    assert (exported.transformer.dtype, exported.config.vocabulary) == (torch.float32, "a circle red")
