"""Stream every mixture of experts that transformers has, on a tiny config, and compare it with the stock model.

    python -m benchmarks.architectures [--fp8] [MODEL_TYPE ...]

Each model is saved by `save_pretrained`, in its publisher's layout. With every weight on disk, it must give the logits
of transformers' own loader, and its greedy tokens. The exit status is 1 if any is wrong or fails without a refusal.
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.models.auto.configuration_auto import model_type_to_module_name

from diffusers_unified import load_streamed, streaming_stats

from .tiny_configs import tiny_config

_MAX_PARAMETERS = 20_000_000
_MAX_MEMORY = 8 * 2**30
_HAS_EXPERTS = re.compile(r"^class \w*(Experts?|MoE|Moe|SparseMLP)\w*\(nn\.Module", re.MULTILINE)
_MAPPINGS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
)
_BORROW_EXPERTS = ("kimi_k25", "param2moe", "sarvam_moe")  # their text model is another architecture's
_BLOCK = 16


def expert_architectures() -> list[str]:
    """The model types that have a head for text, and experts in their own code or in their text model's."""
    models = Path(transformers.__file__).parent / "models"
    with_experts = set()
    for file in models.glob("*/modeling_*.py"):
        if _HAS_EXPERTS.search(file.read_text(encoding="utf-8")):
            with_experts.add(file.parent.name)
    found = []
    for model_type in sorted(CONFIG_MAPPING.keys()):
        module = model_type_to_module_name(model_type)
        has_experts = module in with_experts or "moe" in model_type or model_type in _BORROW_EXPERTS
        if has_experts and published_class(model_type):
            found.append(model_type)
    return found


def published_class(model_type: str) -> type[PreTrainedModel] | None:
    """With the vision tower, if the architecture has one."""
    config_class = CONFIG_MAPPING[model_type]
    for name in _MAPPINGS:
        mapping = getattr(transformers, name)
        if config_class in mapping:
            return mapping[config_class]
    return None


def save_tiny(model_type: str, folder: Path) -> type[PreTrainedModel]:
    """Returns the class that was saved."""
    model_class = published_class(model_type)
    config = tiny_config(model_type)
    with torch.device("meta"):
        size = model_class(config).num_parameters()
    if size > _MAX_PARAMETERS:
        raise MemoryError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = model_class(config)
    for tensor in model.parameters():  # many start as zeros or ones, which would hide a mix-up
        tensor.data += 0.05 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return model_class


def pack_as_fp8(folder: Path, packed_folder: Path) -> None:
    """Write the projections as block FP8, and round those in `folder` to the same values."""
    tensors = load_file(folder / "model.safetensors")
    packed = dict(tensors)
    for name, weight in tensors.items():
        is_projection = re.search(r"(_proj(_with_mqa)?|\.w[123])(\.weight)?$", name)
        if is_projection and weight.ndim > 1 and not re.search("vis|audio|norm", name):
            grid = [-(-side // _BLOCK) for side in weight.shape[-2:]]
            scales = 1e-3 * (1 + torch.rand(*weight.shape[:-2], *grid))
            spread = scales.repeat_interleave(_BLOCK, -2).repeat_interleave(_BLOCK, -1)
            spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
            packed[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            packed[f"{name}_scale_inv"] = scales
            tensors[name] = packed[name].float() * spread
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}
    config.save_pretrained(packed_folder)
    save_file(packed, packed_folder / "model.safetensors", {"format": "pt"})
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


@torch.no_grad()
def run(model: PreTrainedModel) -> list[torch.Tensor]:
    """The logits of a prompt, and those of three greedy tokens after it."""
    model = getattr(model, "thinker", model)  # of a model that also speaks, the part that writes
    ids = torch.randint(3, 60, (1, 12), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    decoder_inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)  # a text diffusion model starts from noise
    logits = [model(**inputs, **decoder_inputs).logits]
    if isinstance(model, transformers.GenerationMixin):
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        logits += model.generate(**inputs, **options).logits
    return logits


def compare(model_type: str, folder: Path, fp8: bool = False) -> tuple[str, str]:
    """The verdict, and its reason."""
    plain = folder / "plain"
    try:
        model_class = save_tiny(model_type, plain)
        if fp8:
            pack_as_fp8(plain, folder / "fp8")
        expected = run(model_class.from_pretrained(plain))
        if not expected[0].isfinite().all():
            raise ArithmeticError("the stock model gives NaN")
    except Exception as error:
        return "not built", _one_line(error)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = load_streamed(folder / "fp8" if fp8 else plain, device_map="disk")
    except ValueError as error:
        return "refused", _one_line(error)
    try:
        torch.testing.assert_close(run(model), expected, atol=1e-4, rtol=1e-4)
    except AssertionError as error:
        return "wrong", _one_line(error)
    if not streaming_stats(model).bytes_read:
        return "wrong", "nothing was streamed"
    whole_layers = any("layers stream whole" in str(warning.message) for warning in caught)
    return "right, by whole layers" if whole_layers else "right", ""


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:240]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    parser.add_argument("--fp8", action="store_true", help="store the projections as block FP8")
    arguments = parser.parse_args()
    import resource  # Windows has none, and the tests import this module

    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    by_verdict = defaultdict(list)
    for model_type in arguments.model_types or expert_architectures():
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, reason = compare(model_type, Path(folder), arguments.fp8)
            except Exception as error:
                verdict, reason = "failed", _one_line(error)
        by_verdict[verdict].append(model_type)
        print(f"{model_type}: {verdict} {reason}", file=sys.stderr, flush=True)
    print(f"transformers {transformers.__version__}\n\n| Verdict | Count | Model types |\n|---|---|---|")
    for verdict, model_types in by_verdict.items():
        print(f"| {verdict} | {len(model_types)} | {', '.join(model_types)} |")
    return int("wrong" in by_verdict or "failed" in by_verdict)


if __name__ == "__main__":
    sys.exit(main())
