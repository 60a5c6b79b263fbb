"""Run one call's job on its own, and show its events on a streamer and a progress bar.

The arguments go one way: the pipeline gathers them in a `GenerationParams`, its family's `create_job` fills in the
defaults (see `unified_family.py`), and the job does the work (see `engine/image_job.py` and `engine/text_job.py`).
"""

from contextlib import ExitStack, closing
from dataclasses import replace

import torch
from diffusers import DiffusionPipeline
from transformers.generation.streamers import BaseStreamer

from ..engine import events
from ..engine.foreign_arguments import refuse_foreign_arguments
from ..engine.job import Job, Result, run_step
from ..engine.output import UnifiedOutput
from ..engine.params import GenerationParams
from ..lora.access import holding
from ..lora.live import check_runnable
from .registry import family_of


class TextStream:
    """Feeds a transformers streamer as `generate` does: the prompt's ids first, then a token at a time."""

    def __init__(self, streamer: BaseStreamer | None = None) -> None:
        self.streamer = streamer
        self._started = False

    def check_batch(self, texts: int) -> None:
        if self.streamer is not None and texts > 1:
            raise ValueError(f"A streamer follows one text, but this call writes {texts}. Make a call for each.")

    def show(self, event: events.Event) -> None:
        if self.streamer is None:
            return
        if isinstance(event, events.TextStarted) and not self._started:
            self._started = True
            self.streamer.put(torch.tensor([event.prompt_ids], device="cpu"))
        elif isinstance(event, events.TokenDecoded):
            self.streamer.put(torch.tensor([event.token_id], device="cpu"))
        elif isinstance(event, events.TextEnded):
            self.close()

    def close(self) -> None:
        streamer = self.streamer
        self.streamer = None
        if streamer is not None:
            streamer.end()


def run_call(
    pipeline: DiffusionPipeline, params: GenerationParams, streamer: BaseStreamer | None, return_dict: bool
) -> UnifiedOutput | tuple:
    # The stream ends after an error too, or a thread that reads it would wait for ever.
    with closing(TextStream(streamer)) as stream, holding(pipeline):
        try:
            params = replace(params, sampling=refuse_foreign_arguments(params.sampling))
            job = family_of(pipeline).create_job(params)
            stream.check_batch(job.text_count)
            output = run_alone(pipeline, job, stream)
            return output if return_dict else output.to_tuple()
        finally:
            pipeline.maybe_free_model_hooks()


def run_alone(pipeline: DiffusionPipeline, job: Job[Result], stream: TextStream | None = None) -> Result:
    with closing(job), ExitStack() as open_bar:
        check_runnable(pipeline.transformer)
        while not job.finished:
            for _, event in run_step([job]):
                if stream is not None:
                    stream.show(event)
                if isinstance(event, events.DenoisingStarted):
                    bar = open_bar.enter_context(pipeline.progress_bar(total=event.steps))
                elif isinstance(event, events.StepEnded):
                    bar.update()
                elif isinstance(event, events.ImagesDecoded):
                    open_bar.close()
    return job.result()
