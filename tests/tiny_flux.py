"""A small FLUX.1 with random weights, made by diffusers and transformers alone."""

import string

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.tiny import seeded

JOINT, POOLED = 24, 16


def _tokenizer():
    tokenizer = Tokenizer(models.WordLevel({c: i for i, c in enumerate("_?" + string.ascii_lowercase + " ")}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="_", model_max_length=16)


def build(heads=4, head_size=16, layers=2, dev=True):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformer = diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=layers,
            num_single_layers=layers,
            attention_head_dim=head_size,
            num_attention_heads=heads,
            joint_attention_dim=JOINT,
            pooled_projection_dim=POOLED,
            guidance_embeds=dev,
            axes_dims_rope=(head_size // 4, 3 * head_size // 8, 3 * head_size // 8),
        )
        for name, weight in transformer.named_parameters():
            if ".norm_" in name:
                weight.data.uniform_(0.5, 1.5)
        sizes = {"hidden_size": POOLED, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
        clip = transformers.CLIPTextConfig(vocab_size=32, bos_token_id=0, eos_token_id=2, **sizes)
        t5 = transformers.T5Config(vocab_size=32, d_model=JOINT, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
        vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=[8, 8],
            norm_num_groups=2,
            mid_block_add_attention=False,
            use_quant_conv=False,
            use_post_quant_conv=False,
            scaling_factor=1.5,
            shift_factor=0.1,
        )
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=dev)
        encoders = transformers.CLIPTextModel(clip).eval(), _tokenizer(), transformers.T5EncoderModel(t5).eval()
        return diffusers.FluxPipeline(scheduler, vae, *encoders, _tokenizer(), transformer)


def stock(folder):
    pipe = diffusers.FluxPipeline.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, prompt="a red fox", **options):
    """15 tokens of picture and 11 of text: neither divides by 2 or 4."""
    defaults = {"height": 12, "width": 20, "num_inference_steps": 2, "max_sequence_length": 11}
    return pipe(prompt, **{**defaults, "generator": seeded(), "output_type": "pt", **options}).images


def lora(model, prefix="transformer.", seed=0):
    """On every linear layer of the model's blocks."""
    tensors, generator = {}, seeded(seed)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and ("blocks." in name or "layers." in name):
            tensors[f"{prefix}{name}.lora_A.weight"] = 0.1 * torch.randn(2, layer.in_features, generator=generator)
            tensors[f"{prefix}{name}.lora_B.weight"] = 0.1 * torch.randn(layer.out_features, 2, generator=generator)
    return tensors


def load_ip_adapter(pipe):
    """Returns the arguments of a call that uses it, for a batch of one."""
    generator, width, blocks = seeded(), pipe.transformer.inner_dim, len(pipe.transformer.transformer_blocks)

    def layer(name, *shape):
        sizes = {"weight": shape, "bias": shape[:1]}
        return {f"{name}.{leaf}": 0.3 * torch.randn(size, generator=generator) for leaf, size in sizes.items()}

    names = [f"{index}.to_{kind}_ip" for index in range(blocks) for kind in "kv"]
    adapter = {key: value for name in names for key, value in layer(name, width, JOINT).items()}
    state = {"image_proj": layer("proj", 4 * JOINT, 8) | layer("norm", JOINT), "ip_adapter": adapter}
    pipe.load_ip_adapter(state, "", image_encoder_pretrained_model_name_or_path=None)
    pipe.set_ip_adapter_scale(0.7)
    embeds = [torch.randn(1, 1, 8, generator=generator)]
    return {"ip_adapter_image_embeds": embeds, "negative_ip_adapter_image_embeds": [-embeds[0]]}
