"""What to quantise, and how."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from ..checkpoints.settings import Settings, shown
from ..registration import LIBRARY

FORMAT_VERSION = 1
INT8 = "int8"
INT4 = "int4"
SVDQUANT = "svdquant-int4"
FORMATS = (INT8, INT4, SVDQUANT)
GROUP_SIZES = (32, 64, 128, 256)
_DEFAULT_GROUP_SIZE = 64
_DEFAULT_RANK = 32


class QuantizationConfig(QuantizationConfigMixin):
    """Which weights a loader quantises, and to which format. docs/quantization.md specifies the formats.

    Args:
        format: "int8", "int4" or "svdquant-int4".
        modules: "experts", "all", or parts of module names such as `["self_attn", "mlp"]`. By default, the experts, or
            all in a model that has none. Routers, norms, embedders and heads are never quantised.
        group_size: How many inputs share a 4-bit scale: 32, 64, 128 or 256.
        rank: The rank of SVDQuant's 16-bit branch.
        quantize_activations: With SVDQuant, also round the activations to 4 bits. They are still multiplied as floats.
        calibration_prompts: The prompts on which SVDQuant measures the activations. By default, four built-in ones.
            They are not saved.

    Examples:
        >>> config = QuantizationConfig("int4", modules="all", group_size=128)
        >>> pipe = UnifiedPipeline.from_pretrained("tencent/HunyuanImage-3.0-Instruct", quantization_config=config)
    """

    def __init__(
        self,
        format: str = INT4,
        *,
        modules: str | Sequence[str] | None = None,
        group_size: int = _DEFAULT_GROUP_SIZE,
        rank: int = _DEFAULT_RANK,
        quantize_activations: bool = False,
        calibration_prompts: Sequence[str] | None = None,
    ) -> None:
        if format not in FORMATS:
            raise ValueError(f"The quantisation format is {shown(format)}. Use one of {', '.join(FORMATS)}.")
        if type(group_size) is not int or group_size not in GROUP_SIZES:
            raise ValueError(f"`group_size` is {shown(group_size)}. Use one of {GROUP_SIZES}.")
        if type(rank) is not int or rank < 1:
            raise ValueError(f"`rank` is {shown(rank)}. Give a positive whole number.")
        has_svdquant_options = quantize_activations or calibration_prompts is not None or rank != _DEFAULT_RANK
        if format != SVDQUANT and has_svdquant_options:
            raise ValueError(f"{format} takes no rank, quantised activations or calibration prompts. Use {SVDQUANT}.")
        if format == INT8 and group_size != _DEFAULT_GROUP_SIZE:
            raise ValueError(f"{INT8} has a scale for each row, so it takes no `group_size`. Remove it, or use {INT4}.")
        self.quant_method = LIBRARY
        self.format_version = FORMAT_VERSION
        self.format = format
        self.group_size = group_size
        self.rank = rank
        self.quantize_activations = bool(quantize_activations)
        self.modules = _text_list(modules, "modules")
        self.calibration_prompts = _text_list(calibration_prompts, "calibration_prompts")

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, object], return_unused_kwargs: bool = False, **options: object
    ) -> "QuantizationConfig | tuple[QuantizationConfig, dict[str, object]]":
        """Read the `quantization_config` of a checkpoint's config.json.

        Args:
            config_dict: What `to_dict` returned. A newer `format_version` is refused.
            return_unused_kwargs: Also return `options`, as transformers' loader expects.
            **options: They do not change the config.

        Returns:
            The config, or with `return_unused_kwargs` the config and `options`.

        Examples:
            >>> config = QuantizationConfig.from_dict({"format": "int4", "group_size": 128})
        """
        stored = Settings(dict(config_dict), "quantization_config")
        version = stored.size("format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"These weights are quantised in format {version}, but this diffusers-unified reads up to "
                f"{FORMAT_VERSION}. Upgrade diffusers-unified."
            )
        stored.get("quantize_activations", bool, False)  # the text "false" would count as true
        known = ("modules", "group_size", "rank", "quantize_activations", "calibration_prompts")
        arguments = {name: stored.values[name] for name in known if name in stored}
        config = cls(stored.get("format", str), **arguments)
        return (config, options) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        """The config as it is saved in config.json.

        Returns:
            Every setting but the calibration prompts, which are the user's text and play no part in loading.

        Examples:
            >>> QuantizationConfig("int8").to_dict()["format"]
            'int8'
        """
        return {name: value for name, value in vars(self).items() if name != "calibration_prompts"}


def as_config(given: object) -> QuantizationConfig | None:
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


def _text_list(given: str | Sequence[str] | None, name: str) -> list[str] | None:
    if given is None:
        return None
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts, Sequence) and texts and all(isinstance(text, str) and text for text in texts):
        return list(texts)
    raise ValueError(f"`{name}` is {shown(given)}. Give a text or a list of them, none empty.")
