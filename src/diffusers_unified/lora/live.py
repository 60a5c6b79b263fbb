"""Read back an adapter that is on a model, whether it was loaded from a file or made with peft."""

import json
import re
import warnings
from typing import Any

from peft import LoraConfig, PeftConfig, get_peft_model_state_dict
from peft.tuners.loha import LoHaLayer
from peft.tuners.lokr import LoKrLayer
from peft.tuners.lora import LoraLayer
from torch import nn

from ..quantization.layers import QuantizedLinear
from .adapters import adapted_layers, saved_modules
from .config import AdapterConfig, base_changing_initialization
from .files import AdapterFile
from .modules import weight_shape
from .updates import LowRankUpdate


def config_values(model: nn.Module, adapter: str) -> dict[str, Any]:
    """As they would be read from adapter_config.json."""
    return json.loads(json.dumps(_peft_configs(model)[adapter].to_dict(), default=_as_json))


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def is_plain_lora(model: nn.Module, adapter: str) -> bool:
    """Whether all that peft holds of the adapter is pairs of matrices. A kind that cannot be read back is refused."""
    parsed = AdapterConfig(config_values(model, adapter) | {"alpha_pattern": {}, "rank_pattern": {}}, adapter)
    config = _peft_configs(model)[adapter]
    if not isinstance(config, LoraConfig) or parsed.initialization or parsed.trains_biases:
        return False
    if config.use_dora or config.lora_bias or config.modules_to_save:
        return False
    return not any(adapter in layer.lora_embedding_A for layer in _lora_layers(model).values())


def lora_pairs(model: nn.Module, adapter: str, as_set: bool = False) -> dict[str, LowRankUpdate]:
    """At the strength that the adapter was loaded with, or with `as_set` at the one that `set_adapters` gave it."""
    updates = {}
    for name, layer in _lora_layers(model).items():
        if adapter not in layer.lora_A:
            continue
        rank = layer.r[adapter]
        alpha = layer.lora_alpha[adapter] * (rank**0.5 if layer.use_rslora.get(adapter) else 1)
        if as_set:
            alpha = layer.scaling[adapter] * rank
        updates[name] = LowRankUpdate(layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, alpha)
    return updates


def peft_file(model: nn.Module, adapter: str) -> AdapterFile:
    """What peft would save of an adapter that it made."""
    others = "|".join(re.escape(name) for name in _peft_configs(model) if name != adapter)
    of_another = re.compile(rf"\.(?:lora_\w+|lokr_\w+|hada_\w+)\.(?:{others})(?:\.|$)")  # peft would save these too
    state = {key: tensor for key, tensor in model.state_dict().items() if not of_another.search(key)}
    tensors = get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    config = config_values(model, adapter) | {"inference_mode": True}
    if config.get("bias") == "lora_only":  # peft looks for these under the wrong names
        for name, layer in _lora_layers(model).items():
            if adapter in layer.r and layer.bias is not None and not layer.bias.is_meta:
                tensors[f"{name}.base_layer.bias"] = layer.bias
    prefixed = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    return AdapterFile(prefixed, config, adapter)


def check_removable(model: nn.Module, adapter: str) -> None:
    """peft changes the base weights themselves for some adapters, and keeps no copy of them."""
    config = config_values(model, adapter)
    initialization = base_changing_initialization(config)
    if initialization:
        raise ValueError(
            f"peft took part of the base weights to initialise {adapter!r} with {initialization!r}, so the model is "
            "incomplete without that adapter. Call fuse_lora() and unload_lora_weights() to keep its effect, or save "
            "it and load the pipeline again."
        )
    if config.get("bias", "none") != "none":
        warnings.warn(f"{adapter!r} trained the model's own biases, and they keep their new values.", stacklevel=1)


def check_runnable(model: nn.Module) -> None:
    """peft makes these without complaint, and then fails obscurely or trains nothing."""
    configs = _peft_configs(model).values()
    if all(isinstance(config, LoraConfig) and not config.modules_to_save for config in configs):
        return
    for name, layer in adapted_layers(model):
        if isinstance(layer, LoKrLayer | LoHaLayer) and layer.weight.shape != weight_shape(layer.get_base_layer()):
            raise ValueError(
                f"peft cannot run a LoKr or LoHa on {name}, whose weight is packed. Train it on plain or int8 "
                "weights. Once it is saved, load_lora_weights() applies it to any base."
            )
    for name, wrapper in saved_modules(model).items():
        if any(isinstance(module, QuantizedLinear) for module in wrapper.modules()):
            raise ValueError(f"`modules_to_save` has {name}, which is quantised. Leave it out of the quantisation.")


def _peft_configs(model: nn.Module) -> dict[str, PeftConfig]:
    return getattr(model, "peft_config", {})


def _lora_layers(model: nn.Module) -> dict[str, LoraLayer]:
    return {name: layer for name, layer in adapted_layers(model) if isinstance(layer, LoraLayer)}
