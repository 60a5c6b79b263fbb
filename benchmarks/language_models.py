"""The real language models, whole or cut down for `--small`."""

import json
import re
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from diffusers_unified.checkpoints.writing import staged_folder

from .checkpoints import DEFAULT_FOLDER

GRANITE, SMOLLM = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALL_LAYERS = 2


def download(name: str, small: bool) -> Path:
    """The model's folder. A `small` one is a copy with only the first layers, so its text is nonsense."""
    patterns = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
    whole = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns))
    if not small:
        return whole
    folder = DEFAULT_FOLDER / f"small-{Path(name).name}"
    if not folder.exists():
        _write_first_layers(whole, folder)
    return folder


def _write_first_layers(whole: Path, folder: Path) -> None:
    with staged_folder(folder, "config.json") as staging:
        tensors = {}
        for file in whole.iterdir():
            if file.suffix == ".safetensors":
                tensors |= {name: tensor for name, tensor in load_file(file).items() if _is_kept(name)}
            elif file.is_file() and not file.name.endswith(".index.json"):
                shutil.copyfile(file, staging / file.name)
        save_file(tensors, staging / "model.safetensors", {"format": "pt"})
        config = json.loads((staging / "config.json").read_text(encoding="utf-8"))
        config["num_hidden_layers"] = _SMALL_LAYERS
        (staging / "config.json").write_text(json.dumps(config), encoding="utf-8")


def _is_kept(name: str) -> bool:
    layer = re.search(r"\.layers\.(\d+)\.", name)
    return layer is None or int(layer[1]) < _SMALL_LAYERS
