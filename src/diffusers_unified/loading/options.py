"""The arguments that every loader takes, parsed once.

`max_memory` becomes a `Budget` in `LoadOptions.budget`. `memory/plan.py` spends that on resident weights, read buffers
and caches, and `memory/store.py` allocates the last two within the sizes in that plan.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..memory.budget import AUTOMATIC, CPU, Budget, DeviceName, MaxMemory, parse_device, parse_max_memory
from ..memory.device_map import DISK, Place
from ..parallel.config import ParallelConfig, as_parallel_config
from ..parallel.devices import rank_device
from ..quantization.config import QuantizationConfig, as_config

DTypeArgument = torch.dtype | str | Mapping[str, torch.dtype | str | None] | None
DeviceMapArgument = DeviceName | Mapping[str, DeviceName] | None
MaxMemoryArgument = Mapping[Any, int | str] | None  # the keys are `DeviceName`s, but a mapping's keys are invariant

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Arguments of the libraries' loaders that ask for what we always do, or that only matter for what we never do.
_MOOT_OPTIONS = ("disable_mmap", "low_cpu_mem_usage", "offload_state_dict", "trust_remote_code", "use_safetensors")
_OPTIONS_IF_UNSET = ("custom_pipeline", "load_connected_pipeline", "proxies", "use_flashpack", "use_onnx", "variant")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """By default, every weight is resident on the CPU, in the checkpoint's dtype.

    Attributes:
        dtypes: By component, and under "default" for the others. None is the checkpoint's own.
        device: The only device that computes. None leaves the choice to `max_memory`, or to what is free.
        automatic: Without `max_memory`, take what is free and stream the rest, rather than refuse a model too large.
        max_memory: The bytes of weights that each device may hold.
        module_devices: accelerate's explicit `device_map`, which takes the place of our own plan.
        quantization: How to quantise the transformer as it is read.
        offload_folder: For weights that are quantised as they are read and do not fit.
        cpu_experts: Whether the CPU multiplies a decoded token's experts that a GPU lacks. None takes the faster way.
        parallel: How the ranks of this job share the transformer.
    """

    dtypes: Mapping[str, torch.dtype | None] = field(default_factory=dict)
    device: torch.device | None = None
    automatic: bool = False
    max_memory: MaxMemory | None = None
    module_devices: Mapping[str, Place] | None = None
    quantization: QuantizationConfig | None = None
    offload_folder: str | os.PathLike[str] | None = None
    cpu_experts: bool | None = None
    parallel: ParallelConfig | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.cpu_experts, bool | None):
            raise TypeError(f"`cpu_experts` is {self.cpu_experts!r}. Give True or False, or None for the faster way.")
        if self.cpu_experts and self.parallel:
            raise ValueError("Several ranks copy their experts to their GPUs. Leave out `cpu_experts`.")

    @classmethod
    def parse(
        cls,
        dtype: DTypeArgument = None,
        device_map: DeviceMapArgument = None,
        max_memory: MaxMemoryArgument = None,
        quantization_config: QuantizationConfig | Mapping[str, object] | str | None = None,
        parallel_config: ParallelConfig | Mapping[str, float] | None = None,
    ) -> "LoadOptions":
        """From the arguments of `from_pretrained`."""
        options = cls(
            dtypes=_parse_dtypes(dtype),
            max_memory=None if max_memory is None else parse_max_memory(max_memory),
            quantization=as_config(quantization_config),
        )
        if parallel_config is None:
            return options._with_device_map(device_map)
        options = replace(options, parallel=as_parallel_config(parallel_config), automatic=device_map in AUTOMATIC)
        return replace(options, device=rank_device(device_map, options.max_memory))

    @classmethod
    def take_from(
        cls,
        dtype: DTypeArgument,
        device_map: DeviceMapArgument,
        max_memory: MaxMemoryArgument,
        keywords: dict[str, Any],
        parallel_config: ParallelConfig | Mapping[str, float] | None = None,
    ) -> "LoadOptions":
        """Like `parse`, and removes the options that it uses from a loader's other `keywords`."""
        torch_dtype = keywords.pop("torch_dtype", None)
        dtype = torch_dtype if dtype is None else dtype
        options = cls.parse(dtype, device_map, max_memory, keywords.pop("quantization_config", None), parallel_config)
        cpu_experts = keywords.pop("cpu_experts", None)
        return replace(options, offload_folder=keywords.pop("offload_folder", None), cpu_experts=cpu_experts)

    def _with_device_map(self, device_map: DeviceMapArgument) -> "LoadOptions":
        if isinstance(device_map, Mapping) and list(device_map) == [""]:
            device_map = device_map[""]
        if device_map == DISK:
            device_map = {"": DISK}
        if device_map is None:
            return self
        if device_map in AUTOMATIC:
            return replace(self, automatic=True)
        if not isinstance(device_map, Mapping):
            return replace(self, device=parse_device(device_map))

        places: dict[str, Place] = {}
        for module, place in device_map.items():
            places[module] = DISK if place == DISK else parse_device(place)
        # As in accelerate, the first GPU in the map computes whatever is on "cpu" or "disk".
        gpus = [place for place in places.values() if isinstance(place, torch.device) and place != CPU]
        return replace(self, module_devices=places, device=gpus[0] if gpus else CPU)

    def dtype_of(self, component: str) -> torch.dtype | None:
        return self.dtypes.get(component, self.dtypes.get("default"))

    def budget(self, activation_bytes: int) -> Budget | None:
        """The room for weights. None if nothing limits it: all are resident, or where `module_devices` says."""
        if self.max_memory is not None:
            return Budget.given(self.max_memory, self.device)
        if self.automatic:
            return Budget.free(activation_bytes, self.device)
        return None

    def with_budget(self, budget: Budget | None) -> "LoadOptions":
        """For a rank or a component, whose share of the caller's `max_memory` takes the place of the whole."""
        return replace(self, max_memory=None if budget is None else budget.as_max_memory())

    def for_calibration(self, device: torch.device | None) -> "LoadOptions":
        """For loading the whole original, within the same memory. All its layers' inputs are then on one device."""
        cpu_experts = None if device in (None, CPU) else False
        return LoadOptions(
            dtypes=self.dtypes, device=device, automatic=True, max_memory=self.max_memory, cpu_experts=cpu_experts
        )


def parse_dtype(dtype: object) -> torch.dtype | None:
    """None stands for the checkpoint's own."""
    if dtype is None or dtype == "auto":
        return None
    for name, known in _DTYPES.items():
        if dtype in (name, known):
            return known
    raise ValueError(f"`dtype` is {dtype!r}. Use one of {', '.join(_DTYPES)}, or None for the checkpoint's own.")


def _parse_dtypes(dtype: DTypeArgument) -> dict[str, torch.dtype | None]:
    """As in diffusers, a dict has a dtype for each component, and a "default"."""
    by_component = dtype if isinstance(dtype, Mapping) else {"default": dtype}
    return {component: parse_dtype(value) for component, value in by_component.items()}


def refuse_unknown_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name == "proxies" and value:
            raise TypeError("huggingface_hub takes no `proxies`. Set the environment variable HTTPS_PROXY instead.")
        is_harmless = name in _MOOT_OPTIONS or (name in _OPTIONS_IF_UNSET and not value)
        if not is_harmless:
            raise TypeError(
                f"from_pretrained() does not support the argument {name!r}. Check its spelling, or remove it."
            )
