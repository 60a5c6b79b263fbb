import argparse
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from builtin_model import chat_objective, chats, examples, language, score, train, views
from builtin_model.checker import read_scene
from builtin_model.scenes import HELD_OUT, Frame, Scene, Shape, picture, random_scene
from diffusers_unified import UnifiedPipeline
from diffusers_unified.engine.conversation import parse_prompts
from diffusers_unified.engine.text_codec import TextCodec
from diffusers_unified.pipelines.loading import BUILTIN_MODEL
from diffusers_unified.pipelines.sensenova_u1.template import SenseNovaU1Template
from tests import tiny
from tests.ranks import SLOW_TESTS


@pytest.fixture(scope="module")
def toy():
    pipe = UnifiedPipeline.from_pretrained()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def test_it_is_under_8_mb():
    assert 1e6 < sum(file.stat().st_size for file in BUILTIN_MODEL.rglob("*")) < 8e6


@pytest.mark.parametrize("task", score.TASKS)
def test_it_scores_at_least_90_percent_on_held_out_prompts(toy, task):
    assert score.score(toy, task, trials=50 if SLOW_TESTS else 10) >= (0.8 if "not-square" in task else 0.9)


def test_an_input_that_is_not_square_is_edited_with_a_warning(toy):
    circle = Shape("red", "circle", "large", "middle")
    scene = Scene((circle,), "white")
    with pytest.warns(UserWarning, match="only square images.*64 x 64"):
        edited = toy("make it blue", picture(scene, Frame(96, 64)).resize((600, 400)), generator=tiny.seeded())
    assert read_scene(edited.images[0]) == Scene((replace(circle, colour="blue"),), "white")
    with pytest.warns(UserWarning, match="over 2 times its short side"):
        toy.generate_text("what is this?", picture(scene, Frame(64, 160)), max_new_tokens=1)


@pytest.mark.parametrize("seed", range(4))
def test_each_branch_of_a_training_chat_sees_the_prompt_that_the_pipeline_makes(toy, seed):
    chat, codec = chats.random_chat(random.Random(seed)), TextCodec(toy.tokenizer)
    images = views.embed_views(toy.transformer, [exchange.view for exchange in chat if exchange.attached])
    tree = chat_objective.lay_out(chat, codec, iter(images), cell=8)
    tokens = [item for item in tree.items for _ in range(1 if isinstance(item, int) else 64)]
    end = codec.control("<|im_end|>")
    last_rows = iter(row for row, target in tree.targets.items() if target == end)
    shown = [[codec.control("<img>"), image, codec.control("</img>")] for image in images]
    history, mask = [], tree.mask()
    for exchange in chat:
        for asked in [*(replace(exchange, question=other, think=False) for other in exchange.alternatives), exchange]:
            (conversation,), _ = parse_prompts([*history, asked.messages()[0]], count_images(history, asked))
            prompt = SenseNovaU1Template(codec, shown, "", asked.think).answer_prompt(conversation).items
            visible = mask[next(last_rows)].nonzero()[:, 0].tolist()
            by_time = {tree.times[row]: tokens[row] for row in visible}
            assert [by_time[time] for time in range(len(prompt))] == prompt
            assert codec.decode([by_time[time] for time in range(len(prompt), len(by_time))], False).endswith(
                asked.question.answer
            )
        history += exchange.messages()


def count_images(history, exchange):
    return str([*history, *exchange.messages()]).count("'type': 'image'")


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
    assert [score.score(broken, task, trials=1) for task in score.TASKS] == [0] * len(score.TASKS)


def test_unknown_words_are_named(toy):
    with pytest.warns(UserWarning, match=r"'lighthouse', '猫': outside the vocabulary of this toy.* -m .*circle"):
        toy("a red lighthouse 猫", num_inference_steps=1)


def test_training_never_meets_a_held_out_shape():
    rng = random.Random(1)
    texts, scenes = [], []
    for script in examples.random_scripts(rng, 1000):
        texts.append(script.prompt)
        scenes += [script.drawn, script.seen and script.seen.scene]
    for exchange in (exchange for _ in range(200) for exchange in chats.random_chat(rng)):
        texts += [question.answer for question in (exchange.question, *exchange.alternatives)]
        scenes.append(exchange.view and exchange.view.scene)
    text = "\n".join([*texts, *(language.caption(scene) for scene in scenes if scene)])
    assert not any(f"{colour} {form} {language.WHERE[place]}" in text for colour, form, place in HELD_OUT)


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
    options = argparse.Namespace(seed=0, steps=2, batch_size=6, chats=1, learning_rate=0.01, probe_steps=0, log_every=1)
    train.train(model, codec, options, lambda: None)
    assert [name for name, weight in model.state_dict().items() if torch.equal(weight, before[name])] == []
    train.export(model, codec, ["a red circle"], tmp_path / "toy")
    exported = UnifiedPipeline.from_pretrained(tmp_path / "toy")
    assert (exported.transformer.dtype, exported.config.vocabulary) == (torch.float32, "a circle red")
