"""What every family's config must satisfy, whether it is a publisher's or a saved one."""

from dataclasses import fields
from typing import Any, ClassVar, Self

from transformers import PreTrainedConfig

from ..checkpoints.settings import Settings
from ..quantization.repack_record import RECORD_KEY

MAX_LAYERS = 256
MAX_EXPERTS = 2**15  # in all layers: each is a module, built before any tensor can show the config to be wrong
MAX_WIDTH = 2**20
MAX_HEADS = 2**10


class CheckedConfig(PreTrainedConfig):
    published_model_type: ClassVar[str]
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # `Trainer` would gather them with the logits

    @classmethod
    def from_dict(cls, config_dict: dict[str, object], **options: Any) -> Any:
        """Read only our keys: transformers acts on many others, such as a `num_labels` that it counts up to."""
        if config_dict.get("model_type") == cls.published_model_type:
            config_dict = cls.from_published(Settings(config_dict, "config.json")).to_dict()
        stored = Settings(config_dict, "The transformer's config.json")
        values = {name: config_dict[name] for name in cls._declared_types() if name in stored}
        cls.checked(stored.origin, **values)
        if "dtype" in stored or "torch_dtype" in stored:
            values["dtype"] = stored.dtype()
        for key in ("quantization_config", RECORD_KEY):
            if key in stored:
                values[key] = stored.get(key, dict)
        return super().from_dict(values, **options)

    @classmethod
    def from_published(cls, settings: Settings) -> "CheckedConfig":
        """From the publisher's config.json."""
        raise NotImplementedError

    @classmethod
    def checked(cls, origin: str, **values: object) -> Self:
        defaults = {field.name: field.default for field in fields(cls)}
        settings = Settings({**defaults, **values}, origin)
        for name, kind in cls._declared_types().items():
            settings.check_type(name, kind)
            if kind is int:
                most = 2**30 if name == "max_position_embeddings" else MAX_WIDTH
                settings.size(name, least=0 if defaults[name] == 0 else 1, most=most)
            elif kind is float:
                settings.positive(name)
        settings.size("num_hidden_layers", most=MAX_LAYERS)
        settings.size("num_attention_heads", most=MAX_HEADS)
        settings.multiple("num_attention_heads", settings.size("num_key_value_heads"))
        cls._check_together(settings)
        return cls(**values)

    @classmethod
    def _declared_types(cls) -> dict[str, object]:
        inherited = {field.name for field in fields(PreTrainedConfig)}
        return {field.name: field.type for field in fields(cls) if field.name not in inherited}

    @staticmethod
    def _check_together(settings: Settings) -> None:
        """Refuse sizes that the family's layers cannot be built from."""
        raise NotImplementedError


def check_expert_count(settings: Settings, count: int) -> None:
    if count > MAX_EXPERTS:
        raise ValueError(
            f"{settings.origin}: 'num_experts' makes {count:,} in all layers, over the limit of {MAX_EXPERTS:,}. "
            "Use the publisher's file as it is."
        )
