"""Write a pipeline as an ordinary diffusers folder, from memory or straight from a checkpoint."""

import copy
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from diffusers.utils.torch_utils import unwrap_module
from huggingface_hub import create_repo, upload_folder
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..checkpoints.folder import Tensors
from ..checkpoints.hub import Source
from ..checkpoints.settings import Settings
from ..checkpoints.writing import staged_folder, write_shards
from ..memory.streaming import ANCHOR, exclusive, read_streamed, stores_of
from ..models.loading import INDEX_FILE
from .loading import read_blueprint
from .model_card import model_card

_SHARD_SIZE = "5GB"
_HUB_OPTIONS = ("repo_id", "private", "token", "commit_message", "create_pr", "variant")

WeightReader = Callable[[str, str], Tensor]  # (component, tensor name)


def save_pipeline(
    pipeline: Any, folder: str | os.PathLike[str], shard_size: int | str | None, push: bool, hub: dict[str, Any]
) -> None:
    if unknown := [name for name in hub if name not in _HUB_OPTIONS or (name == "variant" and hub[name])]:
        raise TypeError(f"save_pretrained() does not support the argument {unknown[0]!r}.")
    if pipeline.get_list_adapters():
        raise ValueError(
            "The pipeline has LoRA adapters, which this folder cannot hold. Call unload_lora_weights() first."
        )
    target = _check_target(folder)
    models, stores = models_of(pipeline), stores_of(pipeline)
    files = {weight.stored.file for store in stores for unit in store.plan.streamed for weight in unit.weights}
    if any(file.parent.resolve().is_relative_to(target.resolve()) for file in files):
        raise ValueError(
            f"The pipeline streams its weights from {target}, so it cannot be saved there. Choose another folder."
        )
    with exclusive(pipeline):
        _write_folder(pipeline, target, lambda component, name: _weight(models[component], name), shard_size)
    if push:
        token = hub.get("token")
        repo = create_repo(hub.get("repo_id", target.name), token=token, private=hub.get("private"), exist_ok=True)
        options: dict[str, Any] = {name: hub.get(name) for name in ("commit_message", "create_pr")}
        upload_folder(repo_id=repo.repo_id, folder_path=target, token=token, **options)


def convert_checkpoint(
    source: Source, folder: str | os.PathLike[str], dtype: Any = None, shard_size: int | str | None = None
) -> None:
    """The folder that loading and saving would give, with one tensor in memory at a time."""
    target = _check_target(folder)
    blueprint = read_blueprint(source)
    if target.resolve().is_relative_to(blueprint.folder.resolve()):
        raise ValueError(f"{target} is inside the checkpoint that is being converted. Choose a folder outside it.")
    blueprint.set_dtype(dtype)
    source.fetch_weights(blueprint.folder, blueprint.weight_folders)
    tensors: dict[str, Tensors] = blueprint.list_tensors()
    _write_folder(blueprint.pipeline, target, lambda component, name: tensors[component][name].read(), shard_size)


def _check_target(folder: str | os.PathLike[str]) -> Path:
    target = Path(os.path.expanduser(folder)).absolute()
    if (target / "config.json").exists() and not (target / INDEX_FILE).exists():
        raise ValueError(f"{target} holds another checkpoint, which would no longer load. Choose a new folder.")
    return target


def _refuse_to_replace_strangers(pipeline: Any, target: Path) -> None:
    """Components' folders are replaced whole, which is only safe over an earlier save of this kind."""
    if Settings.read(target / INDEX_FILE, optional=True).values.get("_class_name") != type(pipeline).__name__:
        for entry in (target / name for name in (INDEX_FILE, *pipeline.components)):
            if entry.is_file() or (entry.is_dir() and any(entry.iterdir())):
                raise FileExistsError(f"{entry} is not part of a saved {type(pipeline).__name__}. Choose a new folder.")


def models_of(pipeline: Any) -> dict[str, nn.Module]:
    return {name: unwrap_module(part) for name, part in pipeline.components.items() if isinstance(part, nn.Module)}


def _weight(model: nn.Module, name: str) -> Tensor:
    if (streamed := read_streamed(model, name)) is not None:
        return streamed
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    if not getattr(module, leaf).is_meta:
        return getattr(module, leaf)
    with align_module_device(module, "cpu"):
        return getattr(module, leaf).detach()


def _write_folder(pipeline: Any, target: Path, read: WeightReader, shard_size: int | str | None) -> None:
    models = models_of(pipeline)
    _refuse_to_replace_strangers(pipeline, target)
    total = sum(weight.nbytes for model in models.values() for weight in model.parameters())
    with staged_folder(target, marker=INDEX_FILE) as staging, _counted(read, total, staging) as counted_read:
        for name, component in pipeline.components.items():
            (staging / name).mkdir()
            if name in models:
                _write_model(models[name], staging / name, counted_read, shard_size)
            else:
                component.save_pretrained(staging / name)
        # A local path says nothing to whoever gets the folder, and tells them about this machine.
        index = {key: value for key, value in json.loads(pipeline.to_json_string()).items() if key != "_name_or_path"}
        (staging / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
        if not (target / "README.md").exists():
            model_card(pipeline).save(staging / "README.md")


def _write_model(model: Any, folder: Path, read: WeightReader, shard_size: int | str | None) -> None:
    if isinstance(model, PreTrainedModel):
        config, stem = copy.deepcopy(model.config), "model"
        config.dtype, config.architectures = model.dtype, [type(model).__name__]
        config.save_pretrained(folder)
    else:
        stem = "diffusion_pytorch_model"
        model.save_config(folder)
    shapes = {
        name: torch.empty_like(weight, device="meta") for name, weight in model.named_parameters() if name != ANCHOR
    }
    write_shards(folder, stem, shapes, lambda name: read(folder.name, name), shard_size or _SHARD_SIZE)


@contextmanager
def _counted(read: WeightReader, total: int, folder: Path) -> Iterator[WeightReader]:
    """Checks the disk space first, and shows progress if the writing is slow."""
    free = shutil.disk_usage(folder).free
    if free < total:
        raise OSError(
            f"Saving needs {total / 1e9:.1f} GB, but only {free / 1e9:.1f} GB are free at {folder.parents[1]}."
        )
    with tqdm(total=total, desc="Writing weights", unit="B", unit_scale=True, delay=2) as progress:

        def counted_read(component: str, name: str) -> Tensor:
            tensor = read(component, name)
            progress.update(min(tensor.nbytes, total - progress.n))
            return tensor

        yield counted_read
