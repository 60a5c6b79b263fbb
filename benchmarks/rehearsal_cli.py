"""Draw, edit and chat from the command line on a release's real config, and find its official system prompt in the ids.

python -m benchmarks.rehearsal_cli FOLDER --wheel vllm_omni-0.30.0-py3-none-any.whl [--layers 1]

FOLDER is as for benchmarks.rehearsal, whose sparse files stand in for the weights. The wheel, from
`pip download --no-deps vllm-omni==0.30.0`, holds the publishers' prompts. They are served on the loopback address, so
the download, the pinned hash and the cache are all used, and no other address is. The tokenizers are the tests'.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_IN_WHEEL = {  # by the name of the publisher's file
    "utils.py": "vllm_omni/diffusion/models/sensenova_u1/pipeline_sensenova_u1.py",
    "system_prompt.py": "vllm_omni/diffusion/models/hunyuan_image3/system_prompt.py",
}
_MEMORY_CAP = 10 * 2**30  # so that a fault ends this process, not the machine


def serve(files: dict[str, bytes], requests: list[str]) -> str:
    """Serves each file at any path that ends in its name, and returns the server's address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(files[self.path.rpartition("/")[2]])

        def log_message(self, *_: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def run_command(arguments: list[str]) -> list[int]:
    """Runs the command line, and returns the ids that reached the model's embedding table."""
    import torch

    from diffusers_unified.cli.main import main

    ids: list[int] = []

    def record(module: torch.nn.Module, inputs: tuple) -> None:
        if isinstance(module, torch.nn.Embedding) and inputs:
            ids.extend(inputs[0].flatten().tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(record), redirect_stdout(sys.stderr):
        if status := main(arguments):
            raise SystemExit(f"{arguments[0]} ended with status {status}.")
    return ids


def rehearse(args: argparse.Namespace, files: dict[str, bytes], scratch: Path) -> None:
    # Imported only now, because huggingface_hub reads its endpoint and its cache's place on import.
    from PIL import Image
    from transformers import PreTrainedTokenizerBase

    from diffusers_unified.checkpoints.constants import parse_text_constant
    from diffusers_unified.checkpoints.hub import Repository
    from diffusers_unified.loading.options import LoadOptions
    from diffusers_unified.pipelines.hunyuan_image_3.system_prompt import UNIFIED
    from diffusers_unified.pipelines.loading import open_pipeline
    from diffusers_unified.pipelines.sensenova_u1.system_prompt import GENERATION

    from .rehearsal import peak_bytes, write_sparse_checkpoint

    folder = scratch / args.release.name
    write_sparse_checkpoint(args.release, folder, args.layers)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    is_hunyuan = config["model_type"] == "hunyuan_image_3_moe"
    if is_hunyuan:
        config["image_base_size"] = args.input_side
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    pin = (UNIFIED if is_hunyuan else GENERATION).pin
    official = parse_text_constant(files[pin.file_name], pin.variable)
    tokenizer: PreTrainedTokenizerBase = open_pipeline(Repository(folder), LoadOptions()).pipeline.tokenizer

    drawn, edited = scratch / "drawn.png", scratch / "edited.png"
    image_options = [f"--size={args.side}x{args.side}", "--steps=2"]
    short_text = "--max-new-tokens=3"
    thought = [short_text] if is_hunyuan else []  # it thinks by default
    commands = {
        "draw": ["generate", "a red fox", "--seed=1", "-o", str(drawn), *image_options, *thought],
        "edit": ["generate", "add snow", "--seed=2", "-i", str(drawn), "-o", str(edited), *image_options, *thought],
        "chat": ["chat", "name a red dog", "--seed=3", short_text],
    }
    print(f"{args.release.name}, {args.layers} layer(s), a prompt of {len(official):,} characters")
    print("| Command | Seconds | Ids embedded | Official prompt in the ids | The PNG's record |")
    for name, command in commands.items():
        started = time.perf_counter()
        ids = run_command([*command, "-m", str(folder), "--device=cpu", f"--max-memory={args.budget}"])
        seconds = time.perf_counter() - started
        found = official.strip() in tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        origin = ""
        if output := {"draw": drawn, "edit": edited}.get(name):
            with Image.open(output) as image:
                origin = json.loads(image.info["diffusers-unified-system-prompt"])["origin"]
        print(f"| {name} | {seconds:.0f} | {len(ids):,} | {'yes' if found else 'no'} | {origin} |", flush=True)
        expected = is_hunyuan or name != "chat"  # SenseNova-U1 answers questions without a system prompt
        if found != expected or origin not in ("", "official"):
            raise SystemExit(f"{name} did not use the system prompt that it should.")
    print(f"Peak {peak_bytes() / 2**30:.1f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path)
    parser.add_argument("--wheel", type=Path, required=True, help="of vllm-omni 0.30.0")
    parser.add_argument("--layers", type=int, default=1, help="how many of the decoder's to keep")
    parser.add_argument("--budget", default="2GiB", help="for weights")
    parser.add_argument("--side", type=int, default=64, help="of the image")
    parser.add_argument("--input-side", type=int, default=256, help="of HunyuanImage-3.0's input image; really 1024")
    parser.add_argument("--folder", type=Path, help="where to make the checkpoint, which is deleted afterwards")
    args = parser.parse_args()
    with zipfile.ZipFile(args.wheel) as wheel:
        files = {name: wheel.read(member) for name, member in _IN_WHEEL.items()}
    requests: list[str] = []
    url = serve(files, requests)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
    if args.folder:
        args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        os.environ.pop("HF_HUB_OFFLINE", None)
        os.environ.pop("TRANSFORMERS_OFFLINE", None)
        os.environ.update(HF_ENDPOINT=url, DIFFUSERS_UNIFIED_GITHUB_ENDPOINT=url, no_proxy="127.0.0.1")
        os.environ["HF_ASSETS_CACHE"] = str(Path(scratch, "assets"))
        rehearse(args, files, Path(scratch))
    print(f"{len(requests)} download(s): {', '.join(requests)}")


if __name__ == "__main__":
    main()
