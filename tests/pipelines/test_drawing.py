import diffusers
import numpy as np
import pytest
import torch

from tests import tiny
from tests.marks import small_images, thumbnail_vae
from tests.tiny import assert_different, assert_same, call, draw, photo, recorded, seeded

pytestmark = [small_images, thumbnail_vae]

PROMPTS = ["a fox", "a cold bird in a tree on a lake, 雪 🦊 {} \n"]


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def shared(request):
    """For tests that change nothing."""
    return tiny.load(request.param)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"image": photo(), "guidance_norm": "global"},
        {"guidance_norm": "cfg_zero_star"},
        {"think": True, "max_new_tokens": 4},
        {"think": True, "max_new_tokens": 4, "temperature": 1.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_item_of_a_batch_equals_its_single_call(pipe, options):
    batch = call(pipe, PROMPTS, num_images_per_prompt=2, generator=[seeded(i) for i in range(4)], **options)
    singles = [call(pipe, PROMPTS[i // 2], generator=seeded(i), **options) for i in range(4)]
    assert_same(batch.images, torch.cat([single.images for single in singles]))
    assert batch.texts == [single.texts[0] for single in singles[:: 1 if "temperature" in options else 2]]


def test_one_generator_serves_the_items_in_turn(pipe):
    generator = seeded()
    assert_same(draw(pipe, PROMPTS), torch.cat([draw(pipe, prompt, generator=generator) for prompt in PROMPTS]))


def test_a_batch_whose_chosen_sizes_differ(hunyuan):
    prompts = ["a red tree in the rain.", "a dog", "the moon"]
    options = {"height": None, "width": None, "num_inference_steps": 1, "guidance_scale": 1}
    batch = draw(hunyuan, prompts, generator=[seeded(i) for i in range(3)], **options)
    assert len({picture.shape for picture in batch}) > 1
    for index, prompt in enumerate(prompts):
        assert_same(batch[index], draw(hunyuan, prompt, generator=seeded(index), **options)[0])


def test_output_types_agree(pipe):
    tensor, array, (image,) = (draw(pipe, output_type=kind) for kind in ("pt", "np", "pil"))
    assert image.size == (64, 32)
    assert 0 <= tensor.min() < tensor.max() <= 1
    np.testing.assert_array_equal(array, tensor.permute(0, 2, 3, 1))
    np.testing.assert_array_equal(image, (array[0] * 255).round())


def test_there_is_no_default_seed(pipe):
    assert_different(draw(pipe, generator=None), draw(pipe, generator=None))


@pytest.mark.parametrize("option", [{"guidance_scale": 0}, {"num_inference_steps": 1}, {"system_prompt": ""}])
def test_small_values_are_not_taken_for_defaults(pipe, option):
    pipe.register_to_config(system_prompt="Draw.")
    assert_different(draw(pipe, **option), draw(pipe, **dict.fromkeys(option)))


def test_an_empty_prompt_and_an_empty_image_list(pipe):
    assert torch.equal(draw(pipe, "", image=[]), draw(pipe, ""))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"height": 0}, "height"),
        ({"width": -32}, "width"),
        ({"width": 32.5}, "width"),
        ({"height": 2**15, "width": 2**15}, "limit"),
        ({"num_inference_steps": 0}, "num_inference_steps"),
        ({"num_images_per_prompt": 0}, "num_images_per_prompt"),
        ({"guidance_scale": float("nan")}, "guidance_scale"),
        ({"guidance_norm": "best"}, "guidance_norm.*'global'"),
        ({"guidance_interval": (0.8, 0.2)}, "guidance_interval"),
        ({"guidance_interval": 0.5}, "guidance_interval"),
        ({"timestep_shift": 0}, "timestep_shift"),
        ({"output_type": "jpeg"}, "output_type"),
        ({"think": "yes"}, "think"),
        ({"latents": torch.zeros(1, 5, 32, 64)}, "latents.*needs"),
        ({"generator": [seeded(), seeded()]}, "2 generators"),
        ({"generator": 7}, "manual_seed"),
        ({"prompt": []}, "empty list"),
        ({"prompt": None}, "string"),
        ({"prompt": "a \udcff"}, "UTF-8"),
        ({"prompt": "<image> and <image>", "image": photo()}, "2 <image> placeholder.*1 image"),
        ({"prompt": "q " * 300_000}, "at most"),
        ({"image": [photo()] * 65}, "at most (3|64)"),
        ({"steps": 3}, "'steps'"),
        ({"prompt": ["a", "b"], "think": True, "streamer": type("Streamer", (), {"end": print})()}, "streamer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named_before_the_model_runs(shared, options, message):
    with recorded(shared.transformer) as passes, pytest.raises((ValueError, TypeError), match=message):
        call(shared, **options)
    assert not passes


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (tiny.SENSENOVA, {"think": "recaption"}, "think"),
        (tiny.SENSENOVA, {"image": photo(), "guidance_norm": "cfg_zero_star"}, "text to image only"),
        (tiny.HUNYUAN, {"negative_prompt": "fog"}, "no negative prompt"),
        (tiny.HUNYUAN, {"image": photo(), "image_guidance_scale": 2}, "no image guidance"),
        ("hunyuan-image-3-distil", {"guidance_norm": "global"}, "distilled"),
    ],
)
def test_options_that_a_checkpoint_cannot_honour_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        call(tiny.load(name), **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (tiny.SENSENOVA, {"image_guidance_scale": 2}, "without an image"),
        (tiny.SENSENOVA, {"negative_prompt": "fog", "guidance_scale": 1}, "No step is guided"),
        (tiny.SENSENOVA, {"guidance_norm": "global", "guidance_scale": 1}, "no effect"),
        (tiny.SENSENOVA, {"image": photo(), "guidance_interval": (0, 0.5)}, "guides every step"),
        (tiny.SENSENOVA, {}, "far from the area.*2048 x 2048"),
        (tiny.HUNYUAN, {}, "far from the area.*256 x 256"),
        (tiny.HUNYUAN, {"max_new_tokens": 3}, "unless think"),
        ("hunyuan-image-3-base", {"image": photo()}, "use an Instruct"),
    ],
)
def test_options_with_a_surprising_effect_get_a_warning(name, options, message):
    with pytest.warns(UserWarning, match=message):
        call(tiny.load(name), **options)


@pytest.mark.parametrize(("height", "width", "shape"), [(33, 61, (32, 64)), (48, None, (48, 48)), (None, 32, (32, 32))])
def test_a_size_is_rounded_and_stated_once(pipe, height, width, shape):
    with pytest.warns(UserWarning) as caught:
        assert draw(pipe, height=height, width=width).shape[2:] == shape
    assert sum(f"width {shape[1]} and height {shape[0]}" in str(warning.message) for warning in caught) == 1


def test_an_edit_keeps_the_first_pictures_upright_shape(sensenova):
    sensenova.register_to_config(image_size=32)
    wide = photo(80, 20)
    assert draw(sensenova, image=[wide, photo()], height=None, width=None).shape[2:] == (16, 64)
    wide.getexif()[0x0112] = 6
    assert draw(sensenova, image=wide, height=None, width=None).shape[2:] == (64, 16)


@pytest.mark.parametrize("size", [(1, 1), (4000, 20), (20, 4000), (7100, 7100)])
def test_extreme_pictures_fit_the_budget(pipe, size):
    with recorded(pipe.transformer) as passes:
        draw(pipe, image=photo(1, 1).resize(size), num_inference_steps=1)
    assert 50 < len(passes[0]) < 450


def test_the_negative_prompt_takes_the_place_of_the_empty_one(sensenova):
    assert_different(draw(sensenova, negative_prompt="fog"), draw(sensenova))
    assert_different(draw(sensenova, image=photo(), negative_prompt="fog"), draw(sensenova, image=photo()))


def test_a_distilled_checkpoint_runs_one_branch_that_hears_the_scale():
    pipe = tiny.load("hunyuan-image-3-distil")
    with recorded(pipe.transformer) as passes:
        assert_different(draw(pipe, guidance_scale=2), draw(pipe, guidance_scale=5))
    assert len(passes[-1]) == 3 + 8


def test_the_callback_sees_and_replaces_the_latents(pipe):
    seen = []

    def blank(pipeline, step, timestep, tensors):
        seen.append((pipeline is pipe, step, round(float(timestep))))
        return {"latents": torch.zeros_like(tensors["latents"])}

    first, second = (draw(pipe, generator=seeded(seed), callback_on_step_end=blank) for seed in (0, 1))
    assert seen == [(True, 0, 1000), (True, 1, 750)] * 2
    assert torch.equal(first, second)


def test_the_progress_bar_counts_the_steps(pipe, capsys):
    pipe.set_progress_bar_config(disable=False)
    draw(pipe, num_inference_steps=3)
    assert "3/3" in capsys.readouterr().err


FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}


@pytest.mark.parametrize(
    ("scheduler", "options"),
    [("FlowMatchHeunDiscreteScheduler", {}), ("UniPCMultistepScheduler", FLOW), ("DPMSolverMultistepScheduler", FLOW)],
)
def test_another_flow_scheduler_solves_the_same_equation(sensenova, scheduler, options):
    options_of_call = {"guidance_scale": 1, "num_inference_steps": 40}
    euler, coarse = draw(sensenova, **options_of_call), draw(sensenova, guidance_scale=1)
    sensenova.scheduler = getattr(diffusers, scheduler).from_config(sensenova.scheduler.config, **options)
    other = draw(sensenova, **options_of_call)
    assert 0 < (other - euler).abs().mean() < (coarse - euler).abs().mean() / 3
    assert_different(draw(sensenova, timestep_shift=1), draw(sensenova))


def test_a_stochastic_scheduler_follows_each_items_generator(pipe):
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, stochastic_sampling=True)
    assert_same(draw(pipe, PROMPTS, generator=[seeded(0), seeded(1)])[1:], draw(pipe, PROMPTS[1], generator=seeded(1)))


def test_a_scheduler_for_noise_prediction_is_refused(pipe):
    pipe.scheduler = diffusers.DDIMScheduler()
    with pytest.raises(ValueError, match="DDIMScheduler is not set up for flow matching"):
        draw(pipe)


def test_each_edit_of_a_batch_keeps_its_own_pictures_shape(sensenova):
    sensenova.register_to_config(image_size=32)
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": image}]}] for image in (photo(80, 20), photo(20, 80))
    ]
    assert [picture.shape[1:] for picture in draw(sensenova, chats, height=None, width=None)] == [(16, 64), (64, 16)]


def test_a_swapped_scheduler_keeps_the_checkpoints_shift(pipe):
    options, timesteps = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}, []
    pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config, **options)
    draw(
        pipe,
        callback_on_step_end=lambda *step: timesteps.append(int(step[2])),
        callback_on_step_end_tensor_inputs=["latents"],
    )
    assert timesteps[1] == pytest.approx(750, abs=1)


def test_a_thought_that_reaches_the_models_length_still_gets_its_picture(pipe):
    with recorded(pipe.transformer) as passes:
        call(pipe, think=True, max_new_tokens=1)
    pipe.transformer.config.max_position_embeddings = len(passes[0]) + 1
    with pytest.warns(UserWarning, match="cut off"):
        output = call(pipe, think=True)
    assert (len(output.token_ids[0]), len(output.images)) == (2, 1)


def test_t_eps_is_the_least_divisor_of_the_velocity(sensenova, hunyuan):
    noise = torch.randn(1, 3, 32, 64, generator=tiny.seeded())

    def after_one_step(t_eps):
        options = {"num_inference_steps": None, "sigmas": [0.25], "timestep_shift": 1, "output_type": "latent"}
        return tiny.draw(sensenova, latents=noise, t_eps=t_eps, **options)

    whole, half, quarter = after_one_step(None), after_one_step(0.5), after_one_step(1.0)
    tiny.assert_same(after_one_step(0.25), whole)
    tiny.assert_different(whole, half)
    tiny.assert_same(whole - half, 2 * (half - quarter))
    with pytest.raises(ValueError, match="no use for `t_eps`"):
        tiny.draw(hunyuan, t_eps=0.05)
