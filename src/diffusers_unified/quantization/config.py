"""What to quantise, and how."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoints.settings import Settings, shown
from ..registration import LIBRARY

FORMAT_VERSION = 1
INT8, INT4, SVDQUANT = FORMATS = ("int8", "int4", "svdquant-int4")
GROUP_SIZES = (32, 64, 128, 256)
_GROUP_SIZE, _RANK = 64, 32


class QuantizationConfig(QuantizationConfigMixin):
    """See docs/quantization.md. `rank`, `quantize_activations` and `calibration_prompts` are SVDQuant's."""

    def __init__(
        self,
        format: str = INT4,
        *,
        modules: str | Sequence[str] | None = None,
        group_size: int = _GROUP_SIZE,
        rank: int = _RANK,
        quantize_activations: bool = False,
        calibration_prompts: Sequence[str] | None = None,
    ) -> None:
        if format not in FORMATS:
            raise ValueError(f"The quantisation format is {shown(format)}. Use one of {', '.join(FORMATS)}.")
        if type(group_size) is not int or group_size not in GROUP_SIZES:
            raise ValueError(f"`group_size` is {shown(group_size)}. Use one of {GROUP_SIZES}.")
        if type(rank) is not int or rank < 1:
            raise ValueError(f"`rank` is {shown(rank)}. Give a positive whole number.")
        if format != SVDQUANT and (quantize_activations or calibration_prompts is not None or rank != _RANK):
            raise ValueError(f"{format} takes no rank, quantised activations or calibration prompts. Use {SVDQUANT}.")
        if format == INT8 and group_size != _GROUP_SIZE:
            raise ValueError(f"{INT8} has a scale for each row, so it takes no `group_size`. Remove it, or use {INT4}.")
        self.quant_method, self.format_version = LIBRARY, FORMAT_VERSION
        self.format, self.group_size, self.rank = format, group_size, rank
        self.quantize_activations = bool(quantize_activations)
        self.modules = _texts(modules, "modules")
        self.calibration_prompts = _texts(calibration_prompts, "calibration_prompts")

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **options: Any) -> Any:
        stored = Settings(dict(config_dict), "quantization_config")
        if (version := stored.size("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise ValueError(
                f"These weights are quantised in format {version}, but this diffusers-unified reads up to "
                f"{FORMAT_VERSION}. Upgrade diffusers-unified."
            )
        stored.get("quantize_activations", bool, False)  # the text "false" would count as true
        known = ("modules", "group_size", "rank", "quantize_activations", "calibration_prompts")
        config = cls(stored.get("format", str), **{name: config_dict[name] for name in known if name in stored})
        return (config, options) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        """Without the prompts, which are the user's own and play no part in loading."""
        return {name: value for name, value in vars(self).items() if name != "calibration_prompts"}


def as_config(given: Any) -> QuantizationConfig | None:
    """The `quantization_config` argument of a loader."""
    if given is None or isinstance(given, QuantizationConfig):
        return given
    if isinstance(given, str):
        return QuantizationConfig(given)
    mapping = getattr(given, "quant_mapping", None)  # diffusers' PipelineQuantizationConfig
    if mapping and list(mapping) == ["transformer"]:
        return as_config(mapping["transformer"])
    raise TypeError(
        f"`quantization_config` is a {type(given).__name__}. Give a diffusers_unified.QuantizationConfig, such as "
        "QuantizationConfig('int4'). It applies to the transformer."
    )


def _texts(given: Any, name: str) -> list[str] | None:
    texts = [given] if isinstance(given, str) else given
    if given is None or (isinstance(texts, Sequence) and texts and all(isinstance(t, str) and t for t in texts)):
        return None if given is None else list(texts)
    raise ValueError(f"`{name}` is {shown(given)}. Give a text or a list of them, none empty.")
