"""Give a pipeline's transformer the defaults of `generate_text`, for transformers' `generate`."""

from collections.abc import Mapping

from transformers import PreTrainedTokenizerBase

from ..models.unified import UnifiedModel


def set_generation_defaults(
    transformer: UnifiedModel | None,
    tokenizer: PreTrainedTokenizerBase | None,
    stop_token: str,
    sampling: Mapping[str, object] | None,
) -> None:
    """A transformer that has been given a stop token keeps its settings."""
    config = getattr(transformer, "generation_config", None)
    if config is None or tokenizer is None or config.eos_token_id is not None:
        return
    config.eos_token_id = tokenizer.get_added_vocab().get(stop_token)
    config.pad_token_id = tokenizer.pad_token_id
    sampling = sampling or {}
    config.repetition_penalty = sampling.get("repetition_penalty")
    if sampling.get("do_sample") and sampling.get("temperature") != 0:
        config.update(**{"top_k": 0, **sampling})  # transformers' own default keeps only 50 tokens
