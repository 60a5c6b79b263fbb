"""Check the vLLM back end against transformers with the same pattern, on a small random model.

python -m benchmarks.long_vllm --peer-python VLLM/bin/python

That environment needs vLLM's CPU build, and this package installed beside it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from diffusers_unified.long_context.vllm_plugin import VARIABLE

from .small import parse_arguments

LENGTHS, CHUNK, NEW_TOKENS = (1500, 90, 700), 1024, 8
CHOICES = {
    "a-shape": {"pattern": "a-shape", "sink": 16, "window": 100, "min_length": 0},
    "vertical-slash": {"pattern": "vertical-slash", "columns": 64, "diagonals": 101, "min_length": 0},
}
LOCAL = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def serve(folder: Path) -> None:
    """In vLLM's environment."""
    from vllm import LLM, SamplingParams

    job = json.loads((folder / "job.json").read_text())
    engine = LLM(
        str(folder),
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        max_model_len=2048,
        max_num_batched_tokens=CHUNK,
        kv_cache_memory_bytes=2**26,
        gpu_memory_utilization=0.1,
    )
    options = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, detokenize=False)
    outputs = engine.generate([{"prompt_token_ids": ids} for ids in job], options)
    (folder / "tokens.json").write_text(json.dumps([list(output.outputs[0].token_ids) for output in outputs]))


def main() -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from diffusers_unified import disable_sparse_attention, enable_sparse_attention

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--patterns", nargs="+", choices=CHOICES, default=list(CHOICES))
    args = parse_arguments(parser, patterns=["a-shape"])
    peer = args.peer_python
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=512, num_hidden_layers=2, initializer_range=0.1, eos_token_id=None, **sizes)
    )
    prompts = [torch.randint(3, 512, (1, length)) for length in LENGTHS]

    def generate(prompts: list) -> list[list[int]]:
        options = {"max_new_tokens": NEW_TOKENS, "prefill_chunk_size": CHUNK}
        return [model.generate(ids, **options)[0, -NEW_TOKENS:].tolist() for ids in prompts]

    with tempfile.TemporaryDirectory() as name:
        model.save_pretrained(folder := Path(name))
        for label in args.patterns:
            choice = CHOICES[label]
            # In a batch, vLLM cuts prompts where it likes, and an estimated pattern depends on the cuts.
            own = prompts if label == "a-shape" else prompts[:1]
            disable_sparse_attention(model)
            dense = generate(own)
            enable_sparse_attention(model, **choice)
            expected = generate(own)
            (folder / "job.json").write_text(json.dumps([ids[0].tolist() for ids in own]))
            environment = os.environ | LOCAL | {VARIABLE: json.dumps(choice)}
            subprocess.run(
                [peer, "-m", "benchmarks.long_vllm", "serve", name], env=environment, check=True, stdout=sys.stderr
            )
            found = json.loads((folder / "tokens.json").read_text())
            print(f"{label}: the sparse model's tokens: {found == expected}, the dense one's: {found == dense}")
            if found != expected:
                sys.exit(1)


if __name__ == "__main__":
    serve(Path(sys.argv[2])) if sys.argv[1:2] == ["serve"] else main()
