"""Put a conversation to a language model of transformers."""

from pathlib import Path
from typing import cast

from jinja2 import TemplateError
from transformers import AutoTokenizer, BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase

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
            raise ValueError("This model's chat template has no switch for thinking. Remove --think or --no-think.")
    if not template:
        text = "\n".join(message["content"] for message in messages)
        return tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    try:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **switches)
    except TemplateError as error:
        raise ValueError(f"This model's chat template refuses the conversation: {error}") from None
    return cast(BatchEncoding, inputs)
