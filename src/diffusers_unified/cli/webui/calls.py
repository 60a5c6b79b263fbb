"""The model's side of the page: turn a queued job into a call of the pipeline, and report how it goes."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ... import __version__
from ...engine.arguments import warn
from ...engine.params import Task, Think
from ...engine.prefix_cache import PrefixCache
from ...engine.previews import LatentPreviewer, extrapolate_clean
from ...engine.schedule import Schedule
from ...lora.builtin_version import builtin_version
from ...pipelines.registry import family_of
from ...pipelines.state import set_state, state_of
from ..image_files import recorded_seed, save_image
from .jobs import QueuedJob
from .picker import Choice, use_adapters
from .storage import ImageStore, data_url

_TAGS = re.compile(r"(</?(?:think|recaption|answer)>)")
_THOUGHT_OPENERS = ("<think>", "<recaption>")


def split_reply(texts: Sequence[str]) -> Iterator[tuple[bool, str | int]]:
    """A reply in order: its texts without tags, and the index of each image. With each, whether it is a thought."""
    is_thought = False
    for index, text in enumerate(texts):
        if index:
            yield is_thought, index - 1
        for piece in _TAGS.split(text):
            if _TAGS.fullmatch(piece):
                is_thought = piece in _THOUGHT_OPENERS
            elif piece.strip():
                yield is_thought, piece.strip()


class Caller:
    """Its methods run in the queue's thread, one at a time."""

    def __init__(
        self,
        pipeline: DiffusionPipeline,
        choices: Mapping[str, Choice],
        model: str | None,
        quantize: str | None,
        store: ImageStore,
        prefix_cache: PrefixCache,
    ) -> None:
        self.pipeline = pipeline
        self.choices = choices
        self.store = store
        self.prefix_cache = prefix_cache
        self.family = family_of(pipeline)
        self.is_unified = Task.TEXT in self.family.tasks
        self.previewer = LatentPreviewer()
        dtype = str(pipeline.transformer.dtype).removeprefix("torch.")
        self._setup = {"version": __version__, "model": model, "dtype": dtype}
        if quantize:
            self._setup["quantize"] = quantize
        folder = state_of(pipeline).folder
        if model and folder and not os.path.exists(os.path.expanduser(model)):
            self._setup["revision"] = Path(folder).name  # the Hub's cache names a folder after its commit
        pipeline.set_progress_bar_config(disable=True)

    def generate(self, job: QueuedJob) -> None:
        start = time.monotonic()
        seed = job.settings.seed
        generator = self._prepare(job, None)  # a cache changes the rounding, and a seed must give the same image again
        if seed in [recorded_seed(str(file)) for file in job.inputs.files]:
            warn("An input image was made with this seed, which tends to ruin an edit. Use another.")
        think: Think = False
        if job.form.think:
            think = self.family.defaults.get("think") or True  # the default may name a mode of thinking
        call = {"prompt": job.form.text, **self._denoising_arguments(job), "think": think}
        job.report(status="Thinking" if think else "Reading the prompt")
        callback = _PreviewCallback(job, self, call["num_inference_steps"])
        mask = job.inputs.mask()
        image = self.pipeline(
            **call,
            image=job.inputs.files,  # a Path is never taken for a URL
            mask_image=mask,
            generator=generator,
            callback_on_step_end=callback.end_step,
            streamer=_ProgressStreamer(job, self.pipeline.tokenizer) if self.is_unified else None,
        ).images[0]
        self.previewer.fit(callback.latents, image)

        lora = [(label, self.choices[label].scale * job.settings.strength) for label in job.form.adapters]
        record = {**self._setup, "lora": lora, "seed": seed, "image": [file.name for file in job.inputs.files], **call}
        if record["model"] is None:
            record["revision"] = builtin_version(self.pipeline.transformer)  # an adapter can change it
        if mask:
            record["mask_image"] = "brush"
        save = partial(save_image, image, record=record, system_prompt=self.family.used_system_prompt(think))
        job.raise_if_stopped()
        stored = self.store.add_result(image, f"seed-{seed}.png", save)
        job.report(status=f"Done in {time.monotonic() - start:.1f} s", images=(stored,), succeeded=True)

    def answer(self, job: QueuedJob, earlier: Sequence[QueuedJob]) -> None:
        """Those of the `earlier` questions that got their answer are the conversation."""
        start = time.monotonic()
        generator = self._prepare(job, self.prefix_cache)
        messages = []
        for exchange in earlier:
            if exchange.progress.succeeded:
                messages += [_question_message(exchange), _answer_message(exchange)]
        messages.append(_question_message(job))
        job.report(status="Answering")
        call = {"prompt": messages, "think": job.form.think, "generator": generator}
        tokenizer = self.pipeline.tokenizer
        if job.form.interleave:
            denoising = self._denoising_arguments(job)
            output = self.pipeline.generate_interleaved(
                **call,
                **denoising,
                callback_on_step_end=_PreviewCallback(job, self, denoising["num_inference_steps"]).end_step,
                streamer=_ProgressStreamer(job, tokenizer, tokenizer.convert_tokens_to_ids("<img>")),
            )
        else:
            output = self.pipeline.generate_text(**call, streamer=_ProgressStreamer(job, tokenizer))

        job.raise_if_stopped()
        for number, image in enumerate(output.images, 1):
            stored = self.store.add_result(image, f"answer-{number}.png", partial(Image.Image.save, image))
            job.report(images=(*job.progress.images, stored))
        job.report(status=f"Done in {time.monotonic() - start:.1f} s", succeeded=True)

    def _prepare(self, job: QueuedJob, prefix_cache: PrefixCache | None) -> torch.Generator:
        set_state(self.pipeline, replace(state_of(self.pipeline), prefix_cache=prefix_cache))
        use_adapters(self.pipeline, self.choices, job.form.adapters, job.settings.strength)
        return torch.Generator().manual_seed(job.settings.seed)

    def _denoising_arguments(self, job: QueuedJob) -> dict[str, Any]:
        """With the defaults filled in, which depend on the adapters."""
        settings = job.settings
        defaults = self.family.defaults
        return {
            "width": settings.width,
            "height": settings.height,
            "num_inference_steps": settings.steps or defaults["num_inference_steps"],
            "guidance_scale": defaults["guidance_scale"] if settings.guidance is None else settings.guidance,
        }


def _question_message(job: QueuedJob) -> dict[str, object]:
    images = [{"type": "image", "image": file} for file in job.inputs.files]
    return {"role": "user", "content": [*images, {"type": "text", "text": job.form.text}]}


def _answer_message(job: QueuedJob) -> dict[str, object]:
    """Without the words of its thought."""
    content: list[dict[str, object]] = []
    for is_thought, part in split_reply(job.progress.texts):
        if isinstance(part, int):
            content.append({"type": "image", "image": job.progress.images[part].file})
        elif not is_thought:
            content.append({"type": "text", "text": part})
    return {"role": "assistant", "content": content}


class _ProgressStreamer:
    """A streamer. It decodes the whole text each time, as a token can change the characters before it."""

    def __init__(self, job: QueuedJob, tokenizer: PreTrainedTokenizerBase, image_token: int | None = None) -> None:
        self.job = job
        self.tokenizer = tokenizer
        self.image_token = image_token
        self._opening = ""
        self._tokens: list[int] = []  # since the last image

    def put(self, tokens: Tensor) -> None:
        self.job.raise_if_stopped()
        texts = self.job.progress.texts
        if tokens.ndim == 2:  # the prompt, which may have opened a thought
            ending = self.tokenizer.decode(tokens[0, -2:].tolist(), clean_up_tokenization_spaces=False)
            if ending.rstrip().endswith(_THOUGHT_OPENERS):
                self._opening = _THOUGHT_OPENERS[0]
        elif tokens.tolist() == [self.image_token]:
            self._opening = ""
            self._tokens = []
            self.job.report(texts=(*texts, ""))
        else:
            self._tokens += tokens.tolist()
            text = self.tokenizer.decode(self._tokens, clean_up_tokenization_spaces=False).rstrip("\ufffd")
            self.job.report(texts=(*texts[:-1], self._opening + text))

    def end(self) -> None:
        pass


class _PreviewCallback:
    """Reports each denoising step with a preview."""

    latents: Tensor

    def __init__(self, job: QueuedJob, caller: Caller, steps: int) -> None:
        self.job = job
        self.previewer = caller.previewer
        self._sigmas = Schedule(caller.pipeline.scheduler, steps, None).sigmas if caller.is_unified else None

    def end_step(
        self, pipeline: DiffusionPipeline, step: int, _: Tensor, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        self.job.raise_if_stopped()
        sigmas = self._sigmas or pipeline.scheduler.sigmas.tolist()
        latents = tensors["latents"][0].to("cpu", torch.float32, copy=True)
        if latents.ndim == 2:  # FLUX.1 packs its latents into a row of tokens
            side = self.job.settings.width or pipeline.default_sample_size * pipeline.vae_scale_factor
            latents = latents.T.unflatten(1, (-1, side // (2 * pipeline.vae_scale_factor)))
        clean = extrapolate_clean(self.latents, latents, sigmas[step : step + 2]) if step else latents
        self.latents = latents
        previews = self.job.progress.previews
        finished = previews[:-1] if step else previews  # an answer's earlier images
        steps = len(sigmas) - 1
        self.job.report(
            status=f"Step {step + 1} of {steps}",
            fraction=(step + 1) / steps,
            previews=(*finished, data_url(self.previewer.render(clean))),
        )
        return tensors
