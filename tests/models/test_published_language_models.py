"""Language models as they are published. The right logits are those of stock transformers, with all in memory."""

import copy
import io
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from benchmarks import architectures
from diffusers_unified import load_streamed, streaming_stats
from diffusers_unified.cli.main import main
from diffusers_unified.memory.streaming import stores_of
from diffusers_unified.quantization.layers import quantized_layers
from tests import tiny
from tests.long_context.language_models import save_with_tokenizer
from tests.models.test_causal_lm import IDS, generate, save

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def write_quantised(folder, model, tensors, quantization):
    folder.mkdir()
    config = json.loads(model.config.to_json_string()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model.generation_config.save_pretrained(folder)


def random_mxfp4(*shape):
    """The bytes, the scales, and the values that they stand for."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.randint(16, (*shape[:-1], shape[-1] // 32, 32))
    powers = torch.randint(-6, -3, codes.shape[:-1])
    values = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** powers[..., None]
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(), (powers + 127).byte(), values.flatten(-2)


def save_plain(folder):
    return folder / "plain", save(folder / "plain", "qwen3_moe")


def save_mxfp4(folder):
    config = save(folder / "plain", "gpt_oss").config
    config.intermediate_size = 64
    stock = AutoModelForCausalLM.from_config(config).eval()
    stock.generation_config.max_new_tokens = 4
    tensors = stock.state_dict()
    for name in [name for name in tensors if name.endswith(tuple(EXPERTS))]:
        weight = tensors.pop(name)
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"], values = random_mxfp4(*weight.mT.shape)
        weight.copy_(values.mT)
        tensors[f"{name}_bias"].normal_(std=0.1)
    write_quantised(folder / "packed", stock, tensors, {"quant_method": "mxfp4"})
    return folder / "packed", stock


def save_fp8(folder):
    """Blocks of 32 x 32 do not divide the experts' 48."""
    model = save(folder / "sharded", "qwen3_moe")
    model.save_pretrained(folder / "plain")
    tensors = load_file(folder / "plain" / "model.safetensors")
    unpacked = dict(tensors)
    for name, weight in unpacked.items():
        if name.endswith("_proj.weight"):
            scales = 2e-3 * (1 + torch.rand([-(-side // 32) for side in weight.shape]))
            spread = torch.kron(scales, torch.ones(32, 32))[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            unpacked[name] = tensors[name].float() * spread
    save_file(unpacked, folder / "plain" / "model.safetensors", {"format": "pt"})
    write_quantised(folder / "packed", model, tensors, {"quant_method": "fp8", "weight_block_size": [32, 32]})
    return folder / "packed", AutoModelForCausalLM.from_pretrained(folder / "plain")


def with_adapter(stock, folder):
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj"], target_parameters=EXPERTS)
    adapted = peft.get_peft_model(copy.deepcopy(stock), config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.5)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@pytest.mark.parametrize(
    ("model_type", "fp8"),
    [
        ("gemma4", False),  # a vision tower, sizes that differ by layer, a scaled embedding
        ("qwen3_5_moe", False),  # linear attention, and a text model taken from under a vision model
        ("kimi_linear", False),  # three stored tensors make one parameter
        ("step3p7", False),  # two stored stacks make one
        ("minimax_m3_vl", True),  # packed tensors that are joined
        ("deepseek_v32", True),  # its indexer casts inputs to the dtype of a weight
    ],
)
def test_an_architecture_gives_the_stock_logits(model_type, fp8, tmp_path):
    verdict, reason = architectures.compare(model_type, tmp_path, fp8)
    assert verdict.startswith("right"), reason


def test_experts_that_are_regrouped_are_refused_with_a_fix_that_works(tmp_path):
    verdict, reason = architectures.compare("ernie4_5_vl_moe", tmp_path)
    assert verdict == "refused" and "save_original_format=False" in reason
    stock = AutoModelForImageTextToText.from_pretrained(tmp_path / "plain")
    stock.save_pretrained(tmp_path / "again", save_original_format=False)
    tiny.assert_same(architectures.run(load_streamed(tmp_path / "again", device_map="disk")), architectures.run(stock))


@pytest.mark.parametrize("fp8", [False, True])
def test_experts_that_are_published_transposed(tmp_path, fp8):
    def transpose(tensors):
        for name in [name for name in tensors if name.endswith(tuple(EXPERTS))]:
            if tensors[name].shape[1:] in ((96, 64), (64, 48)):
                tensors[name] = tensors[name].mT.contiguous()

    folder = tmp_path / "plain"
    architectures.save_tiny("qwen3_vl_moe", folder)
    tiny.rewrite_tensors(folder, transpose)
    if fp8:
        architectures.pack_as_fp8(folder, tmp_path / "fp8")
    model = load_streamed(tmp_path / "fp8" if fp8 else folder, device_map="disk")
    assert any("experts" in name for name in quantized_layers(model)) == fp8
    tiny.assert_same(architectures.run(model), architectures.run(AutoModelForImageTextToText.from_pretrained(folder)))


def test_a_vision_tower_is_loaded_on_request_and_not_kept(tmp_path):
    architectures.save_tiny("qwen3_5_moe", tmp_path)
    assert not hasattr(load_streamed(tmp_path).model, "visual")
    model = load_streamed(tmp_path, model_class=AutoModelForImageTextToText, device_map="disk")
    (store,) = stores_of(model)
    assert {unit.auxiliary for unit in store.plan.streamed if "visual" in unit.module} == {True}
    stock = AutoModelForImageTextToText.from_pretrained(tmp_path)
    image = torch.randn(4, stock.model.visual.patch_embed.proj.weight[0].numel()), torch.tensor([[1, 2, 2]])
    with torch.no_grad():
        tiny.assert_same(model.model.visual(*image).pooler_output, stock.model.visual(*image).pooler_output)


@pytest.mark.parametrize("make", [save_mxfp4, save_fp8])
def test_packed_weights_stay_packed(make, tmp_path):
    folder, stock = make(tmp_path)
    resident = load_streamed(folder)
    assert sum(weight.nbytes for weight in resident.parameters()) <= stored_bytes(folder)
    budget = stored_bytes(folder) * 2 // 3
    streamed = load_streamed(folder, max_memory={"cpu": budget})
    for model in (resident, streamed):
        tiny.assert_same(generate(model), generate(stock))
    assert streaming_stats(streamed).bytes_read and streaming_stats(streamed).peak_bytes <= budget
    half = load_streamed(folder, dtype=torch.bfloat16, device_map="disk")
    assert (logits(half) - logits(stock)).abs().median() < 0.1 * logits(stock).std()
    with pytest.raises(ValueError, match="dtype of its packed weight"):
        next(iter(quantized_layers(resident).values()))(torch.ones(1, 64, dtype=torch.uint8))
    with pytest.raises(ValueError, match="cannot be saved again"):
        resident.save_pretrained(tmp_path / "again")
    with pytest.raises(ValueError, match="already quantised"):
        load_streamed(folder, quantization_config="int4")


def test_scales_that_are_missing_or_do_not_fit_are_named(tmp_path):
    folder, _ = save_fp8(tmp_path)
    scales = "model.layers.0.mlp.experts.3.up_proj.weight_scale_inv"
    tiny.rewrite_tensors(folder, lambda tensors: tensors.update({scales: torch.ones(5, 5)}))
    with pytest.raises(ValueError, match=r"scales of .*experts.3.up_proj"):
        load_streamed(folder)
    tiny.rewrite_tensors(folder, lambda tensors: tensors.pop(scales))
    with pytest.raises(ValueError, match="FP8 weights"):
        load_streamed(folder)


@pytest.mark.parametrize(
    ("make", "device_map"), [(save_plain, "disk"), (save_mxfp4, "disk"), (save_fp8, "disk"), (save_fp8, "cpu")]
)
def test_an_adapter_on_stacked_experts_loads_and_trains(make, device_map, tmp_path):
    folder, stock = make(tmp_path)
    adapted = with_adapter(stock, tmp_path / "adapter")
    base = load_streamed(folder, device_map=device_map)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True, device_map={"": "cpu"})
    tiny.assert_same(logits(model), logits(adapted))
    with model.disable_adapter():
        tiny.assert_same(logits(model), logits(stock))

    gradients = []
    for each in (model, adapted):
        each(input_ids=IDS, labels=IDS).loss.backward()
        gradients.append({name: weight.grad for name, weight in each.named_parameters() if "lora_" in name})
    tiny.assert_same(*gradients)
    model.save_pretrained(tmp_path / "again", save_embedding_layers=False)
    tiny.assert_same(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "again")))


@pytest.mark.parametrize("make", [save_plain, save_fp8])
def test_an_adapter_that_names_the_experts_as_modules_through_both_loaders(make, tmp_path):
    folder, stock = make(tmp_path)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "gate_proj", "up_proj", "down_proj"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(stock, config)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model = peft.PeftModel.from_pretrained(
        load_streamed(folder, device_map="disk"), tmp_path / "adapter", device_map={"": "cpu"}
    )
    tiny.assert_same(logits(model), logits(adapted))
    model = load_streamed(folder, device_map="disk")
    model.load_adapter(str(tmp_path / "adapter"))
    tiny.assert_same(logits(model), logits(adapted))


def test_config_overrides(tmp_path):
    plain = save(tmp_path, "llama")
    yarn = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 16}
    for overrides in ({"rope_parameters": yarn}, {"num_hidden_layers": 2}):
        expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path, **copy.deepcopy(overrides)))
        tiny.assert_different(expected, logits(plain))
        tiny.assert_same(logits(load_streamed(tmp_path, device_map="disk", **overrides)), expected)
        tiny.assert_same(
            logits(load_streamed(tmp_path, config=AutoConfig.from_pretrained(tmp_path, **overrides))), expected
        )
    with pytest.raises(TypeError, match="rope_paramters"):
        load_streamed(tmp_path, rope_paramters=yarn)


def test_overrides_reach_a_nested_text_config(tmp_path):
    architectures.save_tiny("gemma4", tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, text_config={"sliding_window": 3})
    for overrides in ({"sliding_window": 3}, {"text_config": {"sliding_window": 3}}):
        tiny.assert_same(architectures.run(load_streamed(tmp_path, **overrides)), architectures.run(stock))
    with pytest.raises(TypeError, match="sliding_widow"):
        load_streamed(tmp_path, text_config={"sliding_widow": 3})


@torch.no_grad()
def test_a_text_encoder_is_the_class_that_its_config_names(tmp_path):
    config = transformers.UMT5Config(vocab_size=300, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    stock = transformers.UMT5EncoderModel(config).eval()
    stock.save_pretrained(tmp_path)
    tiny.assert_same(load_streamed(tmp_path, device_map="disk")(IDS)[0], stock(IDS)[0])


@torch.no_grad()
def test_a_weight_that_is_used_without_calling_its_module_is_read(tmp_path):
    stock, hidden = save(tmp_path, "llama"), torch.randn(2, 64)
    weight = load_streamed(tmp_path, device_map={"": "cpu", "lm_head": "disk"}).lm_head.weight
    assert weight.is_meta
    for use in (lambda w: torch.nn.functional.linear(hidden, w), lambda w: hidden @ w.T, lambda w: w[-2, :5]):
        tiny.assert_same(use(weight), use(stock.lm_head.weight))


def test_chat_plan_and_check(tmp_path, capsys, monkeypatch):
    folder, stock = save_fp8(tmp_path)
    save_with_tokenizer(stock, tmp_path / "plain")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "plain")
    tokenizer.add_tokens([f"w{number}" for number in range(300)])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} ? {% endfor %}"
    tokenizer.save_pretrained(folder)
    adapted = with_adapter(stock, tmp_path / "adapter")

    def expected(model, text):
        ids = tokenizer(text, return_tensors="pt").input_ids
        return tokenizer.decode(model.generate(input_ids=ids, max_new_tokens=4)[0, ids.shape[1] :])

    def output_of(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    chat = ["chat", "-m", folder, "--max-memory", "200KB", "--max-new-tokens", "4"]
    first = expected(stock, "dog ? red ?")
    monkeypatch.setattr("sys.stdin", io.StringIO("red\nw7\n"))
    answers = output_of(*chat, "--system-prompt", "dog").out.splitlines()
    assert answers == [first, expected(stock, f"dog ? red ? {first} ? w7 ?")]
    assert expected(adapted, "red ?") != expected(stock, "red ?")
    assert output_of(*chat, "red", "--lora", tmp_path / "adapter").out.strip() == expected(adapted, "red ?")
    assert output_of(*chat, "red", "--lora", f"{tmp_path / 'adapter'}:0").out.strip() == expected(stock, "red ?")
    assert "no switch for thinking" in output_of(*chat, "red", "--think", status=2).err
    assert "only text" in output_of(*chat, "red", "-i", "cat.png", status=2).err

    plan = json.loads(output_of("plan", folder, "--json").out)
    assert plan["quantized"] and plan["weight_bytes"] <= stored_bytes(folder)
    report = output_of("check", folder, "--max-memory", "200KB").out
    assert "Qwen3MoeForCausalLM" in report and "skipped" not in report and "streamed differs" in report
    name = "model.layers.0.self_attn.o_proj.weight"
    tiny.rewrite_tensors(folder, lambda tensors: tensors[name].view(torch.uint8).fill_(127))  # NaN
    assert "FAILED: weights, layer, answer" in output_of("check", folder, status=1).out
