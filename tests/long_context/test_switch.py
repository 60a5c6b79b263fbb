import copy
import random
from dataclasses import replace

import pytest
import torch
from transformers import AttentionInterface, AutoConfig, AutoModel, DynamicCache, StaticCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from diffusers_unified import SnapKVCache, disable_sparse_attention, enable_sparse_attention, load_streamed
from diffusers_unified.engine.prefix import ImageTokens
from diffusers_unified.engine.runner import ModelRunner
from diffusers_unified.long_context import interface, patterns
from diffusers_unified.long_context.patterns import make_pattern
from diffusers_unified.long_context.sparse import SparsePrefill
from tests import tiny
from tests.long_context import reference
from tests.long_context.language_models import FAMILIES, SIZES, build, generate, left_padded, snapshot, tokens
from tests.marks import small_images
from tests.peak_memory import peak_bytes
from tests.tiny import assert_different, assert_same

SMALL = {
    "a-shape": {"sink": 8, "window": 40},
    "vertical-slash": {"columns": 32, "diagonals": 50},
    "block-sparse": {"blocks": 2},
}
FULL = {"a-shape": {"window": 400}, "vertical-slash": {"diagonals": 400}, "block-sparse": {"blocks": 7}}


def enable(model, pattern="a-shape", **options):
    enable_sparse_attention(model, pattern, **{"min_length": 0, **SMALL[pattern], **options})
    return model


def under_masks(model, name):
    """Dense attention under the pattern's masks, for one sequence without padding."""
    pattern = make_pattern(name, SMALL[name])

    def attend(module, queries, keys, values, mask, scaling, **_):
        own = pattern if queries.shape[2] > 64 else patterns.AShape(0, 10**6)
        output = reference.sparse_attention([own] * queries.shape[1], queries[0], keys[0], values[0], scaling)
        return output.transpose(0, 1)[None], None

    AttentionInterface.register("under_masks", attend)
    model.set_attn_implementation("under_masks")
    return model


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(patterns, "_NEARLY_FULL", 9.0)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_follows_each_pattern_and_a_full_budget_is_dense(family):
    model, masked, ids = build(family), build(family), tokens(400)
    dense = generate(model, ids, 2)
    for name in SMALL:
        sparse = generate(enable(model, name), ids, 2)
        assert_same(sparse, generate(under_masks(masked, name), ids, 2), 1e-3)
        assert_different(sparse, dense)
        assert_same(generate(enable(model, name, **FULL[name]), ids, 2), dense)


@pytest.mark.parametrize("seed", range(12))
def test_padded_rows_over_several_turns_equal_each_row_alone(seed, never_dense):
    rng, name = random.Random(seed), list(SMALL)[seed % 3]
    model = enable(build(num_key_value_heads=rng.choice([1, 2, 4])), name)
    alone = under_masks(build(num_key_value_heads=model.config.num_key_value_heads), name)
    cache = StaticCache(model.config, max_cache_len=1000) if seed % 2 else DynamicCache()
    caches, mask = [DynamicCache() for _ in range(3)], torch.zeros(3, 0, dtype=torch.bool)
    for turn, width in enumerate((300, rng.choice([1, 40, 150]), 200)):
        real = torch.zeros(3, width, dtype=torch.bool)
        for row in real:  # padding on either side, and so between turns
            count = rng.randint(width * 2 // 3 if turn == 0 else 1, width)
            row[(start := rng.randint(0, width - count)) : start + count] = True
        ids, mask = tokens(width, turn, batch=3), torch.cat([mask, real], dim=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        for row, own in enumerate(real):
            assert_same(logits[row, own], alone(ids[row, own][None], past_key_values=caches[row]).logits[0], 1e-3)
        assert logits.isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        {"prefill_chunk_size": 130},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "prefill_chunk_size": 130},
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_generate_in_chunks_or_with_a_static_cache(family, options, never_dense):
    rows = [tokens(390), tokens(210, seed=1)]
    expected = torch.cat([generate(under_masks(build(family), "a-shape"), row) for row in rows])
    assert_same(generate(enable(build(family)), left_padded(rows), **options), expected, 1e-3)


def test_padding_and_a_past_build_no_square_mask():
    model, ids = build(num_hidden_layers=1, num_attention_heads=2), left_padded([tokens(8192), tokens(8000)])
    enable(model, "vertical-slash")
    assert peak_bytes(lambda: generate(model, ids, 1, prefill_chunk_size=4096)) < 4096 * 8192


def test_a_models_own_sliding_window_is_kept_exactly():
    model, ids = build("mistral", sliding_window=90), left_padded([tokens(400), tokens(300, seed=1)])
    holed = ids.index_fill(1, torch.arange(330, 350), 0)
    dense = [generate(model, prompt) for prompt in (ids, holed)]
    with pytest.warns(UserWarning, match="sliding window of 90 tokens"):
        enable(model, "block-sparse")
    assert_same(generate(model, ids), dense[0])
    assert_same(generate(model, ids, prefill_chunk_size=150), dense[0])
    assert_same(generate(model, holed), dense[1])


def test_short_prompts_custom_masks_packed_sequences_and_training_are_dense():
    model, ids = build(), tokens(300)
    calls = [
        {"attention_mask": torch.ones(1, 1, 300, 300, dtype=torch.bool)},
        {"position_ids": torch.arange(150).repeat(1, 2), "use_cache": False},
        {"is_causal": False},
    ]
    dense, *expected = (model(ids, **call).logits for call in [{}, *calls])
    assert torch.equal(enable(model, min_length=301)(ids).logits, dense)
    assert_same(enable(model, dense_layers=2)(ids).logits, dense)
    assert_different(enable(model, dense_layers=1)(ids).logits, dense)
    for call, logits in zip(calls, expected, strict=True):
        assert torch.equal(model(ids, **call).logits, logits)
    assert torch.equal(model.requires_grad_()(ids).logits, dense)


def test_a_wrapper_may_pass_dropout_by_position_as_kvpress_does(monkeypatch):
    def wrapped(module, queries, keys, values, mask, dropout, **options):
        return interface.attend(module, queries, keys, values, mask, dropout, **options)

    model, ids = enable(build()), tokens(300)
    expected = generate(model, ids)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, interface.IMPLEMENTATION, wrapped)
    assert torch.equal(generate(model, ids), expected)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_disabling_restores_the_model_and_others_are_untouched(attention, tmp_path):
    model, ids = build(attention=attention), tokens(300)
    other = type(model)(model.config).eval().requires_grad_(False)  # with the very same config
    before = [(snapshot(each), each(ids).logits) for each in (model, other)]
    enable(enable(model, "block-sparse"))
    assert_different(sparse := model(ids).logits, before[0][1])
    assert snapshot(other) == before[1][0]
    assert torch.equal(other(ids).logits, before[1][1])
    model.save_pretrained(tmp_path)
    assert "diffusers_unified" not in (tmp_path / "config.json").read_text(encoding="utf-8")
    model.config.architectures, model.config.dtype = other.config.architectures, other.config.dtype  # set by saving

    duplicate = copy.deepcopy(model)
    for _ in range(2):
        disable_sparse_attention(model)
        assert snapshot(model) == before[0][0]
        assert torch.equal(model(ids).logits, before[0][1])
    assert torch.equal(duplicate(ids).logits, sparse)
    disable_sparse_attention(duplicate)
    assert torch.equal(duplicate(ids).logits, before[0][1])


def test_streamed_weights_give_the_same_sparse_result(tmp_path):
    model, ids = build("granitemoe", intermediate_size=512), tokens(400)
    model.save_pretrained(tmp_path)
    size = sum(weight.nbytes for weight in model.parameters())
    streamed = load_streamed(tmp_path, max_memory={"cpu": size * 3 // 4})
    assert streamed.streamed_weights
    results = [
        generate(enable(each, "vertical-slash"), ids, past_key_values=SnapKVCache(each, capacity=100))
        for each in (model, streamed)
    ]
    assert_same(*results)
    disable_sparse_attention(streamed)
    assert_same(generate(streamed, ids), generate(build("granitemoe", intermediate_size=512), ids))


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("bert", "not causal"),
        ("bart", "not causal"),
        ("mamba", "no layers that use"),
        ("bloom", "no layers that use"),
        ("gemma2", "caps its attention"),
        ("gpt_oss", "learned attention sinks"),
    ],
)
def test_unsupported_models_are_refused(family, reason):
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(family, **SIZES))
    with pytest.raises(ValueError, match=f"{type(model).__name__} is not supported: .*{reason}"):
        enable_sparse_attention(model)


@pytest.mark.parametrize("thing", [torch.nn.Linear(1, 1), "a name", None])
def test_other_things_are_refused(thing):
    with pytest.raises(ValueError, match=f"{type(thing).__name__} is not supported"):
        enable_sparse_attention(thing)


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("vertical_slash", {}, "neither a pattern nor a file.*'vertical-slash'"),
        (["a-shape"], {}, "`pattern` is a list"),
        ("a-shape", {"columns": 3}, "no option 'columns'. Its options: sink, window"),
        ("a-shape", {"window": 0}, "`window` is 0"),
        ("block-sparse", {"blocks": 2.5}, "`blocks` is 2.5"),
        ("a-shape", {"min_length": -1}, "`min_length` is -1"),
        ("a-shape", {"dense_layers": None}, "`dense_layers` is None"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(pattern, options, message):
    model = enable(build())
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        enable_sparse_attention(model, pattern, **options)
    assert snapshot(model) == before


LONG_TEXT = "a red dog and a blue fox " * 25


@small_images
def test_a_unified_models_chat_and_text_prefix(pipe):
    def results():
        return tiny.ask(pipe, LONG_TEXT).token_ids, tiny.draw(pipe, LONG_TEXT)

    before, (ids, pictures) = snapshot(pipe.transformer), results()
    enable(pipe, "vertical-slash", diagonals=4000)
    full = results()
    assert full[0] == ids
    assert_same(full[1], pictures)
    enable(pipe.transformer, sink=0, window=2)
    sparse = results()
    assert sparse[0] != ids
    assert_different(sparse[1], pictures)
    disable_sparse_attention(pipe)
    assert snapshot(pipe.transformer) == before
    assert torch.equal(results()[1], pictures)


@torch.no_grad()
def test_pictures_keep_full_attention_between_sparse_texts(pipe):
    model, seen = pipe.transformer, []
    picture = ImageTokens(torch.randn(100, model.config.hidden_size), model.grid_offsets(10, 10))
    i, j = torch.arange(500)[:, None], torch.arange(500)
    mask = torch.where((i >= 200) & (i < 300), j < 300, (j <= i) & ((j < 8) | (i - j < 40)))

    def check(_, __, kwargs):
        attention = kwargs["batch"].attention
        assert isinstance(attention.causal, SparsePrefill)

        def checked(layer, *tensors):
            expected = reference.attend(*(part.transpose(0, 1) for part in tensors), mask, tensors[0].shape[2] ** -0.5)
            assert_same(output := attention(layer, *tensors), expected.transpose(0, 1))
            seen.append(layer)
            return output

        return (), {"batch": replace(kwargs["batch"], attention=checked)}

    model.register_forward_pre_hook(check, with_kwargs=True)
    text = tokens(200)[0].tolist()
    tiny.run_steps(model, ModelRunner(enable(model), torch.device("cpu")).prefill([[*text, picture, *text]]))
    assert len(seen) == model.config.num_hidden_layers
