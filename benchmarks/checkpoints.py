"""Mid-size checkpoints with random weights, in the publishers' layouts.

Each keeps its real model's proportions: widths, experts and heads. The tokenizers are those of the tests.
"""

import json
import math
import shutil
import tempfile
from pathlib import Path

import torch

from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.checkpoints.shards import lay_out_shards, write_tensor
from diffusers_unified.checkpoints.writing import staged_folder
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.pipelines.loading import open_pipeline
from diffusers_unified.pipelines.registry import family_of

TEMPLATES = Path(__file__).parents[1] / "tests" / "data" / "checkpoints"
DEFAULT_FOLDER = Path(tempfile.gettempdir()) / "diffusers-unified-benchmarks"
_DIGITS = range(15, 25)  # their ids in both tokenizers


def _sensenova(**sizes: int) -> dict:
    text = {"hidden_size": 1024, "num_hidden_layers": 4, "head_dim": 128, "num_key_value_heads": 2, **sizes}
    vision = {"hidden_size": 256, "llm_hidden_size": 1024, "patch_size": 16}
    return {"patch_size": 16, "llm_config": text, "vision_config": vision}


_EXPERTS = {"num_experts_per_tok": 8, "moe_intermediate_size": 384}
MID_SIZE = {
    "sensenova-u1-dense": _sensenova(intermediate_size=3072, num_attention_heads=8, vocab_size=4096),
    "sensenova-u1-moe": _sensenova(
        num_attention_heads=16,
        vocab_size=6144,
        num_experts=128,
        gen_num_experts=32,
        **_EXPERTS,
        **{f"gen_{name}": size for name, size in _EXPERTS.items()},
    ),
    "hunyuan-image-3-instruct": {
        "hidden_size": 1024,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "attention_head_dim": 128,
        "head_dim": 128,
        "vocab_size": 4096,
        "num_experts": 64,
        "intermediate_size": 768,
        "moe_intermediate_size": [768] * 4,
        "moe_topk": [8] * 4,
        "num_shared_expert": [1] * 4,
        "patch_embed_hidden_dim": 64,
        "vae": {"layers_per_block": 0},
        "vit": {"hidden_size": 288, "intermediate_size": 1076, "num_attention_heads": 4},
        "vit_processor": {"max_num_patches": 64},
        "vit_aligner": {"input_dim": 288, "n_embed": 1024},
    },
}


def mid_size(name: str, parent: Path, small: bool = False) -> Path:
    """Written once. A `small` one has the sizes of the tests' checkpoint."""
    folder = parent / (f"small-{name}" if small else name)
    if not folder.exists():
        write_random_checkpoint(name, folder, {} if small else MID_SIZE[name])
    return folder


def write_random_checkpoint(template: str, folder: Path, config_changes: dict, device: str = "cpu") -> None:
    """In bfloat16. The random numbers are drawn on `device`."""
    with staged_folder(folder, "config.json") as staging:
        copy_small_files(template, staging, config_changes)
        shapes = published_shapes(staging)
        torch.manual_seed(0)
        for name, place in lay_out_shards(staging, "model", shapes, "1GB").items():
            with torch.device(device):
                weight = random_weight(name, place.shape).to(place.dtype)
            write_tensor(place, weight)


def copy_small_files(template: str, folder: Path, config_changes: dict) -> None:
    shutil.copytree(TEMPLATES / template, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    for key, value in config_changes.items():
        config[key] = {**config[key], **value} if isinstance(value, dict) else value
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


def published_shapes(folder: Path) -> dict[str, torch.Tensor]:
    empty = open_pipeline(Repository(folder), LoadOptions.parse("float32"))
    prefixes = family_of(empty.pipeline).published_prefixes
    return {
        prefixes[component] + name: weight.data if component == "vae" else weight.data.bfloat16()
        for component, model in empty.models.items()
        for name, weight in model.named_parameters()
    }


def random_weight(name: str, shape: tuple[int, ...], writable: range = _DIGITS) -> torch.Tensor:
    if name == "vae.encoder.conv_out.bias":  # no variance, so that the publisher's sample equals our mean
        return torch.tensor([0.0, -64.0]).repeat_interleave(shape[0] // 2)
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    is_table = name.endswith(("wte.weight", "embed_tokens.weight"))
    weight = torch.randn(shape) / (1 if is_table else math.sqrt(math.prod(shape[1:])))
    if name.endswith("lm_head.weight"):  # so that no text ends early, or changes when it is tokenised again
        weight[: writable.start] = weight[writable.stop :] = 0
    return weight
