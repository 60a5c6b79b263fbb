"""A decoded token of a few layers at HunyuanImage-3.0's real width, beside its bytes over the memory's rate.

python -m benchmarks.wide_decoding

The weights are random and resident. As in `convert --quantize int4`, the routed experts are int4 and the rest bfloat16.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from diffusers_unified import QuantizationConfig, UnifiedPipeline
from diffusers_unified.checkpoints.hub import Repository
from diffusers_unified.loading.options import LoadOptions
from diffusers_unified.pipelines.loading import open_pipeline
from diffusers_unified.quantization.layers import replace_linear
from diffusers_unified.quantization.selection import choose_layers, make_format

from .checkpoints import copy_small_files, random_weight
from .gpu.sizes import FULL, SMALL
from .small import parse_arguments
from .timing import describe_machine, in_turns, memory_timers


def build(folder: Path, template: str, config: dict) -> UnifiedPipeline:
    """Only the weights that decoding uses get values. Those of one shape are copies, as random numbers take long."""
    copy_small_files(template, folder, config)
    pipeline = open_pipeline(Repository(folder), LoadOptions.parse("bfloat16")).pipeline
    model, quantization = pipeline.transformer, QuantizationConfig("int4")
    for name, format in choose_layers(model, quantization).items():
        replace_linear(model, name, make_format(format, model.get_submodule(name), quantization))
    samples: dict[tuple, torch.Tensor] = {}
    for name, like in list(model.named_parameters()):
        owner, _, leaf = name.rpartition(".")
        if not name.startswith(("model.", "lm_head.")):
            value = torch.empty_like(like, device="cpu")
        elif ".experts." in name:
            if like.shape not in samples:
                samples[like.shape] = random_part(like)
            value = samples[like.shape].clone()
        else:
            value = random_weight(name, like.shape).to(like.dtype)
        setattr(model.get_submodule(owner), leaf, nn.Parameter(value, requires_grad=False))
    for component in pipeline.components.values():
        if isinstance(component, nn.Module) and component is not model:
            component.to_empty(device="cpu")
    return pipeline


def with_layers(config: dict, layers: int) -> dict:
    by_layer = {name: values[:1] * layers for name, values in config.items() if isinstance(values, list)}
    return {**config, **by_layer, "num_hidden_layers": layers}


def random_part(like: torch.Tensor) -> torch.Tensor:
    if like.is_floating_point():
        return (torch.randn(like.shape) / 300).to(like.dtype)
    return torch.randint(256, like.shape, dtype=like.dtype)


def bytes_of_a_token(model: nn.Module) -> int:
    def size(module: nn.Module) -> int:
        return sum(weight.nbytes for weight in module.parameters())

    total = size(model.lm_head)
    for layer in model.model.layers:
        total += size(layer) - size(layer.mlp.experts) + layer.mlp.top_k * size(layer.mlp.experts[0])
    return total


def token_seconds(pipeline: UnifiedPipeline, tokens: int) -> float:
    marks: list[float] = []
    streamer = SimpleNamespace(put=lambda _: marks.append(time.perf_counter()), end=lambda: None)
    pipeline.generate_text("dusk", system_prompt="", max_new_tokens=tokens + 1, do_sample=False, streamer=streamer)
    return (marks[-1] - marks[1]) / (len(marks) - 2)  # a streamer gets the prompt first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4, help="each takes about 1.5 GB")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--megabytes", type=int, default=600, help="to read for the memory's rate")
    args = parse_arguments(parser, tokens=2, repeats=1, megabytes=1)
    sizes = (SMALL if args.small else FULL).models[-1]
    config = sizes.config if args.small else with_layers(sizes.config, args.layers)
    memory = torch.rand(args.megabytes * 256, 1024)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        pipeline = build(Path(folder), sizes.template, config)
        seconds, *reads = in_turns(
            [partial(token_seconds, pipeline, args.tokens), *memory_timers(memory)], args.repeats
        )
    rate = memory.nbytes / min(reads)
    size = bytes_of_a_token(pipeline.transformer)
    print(f"{describe_machine()}\n| Layers | MB a token | Memory, GB/s | Bytes over that rate | A token | Ratio |")
    layers = len(pipeline.transformer.model.layers)
    times = f"{1000 * size / rate:.1f} ms | {1000 * seconds:.1f} ms"
    print(f"| {layers} | {size / 1e6:.0f} | {rate / 1e9:.1f} | {times} | {seconds * rate / size:.2f} |")


if __name__ == "__main__":
    main()
