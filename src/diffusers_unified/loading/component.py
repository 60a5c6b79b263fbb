"""Load one model of a saved pipeline, as diffusers' own loader asks for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from torch import nn

from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings
from ..layers.model_plan import plan_of
from ..memory.budget import CPU, Budget
from ..memory.forecast import Workload, reserved_bytes
from ..memory.plan import DoesNotFit, minimum_bytes, total_bytes
from ..memory.units import Unit
from ..quantization.config import SVDQUANT
from ..registration import LIBRARY
from .empty import Model, empty_from_saved, set_dtype
from .link import LinkedSource, saved_source
from .loader import list_weights, load
from .options import DeviceMapArgument, DTypeArgument, LoadOptions, MaxMemoryArgument, refuse_unknown_options
from .source import INDEX_FILE, DiffusersSource

_AUXILIARY_SHARE = 32  # an auxiliary model gets this fraction of the spare room
_FOLDER_ATTRIBUTE = "_loaded_from"
_TYPICAL_CALL = Workload(image_tokens=4096, branches=2)


class CheckedLoading:
    """A `from_pretrained` that checks every file first, and never leaves random weights."""

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        dtype: DTypeArgument = None,
        device_map: DeviceMapArgument = None,
        max_memory: MaxMemoryArgument = None,
        **options: Any,
    ) -> Self:
        """Load one component of a saved pipeline.

        Args:
            pretrained_model_name_or_path: A folder or a Hub id. Name the component with `subfolder`.
            dtype: float32, bfloat16 or float16. By default, the checkpoint's.
            device_map: A device, "auto" to stream what does not fit, or a dict from module names to devices.
            max_memory: The bytes of weights that each device may hold. In a saved pipeline's folder, this is the
                budget of the whole pipeline, and the component takes its share.
            **options: The Hub's arguments, `torch_dtype` and `quantization_config`.

        Returns:
            The model, in evaluation mode.

        Examples:
            >>> transformer = SenseNovaU1Model.from_pretrained("saved", subfolder="transformer")
        """
        repository = Repository.take_from(pretrained_model_name_or_path, options)
        load_options = LoadOptions.take_from(dtype, device_map, max_memory, options)
        refuse_unknown_options(options)
        if load_options.quantization and load_options.quantization.format == SVDQUANT:
            raise ValueError("Calibration needs the whole pipeline. Use UnifiedPipeline.from_pretrained.")

        source = saved_source(repository, repository.open())
        model = _empty_component(cls, source.folder, load_options)
        activation_bytes = reserved_bytes(model.config, model.dtype.itemsize, _TYPICAL_CALL)
        if load_options.module_devices is None:
            if load_options.max_memory is not None:
                load_options = _with_share_of_budget(cls, source, load_options)
            elif isinstance(source, LinkedSource) and not load_options.automatic and not plan_of(model).auxiliary:
                # diffusers' loader refuses device_map="auto", and a link is made for models too large to copy.
                load_options = replace(load_options, automatic=True, device=load_options.device or CPU)
                activation_bytes += _sibling_bytes(source, load_options)
        load({"": model}, source, load_options, activation_bytes=activation_bytes)
        if repository.subfolder and not repository.is_local:
            _download_index(repository, source.folder)
        setattr(model, _FOLDER_ATTRIBUTE, source.folder)
        return model


def folder_of(model: nn.Module | None) -> Path | None:
    """Where `from_pretrained` found the model's config."""
    return getattr(model, _FOLDER_ATTRIBUTE, None)


def _download_index(repository: Repository, folder: Path) -> None:
    """It has the defaults of a pipeline that is built on this model."""
    parent = Path(repository.subfolder or "").parent.as_posix()
    replace(repository, subfolder=parent).download([INDEX_FILE], folder.parent)


def _empty_component(model_class: type[Model], folder: Path, options: LoadOptions) -> Model:
    model = empty_from_saved(model_class, folder)
    set_dtype(model, options.dtype_of(folder.name))
    return model


def _with_share_of_budget(model_class: type[Model], source: DiffusersSource, options: LoadOptions) -> LoadOptions:
    """diffusers' loader opens the components one at a time, and hands each the whole of `max_memory`."""
    siblings = _sibling_classes(source)
    if not siblings:
        return options
    units = {source.folder.name: _units_of(model_class, source.folder, options)}
    for name, sibling_class in siblings.items():
        units[name] = _units_of(sibling_class, source.folder.parent / name, replace(options, quantization=None))
    whole = Budget.given(options.max_memory or {}, options.device)
    return options.with_budget(share_of(source.folder.name, units, whole))


def _sibling_bytes(source: DiffusersSource, options: LoadOptions) -> int:
    """The room that the pipeline's other models take, if diffusers loads them after this one."""
    total = 0
    for name, sibling_class in _sibling_classes(source).items():
        sibling = _empty_component(sibling_class, source.folder.parent / name, options)
        total += sum(weight.nbytes for weight in sibling.parameters())
    return total


def _sibling_classes(source: DiffusersSource) -> dict[str, type[Model]]:
    """Our other models in the saved pipeline that this one is part of. By a Hub id, a model is opened on its own."""
    if not source.repository.is_local:
        return {}
    folder = source.folder
    index = Settings.read(folder.parent / INDEX_FILE, optional=True).values
    if folder.name not in index:
        return {}
    classes = {}
    for name, entry in index.items():
        is_ours = isinstance(entry, list) and entry[:1] == [LIBRARY]
        if is_ours and name.isidentifier() and name != folder.name:
            classes[name] = getattr(import_module(LIBRARY), entry[1])
    return classes


def _units_of(model_class: type[Model], folder: Path, options: LoadOptions) -> list[Unit]:
    model = _empty_component(model_class, folder, options)
    return list_weights({"": model}, saved_source(Repository(folder), folder), options).units


def share_of(component: str, units: Mapping[str, Sequence[Unit]], budget: Budget) -> Budget:
    """Unless all fits, auxiliary models get little more than read buffers, and the main model gets the rest."""
    device = budget.main
    allowed = budget.devices[device]
    sizes = {name: total_bytes(units[name]) for name in units}
    auxiliary = [name for name in units if all(unit.auxiliary for unit in units[name])]
    shares = {name: sizes[name] for name in auxiliary}
    if sum(sizes.values()) > allowed:
        least = {name: minimum_bytes(units[name], device) for name in units}
        spare = allowed - sum(least.values())
        if spare < 0:
            raise DoesNotFit(device, sum(least.values()), allowed)
        shares = {name: min(sizes[name], least[name] + spare // _AUXILIARY_SHARE) for name in auxiliary}
    if component in auxiliary:
        return Budget({device: shares[component]})

    taken = sum(shares.values())
    host = None
    if budget.host is not None and budget.host > taken:
        host = budget.host - taken  # an auxiliary model's read buffers there are no larger than its share here
    return replace(budget, devices={**budget.devices, device: allowed - taken}, host=host)
