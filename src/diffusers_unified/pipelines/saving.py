"""Write a pipeline as an ordinary diffusers folder."""

import copy
import hashlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from diffusers import DiffusionPipeline
from diffusers.utils.torch_utils import unwrap_module
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..checkpoints.folder import Tensors
from ..checkpoints.settings import Settings
from ..checkpoints.shards import lay_out_shards, weight_patterns, write_tensor
from ..checkpoints.writing import check_disk_space, staged_folder
from ..loading.empty import Model
from ..loading.link import LINK_FILE
from ..loading.source import INDEX_FILE
from ..lora.access import holding
from ..lora.fusing import with_fused_branches
from ..memory.streaming import ANCHOR, read_streamed, stores_of
from ..models.layerwise_casting import is_cast_to_8_bits
from ..quantization.layers import stored_names
from ..quantization.stored import under_parameter_names
from ..registration import LIBRARY
from .card_text import CARD_FILE, is_users_card, write_card
from .model_card import model_card
from .pushing import Destination
from .registry import FAMILIES, family_of
from .state import state_of

SHARD_SIZE = "5GB"
TOKENIZER_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
_COMPONENT_FILES = (
    *weight_patterns("model"),
    *weight_patterns("diffusion_pytorch_model"),
    *TOKENIZER_FILES,
    LINK_FILE,
    "generation_config.json",
)
_LICENCE_NAME = re.compile(r"(LICENSE|NOTICE|Notice)([-_][\w-]+(\.\d+)*)?(\.(txt|md|rst|pdf))?")  # no LICENSE.key
_HUB_OPTIONS = ("repo_id", "private", "token", "commit_message", "create_pr")
_PIPELINE_FILE = "pipeline.py"
_IMPORT = '"""For diffusers\' loader in a program that has not imported diffusers_unified."""\n\nfrom {} import {}\n'


class PushesWithCard:
    """Goes before `DiffusionPipeline`, whose own `push_to_hub` replaces the card with an empty one."""

    save_pretrained: Callable[..., None]

    def push_to_hub(
        self,
        repo_id: str,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        create_pr: bool = False,
        safe_serialization: bool = True,
        variant: str | None = None,
        subfolder: str | None = None,
    ) -> str:
        """Upload the pipeline with a card that names its base model, its licence and this repository.

        Args:
            repo_id: The repository, which is created if need be. A card that someone wrote there stays.
            commit_message: The commit's subject.
            private: Whether a new repository is private.
            token: By default, that of `hf auth login`.
            create_pr: Open a pull request, and leave the main branch as it is.
            safe_serialization: Must be True, as weights are only saved as safetensors.
            variant: Must be None.
            subfolder: Where in the repository the pipeline goes.

        Returns:
            The address of the commit.

        Examples:
            >>> pipe.push_to_hub("me/my-pipeline", private=True)
        """
        destination = Destination(repo_id, private, token, commit_message, create_pr, subfolder)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            self.save_pretrained(folder, safe_serialization, variant=variant)
            return _push(self, folder, destination)


def save_pipeline(
    pipeline: DiffusionPipeline,
    folder: str | os.PathLike[str],
    shard_size: int | str | None,
    push: bool,
    hub: dict[str, Any],
) -> None:
    for name, value in hub.items():
        if name not in _HUB_OPTIONS and (name != "variant" or value):
            raise TypeError(f"save_pretrained() does not support the argument {name!r}.")
    if pipeline.get_list_adapters():
        raise ValueError(
            "The pipeline has LoRA adapters, which this folder cannot hold. Call unload_lora_weights() first, "
            "after fuse_lora() if they are to stay in the weights."
        )
    if any(map(is_cast_to_8_bits, models_of(pipeline).values())):
        raise ValueError(
            "Weights that are cast layerwise would not load again. Save before enable_layerwise_casting(), or load "
            "with `quantization_config` for a smaller folder."
        )
    target = Path(os.path.expanduser(folder)).absolute()
    if any(file.parent.resolve().is_relative_to(target.resolve()) for file in _streamed_files(pipeline)):
        raise ValueError(
            f"The pipeline streams its weights from {target}, so it cannot be saved there. Choose another folder."
        )
    with holding(pipeline), staged_pipeline(pipeline, target) as staging:
        _write_weights(pipeline, staging, target, shard_size)
        write_small_files(pipeline, staging, target, model_card(pipeline))
    if push:
        options: dict[str, Any] = {name: hub.get(name) for name in _HUB_OPTIONS}
        options["repo_id"] = options["repo_id"] or target.name
        _push(pipeline, target, Destination(**options))


def _push(pipeline: DiffusionPipeline, folder: Path, destination: Destination) -> str:
    destination = destination.create()
    if not is_users_card(folder / CARD_FILE):
        write_card(model_card(pipeline, destination.repo_id), folder / CARD_FILE)
    return destination.upload(folder)


def _streamed_files(pipeline: DiffusionPipeline) -> set[Path]:
    files: set[Path] = set()
    for store in stores_of(pipeline):
        for unit in store.plan.streamed:
            files.update(weight.stored.file for weight in unit.weights)
    return files


@contextmanager
def staged_pipeline(pipeline: DiffusionPipeline, target: Path, resumable: bool = False) -> Iterator[Path]:
    """A `staged_folder` that replaces an earlier save of this kind, and nothing else."""
    replaces = []
    for name, component in pipeline.components.items():
        if component is not None:
            replaces += [f"{name}/{pattern}" for pattern in _COMPONENT_FILES]
    with staged_folder(target, INDEX_FILE, replaces, resumable) as staging:
        _refuse_to_replace_other_files(pipeline, target)
        yield staging


def _refuse_to_replace_other_files(pipeline: DiffusionPipeline, target: Path) -> None:
    if (target / "config.json").exists() and not (target / INDEX_FILE).exists():
        raise ValueError(f"{target} holds another checkpoint, which would no longer load. Choose a new folder.")
    class_name = family_of(pipeline).pipeline_class.__name__
    earlier_index = Settings.read(target / INDEX_FILE, optional=True)
    if earlier_index.values.get("_class_name") in (class_name, type(pipeline).__name__):
        return
    for name in (INDEX_FILE, *pipeline.components):
        entry = target / name
        if entry.is_file() or (entry.is_dir() and any(entry.iterdir())):
            raise FileExistsError(f"{entry} is not part of a saved {class_name}. Choose a new folder.")


def models_of(pipeline: DiffusionPipeline) -> dict[str, nn.Module]:
    return {name: unwrap_module(part) for name, part in pipeline.components.items() if isinstance(part, nn.Module)}


def _fused_weight(model: nn.Module, name: str) -> Tensor:
    owner, _, leaf = name.rpartition(".")
    return with_fused_branches(model.get_submodule(owner), leaf, _weight(model, name))


def _weight(model: nn.Module, name: str) -> Tensor:
    """Wherever it is: streamed, resident, or offloaded by accelerate."""
    streamed = read_streamed(model, name)
    if streamed is not None:
        return streamed
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    if not getattr(module, leaf).is_meta:
        return getattr(module, leaf)
    with align_module_device(module, "cpu"):
        return getattr(module, leaf).detach()


def lay_out_weights(model: Model, folder: Path, shard_size: int | str | None) -> Tensors:
    """The place of each parameter in the model's new files."""
    names = stored_names(model)
    shapes = {}
    for name, weight in model.named_parameters():
        if name != ANCHOR:
            shapes[names.get(name, name)] = torch.empty_like(weight, device="meta")
    folder.mkdir(parents=True, exist_ok=True)
    stem = "model" if isinstance(model, PreTrainedModel) else "diffusion_pytorch_model"
    places = lay_out_shards(folder, stem, shapes, shard_size or SHARD_SIZE)
    return under_parameter_names(model, places)


def write_config(model: Model, folder: Path) -> None:
    if isinstance(model, PreTrainedModel):
        config = copy.deepcopy(model.config)
        config.dtype = model.dtype
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
    else:
        model.save_config(folder)


def write_small_files(pipeline: DiffusionPipeline, staging: Path, target: Path, card: str) -> None:
    """Without them, neither the pipeline nor any of its models loads."""
    models = models_of(pipeline)
    for name, component in pipeline.components.items():
        if name in models:
            write_config(models[name], staging / name)
        elif component is not None:
            component.save_pretrained(staging / name)
    if isinstance(models["transformer"], PreTrainedModel):
        write_config(models["transformer"], staging)  # where transformers' Auto classes look
    original = state_of(pipeline).folder
    if original is not None:
        copy_licences(original, staging, target)
    if not is_users_card(target / CARD_FILE):
        write_card(card, staging / CARD_FILE)
    family = family_of(pipeline)
    index = json.loads(pipeline.to_json_string())
    index.pop("_name_or_path", None)  # a local path is of no use to whoever gets the folder, and is private
    index["_class_name"] = family.pipeline_class.__name__  # nobody else has the user's subclass
    index |= family.settings_to_save()
    _write_imports(index, staging, target)
    (staging / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _write_imports(index: dict[str, Any], staging: Path, target: Path) -> None:
    """What makes the folder a community pipeline. Our own loader never runs these files."""
    class_name = index["_class_name"]
    if not any(class_name in entry.exports for entry in FAMILIES):
        return
    if not (target / _PIPELINE_FILE).exists():
        (staging / _PIPELINE_FILE).write_text(_IMPORT.format(LIBRARY, class_name), encoding="utf-8")
    # Before diffusers runs pipeline.py, it refuses a repository that lacks a file named after a component's library.
    for name, entry in index.items():
        if isinstance(entry, list) and entry[:1] == [LIBRARY]:
            (staging / name / f"{LIBRARY}.py").write_text(_IMPORT.format(LIBRARY, entry[1]), encoding="utf-8")


def copy_licences(original: Path, staging: Path, target: Path) -> None:
    """The licence must go with the weights. If `target` has another file of its name, that one may be the user's."""
    for file in sorted(original.iterdir()) if original.is_dir() else ():
        if not file.is_file() or not _LICENCE_NAME.fullmatch(file.name):
            continue
        text = file.read_bytes()
        name = file.name
        if (target / name).is_file() and (target / name).read_bytes() != text:
            name = f"{file.stem}-{hashlib.sha256(text).hexdigest()[:8]}{file.suffix}"
            warnings.warn(
                f"{target / file.name} is not the model's, and stays as it is. The model's is saved as {name}.",
                stacklevel=1,
            )
        (staging / name).write_bytes(text)


def _write_weights(pipeline: DiffusionPipeline, staging: Path, target: Path, shard_size: int | str | None) -> None:
    models = models_of(pipeline)
    total = 0
    for model in models.values():
        total += sum(weight.nbytes for weight in model.parameters())
    check_disk_space(target, total, "Saving")
    with tqdm(total=total, desc="Writing weights", unit="B", unit_scale=True, delay=2) as progress:
        for component, model in models.items():
            for name, place in lay_out_weights(model, staging / component, shard_size).items():
                write_tensor(place, _fused_weight(model, name))
                progress.update(place.nbytes)
