"""Serve a language model of transformers. Its own `generate` runs a request, so requests take turns."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteria
from transformers.generation.streamers import BaseStreamer

from ..engine.adapter_choice import read_adapter_choice
from ..engine.events import TextEnded, TextStarted, TokenDecoded
from ..engine.job import Job, Steps
from ..engine.output import UnifiedOutput
from ..engine.params import GenerationParams, Task
from ..engine.prefix_cache import PrefixCache
from ..engine.sampling import Sampler
from ..memory.available import free_bytes
from ..memory.streaming import streaming_stats
from ..tools.conversation import chat_inputs, generate_reusing
from .backend import Backend, NamedAdapter, conversation_of, images_in_messages, texts_of
from .options import Limits
from .updates import Report

_ANSWER_TOKENS = 2048


class LanguageBackend(Backend):
    model: PreTrainedModel
    shares_passes = False

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        prefix_cache: PrefixCache | None,
        name: str,
        adapters: Mapping[str, NamedAdapter],
        limits: Limits,
    ) -> None:
        super().__init__(name, adapters, limits)
        self.model = model
        self.tokenizer = tokenizer
        self.prefix_cache = prefix_cache

    def complete(self, params: GenerationParams) -> GenerationParams:
        if params.task is not Task.TEXT or images_in_messages(params):
            raise ValueError(f"{self.name} is served as a language model, which reads and gives only text.")
        if len(params.prompt) > 1:
            raise ValueError("A language model gives one choice for a request. Remove `n`.")
        default = self.model.generation_config.max_new_tokens or _ANSWER_TOKENS
        return replace(params, max_new_tokens=params.max_new_tokens or min(default, self.limits.new_tokens))

    def create_job(self, params: GenerationParams, report: Report, partial_images: int = 0) -> Job:
        messages = [{"role": "system", "content": params.system_prompt}] if params.system_prompt else []
        for message, text in zip(conversation_of(params), texts_of(params), strict=True):
            messages.append({"role": message["role"], "content": text})
        inputs = chat_inputs(self.tokenizer, messages, None if params.think is None else bool(params.think))

        prompt_tokens = inputs["input_ids"].shape[1]
        max_new_tokens = cast(int, params.max_new_tokens)
        if not prompt_tokens:
            raise ValueError("The messages are empty. Give the model a text to answer.")
        if self.context_length is not None:
            if prompt_tokens >= self.context_length:
                raise ValueError(
                    f"The prompt takes {prompt_tokens} tokens, but this model reads at most {self.context_length}. "
                    "Shorten it."
                )
            max_new_tokens = min(max_new_tokens, self.context_length - prompt_tokens)
        options = {"max_new_tokens": max_new_tokens, **self._sampling_options(params.sampling)}
        return _GenerateJob(self, params, inputs, options, report)

    def _sampling_options(self, given: Mapping[str, float | None]) -> dict[str, float | None]:
        """They mean what they mean to a pipeline, where a temperature turns sampling on, and 0 turns it off."""
        if Sampler({"do_sample": self.model.generation_config.do_sample}, given).is_random:
            return {**given, "do_sample": True}
        penalty = {name: value for name, value in given.items() if name == "repetition_penalty"}
        return {**penalty, "do_sample": False}

    def activation_room(self) -> int:
        return free_bytes(self.model.device)

    def bytes_read(self) -> int:
        return streaming_stats(self.model).bytes_read


class _GenerateJob(Job[UnifiedOutput]):
    def __init__(
        self,
        backend: LanguageBackend,
        params: GenerationParams,
        inputs: BatchEncoding,
        options: Mapping[str, float | None],
        report: Report,
    ) -> None:
        adapters = read_adapter_choice(params.adapters, None, [backend.model])
        super().__init__(backend.model, text_count=1, adapters=adapters)
        self.backend = backend
        self.params = params
        self.inputs = inputs
        self.options = options
        self.report = report

    def run(self) -> Steps[UnifiedOutput]:
        model = self.backend.model
        cache = self.backend.prefix_cache
        torch.manual_seed(cast(torch.Generator, self.params.generator).initial_seed())  # `generate` takes no generator
        reporter = _TokenReporter(self.report, model.generation_config.eos_token_id, cache)
        options = {**self.options, "streamer": reporter, "stopping_criteria": [_Interrupted(self.interrupt)]}
        generate_reusing(model, cache, self.inputs.to(model.device), **options)
        yield TextEnded()
        return UnifiedOutput([], [], [])


class _TokenReporter(BaseStreamer):
    def __init__(self, report: Report, end_ids: int | list[int] | None, cache: PrefixCache | None) -> None:
        self.report = report
        self.cache = cache
        self.reused_before = cache.reused_tokens if cache else 0
        self.end_ids = end_ids if isinstance(end_ids, list) else [end_ids]

    def put(self, value: Tensor) -> None:
        if value.ndim == 2:
            reused_tokens = self.cache.reused_tokens - self.reused_before if self.cache else 0
            self.report(TextStarted(value[0].tolist(), value.shape[1], reused_tokens))
        elif int(value) not in self.end_ids:
            self.report(TokenDecoded(0, int(value)))

    def end(self) -> None:
        pass


class _Interrupted(StoppingCriteria):
    def __init__(self, interrupt: threading.Event) -> None:
        self.interrupt = interrupt

    def __call__(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        return input_ids.new_full((len(input_ids),), self.interrupt.is_set(), dtype=torch.bool)
