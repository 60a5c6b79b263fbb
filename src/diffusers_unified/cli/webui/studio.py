"""What the page's buttons do, without Gradio."""

import re
import secrets
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ... import __version__
from ...engine.arguments import real_number, warn
from ...engine.params import Task, Think
from ...engine.previews import LatentPreviewer, extrapolate_clean
from ...engine.schedule import Schedule
from ...memory.budget import format_bytes
from ...memory.streaming import streaming_stats
from ...pipelines.registry import family_of
from ...tools.placement import describe_placement
from .. import options
from ..image_files import recorded_seed, save_image
from .jobs import JobQueue, Progress, QueuedJob
from .picker import Choice, use_adapters

MAX_STEPS = 1000
KEPT_SECONDS = 24 * 3600
_THOUGHT_END = re.compile(r"</(?:think|recaption)>")
_TAGS = re.compile(r"</?(?:think|recaption|answer)>")


@dataclass(frozen=True)
class Form:
    """What a visitor has filled in. An empty field means the model's default."""

    text: str
    images: Sequence[str] = ()
    think: bool = False
    adapters: Sequence[str] = ()
    strength: float = 1.0
    size: str = ""
    steps: str = ""
    guidance: str = ""
    seed: str = ""


@dataclass(frozen=True)
class Exchange:
    question: str
    images: tuple[str, ...]
    reply: str = ""

    @property
    def thought_and_answer(self) -> tuple[str, str]:
        *thoughts, answer = _THOUGHT_END.split(self.reply)
        if "<think>" in answer:  # it has not ended yet
            thoughts.append(answer)
            answer = ""
        return without_tags("\n".join(thoughts)), without_tags(answer)


def without_tags(text: str) -> str:
    return _TAGS.sub("", text).strip()


class Backend:
    """Runs the page's requests on one pipeline, one at a time."""

    def __init__(
        self,
        pipeline: DiffusionPipeline,
        choices: Mapping[str, Choice],
        model: str | None,
        quantize: str | None,
        folder: Path,
    ) -> None:
        self.pipeline = pipeline
        self.choices = choices
        self.folder = folder
        self.family = family_of(pipeline)
        self.supports_text = Task.TEXT in self.family.tasks
        self.jobs = JobQueue(pipeline.transformer)
        self.previewer = LatentPreviewer()
        dtype = str(pipeline.transformer.dtype).removeprefix("torch.")
        self.setup = {"version": __version__, "model": model, "dtype": dtype}
        if quantize:
            self.setup["quantize"] = quantize
        self._placement = describe_placement(pipeline)
        pipeline.set_progress_bar_config(disable=True)

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self.family.defaults

    def memory_plan(self) -> str:
        lines = dict(self._placement)
        stats = streaming_stats(self.pipeline)
        if stats.peak_bytes:
            lines["Read so far"] = f"{format_bytes(stats.bytes_read)}, with {stats.seconds_waiting:.1f} s of waiting"
        return "\n".join(f"{label:<13}{text}" for label, text in lines.items())

    def generate(self, visitor: str, form: Form) -> Iterator[Progress]:
        return self.jobs.run(visitor, lambda job: self._generate(job, form))

    def chat(self, visitor: str, form: Form, past: Sequence[Exchange]) -> Iterator[tuple[Progress, Exchange]]:
        """An image joins the conversation with the first question that it is there for."""
        seen: set[str] = set()
        for exchange in past:
            seen.update(exchange.images)
        asked = Exchange(form.text, tuple(image for image in form.images if image not in seen))
        for progress in self.jobs.run(visitor, lambda job: self._answer(job, form, [*past, asked])):
            yield progress, Exchange(asked.question, asked.images, progress.text)

    def _prepare(self, form: Form) -> int:
        """Returns the seed."""
        if not form.text.strip():
            raise ValueError("The text box is empty. Write something first.")
        seed = options.read_field(options.seed, form.seed, "Seed")
        use_adapters(self.pipeline, self.choices, form.adapters, real_number(form.strength, "Strength"))
        return secrets.randbelow(2**32) if seed is None else seed

    def _generate(self, job: QueuedJob, form: Form) -> None:
        start = time.monotonic()
        seed = self._prepare(form)
        width, height = options.read_field(options.size, form.size, "Size") or (None, None)
        steps = options.read_field(options.positive, form.steps, "Steps") or self.defaults["num_inference_steps"]
        if steps > MAX_STEPS:
            raise ValueError(f"The page draws with at most {MAX_STEPS} steps. Ask for fewer.")
        guidance = options.read_field(options.number, form.guidance, "Guidance")
        if seed in map(recorded_seed, form.images):
            warn("An input picture was made with this seed, which tends to ruin an edit. Use another.")
        think: Think = False
        if form.think:
            think = self.defaults.get("think") or True  # the default may name a mode of thinking
        call: dict[str, Any] = {
            "prompt": form.text,
            "width": width,
            "height": height,
            "num_inference_steps": steps,
            "guidance_scale": self.defaults["guidance_scale"] if guidance is None else guidance,
            "think": think,
        }
        job.report(status="Thinking" if form.think else "Reading the prompt")
        callback = _PreviewCallback(job, self, steps, width)
        image = self.pipeline(
            **call,
            image=list(map(Path, form.images)),  # a Path is never taken for a URL
            generator=torch.Generator().manual_seed(seed),
            callback_on_step_end=callback.end_step,
            streamer=_ProgressStreamer(job, self.pipeline.tokenizer) if self.supports_text else None,
        ).images[0]
        self.previewer.fit(callback.latents, image)
        lora = [(label, self.choices[label].scale * form.strength) for label in form.adapters]
        input_names = [Path(file).name for file in form.images]
        record = {**self.setup, "lora": lora, "seed": seed, "image": input_names, **call}
        file = self._new_file(seed)
        save_image(image, file, record, self.family.used_system_prompt(think))
        status = f"Done in {time.monotonic() - start:.1f} s: {image.width} x {image.height}, seed {seed}"
        job.report(status=status, image=str(file), finished=True)

    def _answer(self, job: QueuedJob, form: Form, exchanges: Sequence[Exchange]) -> None:
        start = time.monotonic()
        seed = self._prepare(form)
        messages: list[dict[str, Any]] = []
        for exchange in exchanges:
            images = [{"type": "image", "image": Path(image)} for image in exchange.images]
            messages.append({"role": "user", "content": [*images, {"type": "text", "text": exchange.question}]})
            messages.append({"role": "assistant", "content": exchange.thought_and_answer[1]})
        job.report(status="Answering")
        streamer = _ProgressStreamer(job, self.pipeline.tokenizer)
        generator = torch.Generator().manual_seed(seed)
        self.pipeline.generate_text(messages[:-1], think=form.think, generator=generator, streamer=streamer)
        job.report(status=f"Done in {time.monotonic() - start:.1f} s", finished=True)

    def _new_file(self, seed: int) -> Path:
        """Gradio deletes the old files that it has made, but not ours."""
        for old in (self.folder / "drawn").glob("*.png"):
            if old.stat().st_mtime < time.time() - KEPT_SECONDS:
                old.unlink(missing_ok=True)
        return self.folder / "drawn" / f"seed-{seed}-{uuid.uuid4().hex}.png"


class _ProgressStreamer:
    """A streamer. It decodes the whole text each time, as a token can change the characters before it."""

    def __init__(self, job: QueuedJob, tokenizer: PreTrainedTokenizerBase) -> None:
        self.job = job
        self.tokenizer = tokenizer
        self._tokens: list[int] = []

    def put(self, tokens: Tensor) -> None:
        self.job.raise_if_stopped()
        if tokens.ndim == 2:  # the prompt, which may have opened a thought
            last = tokens[0, -1:].tolist()
            self._tokens = last if self.tokenizer.decode(last) == "<think>" else []
        else:
            self._tokens += tokens.tolist()
            text = self.tokenizer.decode(self._tokens, clean_up_tokenization_spaces=False)
            self.job.report(text=text.rstrip("\ufffd"))

    def end(self) -> None:
        pass


class _PreviewCallback:
    """Reports each denoising step with a preview."""

    latents: Tensor

    def __init__(self, job: QueuedJob, backend: Backend, steps: int, width: int | None) -> None:
        self.job = job
        self.backend = backend
        self.width = width
        self._sigmas = Schedule(backend.pipeline.scheduler, steps, None).sigmas if backend.supports_text else None

    def end_step(
        self, pipeline: DiffusionPipeline, step: int, _: Tensor, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        self.job.raise_if_stopped()
        sigmas = self._sigmas or pipeline.scheduler.sigmas.tolist()
        latents = tensors["latents"][0].to("cpu", torch.float32, copy=True)
        if latents.ndim == 2:  # FLUX.1 packs its latents into a row of tokens
            side = self.width or pipeline.default_sample_size * pipeline.vae_scale_factor
            latents = latents.T.unflatten(1, (-1, side // (2 * pipeline.vae_scale_factor)))
        clean = extrapolate_clean(self.latents, latents, sigmas[step : step + 2]) if step else latents
        self.latents = latents
        self.job.report(status=f"Step {step + 1} of {len(sigmas) - 1}", image=self.backend.previewer.render(clean))
        return tensors
