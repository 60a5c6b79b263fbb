"""What calls share is computed once, and the results are those without the cache."""

import copy
import io
import random
import sys
from contextlib import contextmanager

import pytest
import torch
from transformers import BatchEncoding

from diffusers_unified import disable_sparse_attention, enable_sparse_attention
from diffusers_unified.cli.main import main
from diffusers_unified.engine import events
from diffusers_unified.engine.prefix import common_length
from diffusers_unified.engine.prefix_cache import PrefixCache
from diffusers_unified.layers.forward_batch import Stage
from diffusers_unified.pipelines.state import state_of
from diffusers_unified.tools.conversation import generate_reusing
from tests import rank_tasks, tiny
from tests.engine.test_jobs import alone, assert_same_output, create, image, run_together, text
from tests.long_context import language_models
from tests.lora.test_adapters import keyed, random_pairs
from tests.marks import small_images
from tests.ranks import forks, on_ranks, slow
from tests.tiny import assert_different, assert_same, photo

pytestmark = small_images


@contextmanager
def prefills(pipe):
    """The number of tokens in each pass over text."""
    lengths = []

    def record(_, __, options):
        if options["batch"].stage is Stage.TEXT:
            lengths.append(len(options["batch"].hidden))

    with pipe.transformer.register_forward_pre_hook(record, with_kwargs=True):
        yield lengths


def uncached(pipe):
    return type(pipe).from_pipe(pipe)


def draw(pipe, **options):
    return tiny.draw(pipe, **{"num_inference_steps": 1, "output_type": "latent", **options})


def image_encoders(pipe):
    if hasattr(pipe, "vae"):
        return [pipe.image_encoder, pipe.vae.encoder, pipe.transformer.patch_embed]
    return [pipe.transformer.vision_model.embeddings]


def test_the_twentieth_turn_computes_only_its_new_tokens(pipe):
    pipe.enable_prefix_cache()
    messages, encoded, started = [], [], []
    for encoder in image_encoders(pipe):
        encoder.register_forward_pre_hook(lambda *_: encoded.append(turn))
    for turn in range(1, 21):
        shown = [{"type": "image", "image": photo(seed=turn)}] if turn in (1, 3) else []
        messages.append({"role": "user", "content": [*shown, {"type": "text", "text": "and a red fox"}]})
        call = text(prompt=copy.deepcopy(messages), max_new_tokens=2, sampling={"do_sample": False})
        job = create(pipe, call)
        with prefills(pipe) as lengths:
            history = run_together([job], [0])
        started += [event for _, event in history[0] if isinstance(event, events.TextStarted)]
        messages.append({"role": "assistant", "content": "a cold dog"})

    assert set(encoded) == {1, 3}
    previous, last = started[-2:]
    shared = common_length(previous.prompt_ids, last.prompt_ids)
    assert shared >= len(previous.prompt_ids) - 4  # SenseNova-U1's empty thought is not part of the history
    assert lengths[0] == last.prompt_tokens - last.reused_tokens == len(last.prompt_ids) - shared
    assert last.prompt_tokens > 15 * lengths[0]
    assert_same_output(job.result(), alone(uncached(pipe), call))


def test_an_answer_that_is_repeated_is_not_computed_again(sensenova, dictate):
    sensenova.enable_prefix_cache()
    dictate(sensenova, "a cold dog at night<|im_end|>a")
    messages = [{"role": "user", "content": "name a dog"}]
    answer = tiny.ask(sensenova, messages, think=True, max_new_tokens=30)
    messages += [{"role": "assistant", "content": answer.texts[0]}, {"role": "user", "content": "why"}]
    with prefills(sensenova) as lengths:
        tiny.ask(sensenova, messages, think=True, max_new_tokens=1)
    assert lengths == [
        len(sensenova.tokenizer.encode("<|im_end|>\n<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n"))
    ]


@pytest.mark.parametrize(("name", "max_bytes"), [(tiny.SENSENOVA, 60_000), (tiny.HUNYUAN, "1GB")])
def test_mixed_jobs_equal_their_uncached_runs(pipe, max_bytes):
    pipe.enable_prefix_cache(max_bytes)
    cache, rng, calls = state_of(pipe).prefix_cache, random.Random(0), []
    for _ in range(6):
        shared = {"prompt": "a red " + rng.choice(["fox", "fox at night", "dog"]), "system_prompt": "Be a good cat."}
        shared["image"] = rng.choice([None, None, photo(), photo(seed=1)])
        steps = {"num_inference_steps": 1, "output_type": "latent", "think": rng.random() < 0.3}
        limit = 2 if steps["think"] else None
        calls.append(rng.choice([text(**shared, max_new_tokens=2), image(**shared, **steps, max_new_tokens=limit)]))
    jobs = [create(pipe, call) for call in calls]
    run_together(jobs, [rng.randrange(6) for _ in jobs])
    assert cache.reused_tokens > 0 and 0 < cache.nbytes <= cache.max_bytes
    for job, call in zip(jobs, calls, strict=True):
        assert_same_output(job.result(), alone(uncached(pipe), call))


def test_an_image_is_known_by_its_pixels_and_its_scaling(sensenova):
    sensenova.enable_prefix_cache()
    canvas = photo()
    first = draw(sensenova, image=canvas)
    canvas.paste((255, 0, 0), (0, 0, 30, 30))
    assert_different(draw(sensenova, image=canvas), first)
    sensenova.register_to_config(min_edit_pixels=64**2)
    assert_same(draw(sensenova, image=canvas), draw(uncached(sensenova), image=canvas))


def text_adapter(pipe, seed):
    return keyed(random_pairs(pipe, seed, endings=("k_proj", "v_proj")))


def train(pipe, **options):
    weights = [weight.requires_grad_() for name, weight in pipe.transformer.named_parameters() if ".v_proj." in name]
    for weight in weights:
        weight.grad = torch.randn(weight.shape, generator=tiny.seeded())
    torch.optim.AdamW(weights, lr=0.05, **options).step()


def test_no_change_of_the_model_leaves_a_stale_entry(sensenova):
    pipe = sensenova
    pipe.enable_prefix_cache()
    changes = [
        lambda: pipe.load_lora_weights(text_adapter(pipe, 0), "ink"),
        lambda: pipe.set_adapters("ink", -1.0),
        lambda: pipe.set_adapters("ink", -2.0),
        pipe.disable_lora,
        pipe.enable_lora,
        lambda: pipe.load_lora_weights(second, "ink", hotswap=True),
        lambda: pipe.fuse_lora(lora_scale=3.0),
        pipe.unfuse_lora,
        lambda: pipe.transformer.language_model.model.layers[0].self_attn.v_proj.set_scale("ink", 5.0),
        pipe.unload_lora_weights,
        lambda: train(pipe),
        lambda: train(pipe, fused=True),
        lambda: pipe.transformer.load_state_dict(
            {name: 1.1 * old for name, old in pipe.transformer.state_dict().items()}
        ),
        lambda: enable_sparse_attention(pipe, "a-shape", min_length=1, sink=1, window=2),
        lambda: disable_sparse_attention(pipe),
        lambda: pipe.to(torch.bfloat16).to(torch.float32),
        pipe.transformer.enable_layerwise_casting,
    ]
    second = text_adapter(pipe, 1)
    call = {"prompt": "a red fox and a cold dog " * 30, "image": photo(), "width": 32, "guidance_scale": 1}
    before = draw(pipe, **call)
    for number, change in enumerate(changes):
        change()
        after = draw(uncached(pipe), **call)
        assert (after - before).abs().max() > 1e-4, number
        assert (after - draw(pipe, **call)).abs().max() < 2e-5, number
        before = after
    with prefills(pipe) as lengths:
        draw(pipe, **call)
    assert lengths == [1]


def test_each_choice_of_adapters_keeps_its_entries(sensenova):
    sensenova.load_lora_weights(text_adapter(sensenova, 0), "ink")
    sensenova.enable_prefix_cache()
    calls = [image(), image(adapters={}), image(attention_kwargs={"scale": 0.5})]

    def run(pipe):
        jobs = [create(pipe, call | {"guidance_scale": 1}) for call in calls]
        run_together(jobs, [0, 0, 0])
        return [job.result().images for job in jobs]

    run(sensenova)
    sensenova.set_adapters("ink")
    with prefills(sensenova) as lengths:
        again = run(sensenova)
    assert lengths == [1, 1, 1]
    assert_same(again, run(uncached(sensenova)))


def test_a_copy_of_a_pipeline_starts_empty_and_the_cache_can_be_turned_off(sensenova):
    sensenova.enable_prefix_cache("1MB")
    with prefills(sensenova) as lengths:
        draw(sensenova)
        assert state_of(copy.deepcopy(sensenova)).prefix_cache.nbytes == 0
        sensenova.disable_prefix_cache()
        draw(sensenova)
    assert lengths[0] == lengths[1]
    with pytest.raises(ValueError, match="not an amount of memory"):
        sensenova.enable_prefix_cache("plenty")


@pytest.mark.parametrize("max_bytes", [0, 40, 400, 10**6])
def test_the_tree_returns_what_was_stored_and_keeps_its_bound(max_bytes):
    def tensors(stamp, tokens):
        return [torch.tensor([[float(hash((stamp, *tokens[: end + 1])) % 9973)] for end in range(len(tokens))])]

    rng, cache, stored = random.Random(max_bytes), PrefixCache(max_bytes), []
    for _ in range(300):
        stamp, tokens = rng.choice([b"a", b"b"]), rng.choices(range(3), k=rng.randint(1, 14))
        match = cache.match(stamp, tokens)
        longest = max((common_length(old, tokens) for old_stamp, old in stored if old_stamp == stamp), default=0)
        assert match.length == longest if max_bytes == 10**6 else match.length <= longest
        cache.store(stamp, tokens, tensors(stamp, tokens))
        stored.append((stamp, tokens))
        if match.length:
            assert torch.equal(match.tensors(match.length)[0], tensors(stamp, tokens[: match.length])[0])
        assert cache.match(stamp, tokens).length == min(len(tokens), max_bytes // 4)
        assert cache.nbytes <= max_bytes
    if max_bytes == 10**6:
        beginnings = {(stamp, *tokens[: end + 1]) for stamp, tokens in stored for end in range(len(tokens))}
        assert cache.nbytes == 4 * len(beginnings)


@forks
@pytest.mark.parametrize("mode", ["tensor", "guidance", pytest.param("sequence", marks=slow)])
def test_ranks_agree_on_what_they_reuse(mode):
    expected, _ = rank_tasks.converse(tiny.SENSENOVA)
    for results, reused in on_ranks(2, rank_tasks.converse, tiny.SENSENOVA, {mode: 2}):
        assert_same(results, expected)
        assert reused > 0


@pytest.mark.parametrize(("family", "reuses"), [("granitemoe", True), ("gemma3_text", True), ("lfm2", False)])
def test_a_language_model_computes_only_the_new_tokens(family, reuses):
    model, cache, prompt = language_models.build(family), PrefixCache(), torch.arange(1, 40)[None]
    for turn in range(3):
        inputs = BatchEncoding({"input_ids": prompt, "attention_mask": torch.ones_like(prompt)})
        with tiny.recorded(model.get_input_embeddings()) as embedded:
            tokens = generate_reusing(model, cache, inputs, max_new_tokens=4, do_sample=False)
        assert torch.equal(tokens, model.generate(**inputs, max_new_tokens=4, do_sample=False))
        assert embedded[0].numel() == (4 if reuses and turn else prompt.numel())
        prompt = torch.cat([tokens, torch.tensor([[5, 6, 7]])], dim=1)


def test_chat_reads_each_turn_once(monkeypatch):
    def embedded_tokens(*options):
        counts = []

        def count(module, inputs):
            counts.append(inputs[0].numel() if isinstance(module, torch.nn.Embedding) else 0)

        monkeypatch.setattr(sys, "stdin", io.StringIO("a red fox " * 100 + "\nand then\nwhy\n"))
        with torch.nn.modules.module.register_module_forward_pre_hook(count):
            assert main(["chat", "-m", str(tiny.CHECKPOINTS / tiny.SENSENOVA), "--max-new-tokens", "1", *options]) == 0
        return sum(counts)

    assert 2.5 * embedded_tokens() < embedded_tokens("--prefix-cache", "0")
