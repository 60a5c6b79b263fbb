"""What a transformer's config says of weights that came from a single file. It is saved with them.

The tensors alone would not do: no shape shows a rotation, and several GGUF types have the same size.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from torch import nn

from ..checkpoints.encoded import Encoding
from ..checkpoints.header import StoredTensor
from ..checkpoints.settings import Settings, shown
from ..layers.text_head import AbsentTextHead
from .embedding import QuantizedEmbedding
from .encodings import make_format
from .layers import replace_linear

RECORD_KEY = "repack"
_VERSION = 1
_ORIGIN = f"The transformer's config.json ({RECORD_KEY})"


@dataclass(frozen=True)
class RepackRecord:
    encodings: Mapping[str, Encoding] = field(default_factory=dict)  # of the layers that stay packed
    absent: tuple[str, ...] = ()  # the modules of the text head for which there are no weights

    @classmethod
    def of(cls, model: nn.Module) -> "RepackRecord":
        record = _stored_record(model)
        version = record.size("format_version", _VERSION)
        if version > _VERSION:
            raise ValueError(
                f"These weights are packed in format {version}, but this diffusers-unified reads up to {_VERSION}. "
                "Upgrade diffusers-unified."
            )
        encodings: dict[str, Encoding] = {}
        for entry in record.get("encodings", list, []):
            if not isinstance(entry, dict):
                raise record.refusal("encodings", "a list of JSON objects")
            settings = Settings(entry, _ORIGIN)
            encoding = Encoding(settings.get("format", str), settings.size("rotation"), settings.size("group"))
            encodings |= dict.fromkeys(_names(settings, "modules"), encoding)
        return cls(encodings, _names(record, "absent"))

    def write_to(self, model: nn.Module) -> None:
        if not self.encodings and not self.absent:
            vars(model.config).pop(RECORD_KEY, None)
            return
        modules: dict[Encoding, list[str]] = {}
        for module, encoding in self.encodings.items():
            modules.setdefault(encoding, []).append(module)
        entries = [{**asdict(encoding), "modules": names} for encoding, names in modules.items()]
        record = {"format_version": _VERSION, "encodings": entries, "absent": list(self.absent)}
        setattr(model.config, RECORD_KEY, record)


def has_text_head(model: nn.Module) -> bool:
    """It also answers for a model that has not been loaded."""
    return not _names(_stored_record(model), "absent")


def adopt_recorded(model: nn.Module, stored: Mapping[str, StoredTensor]) -> None:
    """Replace the layers of an empty model as its record says."""
    record = RepackRecord.of(model)
    modules = dict(model.named_modules())
    for name in record.absent:
        if not name or name not in modules:
            raise ValueError(f"{_ORIGIN} names {shown(name)}, which the model does not have. Save it again.")
        model.set_submodule(name, AbsentTextHead())
    for name, encoding in record.encodings.items():
        layer = modules.get(name)
        if not isinstance(layer, nn.Linear | nn.Embedding):
            raise ValueError(f"{_ORIGIN} names {shown(name)}, which is no matrix of the model. Save it again.")
        leaves = [leaf for leaf in ("weight_scale", "weight_codebook") if f"{name}.{leaf}" in stored]
        parts = {leaf: stored[f"{name}.{leaf}"] for leaf in leaves}
        outputs, inputs = layer.weight.shape
        try:
            format = make_format(encoding, outputs, inputs, parts)
        except ValueError as error:
            raise ValueError(f"{_ORIGIN}: {name} {error}. Save it again.") from None
        if isinstance(layer, nn.Linear):
            replace_linear(model, name, format)
        else:
            model.set_submodule(name, QuantizedEmbedding(format, layer.weight.dtype).train(layer.training))


def _stored_record(model: nn.Module) -> Settings:
    values = getattr(getattr(model, "config", None), RECORD_KEY, None)
    return Settings(values if isinstance(values, dict) else {}, _ORIGIN)


def _names(settings: Settings, key: str) -> tuple[str, ...]:
    names = settings.get(key, list, [])
    if not all(isinstance(name, str) for name in names):
        raise settings.refusal(key, "a list of modules' names")
    return tuple(names)
