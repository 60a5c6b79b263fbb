"""Read four times a model's trained length with StreamingLLMCache: memory, and perplexity beside a fresh window.

python -m benchmarks.long_streaming BOOK.txt

The last quarter is scored. The fresh window is the plain model on as many tokens as the cache holds, of which it scores
the last half, so that each token has at least half a window before it.
"""

import argparse
import math
from pathlib import Path

import psutil
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from diffusers_unified import StreamingLLMCache

from .language_models import SMOLLM, download
from .small import parse_arguments
from .timing import describe_machine

CHUNK = 512


def summed_loss(model, hidden: torch.Tensor, targets: torch.Tensor) -> float:
    parts = zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True)
    return sum(cross_entropy(model.lm_head(own), expected, reduction="sum").item() for own, expected in parts)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--sink", type=int, default=128)
    parser.add_argument("--window", type=int, default=1920)
    parser.add_argument("--trained-length", type=int, help="default: the model's")
    arguments = parse_arguments(parser, sink=16, window=240, trained_length=CHUNK)
    folder = download(arguments.model, arguments.small)
    print(describe_machine())
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    trained = arguments.trained_length or model.config.max_position_embeddings
    size = arguments.sink + arguments.window
    ids = AutoTokenizer.from_pretrained(folder).encode(arguments.text.read_text(encoding="utf-8"), verbose=False)
    if len(ids) <= 4 * trained or trained % (size // 2) or trained % CHUNK:
        parser.error(
            f"The text needs over {4 * trained} tokens. {CHUNK} and (sink + window) / 2 must divide {trained}."
        )
    inputs, targets = torch.tensor([ids[: 4 * trained]]), torch.tensor(ids[1 : 4 * trained + 1])

    cache, streamed = StreamingLLMCache(model, sink=arguments.sink, window=arguments.window), 0.0
    for start in range(0, 4 * trained, CHUNK):
        end = start + CHUNK
        hidden = model.model(inputs[:, start:end], past_key_values=cache).last_hidden_state[0]
        if end % trained == 0:
            resident = psutil.Process().memory_info().rss
            print(f"{end} tokens: cache {cache.nbytes / 2**20:.1f} MiB, process {resident / 2**20:.0f} MiB", flush=True)
        if start >= 3 * trained:
            streamed += summed_loss(model, hidden, targets[start:end])

    fresh, half = 0.0, size // 2
    for end in range(3 * trained + half, 4 * trained + 1, half):
        hidden = model.model(inputs[:, end - size : end], use_cache=False).last_hidden_state[0]
        fresh += summed_loss(model, hidden[-half:], targets[end - half : end])
    streamed, fresh = (math.exp(total / trained) for total in (streamed, fresh))
    print(f"perplexity: streaming {streamed:.2f}, fresh window {fresh:.2f} ({streamed / fresh - 1:+.1%})")


if __name__ == "__main__":
    main()
