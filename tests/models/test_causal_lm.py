import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from diffusers_unified import load_streamed, streaming_stats
from diffusers_unified.cli.main import main
from diffusers_unified.memory.streaming import stores_of
from tests import tiny

SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "initializer_range": 0.2,
}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 299,
    "eos_token_id": None,
    "bos_token_id": 1,
}
MIXTURES = {
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 2, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "mlp_only_layers": [1]},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
}
OTHERS = {
    "llama": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "max_position_embeddings": 32},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48, "head_dim": 16},
    "qwen2_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "shared_expert_intermediate_size": 32,
    },
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 16},
    "glm4_moe": {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
}
IDS = torch.tensor([[299, 299, 5, 6, 7], [8, 9, 10, 11, 12]])


def save(folder, model_type="mixtral", original=True, dtype=torch.float32):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES, **(MIXTURES | OTHERS)[model_type])
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.2)
    model.generation_config.max_new_tokens = 8
    model.save_pretrained(folder, save_original_format=original, max_shard_size="150KB")
    return AutoModelForCausalLM.from_pretrained(folder)


def generate(model):
    ids = IDS.to(model.device)
    output = model.generate(ids, attention_mask=ids != 299, output_logits=True, return_dict_in_generate=True)
    return output.sequences.cpu(), torch.stack(output.logits).cpu()


@pytest.mark.parametrize("original", [True, False], ids=["as published", "stacked"])
@pytest.mark.parametrize("model_type", [*MIXTURES, *OTHERS])
def test_equals_the_model_in_memory(tmp_path, model_type, original):
    stock = save(tmp_path, model_type, original)
    whole = stock.num_parameters() * 4
    for budget in (whole * 3 // 5, whole * 4 // 5, whole):
        with pytest.warns(UserWarning, match="layers stream whole") if model_type == "llama4_text" else nullcontext():
            model = load_streamed(tmp_path, max_memory={"cpu": budget})
        assert type(model) is type(stock)
        tiny.assert_same(generate(model), generate(stock))
        assert ("disk" in model.hf_device_map.values()) == (budget < whole) == (streaming_stats(model).bytes_read > 0)
        assert streaming_stats(model).peak_bytes <= budget


def test_both_stored_forms_are_covered(tmp_path):
    save(tmp_path, "mixtral")
    assert "experts.7.w3.weight" in (tmp_path / "model.safetensors.index.json").read_text(encoding="utf-8")
    save(tmp_path, "granitemoe")
    assert "input_linear.weight" in (tmp_path / "model.safetensors.index.json").read_text(encoding="utf-8")


@pytest.mark.parametrize("model_type", MIXTURES)
def test_bfloat16_gives_the_same_tokens(tmp_path, model_type):
    stock = save(tmp_path, model_type, dtype=torch.bfloat16)
    model = load_streamed(tmp_path, max_memory={"cpu": stock.num_parameters()})
    assert model.dtype == torch.bfloat16
    assert torch.equal(generate(model)[0], generate(stock)[0])


@torch.no_grad()
def test_a_token_reads_its_routed_experts_and_one_row(tmp_path):
    save(tmp_path)
    on_disk = {f"model.layers.{layer}.mlp.experts": "disk" for layer in (0, 2)} | {"model.embed_tokens": "disk"}
    model = load_streamed(tmp_path, device_map={"": "cpu", **on_disk})
    logits = model(IDS[:1, 2:3]).logits
    assert streaming_stats(model).bytes_read == 2 * 2 * (3 * 64 * 48 * 4) + 64 * 4
    tiny.assert_same(logits, AutoModelForCausalLM.from_pretrained(tmp_path)(IDS[:1, 2:3]).logits)


@torch.no_grad()
def test_the_next_layers_likely_expert_is_read_before_its_router_runs(tmp_path):
    save(tmp_path)
    on_disk = {f"model.layers.{layer}.mlp.experts": "disk" for layer in (0, 1)}
    model, seen = load_streamed(tmp_path, device_map={"": "cpu", **on_disk}), {}
    first, second = (layer.mlp for layer in model.model.layers[:2])
    lanes = stores_of(model)[0]._lanes.values()
    first.register_forward_pre_hook(lambda _, inputs: seen.update(hidden=inputs[0]))
    second.register_forward_pre_hook(lambda *_: seen.update(reading=[u.module for lane in lanes for u in lane.reading]))
    model(IDS[:1, 2:3])
    likeliest = (seen["hidden"] @ second.gate.weight.T).argmax()
    assert seen["reading"] == [f"model.layers.1.mlp.experts.{likeliest}"]

    second.experts.expert_feed.router = -second.gate.weight  # guesses that are always wrong are given up
    bytes_read = []
    for token in range(8):
        model(torch.tensor([[token]]))
        bytes_read.append(streaming_stats(model).bytes_read)
    assert bytes_read[-1] - bytes_read[-2] == 2 * 2 * (3 * 64 * 48 * 4)


def test_gradients_are_not_taken_from_a_refilled_buffer(tmp_path):
    stock = save(tmp_path)
    embeddings = torch.randn(1, 5, 64, requires_grad=True)
    streamed, resident = (
        torch.autograd.grad(model(inputs_embeds=embeddings).logits.square().mean(), embeddings)
        for model in (load_streamed(tmp_path, max_memory={"cpu": 150_000}), stock)
    )
    tiny.assert_same(streamed, resident)


def test_two_threads_and_deleting(tmp_path):
    expected, model = generate(save(tmp_path)), load_streamed(tmp_path, max_memory={"cpu": 200_000})
    with ThreadPoolExecutor(2) as threads:
        tiny.assert_same(list(threads.map(generate, [model] * 4)), [expected] * 4)
    (store,) = stores_of(model)
    del model
    assert not any(thread.is_alive() for thread in store._threads._threads)


def test_from_the_hub_and_in_the_planner(hub, tmp_path, capsys):
    expected = generate(save(tmp_path))
    hub.publish("maker/mixture", tmp_path)
    assert main(["plan", "maker/mixture", "--max-memory", "cpu=500KB", "--json"]) == 0
    assert not any(file.endswith(".safetensors") for file in hub.downloads)
    model = load_streamed("maker/mixture", max_memory={"cpu": "500KB"})
    assert json.loads(capsys.readouterr().out)["device_map"] == model.hf_device_map
    tiny.assert_same(generate(model), expected)


def test_mistakes_are_named(tmp_path):
    save(tmp_path)
    with pytest.raises(ValueError, match="a language model has no components"):
        load_streamed(tmp_path, dtype={"transformer": torch.bfloat16})
    with pytest.raises(ValueError, match="splits the experts"):
        load_streamed(tmp_path, device_map={"": "cpu", "model.layers.0.mlp.experts.1": "disk"})
    model = load_streamed(tmp_path, max_memory={"cpu": 150_000})
    with pytest.raises(ValueError, match="another experts implementation"):
        model.set_experts_implementation("eager")
    model = model.model
    with pytest.raises(RuntimeError, match="Keep the whole model"):
        model(IDS)
    with pytest.raises(ValueError, match="use UnifiedPipeline"):
        load_streamed(tiny.CHECKPOINTS / tiny.SENSENOVA)
    tiny.rewrite_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.3.w1.weight"))
    with pytest.raises(ValueError, match=r"1 misshapen \(model.layers.1.mlp.experts.gate_up_proj"):
        load_streamed(tmp_path)


def test_a_mixture_outside_the_experts_interface_gets_a_warning(tmp_path):
    save(tmp_path, "llama4_text")
    with pytest.warns(UserWarning, match="layers stream whole"):
        load_streamed(tmp_path)
