import copy
import gc
import random

import pytest
import torch
from transformers import DynamicCache, Gemma3Config, Gemma3ForConditionalGeneration

from diffusers_unified import InfLLMCache, SnapKVCache, StreamingLLMCache, enable_sparse_attention
from diffusers_unified.long_context import bounded, inf_llm, snap_kv
from diffusers_unified.long_context.cache import Context
from diffusers_unified.long_context.rotation import INTERLEAVED, Rotation
from tests.long_context.language_models import build, generate, left_padded, snapshot, tokens
from tests.tiny import assert_different, assert_same

SMALL = {
    StreamingLLMCache: {"sink": 4, "window": 20},
    SnapKVCache: {"capacity": 30, "window": 8},
    InfLLMCache: {"sink": 4, "window": 20, "block_size": 8, "blocks": 2, "step": 1},
}
each_cache = pytest.mark.parametrize("kind", SMALL)


def read(model, ids, cache, sizes):
    return torch.cat([model(chunk, past_key_values=cache).logits for chunk in ids.split(sizes, dim=1)], dim=1)


def random_sizes(rng, total):
    sizes = []
    while sum(sizes) < total:
        sizes.append(min(rng.choice([1, 1, 3, 17, 40]), total - sum(sizes)))
    return sizes


@pytest.mark.parametrize("family", INTERLEAVED)
def test_a_full_budget_gives_the_dense_models_tokens(family):
    model, ids = build(family), left_padded([tokens(300), tokens(40, seed=1)])
    dense = generate(model, ids, 3)
    for kind in SMALL:
        assert_same(generate(model, ids, 3, past_key_values=kind(model)), dense, 1e-3)


def test_snapkv_cuts_the_global_layers_and_leaves_the_sliding_ones_their_window():
    model, (prompt, later) = build("gemma3_text", "eager"), tokens(68).split(64, dim=1)

    def go_on(cache):
        steps = [(later[:, [step]], torch.tensor([[64 + step]])) for step in range(4)]
        return [model(token, position_ids=place, past_key_values=cache).logits for token, place in steps]

    by_hand = DynamicCache(config=model.config)
    stock = model(prompt, past_key_values=by_hand, output_attentions=True)
    votes = stock.attentions[1][0, :, -8:].unflatten(0, (2, -1)).sum((1, 2))
    votes[:, -8:] = torch.inf
    kept, layer = votes.topk(24).indices.sort().values[None, :, :, None], by_hand.layers[1]
    layer.keys, layer.values = layer.keys.take_along_dim(kept, 2), layer.values.take_along_dim(kept, 2)

    cache = SnapKVCache(model, capacity=24, window=8, kernel_size=1, prompt_length=64)
    assert_same(model(prompt, past_key_values=cache).logits, stock.logits)
    assert_same(go_on(cache), go_on(by_hand))


@each_cache
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next"])
def test_mixed_layers_take_beams_chunks_and_a_reset(kind, family):
    model, ids = build(family), tokens(40)
    cache = kind(model)
    assert_same(generate(model, ids, num_beams=2, past_key_values=cache), generate(model, ids, num_beams=2), 1e-3)
    cache.reset()
    assert_same(read(model, ids, cache, [17, 1, 22]), model(ids).logits, 1e-3)
    small = kind(model, **SMALL[kind])
    assert_different(read(model, ids, small, [38, 1, 1]), model(ids).logits)
    size = small.nbytes
    second_row = torch.tensor([False, True])
    with torch.device("meta"):  # the default device need not be the cache's
        small.batch_repeat_interleave(2)
        small.batch_select_indices(second_row)
    assert 0 < small.nbytes <= size


@each_cache
def test_a_model_with_a_vision_tower_makes_its_masks_outside_the_decoder(kind):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=build("gemma3_text").config.to_dict(), vision_config=vision)
    model, ids = Gemma3ForConditionalGeneration(config).eval(), left_padded([tokens(40), tokens(30)])
    assert_same(generate(model, ids, past_key_values=kind(model)), generate(model, ids), 1e-3)


@each_cache
def test_a_forward_pass_takes_the_cache_under_either_name(kind):
    model, ids = build(), tokens(60)
    cache = kind(model, **SMALL[kind])
    logits = torch.cat([model(chunk, cache=cache).logits for chunk in ids.split([59, 1], dim=1)], dim=1)
    assert torch.equal(logits, read(model, ids, kind(model, **SMALL[kind]), [59, 1]))


@pytest.mark.parametrize("kind", [StreamingLLMCache, InfLLMCache])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "longrope", "factor": 4.0, "short_factor": [1, 2, 3, 4], "long_factor": [5, 6, 7, 8]},
    ],
)
def test_scaled_rotary_embeddings_are_followed(kind, rope):
    model = build(rope_parameters={"rope_theta": 1e4, "original_max_position_embeddings": 50, **rope})
    for ids in (tokens(30), tokens(70)):
        assert_same(generate(model, ids, past_key_values=kind(model)), generate(model, ids), 1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_streaming_llm_shows_each_token_the_sink_and_window_as_one_short_text(seed, monkeypatch):
    """With one layer, a key depends on nothing but its token and position."""
    rng = random.Random(seed)
    monkeypatch.setattr(bounded, "ROWS", rng.choice([5, 256]))
    sink, window, ids = rng.choice([0, 1, 7]), rng.choice([1, 2, 16]), tokens(90, seed)
    model = build(("llama", "glm", "phi3")[seed % 3], num_hidden_layers=1, max_position_embeddings=24)
    logits = read(model, ids, StreamingLLMCache(model, sink=sink, window=window), random_sizes(rng, 90))
    texts = [torch.cat([ids[0, :sink], ids[0, end - window : end]]) for end in range(sink + window, 91)]
    expected = model(torch.stack(texts)).logits
    assert_same(logits[0], torch.cat([expected[0, :-1], expected[:, -1]]))


def test_streaming_llm_is_flat_and_exact_however_far_it_has_read():
    model, ids = build(num_hidden_layers=1), tokens(100)
    near, far = (StreamingLLMCache(model, **SMALL[StreamingLLMCache]) for _ in range(2))
    for cache in (near, far):
        read(model, ids, cache, 50)
    size = near.nbytes
    far.layers[0].cumulative_length = far.layers[0].memories[0].seen = 10**9
    assert torch.equal(read(model, ids, near, 50), read(model, ids, far, 50))
    assert 0 < near.nbytes == size


def test_phi3_does_not_drop_a_bounded_cache_at_its_short_length():
    model = build("phi3", original_max_position_embeddings=32)
    generate(model, tokens(30), 8, past_key_values=(cache := StreamingLLMCache(model, sink=4, window=20)))
    assert cache.get_seq_length() == 37


def test_inf_llm_puts_far_keys_at_the_windows_distance():
    model, ids = build("glm", num_hidden_layers=1), tokens(70)
    logits = model(ids, past_key_values=InfLLMCache(model, **SMALL[InfLLMCache] | {"blocks": 99})).logits
    for end in (10, 22, 33, 70):
        positions = (torch.arange(end) - end + 20).clamp(min=0)[None]
        assert_same(logits[0, end - 1], model(ids[:, :end], position_ids=positions).logits[0, -1])


def furthest_apart(keys, count):
    chosen = [keys.mean(0)]
    for _ in range(count):
        chosen.append(keys[torch.cdist(keys, torch.stack(chosen)).amin(1).argmax()])
    return torch.stack(chosen[1:])


@pytest.mark.parametrize("seed", range(8))
def test_inf_llm_attends_to_the_blocks_whose_most_distinct_keys_match(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(inf_llm, "ROWS", 3)
    monkeypatch.setattr(inf_llm, "_KEYS_PER_REPRESENTATIVE", 2)
    sink, window, size, step = rng.choice([0, 5]), rng.choice([4, 12]), 6, rng.choice([1, 7, 20])
    queries, (keys, values) = torch.randn(4, 60, 8), torch.randn(2, 2, 60, 8)
    rotate = Rotation(torch.tensor([0.5, 0.1]), False, window + step, 200)
    memory = inf_llm._Archive(inf_llm._Budget(sink, window, size, 2, step))
    output = memory.attend(Context(1.0, None, 60, rotate), queries, keys, values)

    keys, values, j = keys.repeat_interleave(2, 0), values.repeat_interleave(2, 0), torch.arange(60)
    true_scores = rotate(queries, slice(60)) @ rotate(keys, slice(60)).mT
    blocks = keys[:, sink:].unfold(1, size, size).mT
    representatives = torch.stack([furthest_apart(block, 3) for block in blocks.flatten(0, 1)]).view(4, -1, 8)
    for rows in (*j[:-step].split(step), j[-step:]):
        edge = int(rows[0]) - window + 1
        far_queries, count = rotate(queries[:, rows], window - 1), max(0, edge - sink) // size
        shares = (far_queries @ representatives[:, : 3 * count].mT).softmax(-1).unflatten(2, (count, 3)).sum(3)
        scores = torch.where(j < edge, far_queries @ keys.mT, true_scores[:, rows])
        for first in sink + size * shares.square().sum((0, 1)).argsort()[:-2]:
            scores[:, :, first : first + size] = -torch.inf
        assert_same(output[:, rows], scores.masked_fill(j > rows[:, None], -torch.inf).softmax(-1) @ values)
    assert len(memory.on_host) == count >= 4 >= len(memory.on_device) >= 2


@pytest.mark.parametrize("seed", range(5))
def test_inf_llm_finds_a_fact_that_nothing_attended_until_the_question(seed):
    """Of four heads, one looks for the fact, and only with the prompt's last tokens. The others have larger scores."""
    torch.manual_seed(seed)
    queries, (keys, values) = torch.randn(4, 1024, 16) * 0.3, torch.randn(2, 2, 1024, 16)
    queries[2:] *= 2
    queries[:, :, :2] = 0
    fact, earlier_topic = random.Random(seed).sample(range(40, 500, 32), 2)
    keys[0, fact, 0] = keys[0, earlier_topic, 1] = 8
    queries[0, -200:-32, 1] = queries[0, -8:, 0] = 3
    memory = inf_llm._Archive(inf_llm._Budget(sink=4, window=64, block_size=32, blocks=1, step=256))
    output = memory.attend(Context(1.0, None, 1024, Rotation(torch.zeros(1), False, 320, 320)), queries, keys, values)
    assert_same(output[0, -1], values[0, fact], 0.01)


@pytest.mark.parametrize(
    ("sizes", "prompt_length"), [([100], None), ([60, 37, 3], None), ([100], 100), ([33, 33, 33, 1], 100)]
)
def test_snap_kv_keeps_what_the_whole_prompts_end_attends(sizes, prompt_length, monkeypatch):
    monkeypatch.setattr(snap_kv, "_ROWS", 3)
    model, ids, following = build("granite", attention="eager"), tokens(100), tokens(3, seed=1)
    dense, expected = model(ids, output_attentions=True), DynamicCache()
    for number, (weights, layer) in enumerate(zip(dense.attentions, dense.past_key_values.layers, strict=True)):
        votes = torch.nn.functional.pad(weights[0, :, -8:, :-8].sum(1), (2, 2)).unfold(1, 5, 1).mean(2)
        kept = torch.cat([votes.view(2, 2, -1).mean(1).topk(22).indices, torch.arange(92, 100).expand(2, -1)], dim=1)
        expected.update(*(part[:, torch.arange(2)[:, None], kept] for part in (layer.keys, layer.values)), number)

    cache = SnapKVCache(model, **SMALL[SnapKVCache], prompt_length=prompt_length)
    assert_same(read(model, ids, cache, sizes), dense.logits)
    whole = 2 * 2 * 2 * 100 * 8 * 4  # layers, keys and values, heads, tokens, channels, bytes
    assert (cache.nbytes < whole / 2) == (prompt_length is not None)
    for position, token in enumerate(following.split(1, dim=1), start=100):
        logits = model(token, position_ids=torch.tensor([[position]]), past_key_values=expected).logits
        assert_same(model(token, past_key_values=cache).logits, logits)
    assert cache.nbytes < whole / 2
    assert cache.get_seq_length() == 103


def test_snap_kv_prefills_with_the_models_sparse_pattern():
    model, ids = build(), tokens(300)
    dense = generate(model, ids)
    enable_sparse_attention(model, "a-shape", sink=4, window=30, min_length=0)
    assert_different(sparse := generate(model, ids, past_key_values=SnapKVCache(model)), dense)
    assert_same(sparse, generate(model, ids))


@each_cache
def test_a_padded_batch_over_two_turns_equals_each_row_alone(kind):
    def chat(turns, **options):
        cache, first = kind(model, **SMALL[kind]), left_padded(turns[0])
        logits = generate(model, first, past_key_values=cache, **options)
        second = torch.cat([first, logits[:, :, 1:].argmax(-1) + 1, left_padded(turns[1])], dim=1)
        return torch.cat([logits, generate(model, second, past_key_values=cache)], dim=1)

    model, turns = build(), [[tokens(70), tokens(42, seed=1)], [tokens(5, seed=2), tokens(21, seed=3)]]
    alone = torch.cat([chat([[turn[row]] for turn in turns]) for row in range(2)])
    assert_same(chat(turns, prefill_chunk_size=24), alone, 1e-3)
    assert_different(alone[0, :4], generate(model, turns[0][0])[0])


@each_cache
def test_beams_copies_and_resets(kind):
    model, ids = build(), tokens(60, batch=2)
    options = {"attention_mask": torch.ones_like(ids), "num_beams": 3, "max_new_tokens": 5}
    assert torch.equal(model.generate(ids, past_key_values=kind(model), **options), model.generate(ids, **options))

    cache, following = kind(model, **SMALL[kind]), tokens(10, seed=1, batch=4)
    first = model(ids, past_key_values=cache).logits
    duplicate = copy.deepcopy(cache)
    cache.batch_repeat_interleave(2)
    duplicate.reorder_cache(torch.tensor([1, 0]))
    assert_same(read(model, following, cache, 1)[[3, 1]], read(model, following[[3, 1]], duplicate, 1))
    cache.reset()
    assert torch.equal(model(ids, past_key_values=cache).logits, first)


@each_cache
def test_half_precision(kind):
    model = build().bfloat16()
    logits = generate(model, tokens(60), past_key_values=kind(model, **SMALL[kind]))
    exact = generate(model.float(), tokens(60), 1, past_key_values=kind(model, **SMALL[kind]))
    assert torch.cosine_similarity(logits[0, 0], exact[0, 0], dim=0) > 0.95


@each_cache
def test_a_cache_leaves_the_model_as_it_was_even_after_ctrl_c(kind):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, ids = build(attention="eager"), tokens(60)
    before, dense = snapshot(model), model(ids).logits
    cache = kind(model, **SMALL[kind])
    model(ids, past_key_values=cache)
    assert snapshot(model)[1] == before[1]
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(ids, past_key_values=kind(model))
    assert torch.equal(model(ids).logits, dense)
    del cache
    gc.collect(1)
    assert snapshot(model) == before


@each_cache
def test_misuse_is_refused(kind, sensenova):
    model, ids = build(), tokens(20)
    with pytest.raises(ValueError, match="made for another model"):
        build()(ids, past_key_values=kind(model))
    with pytest.raises(ValueError, match="custom mask"):
        model(ids, attention_mask=torch.ones(1, 1, 20, 20, dtype=torch.bool), past_key_values=kind(model))
    model(ids, past_key_values=(cache := kind(model)))
    with pytest.raises(ValueError, match="cannot take tokens back"):
        cache.crop(-1)
    with pytest.raises(ValueError, match="holds 1 sequences, and the batch 2"):
        model(tokens(1, batch=2), past_key_values=cache)
    with pytest.raises(ValueError, match="`window` is 0"):
        kind(model, window=0)
    with pytest.raises(ValueError, match=f"{kind.__name__} does not support"):
        kind(sensenova)
    with pytest.raises(ValueError, match="sees 10 tokens back"):
        (windowed := build("mistral", sliding_window=10))(ids, past_key_values=kind(windowed))


def test_budgets_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="would use 4096 positions, and this model knows 2048"):
        StreamingLLMCache(build(max_position_embeddings=2048))
    with pytest.raises(ValueError, match="does not support smollm3"):  # some of its layers do not rotate
        InfLLMCache(build("smollm3"))
    with pytest.raises(ValueError, match="`capacity` is 10; expected a whole number of at least 64"):
        SnapKVCache(build(), capacity=10)
    with pytest.raises(ValueError, match="odd number"):
        SnapKVCache(build(), kernel_size=4)
