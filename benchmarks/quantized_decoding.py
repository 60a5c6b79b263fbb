"""Decode with Granite MoE in int4 and in bfloat16, streamed and resident, beside llama.cpp.

python -m benchmarks.quantized_decoding [--llama-cpp FOLDER_OF_ITS_PROGRAMS] [--profile]

Linux only. llama.cpp's side needs the `gguf` package. Streamed reads are direct, so the page cache helps neither side.
"""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer

from diffusers_unified import QuantizationConfig, load_streamed
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.memory.buffers import DIRECT_VARIABLE
from diffusers_unified.tools.convert import convert_checkpoint

from .checkpoints import DEFAULT_FOLDER
from .language_models import GRANITE, download
from .small import parse_arguments
from .streamed_decoding import PROMPT, decode
from .timing import describe_machine


def write_gguf(original: Path, file: Path) -> None:
    """For timing only: it has no tokenizer."""
    import gguf

    config, writer = AutoConfig.from_pretrained(original), gguf.GGUFWriter(file, "granitemoe")
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": 4096,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "attention_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logits_scaling,
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
    }
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config.num_hidden_layers)
    with safe_open(original / "model.safetensors", "pt") as stored:
        for key in stored.keys():  # noqa: SIM118
            tensor = stored.get_tensor(key).to(torch.float32 if "norm" in key or "router" in key else torch.float16)
            if "input_linear" in key:
                for half, own in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                    writer.add_tensor(f"blk.{key.split('.')[2]}.ffn_{half}_exps.weight", own.contiguous().numpy())
            else:
                writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def prepare(original: Path, folder: Path, llama_cpp: Path | None) -> None:
    for name, modules in (("granite-int4", None), ("granite-int4-all", "all")):
        if not (folder / name / "config.json").exists():
            convert_checkpoint(
                Repository(original), folder / name, LoadOptions(quantization=QuantizationConfig(modules=modules))
            )
    if llama_cpp and not (folder / "granite-q4.gguf").exists():
        write_gguf(original, whole := folder / "granite-f16.gguf")
        command = [llama_cpp / "llama-quantize", whole, folder / "granite-q4.partial", "Q4_K_M"]
        subprocess.run(command, check=True, capture_output=True)
        (folder / "granite-q4.partial").rename(folder / "granite-q4.gguf")
        whole.unlink()


def llama_seconds(programs: Path, file: Path, tokens: int) -> float:
    options = f"-p 0 -n {tokens} -r 1 -t {torch.get_num_threads()} -mmp 0 -o json".split()
    report = subprocess.run([programs / "llama-bench", "-m", file, *options], check=True, capture_output=True).stdout
    return 1 / json.loads(report)[0]["avg_ts"]


def profile(model: torch.nn.Module, ids: torch.Tensor) -> None:
    cache, count = model(ids).past_key_values, 8
    with torch.profiler.profile() as recorded:
        for token in ids[0, :count]:
            model(token.view(1, 1), past_key_values=cache)
    events = sorted(recorded.key_averages(), key=lambda event: -event.self_cpu_time_total)
    for event in events[:4]:
        print(f"{event.key}: {event.count // count} calls, {event.self_cpu_time_total / count / 1000:.1f} ms a token")
    rest = sum(event.self_cpu_time_total for event in events[4:]) / count / 1000
    print(f"other operations: {sum(event.count for event in events[4:]) // count} calls, {rest:.1f} ms a token")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the quantised models")
    parser.add_argument("--budgets", nargs="+", default=["900MB", "500MB"])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--profile", action="store_true", help="of a resident int4 token")
    args = parse_arguments(parser, folder=DEFAULT_FOLDER / "small", budgets=["170MB"], tokens=3, repeats=1)
    original = download(GRANITE, args.small)
    prepare(original, args.folder, args.llama_cpp)
    tokenizer, messages = AutoTokenizer.from_pretrained(original), [{"role": "user", "content": PROMPT}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    os.environ[DIRECT_VARIABLE] = "1"

    folders = {"bfloat16": original, "int4 experts": args.folder / "granite-int4"}
    settings = [(label, folder, budget) for budget in (*args.budgets, None) for label, folder in folders.items()]
    settings.append(("int4 experts and attention", args.folder / "granite-int4-all", None))
    results: dict[str, list[tuple[float, float]]] = {}
    for _ in range(args.repeats):
        for label, folder, budget in settings:
            run = decode(load_streamed(folder, max_memory={"cpu": budget or "1TB"}), ids, args.tokens, [])
            results.setdefault(f"{label}, {budget or 'resident'}", []).append((run.seconds, run.bytes_read))
        if args.llama_cpp:
            seconds = llama_seconds(args.llama_cpp, args.folder / "granite-q4.gguf", args.tokens)
            results.setdefault("llama.cpp Q4_K_M, resident", []).append((seconds, 0))
    print(f"{describe_machine()}\n| Run | Seconds a token | MB read a token |")
    for label, own in results.items():
        seconds, read = map(statistics.median, zip(*own, strict=True))
        print(f"| {label} | {seconds:.3f} | {read / 1e6:.0f} |")
    if args.profile:
        profile(load_streamed(folders["int4 experts"], device_map="cpu"), ids)


if __name__ == "__main__":
    main()
