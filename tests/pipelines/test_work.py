"""No work is done twice."""

import random
from functools import partial

import pytest
import torch

from diffusers_unified.engine.prefix import ImageTokens, count_tokens
from diffusers_unified.engine.runner import ModelRunner
from diffusers_unified.layers import attention
from diffusers_unified.layers.experts import Experts
from diffusers_unified.pipelines.hunyuan_image_3.diffusion_head import HunyuanImage3Head
from diffusers_unified.pipelines.registry import family_of
from tests import cases, tiny
from tests.marks import small_images, thumbnail_vae
from tests.peak_memory import peak_bytes
from tests.tiny import ask, call, draw, photo, recorded

pytestmark = [small_images, thumbnail_vae]


@pytest.fixture
def prefills(monkeypatch):
    """The sequences that each prefill was asked for."""
    asked, prefill = [], ModelRunner.prefill_checked

    def spy(runner, sequences, reuse=()):
        asked.append([tuple(sequence) for sequence in sequences])
        return prefill(runner, sequences, reuse)

    monkeypatch.setattr(ModelRunner, "prefill_checked", spy)
    return asked


def distinct_tokens(prefills):
    """The size of the tree that the sequences form."""
    nodes = {sequence[: end + 1] for batch in prefills for sequence in batch for end in range(len(sequence))}
    return count_tokens([node[-1] for node in nodes])


def test_a_guided_batch_takes_one_pass_a_step(pipe, prefills):
    with recorded(pipe.transformer) as passes:
        draw(pipe, ["a red fox", "a red tree in the rain"], num_images_per_prompt=2, num_inference_steps=3)
    step_tokens = 8 * (32 * 64 // family_of(pipe).cell_size ** 2 + hasattr(pipe, "vae"))
    assert [len(hidden) for hidden in passes] == [distinct_tokens(prefills), *[step_tokens] * 3]


def test_think_and_guided_edit_compute_each_shared_token_and_picture_once(hunyuan, prefills, monkeypatch):
    script = iter([*hunyuan.tokenizer.encode(" a fox</think> a tree</recaption>")])
    monkeypatch.setattr("diffusers_unified.engine.sampling.Sampler.choose", lambda *_: next(script))
    with (
        recorded(hunyuan.transformer) as passes,
        recorded(hunyuan.vae.encoder) as compressed,
        recorded(hunyuan.image_encoder) as seen,
    ):
        output = call(hunyuan, image=[photo(), photo(60, 30)], think=True, height=None, width=None)
    assert output.texts == [" a fox</think><recaption> a tree</recaption>"]
    assert [len(batch) for batch in prefills] == [1, 1, 2]  # thought, size, branches
    assert sum(map(len, passes[:-2])) == distinct_tokens(prefills)
    assert [len(batch) for batch in compressed] == [len(batch) for batch in seen] == [1, 1]


def test_thinking_continues_into_the_picture(sensenova, prefills):
    with recorded(sensenova.transformer) as passes, recorded(sensenova.transformer.vision_model.embeddings) as seen:
        call(sensenova, image=photo(), think=True, max_new_tokens=5, image_guidance_scale=2, num_images_per_prompt=2)
    assert [len(batch) for batch in prefills] == [1, 6]
    assert sum(map(len, passes[:-2])) == distinct_tokens(prefills)
    assert len(seen) == 1


def test_interleaving_computes_no_token_twice(prefills):
    pipe = tiny.load("sensenova-u1-conv")
    pipe.register_to_config(min_edit_pixels=512**2, max_input_pixels=2048**2)
    with recorded(pipe.transformer) as passes:
        tokens = cases.check("sensenova-u1-conv-interleaved", pipe).token_ids[0]
    denoising, closing_text = 2 * 3 * 3 * 4, tokens[::-1].index(427) - 1
    assert sum(map(len, passes)) == distinct_tokens(prefills) + denoising + closing_text


def test_a_decoded_token_calls_only_its_routed_experts_and_gets_one_row_of_logits(pipe):
    calls, layers = [], [module for module in pipe.transformer.modules() if isinstance(module, Experts)]
    pipe.transformer.register_forward_pre_hook(lambda *_: calls.append(0))
    for expert in (expert for layer in layers for expert in layer):
        expert.register_forward_hook(lambda *_: calls.append(calls.pop() + 1))
    head = next(module for name, module in pipe.transformer.named_modules() if name.endswith("lm_head"))
    with recorded(head) as rows:
        tokens = ask(pipe, "a cold bird at night", max_new_tokens=4).token_ids[0]
    config = pipe.transformer.config
    top_k = config.moe_topk if hasattr(pipe, "vae") else config.num_experts_per_tok
    assert len(tokens) == 4
    assert calls[1:] == [top_k * config.num_hidden_layers] * 3
    assert [len(row) for row in rows] == [1] * 4


def test_steps_neither_move_the_prefix_nor_mask_it(pipe, monkeypatch):
    calls, attend = [], attention.scaled_dot_product_attention

    def spy(queries, keys, values, attn_mask=None, **options):
        calls.append((keys, attn_mask))  # holding the keys keeps an address from being reused
        return attend(queries, keys, values, attn_mask=attn_mask, **options)

    steps = []
    monkeypatch.setattr(attention, "scaled_dot_product_attention", spy)
    draw(pipe, num_inference_steps=3, callback_on_step_end=lambda *_: steps.append(len(calls)))
    second, third = calls[steps[0] : steps[1]], calls[steps[1] :]
    assert [keys.data_ptr() for keys, _ in second] == [keys.data_ptr() for keys, _ in third] != []
    assert all(mask is None for _, mask in second + third)


@pytest.mark.parametrize(
    ("options", "branches"),
    [
        ({"guidance_scale": 1}, [1, 1]),
        ({"guidance_scale": 0}, [1, 1]),
        ({"guidance_interval": (0.1, 1)}, [1, 2]),
        ({"image": photo(), "guidance_scale": 1}, [1, 1]),
        ({"image": photo(), "guidance_scale": 3}, [2, 2]),
        ({"image": photo(), "guidance_scale": 3, "image_guidance_scale": 3}, [2, 2]),
        ({"image": photo(), "guidance_scale": 3, "image_guidance_scale": 2}, [3, 3]),
    ],
)
def test_only_branches_with_a_coefficient_run(sensenova, options, branches):
    with recorded(sensenova.transformer) as passes:
        draw(sensenova, **options)
    assert [len(hidden) // 32 for hidden in passes[1:]] == branches


def test_activation_memory_grows_with_the_tokens_not_their_square(pipe):
    side = 16 * family_of(pipe).cell_size

    def peak(side):
        return peak_bytes(lambda: draw(pipe, height=side, width=side, num_inference_steps=1))

    assert peak(2 * side) <= 5 * peak(side)


def test_the_transformers_own_memory_is_linear_too(hunyuan, monkeypatch):
    """The VAE's activations would hide it."""
    monkeypatch.setattr(HunyuanImage3Head, "to_pixels", lambda _, x: x[:, :3])
    small, large = (
        peak_bytes(lambda s=s: draw(hunyuan, height=s, width=s, num_inference_steps=1)) for s in (512, 1024)
    )
    assert large <= 5 * small


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_sharing_and_reuse_never_change_a_prefix(pipe, seed):
    rng, model = random.Random(seed), pipe.transformer
    runner = ModelRunner(model, torch.device("cpu"))
    run = partial(tiny.run_steps, model)
    pool = [
        5,
        6,
        7,
        ImageTokens(torch.randn(6, model.config.hidden_size, generator=tiny.seeded()), model.grid_offsets(2, 3)),
    ]
    prefixes, sequences = [], [[5]]
    for _ in range(4):
        stems = [rng.choice(sequences) for _ in range(rng.randint(1, 4))]
        sequences = [stem[: rng.choice([1, 3, 99, 99])] + rng.choices(pool, k=rng.randint(0, 3)) for stem in stems]
        prefixes = run(runner.prefill(sequences, reuse=prefixes))
        alone = [run(runner.prefill([sequence]))[0] for sequence in sequences]
        assert [prefix.items for prefix in prefixes] == sequences
        tiny.assert_same(run(runner.next_logits(prefixes)), run(runner.next_logits(alone)))
