"""A diffusers folder of FLUX.1, whose transformer may come from a Nunchaku file."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from ...checkpoints.folder import Tensors, refuse_other_format
from ...checkpoints.header import CheckpointError, read_header
from ...checkpoints.hub import Repository
from ...checkpoints.matching import check_match
from ...loading.source import DiffusersSource, match_by_name
from ...models.flux.nunchaku import adopt_nunchaku


class FluxSource(DiffusersSource):
    def match(self, component: str, model: nn.Module) -> Tensors:
        stored = self.tensors(component)
        if isinstance(model, PreTrainedModel):
            stored = _under_current_names(stored)
        return match_by_name(model, stored, self.component_folder(component))


class NunchakuSource(FluxSource):
    """The transformer's weights are those of one file. Its config and the other components are the folder's."""

    def __init__(self, repository: Repository, folder: Path, name: str | os.PathLike[str]) -> None:
        super().__init__(repository, folder)
        self.file = _find_file(name, repository)

    def weight_folders(self, components: Iterable[str]) -> list[Path]:
        return super().weight_folders(component for component in components if component != "transformer")

    def tensors(self, component: str) -> Tensors:
        if component != "transformer":
            return super().tensors(component)
        try:
            return read_header(self.file)
        except CheckpointError as error:
            raise CheckpointError(f"{self.file} {error}. Download it again.") from None

    def match(self, component: str, model: nn.Module) -> Tensors:
        if component != "transformer":
            return super().match(component, model)
        packed, others = adopt_nunchaku(model, self.tensors(component), self.file)
        plain = {name: weight for name, weight in model.named_parameters() if name not in packed}
        check_match(plain, others, self.file)
        return packed | others


def _under_current_names(stored: Tensors) -> Tensors:
    """Encoders that transformers 4 saved have another prefix, a buffer, and T5's table a second time."""
    tensors = {}
    for name, tensor in stored.items():
        if "position_ids" not in name:
            tensors[name.removeprefix("text_model.")] = tensor
    table = tensors.pop("encoder.embed_tokens.weight", None)
    if table is not None:
        tensors.setdefault("shared.weight", table)
    return tensors


def _find_file(name: str | os.PathLike[str], beside: Repository) -> Path:
    """A local file, or owner/repository/file on the Hub."""
    path = Path(os.path.expanduser(name)).absolute()
    refuse_other_format([path])
    if path.is_file():
        return path
    parts = os.fspath(name).split("/", 2)
    if path.exists() or path.parent.exists() or len(parts) < 3 or path.suffix != ".safetensors":
        raise FileNotFoundError(
            f"The transformer {name} is not a file. Give a Nunchaku file's path, or owner/repository/name.safetensors."
        )
    owner, repository, file = parts
    hub = replace(beside, name=f"{owner}/{repository}", revision=None, subfolder=None, force_download=False)
    return hub.download([file]) / file
