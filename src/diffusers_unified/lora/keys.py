"""Split the keys of an adapter's file into the name of a module and the role of the tensor."""

import re
from collections.abc import Iterator

_PAIR_SPELLINGS = (
    (".lora_A", ".lora_B"),  # peft
    (".lora_down", ".lora_up"),  # kohya, OneTrainer, ComfyUI
    (".lora.down", ".lora.up"),  # earlier diffusers, and the next two
    (".lora_linear_layer.down", ".lora_linear_layer.up"),
    ("_lora.down", "_lora.up"),
    (".down", ".up"),  # XLabs
)
LOKR_ROLES = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2")
LOHA_ROLES = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b", "hada_t1", "hada_t2")
_ROLES = {
    **{f"{down}.weight": "down" for down, _ in _PAIR_SPELLINGS},
    **{f"{up}.weight": "up" for _, up in _PAIR_SPELLINGS},
    **{f".{role}": role for role in (*LOKR_ROLES, *LOHA_ROLES)},
    ".lora_A": "down",
    ".lora_B": "up",
    ".lora_mid.weight": "mid",
    ".lora_B.bias": "up_bias",
    ".lora_up.bias": "up_bias",
    ".lora_embedding_A": "table_up",
    ".lora_embedding_B": "table_down",
    ".alpha": "alpha",
    ".dora_scale": "lengths",
    ".magnitude": "row_lengths",  # ai-toolkit
    ".lora_magnitude_vector": "row_lengths",
    ".lora_magnitude_vector.weight": "row_lengths",
    ".diff": "diff",
    ".w_norm": "diff",  # LyCORIS
    ".diff_b": "diff_b",
    ".b_norm": "diff_b",
    ".set_weight": "weight",  # ComfyUI
    ".weight": "weight",
    ".scale": "weight",  # of a norm in the original FLUX.1
    ".bias": "bias",
}
_ADAPTER_NAME = re.compile(  # peft's own state dict has it after each of these
    r"(\.(?:lora_(?:A|B|down|up|embedding_[AB]|magnitude_vector)|lokr_\w{2,4}|hada_\w{2,4}))\.(?!weight$|bias$)[\w-]+"
)
_SAVED_COPY = re.compile(r"\.modules_to_save(?:\.(?!weight$|bias$)[\w-]+)?(?=\.)")


def readings(key: str) -> Iterator[tuple[str, str]]:
    """Each (module's name, role) that the key could stand for. At most one names a module that exists."""
    key = _SAVED_COPY.sub("", _ADAPTER_NAME.sub(r"\1", key))
    for ending, role in _ROLES.items():
        if key.endswith(ending):
            yield key.removesuffix(ending), role


def without_shadowed(keys: list[str]) -> list[str]:
    """With `bias="all"`, peft also saves the biases inside the wrapper of a module that it saves whole."""
    present = set(keys)
    kept = []
    for key in keys:
        plain = re.sub(r"\.(?:original_module|modules_to_save(?:\.[\w-]+)?)(?=\.bias$)", "", key)
        plain = plain.replace(".original_module.", ".")
        if plain == key or plain not in present:
            kept.append(key)
    return kept
