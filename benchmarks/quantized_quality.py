"""What quantising costs a real language model: perplexity, KL divergence and top-1 agreement, beside the original.

python -m benchmarks.quantized_quality experts TEXT_FILE       Granite MoE: int8, int4, and bitsandbytes' NF4
python -m benchmarks.quantized_quality activations TEXT_FILE   SmolLM2: SVDQuant and plain rounding, both at W4A4
python -m benchmarks.quantized_quality integers TEXT_FILE      SmolLM2: inputs rounded as in a GPU's integer matmuls

Everything is computed in float32, so that the figures show the formats and not the dtype.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from diffusers_unified import QuantizationConfig, load_streamed
from diffusers_unified.quantization.integer_matmul import round_inputs
from diffusers_unified.quantization.layers import quantized_layers
from diffusers_unified.quantization.svdquant import round_activations

from .language_models import GRANITE, SMOLLM, download
from .small import parse_arguments

_BATCH_TOKENS = 5120  # enough that unpacking is a small part of the work

Variant = Callable[[], tuple[torch.nn.Module, float]]  # the model, and the bits that a quantised weight takes


def ours(name: Path, config: QuantizationConfig) -> tuple[torch.nn.Module, float]:
    model = load_streamed(name, dtype=torch.float32, device_map="cpu", quantization_config=config)
    layers = quantized_layers(model).values()
    stored = sum(part.nbytes for layer in layers for part in layer.parts.values())
    return model, 8 * stored / sum(layer.in_features * layer.out_features for layer in layers)


def nf4_experts(name: Path) -> tuple[torch.nn.Module, float]:
    """With transformers' defaults: blocks of 64, and scales that are not quantised again."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model, stored, values = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), 0, 0
    for weight in (own for key, stack in model.named_parameters() if ".experts." in key for own in stack):
        codes, state = quantize_4bit(weight, blocksize=64, quant_type="nf4")
        weight.copy_(dequantize_4bit(codes, state))
        stored, values = stored + codes.nbytes + state.absmax.nbytes, values + weight.numel()
    return model, 8 * stored / values


def plain_w4a4(name: Path) -> tuple[torch.nn.Module, float]:
    model, bits = ours(name, QuantizationConfig("int4"))
    for layer in quantized_layers(model).values():
        layer.register_forward_pre_hook(
            lambda own, inputs: round_activations(inputs[0].flatten(0, -2), own.format.group).view_as(inputs[0])
        )
    return model, bits


def with_int8_inputs(name: Path, format: str) -> tuple[torch.nn.Module, float]:
    model, bits = ours(name, QuantizationConfig(format))
    for layer in quantized_layers(model).values():
        layer.register_forward_pre_hook(lambda _, inputs: round_inputs(inputs[0].flatten(0, -2)).view_as(inputs[0]))
    return model, bits


def final_states(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    batches = windows.split(max(1, _BATCH_TOKENS // windows.shape[1]))
    return torch.cat([model.base_model(batch, use_cache=False).last_hidden_state for batch in batches])


def compare(name: Path, variants: dict[str, Variant], text: str, tokens: int, window: int) -> None:
    count = math.ceil(tokens / (window - 1))
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids[: count * window].view(count, window)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    head = model.lm_head.weight / getattr(model.config, "logits_scaling", 1)
    states, bits = {"original": final_states(model, windows)}, {"original": 16.0}
    for label, load in variants.items():
        del model
        model, bits[label] = load()
        states[label] = final_states(model, windows)
    sums = {label: torch.zeros(5, dtype=torch.float64) for label in states}
    for index, targets in enumerate(windows[:, 1:]):
        for label, own in states.items():
            logits = own[index, :-1] @ head.T
            logs = logits.log_softmax(dim=-1)
            if label == "original":
                true_logits, true_logs, chances, best = logits, logs, logs.exp(), logs.argmax(dim=-1)
            loss, divergence = -logs.gather(1, targets[:, None]).sum(), (chances * (true_logs - logs)).sum()
            squares = (logits - true_logits).square().sum(), true_logits.square().sum()
            sums[label] += torch.stack([loss, divergence, (logs.argmax(dim=-1) == best).sum(), *squares])
    predicted = count * (window - 1)
    print(f"{name}: {predicted} tokens in windows of {window}")
    print("| Weights | Bits | Perplexity | Change | KL | Top-1 agreement | Relative error of the logits |")
    for label, total in sums.items():
        loss, divergence, agreed, error, size = (total / predicted).tolist()
        change = math.exp(loss - sums["original"][0] / predicted) - 1
        print(
            f"| {label} | {bits[label]:.2f} | {math.exp(loss):.3f} | {change:+.2%} | {divergence:.4f} | {agreed:.1%} "
            f"| {math.sqrt(error / size):.3f} |"
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("subject", choices=("experts", "activations", "integers"))
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, help="default: 20,000 for experts, and otherwise 4,000")
    parser.add_argument("--window", type=int, default=512)
    args = parse_arguments(parser, tokens=126, window=64)
    if args.subject == "experts":
        name, tokens = download(GRANITE, args.small), 20_000
        variants: dict[str, Variant] = {
            "int8": lambda: ours(name, QuantizationConfig("int8")),
            "int4": lambda: ours(name, QuantizationConfig("int4")),
            "bitsandbytes NF4": lambda: nf4_experts(name),
        }
    elif args.subject == "integers":
        name, tokens = download(SMOLLM, args.small), 4_000
        variants = {}
        for format in ("int8", "int4"):
            variants[format] = partial(ours, name, QuantizationConfig(format))
            variants[f"{format}, int8 inputs"] = partial(with_int8_inputs, name, format)
    else:
        name, tokens = download(SMOLLM, args.small), 4_000
        variants = {
            "plain rounding, W4A4": lambda: plain_w4a4(name),
            "SVDQuant, W4A4": lambda: ours(name, QuantizationConfig("svdquant-int4", quantize_activations=True)),
            "SVDQuant, W4A4, rank 4": lambda: ours(
                name, QuantizationConfig("svdquant-int4", rank=4, quantize_activations=True)
            ),
            "SVDQuant, W4A16": lambda: ours(name, QuantizationConfig("svdquant-int4")),
            "int4, W4A16": lambda: ours(name, QuantizationConfig("int4")),
        }
    compare(name, variants, args.text.read_text(encoding="utf-8"), args.tokens or tokens, args.window)


if __name__ == "__main__":
    main()
