"""Run a full-size model from sparse files, and compare its memory and reads with the planner's forecast.

python -m benchmarks.rehearsal FOLDER --budget 9GiB [--int4 | --w4a8] [--train] [--layers N]

FOLDER holds a release's config.json, its generation_config.json if it has one, and tensors.json.gz, which maps each
tensor's name to its dtype and shape. Most weights are holes that read as zeros and cost no disk time, so this shows
memory and byte counts, never speed. Unix only.
"""

import argparse
import gzip
import json
import re
import resource
import shutil
import subprocess
import sys
import time
import warnings
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from peft import LoraConfig

from diffusers_unified import QuantizationConfig, UnifiedPipeline, streaming_stats, training_loss
from diffusers_unified.checkpoints.folder import list_tensors
from diffusers_unified.checkpoints.header import DTYPES, StoredTensor, read_header
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.checkpoints.shards import encode_header, write_tensor
from diffusers_unified.checkpoints.writing import staged_file, staged_folder
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.memory.budget import parse_bytes
from diffusers_unified.quantization.row_formats import W4A8
from diffusers_unified.tools.convert import PipelineConversion

from .checkpoints import DEFAULT_FOLDER, copy_small_files, random_weight

# Real bytes for whatever makes tokens differ, so that routing spreads.
_RANDOM = ("gate.wg.weight", "gate.weight", "patch_embed.model.0.weight", "patch_embed.model.1.skip_connection.weight")
_RANDOM_AT_FIRST = ("wte.weight", "embed_tokens.weight", "lm_head.weight")
_DECODER_LAYER = re.compile(r"(?:language_model\.)?model\.layers\.(\d+)\.")
_COMPANION_PREFIXES = ("vae.", "vision_model.", "lm_head.", "model.ln_f.")
_W4A8_LAYER = re.compile(r"\.(qkv_proj|o_proj|gate_and_up_proj|down_proj)\.weight")
_TOKENS = 512  # of the tests' tokenizers
_GIB = 2**30


def write_sparse_checkpoint(release: Path, folder: Path, layers: int | None = None) -> None:
    """With `layers`, the decoder has only its first ones."""
    listed = json.loads(gzip.decompress((release / "tensors.json.gz").read_bytes()))
    if layers:
        listed = {name: entry for name, entry in listed.items() if _layer_index(name) < layers}
    shapes = {name: torch.empty(shape, dtype=DTYPES[dtype], device="meta") for name, (dtype, shape) in listed.items()}
    split = split_torch_state_dict_into_shards(shapes, max_shard_size="5GB")
    torch.manual_seed(0)
    with staged_folder(folder, "config.json") as staging:
        copy_small_files(
            "hunyuan-image-3-distil" if "model.wte.weight" in listed else "sensenova-u1-dense", staging, {}
        )
        for config in release.glob("*config.json"):
            shutil.copyfile(config, staging / config.name)
        if layers:
            _shorten_config(staging / "config.json", layers)
        for file, names in split.filename_to_tensors.items():
            with (staging / file).open("wb") as stream:
                stream.write(encode_header({name: shapes[name] for name in names}))
                for name in names:
                    end = stream.tell() + shapes[name].nbytes
                    stream.write(_real_bytes(name, shapes[name]))
                    stream.seek(end)
                stream.truncate()
        index = json.dumps({"weight_map": split.tensor_to_filename})
        (staging / "model.safetensors.index.json").write_text(index, encoding="utf-8")


def _layer_index(name: str) -> int:
    """-1 for a tensor outside the decoder's layers."""
    match = _DECODER_LAYER.match(name)
    return int(match[1]) if match else -1


def _shorten_config(file: Path, layers: int) -> None:
    config = json.loads(file.read_text(encoding="utf-8"))
    decoder = config.get("llm_config", config)
    decoder["num_hidden_layers"] = min(layers, decoder["num_hidden_layers"])
    for key in ("moe_intermediate_size", "moe_topk", "num_shared_expert"):  # HunyuanImage-3.0 has one for each layer
        if isinstance(decoder.get(key), list):
            decoder[key] = decoder[key][:layers]
    file.write_text(json.dumps(config), encoding="utf-8")


def write_sparse_int4(original: Path, folder: Path) -> None:
    """The folder that `convert --quantize int4` would write, with holes for what is all zeros."""
    options = LoadOptions(quantization=QuantizationConfig("int4"))
    conversion = PipelineConversion(Repository(original, local_files_only=True), options)
    with conversion.staged(folder) as staging:
        places = conversion.lay_out(staging, None)
        for weight in conversion.copied_weights:
            _copy_real_bytes(weight.name, weight.stored, places[weight.name])
        conversion.write_small_files(staging, folder, repo_id=None)


def write_sparse_w4a8(original: Path, file: Path) -> None:
    """HunyuanImage-3.0 as ComfyUI has it: stacked experts, unaligned, and no VAE, vision tower or text head."""
    shapes: dict[str, torch.Tensor] = {}
    marks: dict[str, torch.Tensor] = {}
    listed = list_tensors(original)
    experts = json.loads((original / "config.json").read_text(encoding="utf-8"))["num_experts"]
    for name, stored in listed.items():
        if name.startswith(_COMPANION_PREFIXES) or re.search(r"\.experts\.[1-9]", name):
            continue
        if not _W4A8_LAYER.search(name):
            shapes[name] = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
            continue
        layer = name.removesuffix(".weight").replace("experts.0.", "experts_").replace("s_gate_and_up", "s_gate_up")
        stack = (experts,) if ".experts_" in layer else ()
        for leaf, part in W4A8(*stored.shape, rotation=256, group=16, has_codebook=True).layout().items():
            dtype = torch.int8 if leaf == "weight" else part.dtype
            shapes[f"{layer}.{leaf}"] = torch.empty(*stack, *part.shape, dtype=dtype, device="meta")
        mark = torch.frombuffer(bytearray(b'{"format": "asym_w4a8_int8"}'), dtype=torch.uint8)
        shapes[f"{layer}.comfy_quant"] = marks[f"{layer}.comfy_quant"] = mark

    header = encode_header(shapes)[8:] + b" "
    with staged_file(file) as staging:
        with staging.open("wb") as stream:
            start = stream.write(len(header).to_bytes(8, "little") + header)
            stream.truncate(start + sum(tensor.nbytes for tensor in shapes.values()))
        for name, place in read_header(staging).items():
            if name in marks:
                write_tensor(place, marks[name])
            elif name in listed:
                _copy_real_bytes(name, listed[name], place)


def _copy_real_bytes(name: str, stored: StoredTensor, place: StoredTensor) -> None:
    if name.endswith(_RANDOM_AT_FIRST):
        write_tensor(place, stored.rows(0, _TOKENS).read())
    elif len(stored.shape) == 1 or name.endswith(_RANDOM):
        write_tensor(place, stored.read())


def _real_bytes(name: str, like: torch.Tensor) -> bytes:
    if name.endswith("mlp.2.bias"):  # all that is left of the tokens for time and guidance
        return torch.randn(like.shape).to(like.dtype).view(torch.uint8).numpy().tobytes()
    if like.ndim > 1 and not name.endswith(_RANDOM + _RANDOM_AT_FIRST):
        return b""
    shape = like[:_TOKENS].shape if name.endswith(_RANDOM_AT_FIRST) else like.shape
    return random_weight(name, shape, writable=range(256)).to(like.dtype).view(torch.uint8).numpy().tobytes()


def load(folder: Path, args: argparse.Namespace) -> UnifiedPipeline:
    if args.w4a8:
        return UnifiedPipeline.from_single_file(w4a8_file(folder), config=folder, max_memory={"cpu": args.budget})
    return UnifiedPipeline.from_pretrained(folder, max_memory={"cpu": args.budget})


def w4a8_file(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-w4a8.safetensors")


def rehearse(folder: Path, args: argparse.Namespace) -> dict[str, float]:
    started = time.perf_counter()
    pipeline = load(folder, args)
    loading, after_tokens, after_steps = time.perf_counter() - started, [], []

    def read_so_far() -> int:
        return streaming_stats(pipeline).bytes_read

    counter = SimpleNamespace(put=lambda _: after_tokens.append(read_so_far()), end=lambda: None)
    common = {"system_prompt": "", "generator": torch.Generator().manual_seed(0)}
    pipeline.generate_text("a", max_new_tokens=args.tokens, top_k=200, temperature=5.0, streamer=counter, **common)
    size = {"height": args.side, "width": args.side, "num_inference_steps": 2, "think": False}
    pipeline("a", callback_on_step_end=lambda *_: after_steps.append(read_so_far()), **size, **common)
    tokens = [after - before for before, after in pairwise(after_tokens[1:])]
    return {
        "loading": loading,
        "peak": peak_bytes(),
        "token": sum(tokens) / len(tokens),
        "step": after_steps[1] - after_steps[0],
    }


def rehearse_training(folder: Path, args: argparse.Namespace) -> None:
    pipeline = load(folder, args)
    model = pipeline.transformer
    model.add_adapter(LoraConfig(r=16, target_modules=r".*(self_attn|shared_mlp)\.\w+_proj(_mot_gen)?"))
    model.gradient_checkpointing_enable()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()
    example = {"prompt": "a", "target_image": torch.rand(3, args.side, args.side)}
    loss = training_loss(pipeline, example, system_prompt="")
    forward = streaming_stats(pipeline).bytes_read
    loss.backward()
    torch.optim.AdamW(weights).step()
    print(
        f"One training step at {args.side} x {args.side}: peak {peak_bytes() / _GIB:.2f} GiB. It read "
        f"{forward / _GIB:.1f} GiB forwards and {(streaming_stats(pipeline).bytes_read - forward) / _GIB:.1f} GiB "
        f"backwards. {sum(weight.grad is not None for weight in weights)} of {len(weights)} matrices got a gradient."
    )


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path)
    parser.add_argument("--budget", required=True, help="for weights")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the checkpoint")
    parser.add_argument("--side", type=int, default=64, help="of the picture")
    parser.add_argument("--tokens", type=int, default=5)
    parser.add_argument("--layers", type=int, help="how many of the decoder's to keep (default: all)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--int4", action="store_true", help="on the quantised checkpoint")
    form.add_argument("--w4a8", action="store_true", help="on one file in ComfyUI's W4A8 (HunyuanImage-3.0)")
    parser.add_argument("--train", action="store_true", help="take one step of LoRA training instead")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*far from the area")
    folder = args.folder / f"sparse-{args.release.name}"
    if args.layers:
        folder = folder.with_name(f"{folder.name}-{args.layers}-layers")
    if not folder.exists():
        write_sparse_checkpoint(args.release, folder, args.layers)
    if args.int4:
        original, folder = folder, folder.with_name(f"{folder.name}-int4")
        if not folder.exists():
            write_sparse_int4(original, folder)
    if args.w4a8 and not w4a8_file(folder).exists():
        write_sparse_w4a8(folder, w4a8_file(folder))
    cap = parse_bytes(args.budget) + 5 * _GIB  # so that a fault ends this process, not the machine
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    if args.train:
        return rehearse_training(folder, args)

    options = ["--json", f"--max-memory=cpu={args.budget}", f"--size={args.side}x{args.side}"]
    model = [w4a8_file(folder), "--config", folder] if args.w4a8 else [folder]
    plan = json.loads(subprocess.check_output([sys.executable, "-m", "diffusers_unified", "plan", *model, *options]))
    measured = rehearse(folder, args)

    print(f"{args.release.name}, {plan['weight_bytes'] / _GIB:.1f} GiB, loaded in {measured['loading']:.0f} s")
    print("| GiB | Measured | Forecast | Error |")
    forecasts = {"peak": plan["peak_bytes"], "token": plan["token"]["disk_bytes"], "step": plan["step"]["disk_bytes"]}
    for name, forecast in forecasts.items():
        print(
            f"| {name} | {measured[name] / _GIB:.2f} | {forecast / _GIB:.2f} | {forecast / measured[name] - 1:+.1%} |"
        )


if __name__ == "__main__":
    main()
