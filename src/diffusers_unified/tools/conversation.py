"""Put a conversation to a language model of transformers."""

import inspect
from pathlib import Path
from typing import Any, cast

from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoTokenizer, BatchEncoding, DynamicCache, PreTrainedModel, PreTrainedTokenizerBase
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..engine.prefix_cache import PrefixCache
from ..engine.stamp import stamp_of
from ..memory.forecast import cached_bytes_per_token

Messages = list[dict[str, str]]
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # as chat templates name it


def check_chats(model: PreTrainedModel) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} is not a causal language model. Open it with load_streamed.")


def open_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    if not any(folder.glob("tokenizer*")):
        raise FileNotFoundError(f"{folder} has no tokenizer. Add its files.")
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def chat_inputs(tokenizer: PreTrainedTokenizerBase, messages: Messages, think: bool | None = None) -> BatchEncoding:
    """The arguments for `generate`. A base model has no chat template, and continues the plain text."""
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    switches = {}
    if think is not None:
        switches = {name: think for name in _THINKING_SWITCHES if name in template}
        if not switches:
            raise ValueError(
                "This model's chat template has no switch for thinking. Remove --think or --no-think, or a request's "
                "`think`, `enable_thinking` or `reasoning_effort`."
            )
    if not template:
        text = "\n".join(message["content"] for message in messages)
        return tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    try:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **switches)
    except TemplateError as error:
        raise ValueError(f"This model's chat template refuses the conversation: {error}") from None
    return cast(BatchEncoding, inputs)


def generate_reusing(
    model: PreTrainedModel, cache: PrefixCache | None, inputs: BatchEncoding, **options: Any
) -> Tensor:
    """The token ids of `model.generate` for one prompt of text. What `cache` holds of it is not computed again."""
    prompt = inputs["input_ids"][0].tolist()
    stamp = None
    if cache is not None and _can_reuse(model, len(prompt), cache.max_bytes):
        stamp = stamp_of([model], model.device)
    if cache is None or stamp is None:
        return model.generate(**inputs, **options)

    past = DynamicCache()  # without the config, a layer with a sliding window keeps every token too
    match = cache.match(stamp, prompt[:-1])
    kept = match.tensors(match.length)
    for layer, (keys, values) in enumerate(zip(kept[::2], kept[1::2], strict=True)):
        past.update(keys, values, layer)
    cache.reused_tokens += match.length
    has_new_name = "cache" in inspect.signature(model.forward).parameters
    options["cache" if has_new_name else "past_key_values"] = past
    tokens = model.generate(**inputs, cache_implementation=None, **options)
    computed = tokens[0, : past.get_seq_length()].tolist()
    cache.store(stamp, computed, [tensor for layer in past.layers for tensor in (layer.keys, layer.values)])
    return tokens


def _can_reuse(model: PreTrainedModel, prompt_tokens: int, max_bytes: int) -> bool:
    """Whether the model's state is keys and values for each token, which do not depend on what follows."""
    config = model.config.get_text_config(decoder=True)
    generation = model.generation_config
    if generation.use_cache is False or (generation.num_beams or 1) > 1 or not model._supports_default_dynamic_cache():
        return False
    rotary = str(getattr(config, "rope_parameters", None))
    if "dynamic" in rotary or "longrope" in rotary:  # their frequencies change with the length
        return False
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    if DynamicSlidingWindowLayer in kinds:  # keeping what has left the window must not take more than the cache may
        kinds.remove(DynamicSlidingWindowLayer)
        if cached_bytes_per_token(config, model.dtype.itemsize) * prompt_tokens > max_bytes:
            return False
    return kinds <= {DynamicLayer}
