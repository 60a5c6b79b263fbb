"""transformers' `forward` and `generate`, over the passes that the pipelines use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import torch
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.generation.utils import GenerateOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from ...layers.forward_batch import ForwardBatch, ImageTokens
from ...lora.access import computing
from ...parallel.ranks import ranks_of
from .cache import NoCache, Row, rows_of
from .inputs import (
    EmbeddedImages,
    check_positions,
    check_span,
    find_image_spans,
    read_mask,
    refuse_unknown_inputs,
    split_images,
)
from .packing import PackedText, pack, unpack


class LanguageModel(PreTrainedModel, GenerationMixin):
    """The text side of a unified model.

    Attributes:
        image_input_names: What the family's processor returns for the images, besides their places in the text.
    """

    gradient_checkpointing = False
    input_modalities = ("image", "text")
    image_input_names: ClassVar[tuple[str, ...]] = ("pixel_values", "image_sizes")

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.loss_type = "ForCausalLM"  # transformers would guess it from the name of the class

    # What a family supplies

    def position(self, index: int, offset: int) -> tuple[int, ...]:
        """The position of a sequence's item number `index`, which has `offset` tokens before it."""
        raise NotImplementedError

    def forward_batch(self, batch: ForwardBatch) -> Tensor:
        """The last layer's output, (tokens, hidden size). Reach it by `model(batch=...)`, which runs the hooks."""
        raise NotImplementedError

    def predict_text(self, hidden: Tensor, tokens: list[int] | None = None) -> Tensor:
        """The last layer's output -> the logits of `tokens`, or of the whole vocabulary."""
        raise NotImplementedError

    def norm_text(self, hidden: Tensor) -> Tensor:
        """The last layer's output -> the input of the text head."""
        return hidden

    def embed_input_images(
        self, images: Sequence[Tensor], token_ids: Sequence[Tensor], inputs: Mapping[str, Tensor]
    ) -> list[list[ImageTokens]]:
        """The tokens of each image, which is (3, height, width) in [0, 1] and takes the place of its `token_ids`."""
        raise ValueError(f"{type(self).__name__} reads no images.")

    # What it gets

    @apply_forward_hook
    def embed_text(self, token_ids: Tensor) -> Tensor:
        return self.get_input_embeddings()(token_ids)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        batch: ForwardBatch | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        tower_pixel_values: Tensor | None = None,
        tower_shapes: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        embedded_images: EmbeddedImages | None = None,
        past_key_values: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Predict the token after each one, as a causal language model of transformers does.

        Args:
            input_ids: (batch, columns), padded on either side. Padding is not computed.
            attention_mask: 1 for a token and 0 for padding.
            batch: For the pipelines, in place of all else. The result is then that of `forward_batch`.
            labels: The tokens to learn, with -100 for the others. They are shifted here.
            inputs_embeds: In place of `input_ids`, for text alone.
            pixel_values, image_sizes, tower_pixel_values, tower_shapes, mm_token_type_ids: From the processor.
            embedded_images: From `generate`, which embeds the images once.
            past_key_values: An empty `DynamicCache`, or the one from an earlier call. It is also taken as `cache`.
            use_cache: Whether to return a cache. By default it does, unless there are `labels`.
            logits_to_keep: Only so many of the last columns get logits, or the columns in this tensor. 0 means all.
            output_hidden_states: Also return the input of each layer, and the normed output of the last.
            return_dict: False returns a tuple.
            **kwargs: `num_items_in_batch` and `shift_labels` for the loss, and `position_ids` that count the tokens.

        Returns:
            A `CausalLMOutputWithPast`.

        Examples:
            >>> model(input_ids, labels=input_ids).loss.backward()
        """
        if batch is not None:
            return self.forward_batch(batch)

        cache = kwargs.pop("cache", past_key_values)  # its name in newer versions of transformers
        position_ids = kwargs.pop("position_ids", None)
        loss_options = {name: kwargs.pop(name) for name in ("num_items_in_batch", "shift_labels") if name in kwargs}
        refuse_unknown_inputs(kwargs)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if use_cache is None:
            use_cache = labels is None and getattr(self.config, "use_cache", True)

        with computing(self):
            embeddings = self._embed(input_ids, inputs_embeds)
            cache, rows = self._open_cache(cache, use_cache, len(embeddings))
            is_token = read_mask(attention_mask, rows, embeddings.shape[1])
            if position_ids is not None:
                check_positions(position_ids, is_token, rows)
            if embedded_images is None:
                image_inputs = {
                    "pixel_values": pixel_values,
                    "image_sizes": image_sizes,
                    "tower_pixel_values": tower_pixel_values,
                    "tower_shapes": tower_shapes,
                }
                embedded_images = self._embed_images(input_ids, mm_token_type_ids, image_inputs, rows[0].columns)

            packed = pack(embeddings, is_token, rows, embedded_images.for_rows(len(rows)), self.position)
            self._check_lengths(packed)
            kept_columns = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep.cpu()
            run = self._run_each_layer if output_hidden_states else self._run_all_layers
            last_hidden, hidden_states = run(packed, kept_columns)
            logits = self.predict_text(last_hidden)
        for row, lengths in zip(rows, packed.lengths, strict=True):
            row.lengths += lengths

        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **loss_options)
        output = CausalLMOutputWithPast(loss, logits, cache, hidden_states)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def generate(self, inputs: Tensor | None = None, *arguments: Any, **options: Any) -> GenerateOutput | Tensor:
        """transformers' `generate`, for text. A batch may be padded on either side.

        Args:
            inputs: The token ids, unless they are given as `input_ids`.
            *arguments, **options: What the processor returned, and the arguments of `GenerationMixin.generate`.

        Returns:
            The prompts' ids followed by the new ones, or with `return_dict_in_generate` an output that holds them.

        Examples:
            >>> model.generate(**inputs, max_new_tokens=100)
        """
        if options.get("cache_implementation") not in (None, "dynamic"):
            raise ValueError("A unified model has its own cache. Remove `cache_implementation`.")
        mask = options.get("attention_mask")
        if options.get("prefill_chunk_size") and mask is not None and not mask[:, -1].all():
            raise ValueError("With `prefill_chunk_size`, pad the batch on the left.")
        image_inputs = {name: options.pop(name, None) for name in self.image_input_names}
        marks = options.pop("mm_token_type_ids", None)
        input_ids = options.get("input_ids", inputs)
        has_images = image_inputs["pixel_values"] is not None
        if has_images and options.get("assistant_model") is not None:
            raise ValueError("An `assistant_model` cannot read the images. Use `prompt_lookup_num_tokens`.")

        with computing(self), torch.no_grad(), self._same_samples_on_all_ranks():
            cache = options.get("cache", options.get("past_key_values"))
            has_only_new_ids = cache is not None and input_ids is not None and mask is not None
            first_column = mask.shape[1] - input_ids.shape[1] if has_only_new_ids else 0  # type: ignore[union-attr]
            images = self._embed_images(input_ids, marks, image_inputs, first_column)
            if has_images:
                options["embedded_images"] = images
            return super().generate(inputs, *arguments, **options)

    @property
    def _input_device(self) -> torch.device:
        """An offloaded model's weights are not where it computes."""
        for module in (self, self.get_input_embeddings()):
            device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
            if device is not None:
                return torch.device(device)
        return self.device

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if inputs_embeds is not None and input_ids is None:
            return inputs_embeds
        if input_ids is None or inputs_embeds is not None:
            raise ValueError("Give exactly one of `input_ids` and `inputs_embeds`.")
        if input_ids.ndim != 2 or not input_ids.numel():
            raise ValueError(f"`input_ids` has the shape {tuple(input_ids.shape)}. Expected (batch, tokens).")
        return self.embed_text(input_ids.to(self._input_device))

    def _open_cache(self, cache: Cache | None, use_cache: bool, batch_size: int) -> tuple[Cache | None, list[Row]]:
        replays_layers = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is None and (replays_layers or not use_cache):
            return None, [Row(NoCache()) for _ in range(batch_size)]
        if replays_layers:
            raise ValueError("A cache cannot be used with gradient checkpointing. Remove `past_key_values`.")
        if cache is None:
            cache = DynamicCache()
        return cache, rows_of(cache, batch_size, self.config.num_hidden_layers)

    def _embed_images(
        self, input_ids: Tensor | None, marks: Tensor | None, inputs: Mapping[str, Tensor | None], first_column: int
    ) -> EmbeddedImages:
        """`first_column` is that of `input_ids` in the whole sequence."""
        given = {name: value.to(self._input_device) for name, value in inputs.items() if value is not None}
        if not given and (marks is None or not marks.any()):
            return EmbeddedImages([{}])
        if given and set(given) != set(self.image_input_names):
            raise ValueError(f"Images need {', '.join(self.image_input_names)}, as the model's processor returns them.")
        images = split_images(given.get("pixel_values"), given.get("image_sizes"))
        spans = find_image_spans(input_ids, marks, len(images))
        assert input_ids is not None
        token_ids = [input_ids[span.row, span.start : span.end].to(self._input_device) for span in spans]

        prompts: list[dict[int, ImageTokens]] = [{} for _ in input_ids]
        for span, parts in zip(spans, self.embed_input_images(images, token_ids, given), strict=True):
            column = span.start
            for part in parts:
                prompts[span.row][first_column + column] = part
                column += len(part.embeddings)
            check_span(span, column - span.start)
        return EmbeddedImages(prompts)

    def _check_lengths(self, packed: PackedText) -> None:
        tokens = max(lengths[-1].tokens for lengths in packed.lengths)
        most = self.config.max_position_embeddings
        if tokens > most:
            raise ValueError(
                f"A sequence has {tokens} tokens, but this model reads at most {most}. "
                "Shorten the prompt, or lower `max_new_tokens`."
            )

    def _run(self, batch: ForwardBatch) -> Tensor:
        """Through `__call__` again, for the hooks of sparse attention and of sharding."""
        if not len(batch.hidden):
            return batch.hidden
        return self(batch=batch).to(batch.hidden.dtype)  # accelerate's mixed precision returns float32

    def _run_all_layers(self, packed: PackedText, columns: slice | Tensor) -> tuple[Tensor, None]:
        """The last layer's output at those columns. Its feed-forward network skips the others."""
        batch = packed.batch
        sources = packed.sources[:, columns]
        if sources.numel() >= len(batch.hidden):
            return unpack(self._run(batch), sources), None
        output_rows = sources.flatten().clamp(min=0).to(batch.hidden.device)
        hidden = self._run(replace(batch, output_rows=output_rows))
        in_order = torch.arange(sources.numel(), device="cpu").view(sources.shape)
        return unpack(hidden, in_order.where(sources >= 0, sources)), None

    def _run_each_layer(self, packed: PackedText, columns: slice | Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        hidden = packed.batch.hidden
        inputs = []
        for index in range(self.config.num_hidden_layers):
            inputs.append(unpack(hidden, packed.sources))
            hidden = inputs[-1][packed.is_token]  # so that gradients reach what is returned
            hidden = self._run(replace(packed.batch, hidden=hidden, layers=slice(index, index + 1)))
        last_hidden = unpack(hidden, packed.sources)
        return last_hidden[:, columns], (*inputs, self.norm_text(last_hidden))

    @contextmanager
    def _same_samples_on_all_ranks(self) -> Iterator[None]:
        """Ranks that share a model must choose the same tokens, whatever their own seeds."""
        group = ranks_of(self).control
        if group.size == 1:
            yield
            return
        (seed,) = group.broadcast_ints([int(torch.randint(2**31, (), device="cpu"))])
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
