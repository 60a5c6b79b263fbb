"""`load_streamed` on the transformers of diffusers, against the stock model with all in memory."""

import diffusers
import pytest
import torch

from diffusers_unified import load_streamed, streaming_stats
from tests import tiny

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2, "num_layers": 4}


def noise(*shape):
    return torch.randn(shape, generator=tiny.seeded())


def qwen_image():
    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 16, "axes_dims_rope": (8, 4, 4)}
    inputs = {"hidden_states": noise(1, 4, 16), "img_shapes": [(1, 2, 2)], "timestep": torch.tensor([0.5])}
    return diffusers.QwenImageTransformer2DModel(**HEADS, **sizes), inputs


def flux_2():
    sizes = {"in_channels": 8, "num_single_layers": 2, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 4, 4)}
    inputs = {
        "hidden_states": noise(1, 4, 8),
        "img_ids": torch.arange(16).view(4, 4),
        "txt_ids": torch.ones(5, 4).long(),
    }
    inputs |= {"timestep": torch.tensor([0.5]), "guidance": torch.tensor([3.0])}
    return diffusers.Flux2Transformer2DModel(**HEADS, **sizes), inputs


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32, "rope_max_seq_len": 32}
    inputs = {"hidden_states": noise(1, 4, 2, 4, 4), "timestep": torch.tensor([500])}
    return diffusers.WanTransformer3DModel(**HEADS, **sizes), inputs


@torch.no_grad()
def predict(model, inputs):
    inputs = inputs | {"encoder_hidden_states": noise(1, 5, 16)}
    inputs |= {name: inputs[name].to(model.dtype) for name in ("hidden_states", "encoder_hidden_states")}
    return model(**inputs).sample


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [qwen_image, flux_2, wan])
def test_equals_the_stock_model(make, dtype, tmp_path):
    model, inputs = make()
    model.to(dtype).save_pretrained(tmp_path / "transformer", max_shard_size="50KB")
    stock = type(model).from_pretrained(tmp_path, subfolder="transformer", torch_dtype=dtype)
    budget = sum(weight.nbytes for weight in stock.parameters()) * 2 // 3
    streamed = load_streamed(tmp_path, subfolder="transformer", max_memory={"cpu": budget})
    assert type(streamed) is type(stock) and streamed.dtype == dtype
    tiny.assert_same(predict(streamed, inputs), predict(stock, inputs))
    assert streaming_stats(streamed).bytes_read and streaming_stats(streamed).peak_bytes <= budget


@pytest.mark.parametrize("make", [qwen_image, wan])
def test_in_the_stock_pipeline_with_an_adapter(make, tmp_path):
    model, _ = make()
    model.save_pretrained(tmp_path)
    vae_class, pipeline_class = diffusers.AutoencoderKLWan, diffusers.WanPipeline
    call = {"prompt_embeds": noise(1, 5, 16), "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
    if make is wan:
        call |= {"num_frames": 5, "negative_prompt_embeds": -noise(1, 5, 16)}
    else:
        vae_class, pipeline_class = diffusers.AutoencoderKLQwenImage, diffusers.QwenImagePipeline
        call |= {"prompt_embeds_mask": torch.ones(1, 5), "true_cfg_scale": 1.0}
    vae = vae_class(base_dim=4, z_dim=4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4)
    layer = next(name for name, _ in model.named_modules() if name.endswith("to_v"))
    adapter = {f"transformer.{layer}.lora_A.weight": noise(2, 32), f"transformer.{layer}.lora_B.weight": noise(32, 2)}

    results = []
    for transformer in (model.eval(), load_streamed(tmp_path, device_map="disk")):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        pipe = pipeline_class(transformer=transformer, vae=vae, scheduler=scheduler, tokenizer=None, text_encoder=None)
        plain = pipe.to("cpu")(**call, generator=tiny.seeded())[0]
        pipe.load_lora_weights(dict(adapter))
        results.append((plain, pipe(**call, generator=tiny.seeded())[0]))
    tiny.assert_different(*results[0])
    tiny.assert_same(*results)


def test_from_the_hub_with_overrides_and_mistakes(hub, tmp_path):
    model, inputs = wan()
    model.save_pretrained(tmp_path / "transformer")
    (tmp_path / "model_index.json").write_text('{"_class_name": "WanPipeline"}', encoding="utf-8")
    hub.publish("maker/video", tmp_path)
    stock = type(model).from_pretrained(tmp_path, subfolder="transformer", eps=0.5)
    tiny.assert_different(predict(stock, inputs), predict(model, inputs))
    streamed = load_streamed("maker/video", subfolder="transformer", device_map="disk", eps=0.5)
    tiny.assert_same(predict(streamed, inputs), predict(stock, inputs))
    packed = load_streamed(tmp_path / "transformer", quantization_config="int8")
    assert 0 < (predict(packed, inputs) - predict(model, inputs)).abs().max() < 0.1
    with pytest.raises(TypeError, match="epsilon"):
        load_streamed(tmp_path / "transformer", epsilon=0.5)
    with pytest.raises(ValueError, match="subfolder='transformer'"):
        load_streamed(tmp_path)
    tiny.edit_json(tmp_path / "transformer" / "config.json", lambda config: config.update(_class_name="Unknown"))
    with pytest.raises(ValueError, match="no model of diffusers"):
        load_streamed(tmp_path / "transformer")
