"""`load_streamed`: any model of transformers or diffusers, on the memory that there is."""

import os
from typing import Any

from ..checkpoints.hub import Repository
from ..checkpoints.settings import Settings
from .causal_lm import load_causal_lm
from .diffusers_model import load_diffusers_model
from .empty import Model
from .options import DeviceMapArgument, DTypeArgument, LoadOptions, MaxMemoryArgument
from .source import INDEX_FILE


def load_streamed(
    pretrained_model_name_or_path: str | os.PathLike[str],
    *,
    max_memory: MaxMemoryArgument = None,
    dtype: DTypeArgument = None,
    device_map: DeviceMapArgument = "auto",
    **options: Any,
) -> Model:
    """Load a model of transformers or diffusers, and read whatever does not fit from the checkpoint as it is needed.

    Of a mixture of experts, only the experts that a token is routed to are read. FP8 and MXFP4 weights stay packed.

    Args:
        pretrained_model_name_or_path: A folder or a Hub id, with safetensors weights.
        max_memory: The bytes of weights that each device may hold, such as `{"cpu": "900MB"}` or
            `{0: "20GiB", "cpu": "48GiB"}`. By default, what is free, less the room for activations.
        dtype: float32, bfloat16 or float16. By default, the checkpoint's.
        device_map: "auto", one device, or a dict from module names to devices and "disk".
        **options: The Hub's arguments (`revision`, `token`, `cache_dir`, `local_files_only`, `force_download`,
            `subfolder`), `quantization_config`, `torch_dtype`, `cpu_experts`, and new values for entries of the model's
            config, such as `rope_parameters`. For transformers, also `attn_implementation`, a whole `config`, and a
            `model_class` such as `AutoModelForImageTextToText`.

    Returns:
        The library's ordinary model, in evaluation mode.

    Examples:
        >>> model = load_streamed("ibm-granite/granite-3.1-1b-a400m-instruct", max_memory={"cpu": "900MB"})
        >>> model.generate(input_ids, max_new_tokens=32)
        >>> transformer = load_streamed("Qwen/Qwen-Image", subfolder="transformer", max_memory={"cpu": "8GiB"})
        >>> pipe = QwenImagePipeline.from_pretrained("Qwen/Qwen-Image", transformer=transformer, dtype=torch.bfloat16)
    """
    repository = Repository.take_from(pretrained_model_name_or_path, options)
    load_options = LoadOptions.take_from(dtype, device_map, max_memory, options)
    for component in load_options.dtypes:
        if component not in ("", "default"):
            raise ValueError(f"`dtype` names {component!r}, but a language model has no components. Give one dtype.")
    folder = repository.open()
    if (folder / INDEX_FILE).exists() and not (folder / "config.json").exists():
        raise ValueError(
            f"{repository.name} is a whole pipeline. Name one of its models, as with subfolder='transformer'. "
            "For SenseNova-U1, HunyuanImage-3.0 and FLUX.1, use UnifiedPipeline."
        )
    if "_class_name" in Settings.read(folder / "config.json"):
        return load_diffusers_model(repository, folder, load_options, options)
    return load_causal_lm(repository, folder, load_options, options)
