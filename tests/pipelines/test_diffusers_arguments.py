"""The arguments and callbacks of diffusers' pipelines have their meaning here, or an error says what to use."""

import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from diffusers import callbacks

from tests import tiny
from tests.engine.test_jobs import alone, assert_same_output, create, image, run_together, text
from tests.marks import small_images, thumbnail_vae
from tests.tiny import ask, assert_different, assert_same, call, draw, photo, seeded

pytestmark = [small_images, thumbnail_vae]


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def shared(request):
    """For tests that change nothing."""
    return tiny.load(request.param)


def add_adapter(pipe, strength=1.0):
    generator = seeded()
    tensors = {}
    for name, layer in pipe.transformer.named_modules():
        if re.search(r"self_attn\.o_proj\w*$", name):
            tensors[f"{name}.lora_A.weight"] = torch.randn(2, layer.in_features, generator=generator) / 4
            tensors[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, 2, generator=generator) * strength / 4
    pipe.load_lora_weights(tensors)
    return pipe


def setting_guidance(scale, at_step):
    def callback(pipe, step, timestep, tensors):
        if step == at_step:
            pipe._guidance_scale = scale
        return tensors

    return callback


def test_every_argument_of_the_flux_pipelines_has_an_effect_or_names_what_to_use(shared):
    usual = {"image": photo(), "guidance_scale": 3.0, "num_inference_steps": None, "sigmas": [1.0, 0.5]}
    expected = call(shared, **usual)
    changes = {
        "prompt": {"prompt": "a bird"},
        "negative_prompt": {"negative_prompt": "fog"},
        "image": {"image": photo(seed=1)},
        "mask_image": {"mask_image": torch.eye(8)},
        "strength": {"strength": 0.5},
        "height": {"height": 64},
        "width": {"width": 32},
        "num_inference_steps": {"num_inference_steps": 3, "sigmas": None},
        "sigmas": {"sigmas": [1.0, 0.2]},
        "guidance_scale": {"guidance_scale": 2.0},
        "num_images_per_prompt": {"num_images_per_prompt": 2},
        "generator": {"generator": seeded(1)},
        "latents": {"latents": draw(shared, output_type="latent")},
        "output_type": {"output_type": "latent"},
        "return_dict": {"return_dict": False},
        "callback_on_step_end": {"callback_on_step_end": setting_guidance(0, at_step=0)},
        "callback_on_step_end_tensor_inputs": {"callback_on_step_end_tensor_inputs": ["prompt_embeds"]},
    }
    refused = {"callback_on_step_end_tensor_inputs": "takes only 'latents'"}
    if "vae" in shared.components:
        refused["negative_prompt"] = "in the prompt instead"
    ours = inspect.signature(shared.__call__).parameters
    theirs = set()
    for pipeline in diffusers.FluxPipeline, diffusers.FluxImg2ImgPipeline, diffusers.FluxInpaintPipeline:
        theirs.update(list(inspect.signature(pipeline.__call__).parameters)[1:])

    for name in sorted(theirs):
        if name in refused:
            with pytest.raises(ValueError, match=refused[name]):
                call(shared, **usual | changes[name])
        elif name in ours:
            found = call(shared, **usual | changes[name])
            assert type(found) is tuple or not torch.equal(found.images, expected.images), name
        else:
            with pytest.raises(TypeError, match=f"takes no `{name}`") as error:
                call(shared, **usual, **{name: 2})
            assert set(re.findall(r"`(\w+)`", str(error.value))) & ours.keys(), name
    assert torch.equal(call(shared, **usual, **dict.fromkeys(theirs - ours.keys())).images, expected.images)


def test_return_dict_false(shared):
    found = call(shared, return_dict=False)
    assert type(found) is tuple and torch.equal(found[0], draw(shared))
    answer = ask(shared)
    assert ask(shared, return_dict=False) == ([], answer.texts, answer.token_ids)


def test_latents_decode_to_the_image(shared):
    decoded = draw(shared, output_type="latent")
    if "vae" in shared.components:
        config = shared.vae.config
        with torch.no_grad():
            decoded = shared.vae.decode(decoded / config.scaling_factor + config.shift_factor).sample
    assert_same((decoded / 2 + 0.5).clamp(0, 1), draw(shared))


@pytest.mark.parametrize(
    "options",
    [
        {"sigmas": [1, 0.9, 0.25], "num_inference_steps": 3},
        {"sigmas": np.array([1, 0.9, 0.25, 0])},
        {"timesteps": torch.tensor([1000, 900, 250])},
    ],
)
def test_sigmas_and_timesteps_set_the_steps_and_are_then_shifted(shared, options):
    seen = []
    draw(
        shared,
        callback_on_step_end=lambda *step: seen.append(float(step[2])),
        **{"num_inference_steps": None} | options,
    )
    assert seen == pytest.approx([1000, 2700 / 2.8, 500])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigmas": [1, 0.5, 0.2]}, "num_inference_steps.*make 3 steps"),
        ({"sigmas": [0.5, 1]}, "must fall"),
        ({"sigmas": [0]}, "must fall"),
        ({"sigmas": [14.6, 0.5]}, r"sigmas\[0\].*from 0 to 1"),
        ({"sigmas": []}, "must be a list"),
        ({"timesteps": [1, 0.5]}, "as `sigmas`"),
        ({"sigmas": [1, 0.5], "timesteps": [1000, 500]}, "Remove one"),
        ({"attention_kwargs": {"scale": float("nan")}}, "scale"),
        ({"attention_kwargs": {"scael": 1}}, "takes only"),
        ({"negative_prompt": ["a", "b"]}, "2 texts for 1 prompt"),
        ({"callback_on_step_end": setting_guidance("high", at_step=0)}, "guidance_scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_values_are_named(shared, options, message):
    with pytest.raises(ValueError, match=message):
        call(shared, **options)


def test_a_tensor_that_a_callback_cannot_replace_gets_a_warning(shared):
    with pytest.warns(UserWarning, match="'prompt_embeds', which has no effect"):
        images = draw(shared, callback_on_step_end=lambda *_: {"prompt_embeds": None})
    assert torch.equal(images, draw(shared))


def test_a_list_of_images_for_each_prompt(shared):
    prompts = ["make it blue", "put <image> on <image>"]
    images = [[photo()], [photo(seed=1), photo(seed=2)]]
    singles = [draw(shared, prompt, image=entry) for prompt, entry in zip(prompts, images, strict=True)]
    assert_same(draw(shared, prompts, image=images, generator=[seeded(), seeded()]), torch.cat(singles))
    answers = [ask(shared, prompts[0], image=entry, do_sample=False).token_ids[0] for entry in (images[1], None)]
    assert ask(shared, prompts[:1] * 2, image=[images[1], []], do_sample=False).token_ids == answers


def test_a_negative_prompt_for_each_prompt(sensenova):
    singles = [draw(sensenova, negative_prompt=text) for text in ("fog", "")]
    batch = draw(sensenova, ["a red fox"] * 2, negative_prompt=["fog", ""], generator=[seeded(), seeded()])
    assert_same(batch, torch.cat(singles))


def test_a_callback_reads_its_call(shared):
    seen = []

    def watch(pipe, step, timestep, tensors):
        seen.append((step, pipe.num_timesteps, pipe.guidance_scale, pipe.current_timestep is timestep))

    draw(shared, image=photo(), strength=0.5, num_inference_steps=4, guidance_scale=3, callback_on_step_end=watch)
    assert seen == [(0, 2, 3, True), (1, 2, 3, True)]
    assert shared.current_timestep is None
    with pytest.warns(UserWarning, match="register_to_config"):
        shared.guidance_scale = 2


@pytest.mark.parametrize(
    "callback",
    [
        setting_guidance(0.0, at_step=1),
        callbacks.SDCFGCutoffCallback(cutoff_step_ratio=0.25),
        callbacks.MultiPipelineCallbacks([callbacks.SD3CFGCutoffCallback(cutoff_step_ratio=None, cutoff_step_index=1)]),
    ],
    ids=lambda callback: type(callback).__name__,
)
def test_a_callback_cuts_guidance_off(shared, callback):
    expected = draw(shared, num_inference_steps=4, guidance_interval=(0, 0.2))  # the times are 0, 0.1, 0.25 and 0.5
    assert_same(draw(shared, num_inference_steps=4, callback_on_step_end=callback), expected)
    assert_different(draw(shared, num_inference_steps=4), expected)


@pytest.mark.parametrize("options", [{}, {"think": True, "max_new_tokens": 3}, {"image": photo()}], ids="-".join)
def test_a_callback_turns_guidance_on(shared, options):
    expected = draw(shared, guidance_scale=3, guidance_interval=(0.1, 1), **options)
    assert_same(draw(shared, guidance_scale=1, callback_on_step_end=setting_guidance(3, 0), **options), expected)


def test_cutting_guidance_off_in_an_edit_keeps_the_prompt(sensenova):
    expected = draw(sensenova, image=photo(), guidance_interval=(0, 1), callback_on_step_end=setting_guidance(1, 0))
    assert torch.equal(draw(sensenova, image=photo(), callback_on_step_end=setting_guidance(0, 0)), expected)


def test_a_distilled_model_is_told_the_scale_that_a_callback_sets():
    pipe = tiny.load("hunyuan-image-3-distil")
    with tiny.recorded(pipe.transformer.guidance_emb) as scales:
        draw(pipe, guidance_scale=2, callback_on_step_end=setting_guidance(4, 0))
    assert [float(scale) for scale in scales] == [2000, 4000]


def test_an_interleaved_answer_takes_them_too():
    def answer(**options):
        usual = {"sigmas": [1, 0.5], "generator": seeded(), "output_type": "latent", "return_dict": False}
        images, texts, _ = toy.generate_interleaved("draw a green square and describe it", **usual, **options)
        assert "<image>" in texts[0] and images.min() < 0
        return images

    toy = tiny.load(None)
    expected = answer(guidance_scale=3, guidance_interval=(0.1, 1))
    assert_same(answer(callback_on_step_end=setting_guidance(3, 0)), expected)
    assert_different(answer(), expected)
    with pytest.raises(TypeError, match="Call the pipeline itself"):
        answer(strength=0.5)


def test_scale_is_the_adapters_strength_for_one_call(name):
    pipe = add_adapter(tiny.load(name))
    half = add_adapter(tiny.load(name), 0.5)
    full = draw(pipe)
    assert_different(full, draw(half))
    assert_same(draw(pipe, attention_kwargs={"scale": 0.5}), draw(half))
    assert torch.equal(draw(pipe), full)
    plain = ask(tiny.load(name), do_sample=False).token_ids
    assert ask(pipe, attention_kwargs={"scale": 0}, do_sample=False).token_ids == plain
    assert ask(pipe, do_sample=False).token_ids != plain


def test_a_scale_without_an_adapter_gets_a_warning(shared):
    with pytest.warns(UserWarning, match="no adapter is active"):
        draw(shared, attention_kwargs={"scale": 0.5})


def test_jobs_keep_their_own_scale_and_guidance(pipe):
    add_adapter(pipe)
    calls = [
        image(attention_kwargs={"scale": 0.5}),
        image(),
        image(callback_on_step_end=setting_guidance(0, 0)),
        image(guidance_scale=1, callback_on_step_end=setting_guidance(2, 1), attention_kwargs={"scale": 0.5}),
        image(image=photo(), mask_image=torch.eye(4), strength=0.7),
        text(attention_kwargs={"scale": 0}),
    ]
    jobs = [create(pipe, arguments) for arguments in calls]
    run_together(jobs, [0] * len(jobs))
    for job, arguments in zip(jobs, calls, strict=True):
        assert_same_output(job.result(), alone(pipe, arguments))


def test_a_thread_waits_for_a_pass_at_another_scale_but_not_for_a_callback(sensenova):
    pipe = add_adapter(sensenova)
    full = draw(pipe)
    half = draw(pipe, attention_kwargs={"scale": 0.5})
    others = []
    caller = threading.current_thread()

    def start_another_call(*_):
        if threading.current_thread() is caller and not others:
            others.append(pool.submit(draw, pipe))
            with pytest.raises(TimeoutError):
                others[0].result(timeout=0.3)

    def wait_for_it(*_):
        others[0].result(timeout=60)

    pipe.transformer.register_forward_pre_hook(start_another_call)
    with ThreadPoolExecutor(1) as pool:
        assert_same(draw(pipe, attention_kwargs={"scale": 0.5}, callback_on_step_end=wait_for_it), half)
    assert_same(others[0].result(), full)


def test_layerwise_casting_equals_rounding_by_hand(name):
    pipe = add_adapter(tiny.load(name))
    rounded = add_adapter(tiny.load(name))
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32, skip_modules_pattern=["layers.0"])
    cast = [key for key, weight in pipe.transformer.named_parameters() if weight.dtype == torch.float8_e4m3fn]
    assert any(".self_attn." in key for key in cast) and any(".experts." in key for key in cast)
    assert not any(re.search(r"layers\.0|lora_|\.gate\.|norm", key) for key in cast)
    for weight in map(rounded.transformer.get_parameter, cast):
        weight.data = weight.data.to(torch.float8_e4m3fn).float()
    assert_same(draw(pipe, image=photo()), draw(rounded, image=photo()))


def test_a_cast_model_takes_an_adapter_and_refuses_to_be_saved(name, tmp_path):
    pipe = tiny.load(name)
    pipe.transformer.enable_layerwise_casting()
    with pytest.raises(ValueError, match="Save before"):
        pipe.save_pretrained(tmp_path)
    adapted_first = add_adapter(tiny.load(name))
    adapted_first.transformer.enable_layerwise_casting()
    assert_same(draw(add_adapter(pipe)), draw(adapted_first))
    pipe.fuse_lora()
    assert_same(draw(pipe), draw(adapted_first))


@pytest.mark.parametrize(
    ("loading", "message"),
    [
        ({"device_map": "disk"}, "Streamed"),
        ({"quantization_config": "int8"}, "quantised"),
        ({}, "dtype=torch.bfloat16"),
    ],
)
def test_layerwise_casting_refuses_what_it_cannot_cast(loading, message):
    with pytest.raises(ValueError, match=message):
        tiny.load(tiny.SENSENOVA, **loading).transformer.enable_layerwise_casting(compute_dtype=torch.bfloat16)
