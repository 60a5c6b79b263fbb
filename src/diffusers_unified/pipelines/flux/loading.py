"""Open a diffusers folder of FLUX.1 with its models empty, for the loader that all families share."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from diffusers import FluxTransformer2DModel
from torch import nn
from transformers.initialization import no_init_weights

from ...checkpoints.folder import HeaderReader, Tensors, list_tensors, refuse_other_format
from ...checkpoints.header import CheckpointError, read_header
from ...checkpoints.hub import Repository
from ...checkpoints.matching import check_match
from ...checkpoints.settings import Settings
from ...layers.compiling import compile_each, repeated_blocks
from ...loading.component import checked_tensors, refuse_unknown_options
from ...models.flux.nunchaku import adopt_nunchaku
from ...quantization.config import INT4, SVDQUANT
from ...quantization.stored import check_quantization
from ..loading import Blueprint, saved_component
from ..saved_settings import building
from .pipeline import COMPONENTS, FluxPipeline

_ENCODERS = ("CLIPTextModel", "T5EncoderModel", "CLIPVisionModelWithProjection")
# Streaming reads ahead in the order of definition. diffusers defines these before layers that run earlier.
_RUN_LAST = {"FluxSingleTransformerBlock": ("proj_out",), "FluxAttention": ("to_out", "to_add_out")}


@dataclass(frozen=True)
class FluxBlueprint(Blueprint):
    nunchaku: Path | None = None  # holds the transformer's weights

    @property
    def weight_folders(self) -> list[Path]:
        return [self.folder / name for name in self.models if name != "transformer" or not self.nunchaku]

    def set_dtype(self, dtype: Any) -> None:
        """diffusers' configs record no dtype, so the checkpoint's own is that of its text encoders."""
        configs = (Settings.read(self.folder / name / "config.json", optional=True) for name in COMPONENTS)
        own = next((config.dtype() for config in configs if "dtype" in config or "torch_dtype" in config), None)
        super().set_dtype(
            {"default": own} | dtype if isinstance(dtype, dict) else own if dtype in (None, "auto") else dtype
        )

    def list_tensors(self, read: HeaderReader = read_header) -> dict[str, Tensors]:
        tensors = {}
        for name, model in self.models.items():
            if name == "transformer" and self.nunchaku:
                tensors[name] = _nunchaku_tensors(model, self.nunchaku)
            else:
                stored = _under_own_names(model, list_tensors(self.folder / name, read))
                tensors[name] = checked_tensors(model, stored, self.folder / name)
        return tensors


def read_flux_blueprint(
    source: Repository, folder: Path, index: Settings, replacements: dict[str, Any]
) -> FluxBlueprint:
    """A `transformer` that is a path or a name is a Nunchaku file."""
    refuse_unknown_options({name: value for name, value in replacements.items() if name not in COMPONENTS})
    given = {name: value for name, value in replacements.items() if name in COMPONENTS}
    nunchaku = given.pop("transformer") if isinstance(given.get("transformer"), str | os.PathLike) else None
    own = {name: _component(folder / name, index.values.get(name)) for name in COMPONENTS if name not in given}
    pipeline = FluxPipeline(**own, **given, base_model=None if source.is_local else os.fspath(source.name))
    if not isinstance(pipeline.transformer, nn.Module) or pipeline.vae is None:
        raise ValueError(f"{index.origin} lacks a transformer or a vae. Give the whole folder of a FLUX.1 release.")
    pipeline.register_to_config(_name_or_path=os.fspath(source.name))
    models = {name: part for name, part in own.items() if isinstance(part, nn.Module)}
    return FluxBlueprint(pipeline, folder, models, False, nunchaku and _find_file(nunchaku, source))


def _component(folder: Path, entry: Any) -> Any:
    if not isinstance(entry, list) or None in entry:
        return None
    is_encoder = len(entry) == 2 and entry[0] == "transformers" and entry[1] in _ENCODERS
    component = (
        _empty_encoder(getattr(transformers, entry[1]), folder) if is_encoder else saved_component(folder, entry)
    )
    if isinstance(component, FluxTransformer2DModel):
        component.calls_its_leaves, component.default_format = True, _default_format
        # diffusers' own would also take streamed blocks, and fail deep inside the compiler.
        component.compile_repeated_blocks = partial(compile_each, repeated_blocks(component))
        for module in list(component.modules()):
            for name in _RUN_LAST.get(type(module).__name__, ()):
                if (child := getattr(module, name, None)) is not None:
                    delattr(module, name)
                    module.add_module(name, child)
    elif isinstance(component, nn.Module):
        component.is_auxiliary = True  # type: ignore[assignment]
    return component


def _default_format(module: str, format: str) -> str:
    """A modulation layer takes one token, which scales all the others: its input is never smoothed or rounded."""
    return INT4 if format == SVDQUANT and ".norm" in module else format


def _empty_encoder(model_class: Any, folder: Path) -> Any:
    """With real buffers, which are not in the checkpoint."""
    check_quantization(settings := Settings.read(folder / "config.json"))
    with (
        building(model_class, folder),
        torch.device("cpu"),
        init_empty_weights(include_buffers=False),
        no_init_weights(),
    ):
        model = model_class(model_class.config_class.from_dict(settings.values)).eval()
    if hasattr(model, "shared"):
        model.set_input_embeddings(model.shared)  # one module, so that T5's table is read once
    return model


def _under_own_names(model: nn.Module, stored: Tensors) -> Tensors:
    """Encoders that transformers 4 saved have another prefix, a buffer, and T5's table a second time."""
    if not isinstance(model, transformers.PreTrainedModel):
        return stored
    tensors = {name.removeprefix("text_model."): own for name, own in stored.items() if "position_ids" not in name}
    if table := tensors.pop("encoder.embed_tokens.weight", None):
        tensors.setdefault("shared.weight", table)
    return tensors


def _find_file(name: str | os.PathLike[str], beside: Repository) -> Path:
    """A local file, or owner/repository/file on the Hub."""
    path, parts = Path(os.path.expanduser(name)).absolute(), os.fspath(name).split("/", 2)
    refuse_other_format([path])
    if path.is_file():
        return path
    if path.exists() or path.parent.exists() or len(parts) < 3 or path.suffix != ".safetensors":
        raise FileNotFoundError(
            f"The transformer {name} is not a file. Give a Nunchaku file's path, or owner/repository/name.safetensors."
        )
    hub = Repository("/".join(parts[:2]), None, beside.token, beside.cache_dir, beside.local_files_only)
    return hub.download([parts[2]]) / parts[2]


def _nunchaku_tensors(model: nn.Module, file: Path) -> Tensors:
    try:
        header = read_header(file)
    except CheckpointError as error:
        raise CheckpointError(f"{file} {error}. Download it again.") from None
    packed, others = adopt_nunchaku(model, header, file)
    check_match({name: weight for name, weight in model.named_parameters() if name not in packed}, others, file)
    return packed | others
