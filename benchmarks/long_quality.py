"""Facts found and perplexity in a long prompt, for each method beside dense attention.

python -m benchmarks.long_quality BOOK.txt FOLDER [--methods dense vertical-slash ...]

Each method reads the text once. For each fact, the text's last tokens are then read again with the question, as the
prompt's last chunk. SnapKV starts from the dense pass's keys, as its own prefill is dense. `kvpress` must be importable
for that method.
"""

import argparse
import copy
import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import DynamicCache

from diffusers_unified import InfLLMCache, SnapKVCache, disable_sparse_attention, enable_sparse_attention
from diffusers_unified.long_context.cache import _Layer

from .long_prompt import FACTS, SMALL_LENGTH, add_arguments, build_prompt, layer_file, load, record_attention
from .small import parse_arguments
from .timing import describe_machine

SCORED, OVERLAP, NEW_TOKENS = 1024, 128, 6
BUDGETS = {
    "vertical-slash": {"pattern": "vertical-slash"},
    "vertical-slash-1000": {"pattern": "vertical-slash", "columns": 1000},
    "a-shape": {"pattern": "a-shape", "sink": 128, "window": 960},
    "block-sparse": {"pattern": "block-sparse", "blocks": 17},
}
METHODS = ("dense", *BUDGETS, "snapkv", "snapkv-512", "kvpress", "infllm")


class Trial:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.model, self.tokenizer = load(arguments)
        self.facts = FACTS[arguments.facts]
        self.ids, self.endings = build_prompt(self.tokenizer, arguments.text, arguments.length, self.facts)
        self.folder: Path = arguments.folder
        self.length: int = arguments.length

    def perplexity(self, logits: Tensor) -> float:
        return cross_entropy(logits[0, -SCORED - 1 : -1].float(), self.ids[0, -SCORED:]).exp().item()

    def prefill(self, **options) -> dict[str, float]:
        started = time.process_time()
        logits = self.model(self.ids, logits_to_keep=SCORED + 1, **options).logits
        return {"seconds": time.process_time() - started, "perplexity": self.perplexity(logits)}

    def read(self, ids: Tensor, start: int, cache, keep: int = 1) -> Tensor:
        """With true positions, which a cache that kvpress has cut no longer knows."""
        positions = torch.arange(start, start + ids.shape[1])[None]
        return self.model(ids, position_ids=positions, past_key_values=cache, logits_to_keep=keep).logits

    def reply(self, logits: Tensor, start: int, cache) -> str:
        tokens = [logits[:, -1:].argmax(-1)]
        for position in range(start, start + NEW_TOKENS - 1):
            tokens.append(self.read(tokens[-1], position, cache).argmax(-1))
        return self.tokenizer.decode(torch.cat(tokens, dim=1)[0])

    def ask(self, cache) -> list[str]:
        replies, start = [], self.length - OVERLAP
        for ending in self.endings:
            cache.crop(start - cache.get_seq_length())
            logits = self.read(torch.cat([self.ids[:, start:], ending], dim=1), start, cache)
            replies.append(self.reply(logits, self.length + ending.shape[1], cache))
        return replies

    def dense_past(self, length: int) -> Iterator[tuple[Tensor, Tensor]]:
        for layer in range(self.model.config.num_hidden_layers):
            stored = load_file(layer_file(self.folder, layer))
            yield stored["keys"][None, :, :length], stored["values"][None, :, :length]

    def dense_prefill(self) -> dict[str, float]:
        if not (file := self.folder / "dense.json").exists():
            record_attention(self.model, self.folder)
            file.write_text(json.dumps(self.prefill(use_cache=False)))
            self.model.set_attn_implementation("sdpa")
        return json.loads(file.read_text())

    def sparse(self, method: str) -> dict:
        enable_sparse_attention(self.model, **BUDGETS[method])
        result = self.prefill(past_key_values=(cache := DynamicCache())) | {"replies": self.ask(cache)}
        disable_sparse_attention(self.model)
        return result

    def inf_llm(self) -> dict:
        """It cannot take tokens back, so each question goes to a copy that has not read the text's end."""
        start = self.length - OVERLAP
        cache = InfLLMCache(self.model, window=self.length // 8, blocks=self.length // 2048)
        earlier = self.read(self.ids[:, :start], 0, cache, keep=SCORED + 1 - OVERLAP)
        replies = []
        for ending in self.endings:
            duplicate = copy.deepcopy(cache)
            logits = self.read(torch.cat([self.ids[:, start:], ending], dim=1), start, duplicate)
            replies.append(self.reply(logits, self.length + ending.shape[1], duplicate))
        logits = torch.cat([earlier, self.read(self.ids[:, start:], start, cache, keep=OVERLAP)], dim=1)
        return {"perplexity": self.perplexity(logits), "device_bytes": cache.nbytes, "replies": replies}

    def compressed(self, cut) -> dict:
        """The text's end is scored after the cut, against a quarter of what came before it."""
        start = self.length - SCORED - 1
        _, cache = cut(self, self.ids[:, :start])
        result = {"perplexity": self.perplexity(self.read(self.ids[:, start:], start, cache, keep=0)), "replies": []}
        for ending in self.endings:
            logits, cache = cut(self, torch.cat([self.ids, ending], dim=1))
            result["replies"].append(self.reply(logits, self.length + ending.shape[1], cache))
        return result


def cut_with_snap_kv(trial: Trial, prompt: Tensor, window: int = 64):
    length = prompt.shape[1]
    cache = SnapKVCache(trial.model, capacity=length // 4, window=window, prompt_length=length)
    start = length - OVERLAP
    for number, (keys, values) in enumerate(trial.dense_past(start)):
        cache.layers.append(layer := _Layer())
        layer.cumulative_length, layer.memories = start, [memory := cache._new_memory()]
        memory.keys, memory.values = keys[0], values[0]
        memory.last_queries = load_file(layer_file(trial.folder, number))["queries"][:, start - window : start].clone()
    return trial.read(prompt[:, start:], start, cache), cache


def cut_with_kvpress(trial: Trial, prompt: Tensor):
    """Its own hook reads arguments that this transformers no longer passes, so ours calls its `compress`."""
    from kvpress import SnapKVPress

    press, start = SnapKVPress(compression_ratio=0.75), prompt.shape[1] - OVERLAP
    cache = DynamicCache(trial.dense_past(start))

    def compress(module, _, inputs, __) -> None:
        layer = cache.layers[module.layer_idx]
        layer.keys, layer.values = press.compress(
            module, inputs["hidden_states"], layer.keys, layer.values, None, inputs
        )

    hooks = [layer.self_attn.register_forward_hook(compress, with_kwargs=True) for layer in trial.model.model.layers]
    logits = trial.read(prompt[:, start:], start, cache)
    for hook in hooks:
        hook.remove()
    return logits, cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parse_arguments(parser, length=SMALL_LENGTH)
    print(describe_machine())
    trial = Trial(arguments)
    dense = None if arguments.methods == ["infllm"] else trial.dense_prefill()  # alone, it needs no dense pass
    runs = {
        "dense": lambda: trial.dense_prefill() | {"replies": trial.ask(DynamicCache(trial.dense_past(trial.length)))},
        "snapkv": lambda: trial.compressed(cut_with_snap_kv),
        "snapkv-512": lambda: trial.compressed(partial(cut_with_snap_kv, window=512)),
        "kvpress": lambda: trial.compressed(cut_with_kvpress),
        "infllm": trial.inf_llm,
    }
    for method in arguments.methods:
        result = runs[method]() if method in runs else trial.sparse(method)
        found = [
            fact.answer.lower() in reply.lower() for fact, reply in zip(trial.facts, result["replies"], strict=True)
        ]
        line = f"{method}: found {sum(found)} of {len(found)}, perplexity {result['perplexity']:.3f}"
        if dense is not None:
            line += f" ({result['perplexity'] / dense['perplexity'] - 1:+.2%})"
        if "seconds" in result:
            line += f", prefill {result['seconds']:.0f} s of CPU time ({dense['seconds'] / result['seconds']:.2f}x)"
        if "device_bytes" in result:
            line += f", {result['device_bytes'] / 2**20:.0f} MiB on the device"
        print(f"{line}\n  {result['replies']}", flush=True)


if __name__ == "__main__":
    main()
