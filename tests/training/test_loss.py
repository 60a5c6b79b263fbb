import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image

from diffusers_unified import QuantizationConfig, load_streamed, streaming_stats, training_loss
from diffusers_unified.layers.forward_batch import Stage
from diffusers_unified.memory.streaming import stores_of
from diffusers_unified.memory.units import Kind
from diffusers_unified.pipelines.registry import family_of
from diffusers_unified.training import loss as loss_module
from diffusers_unified.training.footprint import least_step_bytes
from diffusers_unified.training.loss import objective_of
from diffusers_unified.training.settings import TrainingSettings
from diffusers_unified.training.targets import add_trainable_adapter, choose_targets
from tests import tiny
from tests.marks import small_images, thumbnail_vae
from tests.models.test_causal_lm import IDS, save
from tests.peak_memory import peak_bytes
from tests.ranks import slow
from tests.tiny import assert_same, photo, seeded

pytestmark = [small_images, thumbnail_vae]

EVERY_LAYER = r".*layers\.\d+\..*_proj(_mot_gen)?"
EXAMPLES = [
    {"prompt": "a red fox", "target_image": photo(64, 32)},
    {"prompt": "make it blue", "image": photo(seed=1), "target_image": photo(32, 32, seed=2)},
    {"prompt": "name a dog", "target_text": "a red dog"},
]


def adapt(model, targets=EVERY_LAYER, **options):
    torch.manual_seed(0)
    model.add_adapter(LoraConfig(**{"r": 2, "target_modules": targets, "init_lora_weights": False, **options}))
    return [weight for weight in model.parameters() if weight.requires_grad]


def loss_of(pipe, examples=EXAMPLES, first_seed=0):
    generators = [seeded(first_seed + index) for index in range(len(examples))]
    return training_loss(pipe, examples, system_prompt="Draw.", generator=generators)


def gradients(loss, weights):
    loss.backward()
    return torch.cat([(torch.zeros_like(own) if own.grad is None else own.grad).flatten() for own in weights])


def assert_equal_to_rounding(found, expected):
    assert expected.norm() > 0 and (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", tiny.ALL)
def test_the_loss_is_the_error_of_the_samplers_own_prediction(name, monkeypatch):
    """The sampler is stopped at its second step and given the noisy picture that the loss made."""
    pipe, example, seen = tiny.load(name), EXAMPLES[0], []
    objective = objective_of(pipe)
    clean = objective.encode(example["target_image"])
    noise, sigma = torch.randn(clean.shape, generator=seeded()), 0.75  # of two steps with a shift of 3
    scale = 1 if hasattr(pipe, "vae") else pipe.transformer.noise_scale(64 * 32 // family_of(pipe).cell_size ** 2)
    noisy = (1 - sigma) * clean + sigma * scale * noise
    monkeypatch.setattr(loss_module, "_sample_noise", lambda *_: (clean, noise, torch.tensor([sigma])))
    if getattr(pipe.transformer.config, "use_meanflow", False):  # it trains on the flow at an instant
        embed = pipe.transformer.embed_step
        monkeypatch.setattr(pipe.transformer, "embed_step", lambda now, _, guidance: embed(now, now, guidance))

    def replace(_, step, timestep, tensors):
        seen.append(tensors["latents"])
        return {"latents": noisy}

    distilled = getattr(pipe.transformer.config, "cfg_distilled", False)
    tiny.draw(pipe, callback_on_step_end=replace, timestep_shift=3, guidance_scale=None if distilled else 1)
    error = (seen[1] - clean) / (sigma if hasattr(pipe, "vae") else 1)
    torch.testing.assert_close(loss_of(pipe, [example]), error.square().mean(), rtol=1e-4, atol=0)


def fit(pipe, weights, examples, steps, rate):
    optimizer = torch.optim.Adam(weights, rate, betas=(0.9, 0.95), foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        loss_of(pipe, examples, step * len(examples)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@pytest.fixture
def encoded_once(monkeypatch):
    remembered = {}

    def memoize(kind, picture, compute):
        key = kind, picture.tobytes()
        return remembered[key] if key in remembered else remembered.setdefault(key, compute())

    monkeypatch.setattr(loss_module, "objective_of", lambda own: objective_of(own, memoize))


@pytest.mark.parametrize("image", [pytest.param(None, marks=slow), photo(32, 32)], ids=["drawing", "editing"])
def test_overfitting_one_picture_makes_sampling_reproduce_it(pipe, image, encoded_once, monkeypatch):
    """A random model hardly knows where a token is, so the picture is a pattern. Its ends are trained in full."""
    target = Image.fromarray(np.tile(photo(8, 8, seed=1), (4, 4, 1)))
    clean, seen = objective_of(pipe).encode(target), []
    noise, sample_noise = torch.randn(clean.shape, generator=seeded(999)), loss_module._sample_noise
    if hasattr(pipe, "vae"):  # to predict any noise takes thousands of steps, so the sample includes its noise
        monkeypatch.setattr(loss_module, "_sample_noise", lambda *given: (clean, noise, sample_noise(*given)[2]))

    def error():
        options = {"width": 32, "num_inference_steps": 4, "guidance_scale": 1}
        record = lambda _, step, timestep, tensors: seen.append(tensors["latents"])  # noqa: E731
        tiny.draw(pipe, image=image, callback_on_step_end=record, latents=noise, **options)
        return (seen[-1] - clean).norm() / clean.norm()

    before, ends = error(), re.compile("fm_head|final_layer|patch_embed.model|time_embed")
    pipe.transformer.requires_grad_(False)
    weights = [own.requires_grad_() for name, own in pipe.transformer.named_parameters() if ends.search(name)]
    fit(
        pipe,
        weights,
        [{"prompt": "a red fox", "image": image, "target_image": target}],
        60 if hasattr(pipe, "vae") else 120,
        3e-3,
    )
    assert before > 0.9 and error() < 0.2


def test_overfitting_one_answer_makes_decoding_reproduce_it(pipe, encoded_once):
    example = {"prompt": "what is this", "image": photo(32, 32), "target_text": "a red dog"}
    weights = adapt(pipe.transformer, ["o_proj", "lm_head"], r=8, init_lora_weights=True)
    fit(pipe, weights, [example], 25, 3e-2)
    answer = tiny.ask(pipe, "what is this", image=example["image"], system_prompt="Draw.", max_new_tokens=20)
    assert answer.texts == ["<answer>a red dog</answer>" if hasattr(pipe, "vae") else "a red dog"]


@pytest.mark.parametrize("quantized", [False, True], ids=["plain", "int4"])
@pytest.mark.filterwarnings("ignore:The quantised weights do not all fit")
def test_gradients_do_not_depend_on_streaming_checkpointing_or_the_batch(name, quantized, encoded_once):
    options = {"quantization_config": QuantizationConfig(modules="all") if quantized else None}
    pipe = tiny.load(name, **options)
    weights = adapt(pipe.transformer)
    singly = sum(loss_of(pipe, [example], index) for index, example in enumerate(EXAMPLES)) / len(EXAMPLES)
    expected = gradients(singly, weights)
    quarter = sum(weight.nbytes for weight in pipe.transformer.parameters()) // 4
    for placement, checkpointing in (({"max_memory": {"cpu": quarter}}, True), ({"device_map": "disk"}, False)):
        streamed = tiny.load(name, **placement, **options)
        own = adapt(streamed.transformer)
        if checkpointing:
            streamed.transformer.gradient_checkpointing_enable()
        assert_equal_to_rounding(gradients(loss_of(streamed), own), expected)
    assert_same(tiny.draw(streamed), tiny.draw(pipe))


def test_a_batch_uses_each_weight_once(pipe):
    first_layer = next(module for name, module in pipe.transformer.named_modules() if name.endswith("0.self_attn"))
    projections = [module for name, module in first_layer.named_children() if name.startswith("o_proj")]
    with ExitStack() as hooks:
        calls = [hooks.enter_context(tiny.recorded(module)) for module in projections]
        loss_of(pipe, [EXAMPLES[0], EXAMPLES[2]])
    assert [len(own) for own in calls] == [1] * (1 if hasattr(pipe, "vae") else 2)


def test_the_backward_pass_reads_experts_again_and_keeps_none(tmp_path):
    save(tmp_path, "granitemoe")
    model = load_streamed(tmp_path, device_map="disk")
    adapt(model, ["q_proj"])
    experts = sum(unit.nbytes for unit in stores_of(model)[0].plan.streamed if unit.kind is Kind.EXPERT)
    losses = []
    assert peak_bytes(lambda: losses.append(model(IDS, labels=IDS).loss)) < experts / 2
    forwards = streaming_stats(model).bytes_read
    losses[0].backward()
    assert 0.8 * forwards < streaming_stats(model).bytes_read - forwards < 1.3 * forwards


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss", "llama"])
def test_plain_peft_trains_a_streamed_language_model(model_type, tmp_path):
    found = []
    for model in (save(tmp_path, model_type), load_streamed(tmp_path, device_map="disk")):
        torch.manual_seed(0)
        wrapped = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False))
        wrapped.train().gradient_checkpointing_enable()
        weights = [weight for weight in wrapped.parameters() if weight.requires_grad]
        found.append(gradients(wrapped(IDS, labels=IDS).loss, weights))
    assert_equal_to_rounding(*found)


def test_a_half_precision_base_with_checkpointing_gives_float32_adapters_their_gradients(name, encoded_once):
    found = []
    for dtype in (torch.bfloat16, torch.float32):
        pipe = tiny.load(name, dtype=dtype)
        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=r".*o_proj(_mot_gen)?", init_lora_weights=False)
        pipe.transformer = get_peft_model(pipe.transformer, config)
        pipe.transformer.gradient_checkpointing_enable()
        weights = [weight for weight in pipe.transformer.parameters() if weight.requires_grad]
        found.append(gradients(loss_of(pipe), weights))
        assert all(weight.dtype == torch.float32 and weight.grad.any() for weight in weights)
    assert torch.cosine_similarity(*found, dim=0) > 0.9


def test_checkpointing_saves_memory_and_a_long_answer_is_cut_into_slices(sensenova, monkeypatch):
    weights, examples = adapt(sensenova.transformer), [{"prompt": "a", "target_text": "a red dog " * 40}]
    whole = peak_bytes(lambda: loss_of(sensenova, examples).backward())
    expected = torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None])
    sensenova.transformer.zero_grad()
    sensenova.transformer.gradient_checkpointing_enable()
    monkeypatch.setattr(loss_module, "_LOGIT_ROWS", 16)
    assert peak_bytes(lambda: loss_of(sensenova, examples).backward()) < 0.8 * whole
    assert_equal_to_rounding(torch.cat([own.grad.flatten() for own in weights if own.grad is not None]), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_needs_no_less_memory_than_train_would_refuse_it_for(pipe, checkpointing):
    settings = TrainingSettings(resolution=128, gradient_checkpointing=checkpointing)
    least = least_step_bytes(pipe, settings)
    targets = choose_targets(pipe.transformer, settings.modules, {Stage.DENOISING})
    add_trainable_adapter(pipe.transformer, targets, settings, torch.device("cpu"))
    if checkpointing:
        pipe.transformer.gradient_checkpointing_enable()
    example = {"prompt": "a", "target_image": tiny.photo(128, 128)}
    assert 0 < least <= peak_bytes(lambda: training_loss(pipe, example, system_prompt="").backward())


def test_no_tensor_is_made_on_the_default_device(pipe):
    adapt(pipe.transformer)
    expected = loss_of(pipe)
    with torch.device("meta"):
        found = loss_of(pipe)
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ([], "empty"),
        ({"prompt": "a"}, "either"),
        ({"text": "a"}, "'prompt'"),
        ({"prompt": "a", "target_text": 1}, "string"),
    ],
)
def test_a_bad_example_is_named(sensenova, example, message):
    with pytest.raises((TypeError, ValueError), match=message):
        training_loss(sensenova, example)
