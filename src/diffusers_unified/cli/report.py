"""Lines that are fit to be posted in public: about the machine, but not about its user."""

import os
import platform
import re
import sys
import traceback
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch
from huggingface_hub import constants, get_token

from .. import __version__
from ..memory.available import free_bytes
from ..memory.budget import CPU, format_bytes

_LIBRARIES = ("torch", "diffusers", "transformers", "accelerate", "peft", "safetensors", "huggingface_hub", "triton")
_LONGEST_LINE = 2000
_SECRETS = {
    r"\bhf_[A-Za-z0-9]{20,}": "<token>",
    r"(?i)(?<=bearer )\S+": "<token>",
    r"(?<=://)[^/\s]+@": "",  # a proxy's or a mirror's password
    r"(https?://[^\s?]+)\?\S+": r"\1",  # a download's signature
    r"(?i)(?:/home/|/Users/|\b[a-z]:\\+Users\\+)[^/\\\s]+": "~",
}


class Report:
    def __init__(self, model: str) -> None:
        folder = Path(os.path.expanduser(model))
        is_path = folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model)
        kind = "file" if folder.is_file() else "folder"
        self.model_name = f"the {kind} {folder.resolve().name}" if is_path else model
        places = {Path(os.path.expanduser("~")): "~", Path.cwd(): ".", Path(constants.HF_HUB_CACHE): "<cache>"}
        if is_path:
            places[folder.absolute()] = "<model>"
        placeholders = {}
        for path, placeholder in places.items():
            for spelling in (path, path.resolve()):
                if spelling != spelling.parent:  # the root would match every path
                    placeholders[str(spelling)] = placeholder
        self._places = sorted(placeholders.items(), key=lambda entry: -len(entry[0]))
        self._token = get_token()
        self._noted: set[str] = set()

    def line(self, label: str, text: str) -> None:
        print(f"{label:<10}{self._redact(text):.{_LONGEST_LINE}}", flush=True)

    def note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.line("", f"warning: {text}")

    def frames(self, error: Exception) -> list[str]:
        lines = []
        for frame in traceback.extract_tb(error.__traceback__)[-6:]:
            file = "/".join(Path(frame.filename).parts[-2:])
            lines.append(f"at {file}:{frame.lineno} in {frame.name}")
        return lines

    def _redact(self, text: str) -> str:
        text = text.replace(self._token, "<token>") if self._token else text
        for place, name in self._places:
            text = re.sub(rf"(?<![\w/]){re.escape(place)}(?![\w-])", name, text)
        for pattern, name in _SECRETS.items():
            text = re.sub(pattern, name, text)
        return "".join(character if character.isprintable() else " " for character in text)


def describe_machine() -> dict[str, str]:
    python = f"diffusers-unified {__version__}, Python {platform.python_version()}"
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    processor = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    memory = f"{format_bytes(free_bytes(CPU))} of {format_bytes(psutil.virtual_memory().total)} free"
    libraries = [_installed(library) for library in _LIBRARIES]
    return {
        "Versions": ", ".join([python, *filter(None, libraries)]),
        "Machine": f"{system}, {processor}, {memory}",
        "GPUs": "; ".join(map(_describe_gpu, _gpus())) or "none",
    }


def describe_peak() -> str:
    if sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    else:
        import resource

        unit_bytes = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
    peaks = {"cpu": peak}
    for index in range(torch.cuda.device_count()):
        peaks[f"cuda:{index}"] = torch.cuda.max_memory_allocated(index)
    return ", ".join(f"{format_bytes(size)} on {name}" for name, size in peaks.items() if size)


def _installed(library: str) -> str | None:
    try:  # torch's own version also names its CUDA build
        return f"{library} {torch.__version__ if library == 'torch' else version(library)}"
    except PackageNotFoundError:
        return None


def _gpus() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    if not kind:
        return []
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]


def _describe_gpu(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    gpu = torch.cuda.get_device_properties(device)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{gpu.name} ({gpu.major}.{gpu.minor}, {format_bytes(gpu.total_memory)}, {runtime})"
