"""Decode with Granite MoE in int4: resident beside llama.cpp, and streamed beside bfloat16 and accelerate's offload.

python -m benchmarks.quantized_decoding [--llama-cpp FOLDER_OF_ITS_PROGRAMS] [--book BOOK.txt] [--profile]

Linux only. The page cache helps no streamed run: our reads are direct, and files are dropped from it after each token.
"""

import argparse
import cProfile
import json
import os
import pstats
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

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

_WINDOW = 512

Timer = Callable[[], tuple[float, float]]  # seconds and bytes read, for each token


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
    options = f"-p 0 -n {tokens} -r 1 -t {torch.get_num_threads()} -o json".split()
    report = subprocess.run([programs / "llama-bench", "-m", file, *options], check=True, capture_output=True).stdout
    return 1 / json.loads(report)[0]["avg_ts"]


def profile(model: torch.nn.Module, ids: torch.Tensor) -> None:
    """Python's profiler sees the native calls, which torch's does not. It makes the small calls look slower."""
    cache = model(ids).past_key_values
    with cProfile.Profile() as profiler:
        for token in ids[0, :10]:
            model(token.view(1, 1), past_key_values=cache)
    print("\nTen tokens:")
    pstats.Stats(profiler).strip_dirs().sort_stats("tottime").print_stats(12)


def perplexities(folder: Path, windows: torch.Tensor) -> tuple[float, float]:
    """A token at a time on the native kernels, and then a window at a time with the weights unpacked for torch."""
    model = load_streamed(folder, device_map="cpu")
    losses = []
    for window in windows:
        cache = DynamicCache()
        decoded = [model(token.view(1, 1), past_key_values=cache).logits[0, 0] for token in window[:-1]]
        unpacked = model(window[None, :-1]).logits[0]
        losses.append([cross_entropy(logits.float(), window[1:]) for logits in (torch.stack(decoded), unpacked)])
    native, plain = torch.tensor(losses).mean(dim=0).exp().tolist()
    return native, plain


def timed(load: Callable[[], torch.nn.Module], ids: torch.Tensor, tokens: int, cold: list[Path]) -> Timer:
    model = load()

    def timer() -> tuple[float, float]:
        run = decode(model, ids, tokens, cold)
        return run.seconds, run.bytes_read

    return timer


def compare(title: str, timers: dict[str, Timer], repeats: int) -> None:
    """The first is the peer."""
    rounds = [[timer() for timer in timers.values()] for _ in range(repeats)]
    medians = torch.tensor(rounds, dtype=torch.float64).quantile(0.5, dim=0).tolist()
    print(f"\n| {title} | Seconds a token | MB read a token | Speed over the first |")
    for label, (seconds, read) in zip(timers, medians, strict=True):
        print(f"| {label} | {seconds:.4f} | {read / 1e6:.0f} | {medians[0][0] / seconds:.2f}x |", flush=True)


def compare_resident(folders: dict[str, Path], ids: torch.Tensor, args: argparse.Namespace) -> None:
    timers: dict[str, Timer] = {}
    if args.llama_cpp:
        gguf_file = args.folder / "granite-q4.gguf"
        timers["llama.cpp Q4_K_M"] = lambda: (llama_seconds(args.llama_cpp, gguf_file, args.tokens), 0)
    for label, folder in folders.items():
        timers[label] = timed(partial(load_streamed, folder, device_map="cpu"), ids, args.tokens, [])
    compare("Resident", timers, args.repeats)


def compare_streamed(folders: dict[str, Path], ids: torch.Tensor, budget: str, args: argparse.Namespace) -> None:
    memory = {"cpu": budget}
    timers: dict[str, Timer] = {}
    with tempfile.TemporaryDirectory(dir=args.folder) as offload:
        if budget == args.offload_budget:
            original = folders["bfloat16"]
            load = partial(AutoModelForCausalLM.from_pretrained, original, device_map="auto", max_memory=memory)
            load = partial(load, offload_folder=offload)
            timers["accelerate's disk offload"] = timed(load, ids, min(args.tokens, 5), [original, Path(offload)])
            os.sync()
        for label, folder in folders.items():
            timers[label] = timed(partial(load_streamed, folder, max_memory=memory), ids, args.tokens, [folder])
        compare(f"With {budget}", timers, repeats=1)  # a second run would find its experts in the cache


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where to keep the quantised models")
    parser.add_argument("--budgets", nargs="*", default=["resident", "900MB", "500MB"])
    parser.add_argument("--offload-budget", default="900MB", help="the one of them at which accelerate runs too")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5, help="of the resident runs")
    parser.add_argument("--book", type=Path, help="a text on which to measure the native kernels' perplexity")
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens of the book")
    parser.add_argument("--profile", action="store_true", help="of a resident int4 token")
    small = {"budgets": ["resident", "220MB"], "offload_budget": "220MB", "tokens": 3, "repeats": 1, "windows": 1}
    args = parse_arguments(parser, folder=DEFAULT_FOLDER / "small", **small)
    original = download(GRANITE, args.small)
    prepare(original, args.folder, args.llama_cpp)
    tokenizer, messages = AutoTokenizer.from_pretrained(original), [{"role": "user", "content": PROMPT}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    os.environ[DIRECT_VARIABLE] = "1"

    print(describe_machine())
    int4 = {
        "int4 experts": args.folder / "granite-int4",
        "int4 experts and attention": args.folder / "granite-int4-all",
    }
    for budget in args.budgets:
        if budget == "resident":
            compare_resident(int4, ids, args)
        else:
            compare_streamed({"bfloat16": original, **int4}, ids, budget, args)
    whole = int4["int4 experts and attention"]
    if args.book:
        book = tokenizer(args.book.read_text(encoding="utf-8-sig"), return_tensors="pt", verbose=False).input_ids[0]
        native, plain = perplexities(whole, book[: args.windows * _WINDOW].view(-1, _WINDOW))
        print(f"\nPerplexity: {native:.3f} decoded natively, {plain:.3f} unpacked ({native / plain - 1:+.2%})")
    if args.profile:
        profile(load_streamed(whole, device_map="cpu"), ids)


if __name__ == "__main__":
    main()
