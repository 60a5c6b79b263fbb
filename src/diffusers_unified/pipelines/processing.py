"""transformers' processor for a unified model: chats, texts and images in, and the model's inputs out."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor
from transformers import AutoTokenizer, BatchFeature, FeatureExtractionMixin, PreTrainedTokenizerBase, ProcessorMixin

from ..checkpoints.settings import Settings
from ..checkpoints.writing import staged_folder
from ..engine.arguments import one_of
from ..engine.conversation import PLACEHOLDER, check_text, split_batch
from ..engine.image_input import as_image_list, load_image
from ..engine.params import Think
from ..engine.prefix import Item
from ..engine.request import InputRules
from ..engine.template import PromptTemplate
from ..engine.text_codec import TextCodec
from ..loading.options import LoadOptions, refuse_unknown_options
from .chat import IMAGE, Chat, ChatText, lay_out_chat
from .components import load_tokenizer
from .loading import open_pipeline
from .text_loading import take_repository
from .unified_family import UnifiedFamily

FORMAT_VERSION = 1
_CONFIG_FILE = "processor_config.json"
# transformers' `pipeline` hands the model's arguments to the processor too.
_MODEL_OPTIONS = ("attn_implementation", "device_map", "dtype", "max_memory", "offload_folder", "parallel_config")
_MOOT_OPTIONS = (*_MODEL_OPTIONS, "cpu_experts", "quantization_config", "torch_dtype", "use_fast")


class PreparedImage(NamedTuple):
    """An image as it stands in a sequence. The model replaces the embeddings of its `tokens`."""

    opening: list[int]
    tokens: list[int]
    closing: list[int]
    resized: Image.Image
    inputs: dict[str, Tensor]  # besides its pixels. Those of several images are joined on the first axis.


@dataclass
class _Sequence:
    token_ids: list[int]
    is_image: list[int]

    def add(self, token_ids: list[int], is_image: bool = False) -> None:
        self.token_ids += token_ids
        self.is_image += [int(is_image)] * len(token_ids)


class UnifiedProcessor(ProcessorMixin):
    """A family's subclass supplies its template and prepares its images. Its arguments are saved."""

    family: ClassVar[type[UnifiedFamily]]
    _turn_end: ClassVar[str] = ""  # after the token that stops an answer
    _image_token: ClassVar[str]
    # It does nothing, but `pipeline` cannot put `pixel_values` into batches unless the processor has one.
    feature_extractor = FeatureExtractionMixin()

    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat_template: str) -> None:
        super().__init__(tokenizer, chat_template=chat_template)
        self._own_chat_template = chat_template
        # The model never reads this id, so a tokenizer without the token can do with its padding.
        self.image_token_id = tokenizer.get_added_vocab().get(self._image_token, tokenizer.pad_token_id)
        self.image_token = PLACEHOLDER

    @classmethod
    def _from_pipeline(cls, pipeline: DiffusionPipeline, settings: dict[str, Any]) -> Self:
        """With the pipeline's defaults, where `settings` has none."""
        raise NotImplementedError

    def _template(
        self, codec: TextCodec, think: Think, system: str | None, images: Sequence[Sequence[Item]]
    ) -> PromptTemplate:
        """A `system` of None stands for the checkpoint's."""
        raise NotImplementedError

    def _prepare_image(self, codec: TextCodec, image: Image.Image) -> PreparedImage:
        raise NotImplementedError

    def _split_text(self, text: str) -> list[str]:
        """The pieces that the family's template would tokenise apart."""
        return [text]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **options: Any) -> Self:
        """Load the processor of a publisher's checkpoint or of a saved pipeline, or one that was saved on its own.

        Args:
            pretrained_model_name_or_path: A folder or a Hub id.
            **options: The Hub's arguments, `padding_side`, and replacements for the processor's own arguments.

        Returns:
            The processor.

        Examples:
            >>> processor = AutoProcessor.from_pretrained("path/to/checkpoint", padding_side="left")
        """
        repository = take_repository(pretrained_model_name_or_path, options)
        padding_side = options.pop("padding_side", None)
        settings = {name: options.pop(name) for name in inspect.signature(cls).parameters if name in options}
        refuse_unknown_options({name: value for name, value in options.items() if name not in _MOOT_OPTIONS})

        folder = repository.open()
        if Settings.read(folder / _CONFIG_FILE, optional=True).values.get("processor_class") == cls.__name__:
            processor = cls(**{**cls._saved_arguments(folder), **settings})
        else:
            empty = open_pipeline(repository, LoadOptions(), expected_class=cls.family.pipeline_class)
            processor = cls._from_pipeline(empty.pipeline, settings)
        if padding_side is not None:
            one_of(padding_side, "padding_side", ("left", "right"))
            processor.tokenizer.padding_side = padding_side
        return processor

    @classmethod
    def _saved_arguments(cls, folder: Path) -> dict[str, Any]:
        saved = Settings.read(folder / _CONFIG_FILE)
        if saved.size("format_version") > FORMAT_VERSION:
            raise ValueError(f"{saved.origin} was saved in a later format. Upgrade diffusers-unified.")
        arguments = {}
        for name, parameter in inspect.signature(cls).parameters.items():
            if name in saved.values:
                saved.check_type(name, parameter.annotation)
                arguments[name] = saved.values[name]
        return {**arguments, "tokenizer": load_tokenizer(AutoTokenizer, folder)}

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **options: Any
    ) -> list[str]:
        """As in transformers. An interruption leaves the old files or the new ones."""
        target = Path(os.path.expanduser(save_directory))
        if push_to_hub:
            options.setdefault("repo_id", target.absolute().name)
        with staged_folder(target, _CONFIG_FILE) as staging:
            files = super().save_pretrained(str(staging), push_to_hub, **options)
        return [str(target / Path(file).relative_to(staging)) for file in files]

    def to_dict(self) -> dict[str, Any]:
        """What `save_pretrained` writes to processor_config.json."""
        names = [name for name in inspect.signature(type(self)).parameters if name != "tokenizer"]
        values = {name: getattr(self, name) for name in names}
        return {**values, "processor_class": type(self).__name__, "format_version": FORMAT_VERSION}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_codec"}

    @cached_property
    def _codec(self) -> TextCodec:
        return TextCodec(self.tokenizer)

    @property
    def _rules(self) -> InputRules:
        return self.family.inputs

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        chat_template: str | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = False,
        return_dict: bool = False,
        return_assistant_tokens_mask: bool = False,
        think: Think = False,
        enable_thinking: bool | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Lay out a chat as the pipeline's `generate_text` does. Text in a message never becomes a control token.

        Args:
            conversation: A list of messages, or a list of those for a batch.
            chat_template: Only the family's own is accepted.
            add_generation_prompt: End with the opening of the assistant's answer.
            continue_final_message: Leave the assistant's last message open.
            tokenize: Return token ids, and not text.
            return_dict: Return all of the model's inputs, the images too.
            return_assistant_tokens_mask: Add `assistant_masks`, which is 1 at the answer's tokens.
            think: Let the model reason before it answers. HunyuanImage-3.0 also takes "recaption".
            enable_thinking: Another name for `think`.
            processor_kwargs: For the processor's call, such as `padding` and `return_tensors`.
            **options: More of those.

        Returns:
            The text, the token ids or the inputs.

        Examples:
            >>> inputs = processor.apply_chat_template(
            ...     messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            ... )
        """
        if (chat_template or self.chat_template) != self._own_chat_template:
            raise ValueError("Another chat template is not supported. Render it yourself, and pass it as `text`.")
        think = think if enable_thinking is None else enable_thinking
        one_of(think, "think", self._rules.think_modes)
        options = {name: value for name, value in {**options, **(processor_kwargs or {})}.items() if value is not None}
        accepted = inspect.signature(self.__call__).parameters
        for name in options:
            if name not in accepted or name == "text":
                raise TypeError(f"apply_chat_template() does not support the argument {name!r}. Remove it.")

        def make_template(images: Sequence[Sequence[Item]], needs_system: bool) -> PromptTemplate:
            return self._template(self._codec, think, None if needs_system else "", images)

        lay_out = partial(
            lay_out_chat,
            opens_answer=add_generation_prompt,
            continues_answer=continue_final_message,
            turn_end=self._turn_end,
        )
        conversations: list[Any] = split_batch(conversation)
        chats = [lay_out(messages, make_template) for messages in conversations]
        if not tokenize:
            is_batch = conversations[0] is not conversation
            return [chat.text for chat in chats] if is_batch else chats[0].text

        images = _fill_in_images(chats, _flatten(options.pop("images", None)))
        inputs = self(images, [chat.text for chat in chats], **options)
        if return_assistant_tokens_mask:
            inputs["assistant_masks"] = _answer_masks(inputs["attention_mask"], conversations, chats, options)
            inputs.convert_to_tensors(options.get("return_tensors"))
        return inputs if return_dict else inputs["input_ids"]

    def __call__(
        self,
        images: object = None,
        text: str | Sequence[str] | None = None,
        *,
        padding: bool | str = False,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
        truncation: bool = False,
        max_length: int | None = None,
        add_special_tokens: bool = True,
        return_tensors: str | None = None,
    ) -> BatchFeature:
        """Turn texts and their images into the model's inputs.

        Args:
            images: Those of all the texts, in order, or a list for each text. Each is as for the pipeline.
            text: From `apply_chat_template`. In any other text, `<image>` marks the place of an image, and the name of
                a control token stands for that token.
            padding: True pads to the longest text, and "max_length" to that length.
            padding_side: "left" or "right".
            pad_to_multiple_of: Round the padded length up to a multiple of this.
            truncation: Cut each text off at `max_length`.
            max_length: In tokens, for padding and truncation.
            add_special_tokens: None is added in either case, as the chat template brings them.
            return_tensors: "pt" for tensors.

        Returns:
            `input_ids` and `attention_mask`, and with images their pixels and `mm_token_type_ids`, which marks them.

        Examples:
            >>> text = processor.apply_chat_template(messages, add_generation_prompt=True)
            >>> inputs = processor(images=[photo], text=text, return_tensors="pt")
        """
        if text is None:
            raise ValueError(f"Give a `text`, with {PLACEHOLDER} in the place of each image.")
        texts = [self._encode(single) for single in ([text] if isinstance(text, str) else text)]
        prepared = self._prepare_images(_flatten(images), [token_ids.count(IMAGE) for token_ids in texts])
        remaining = iter(prepared)
        sequences = []
        for token_ids in texts:
            sequence = _Sequence([], [])
            for token in token_ids:
                if token == IMAGE:
                    image = next(remaining)
                    sequence.add(image.opening)
                    sequence.add(image.tokens, is_image=True)
                    sequence.add(image.closing)
                else:
                    sequence.add([token])
            sequences.append(_truncated(sequence, max_length) if truncation else sequence)

        padded = self.tokenizer.pad(
            {"input_ids": [sequence.token_ids for sequence in sequences]},
            padding=padding,
            padding_side=padding_side,
            pad_to_multiple_of=pad_to_multiple_of,
            max_length=max_length if padding == "max_length" else None,
            return_attention_mask=True,
        )
        inputs = {"input_ids": padded["input_ids"], "attention_mask": padded["attention_mask"]}
        if prepared:
            marks = [sequence.is_image for sequence in sequences]
            inputs |= {"mm_token_type_ids": _pad_like(inputs["attention_mask"], marks), **_join_images(prepared)}
        return BatchFeature(inputs, tensor_type=return_tensors)

    def _encode(self, text: str) -> list[int]:
        if isinstance(text, ChatText):
            return text.token_ids
        token_ids: list[Any] = []
        for between_images in check_text(text, "`text`").split(PLACEHOLDER):
            for piece in self._split_text(between_images):
                token_ids += self._codec.encode(self._codec.markup(piece))
            token_ids.append(IMAGE)
        return token_ids[:-1]

    def _prepare_images(self, sources: list[object], counts: list[int]) -> list[PreparedImage]:
        if sum(counts) != len(sources):
            raise ValueError(
                f"The text has {sum(counts)} {PLACEHOLDER} placeholder(s) but {len(sources)} image(s) were given. "
                "Put the images into chat messages, and use apply_chat_template."
            )
        rules = self._rules
        if max(counts) > rules.max_images:
            raise ValueError(
                f"A prompt has {max(counts)} images, but {self.family.name} takes at most {rules.max_images}."
            )
        images = [load_image(source, rules.composites_transparency) for source in sources]
        return [self._prepare_image(self._codec, image) for image in images]


def _flatten(images: object) -> list[object]:
    flat = []
    for entry in as_image_list(images):
        flat += as_image_list(entry)
    return flat


def _fill_in_images(chats: Sequence[Chat], given: list[object]) -> list[object]:
    sources = []
    for chat in chats:
        sources += chat.images
    missing = sum(source is None for source in sources)
    if missing != len(given):
        raise ValueError(
            f"The messages have {missing} place(s) for an image that they do not hold, but `images` has {len(given)}. "
            "Give each image entry an 'image', a 'path' or a 'url'."
        )
    remaining = iter(given)
    return [next(remaining) if source is None else source for source in sources]


def _truncated(sequence: _Sequence, max_length: int | None) -> _Sequence:
    if max_length is None:
        return sequence
    if any(sequence.is_image[max_length:]):
        raise ValueError(f"A `max_length` of {max_length} would cut off an image. Raise it, or use smaller images.")
    return _Sequence(sequence.token_ids[:max_length], sequence.is_image[:max_length])


def _pad_like(masks: Sequence[Sequence[int]], rows: Sequence[Sequence[int]]) -> list[list[int]]:
    padded = []
    for mask, row in zip(masks, rows, strict=True):
        values = iter(row)
        padded.append([next(values) if is_token else 0 for is_token in mask])
    return padded


def _join_images(images: Sequence[PreparedImage]) -> dict[str, Tensor]:
    """Pixels are bytes, so that no cast to the model's dtype rounds them, and flat, as the images differ in size."""
    pixels = [torch.from_numpy(np.array(image.resized)).flatten(0, 1) for image in images]
    sizes = [[image.resized.height, image.resized.width] for image in images]
    joined = {"pixel_values": torch.cat(pixels), "image_sizes": torch.tensor(sizes, device="cpu")}
    for name in images[0].inputs:
        joined[name] = torch.cat([image.inputs[name] for image in images])
    return joined


def _answer_masks(
    attention_masks: Any, conversations: Sequence[Any], chats: Sequence[Chat], options: dict[str, Any]
) -> list[list[int]]:
    rows = []
    for mask, messages, chat in zip(attention_masks, conversations, chats, strict=True):
        if options.get("truncation") or any(message["role"] == "assistant" for message in messages[:-1]):
            raise ValueError(
                "return_assistant_tokens_mask takes no truncation, and only one answer, as the last message. "
                "Make an example of each answer."
            )
        answer_length = len(chat.text.token_ids) - chat.answer_start
        rows.append([0] * (int(sum(mask)) - answer_length) + [1] * answer_length)
    return _pad_like(attention_masks, rows)
