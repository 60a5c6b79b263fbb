"""Train a LoRA on Granite MoE twice from one seed: resident in transformers, and streamed with a small budget.

python -m benchmarks.streamed_training TEXT_FILE
"""

import argparse
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from diffusers_unified import load_streamed, streaming_stats

from .language_models import GRANITE, download
from .small import parse_arguments


def loss_curve(model: torch.nn.Module, batches: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Also the CPU seconds of a step."""
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])).train()
    optimizer = torch.optim.AdamW([weight for weight in adapted.parameters() if weight.requires_grad], lr=1e-3)
    losses, started = [], time.process_time()
    for ids in batches:
        loss = adapted(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses), (time.process_time() - started) / len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--budget", default="900MB")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=64, help="in a step")
    args = parse_arguments(parser, budget="350MB", steps=2, tokens=16)
    folder = download(GRANITE, args.small)
    ids = AutoTokenizer.from_pretrained(folder)(args.text.read_text(encoding="utf-8"), verbose=False).input_ids
    passages = torch.tensor(ids[len(ids) // 2 :][: 3 * args.tokens]).view(3, 1, -1)
    batches = passages[torch.arange(args.steps) % 3]  # they come round again, so that the loss falls in few steps

    # In float32, so that a difference shows a fault and not the dtype.
    streamed = load_streamed(folder, dtype=torch.float32, max_memory={"cpu": args.budget})
    curves = {f"Streamed, {args.budget}": loss_curve(streamed, batches)}
    stats = streaming_stats(streamed)
    del streamed
    resident = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    curves["transformers, resident"] = loss_curve(resident, batches)
    for label, (losses, seconds) in curves.items():
        print(f"| {label} | {' '.join(f'{loss:.4f}' for loss in losses)} | {seconds:.1f} CPU seconds a step |")
    first, second = (losses for losses, _ in curves.values())
    print(f"Largest difference: {(first - second).abs().max():.1e}")
    print(
        f"Peak of weights: {stats.peak_bytes / 1e6:.0f} MB. Read a step: {stats.bytes_read / args.steps / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    main()
