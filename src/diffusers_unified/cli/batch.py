"""`generate --prompts` and `-n`: a job for each image, several in each pass over the weights.

The images' own records say what is done, so a batch that is started again goes on where it stopped.
"""

import argparse
import json
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from diffusers import DiffusionPipeline
from tqdm.auto import tqdm

from ..checkpoints.settings import shown
from ..checkpoints.writing import check_writable, locked
from ..engine.events import DenoisingStarted, ImagesDecoded, StepEnded
from ..engine.job import Job, run_step
from ..engine.params import GenerationParams
from ..lora.access import Use
from ..memory.budget import format_bytes
from ..pipelines.registry import family_of
from ..pipelines.room import room_for_jobs
from ..pipelines.state import PrefixCaching
from . import distributed, options
from .image_files import FORMATS, read_record
from .mistakes import describe_mistake
from .prompt_files import Entry, read_prompts
from .recording import call_arguments, record_of, save_with_record

MAX_IMAGES = 1_000_000


@dataclass(frozen=True)
class _Order:
    """One image to make."""

    origin: str
    arguments: argparse.Namespace
    path: Path


class Batch:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.entries = read_prompts(arguments.prompts) if arguments.prompts else [Entry("The prompt", {})]
        self.folder = _choose_folder(arguments)
        if len(self.entries) * arguments.count > MAX_IMAGES:
            raise ValueError(f"A batch has at most {MAX_IMAGES:,} images. Lower -n, or split the file.")

    @contextmanager
    def claiming_folder(self) -> Iterator[None]:
        with ExitStack() as stack:
            if distributed.is_first():
                check_writable(self.folder / _file_name(1, 1))
                stack.enter_context(locked(self.folder / ".partial-run", self.folder, wait=False))
            yield

    def check(self, empty: DiffusionPipeline) -> GenerationParams:
        """Every prompt, before the weights are fetched. Returns the last one's call."""
        for entry in self.entries:
            params = GenerationParams(**call_arguments(empty, self._flags(entry)))
            try:
                family_of(empty).create_job(params)
            except (ValueError, OSError) as error:
                raise ValueError(f"{entry.origin}: {error}") from None
        return params

    def run(self, pipeline: DiffusionPipeline) -> None:
        orders = list(self._orders())
        done = [_is_done(pipeline, order) for order in orders] if distributed.is_first() else []
        done = distributed.from_first(pipeline, done)
        if any(done):
            print(f"{sum(done)} of {len(orders)} images are in {self.folder} already.", file=sys.stderr)
        if isinstance(pipeline, PrefixCaching):
            pipeline.enable_prefix_cache()
        pipeline.set_progress_bar_config(disable=True)
        with tqdm(total=len(orders), initial=sum(done), unit="image", disable=not distributed.is_first()) as bar:
            waiting = [order for order, is_done in zip(orders, done, strict=True) if not is_done]
            with closing(_Scheduler(pipeline, waiting, self.arguments.batch_size, bar)) as scheduler:
                scheduler.run()
        if scheduler.failures:
            raise ValueError(f"{scheduler.failures} of {len(orders)} images failed. Start again to retry just those.")

    def _flags(self, entry: Entry) -> argparse.Namespace:
        return argparse.Namespace(**vars(self.arguments) | entry.flags)

    def _orders(self) -> Iterator[_Order]:
        for number, entry in enumerate(self.entries, 1):
            for copy in range(self.arguments.count):
                flags = self._flags(entry)
                if flags.seed is not None:
                    flags.seed = (flags.seed + copy) % 2**63
                yield _Order(entry.origin, flags, self.folder / _file_name(number, copy + 1))


class _Scheduler:
    """Keeps as many jobs running as the batch size and the memory allow. One that fails does not stop the others."""

    def __init__(self, pipeline: DiffusionPipeline, orders: Sequence[_Order], batch_size: int, bar: tqdm) -> None:
        self.pipeline = pipeline
        self.batch_size = batch_size
        self.bar = bar
        self.failures = 0
        self._waiting = deque(orders)
        self._jobs: dict[Job, _Order] = {}  # oldest first
        self._denoising: set[Job] = set()
        self._room = room_for_jobs(pipeline)
        self._has_advised = not distributed.is_first()

    def run(self) -> None:
        while self._waiting or self._jobs:
            self._create_jobs()
            running = list(self._jobs)[: distributed.from_first(self.pipeline, self._count_fitting())]
            self._step(running)
            for job in running:
                if job.finished:
                    self._denoising.discard(job)
                    self._finish(job, self._jobs.pop(job))

    def close(self) -> None:
        for job in self._jobs:
            job.close()

    def _step(self, running: Sequence[Job]) -> None:
        """Thoughts differ in length. An image that did not wait for the others' would share none of its steps."""
        behind = [job for job in running if job not in self._denoising]
        for job, event in run_step(behind or running):
            if isinstance(event, DenoisingStarted):
                self._denoising.add(job)
            elif isinstance(event, ImagesDecoded):
                self._denoising.discard(job)
            elif isinstance(event, StepEnded) and job is running[0]:
                self.bar.set_postfix_str(f"step {event.step + 1}")

    def _create_jobs(self) -> None:
        while self._waiting and len(self._jobs) < self.batch_size:
            order = self._waiting.popleft()
            generator = options.seeded_generator(order.arguments)
            params = GenerationParams(**call_arguments(self.pipeline, order.arguments), generator=generator)
            try:
                self._jobs[family_of(self.pipeline).create_job(params)] = order
            except Exception as error:
                self._report(order, error)

    def _count_fitting(self) -> int:
        """The oldest job runs in any case. One that shares no pass gains nothing by company."""
        needed = 0
        for count, job in enumerate(self._jobs):
            needed += job.activation_bytes()
            if count and job.use is Use.SOLE_CALL:
                return count
            if count and needed > self._room:
                self._advise(count, needed - self._room)
                return count
        return len(self._jobs)

    def _advise(self, fitting: int, lacking: int) -> None:
        if not self._has_advised:
            self._has_advised = True
            advice = f"For one more, give the weights {format_bytes(lacking)} less with --max-memory."
            self.bar.write(f"There is memory for {fitting} image(s) at a time. {advice}", file=sys.stderr)

    def _finish(self, job: Job, order: _Order) -> None:
        try:
            image = job.result().images[0]
        except Exception as error:
            self._report(order, error)
            return
        if distributed.is_first():
            save_with_record(image, order.path, self.pipeline, order.arguments)
            self.bar.write(str(order.path), file=sys.stdout)
            sys.stdout.flush()
        self.bar.update()

    def _report(self, order: _Order, error: Exception) -> None:
        mistake = describe_mistake(error)
        if mistake is None or isinstance(error, ConnectionError):  # a fault of ours, or a rank has gone
            raise error
        self.failures += 1
        if distributed.is_first():
            self.bar.write(f"error: {order.origin}: {mistake}", file=sys.stderr)
        self.bar.update()


def _file_name(prompt_number: int, copy_number: int) -> str:
    return f"{prompt_number:04}-{copy_number}.png"


def _choose_folder(arguments: argparse.Namespace) -> Path:
    if arguments.output is None:
        name = Path(arguments.prompts).stem if arguments.prompts else arguments.prompt
        return Path("-".join([*re.findall(r"\w+", name[:48]), "images"]))
    folder = Path(os.path.expanduser(arguments.output))
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() in FORMATS):
        raise ValueError(f"Several images go into a folder, but -o {folder} names a file. Give a folder.")
    return folder


def _is_done(pipeline: DiffusionPipeline, order: _Order) -> bool:
    """An image that was made in another way is neither kept in silence nor replaced."""
    if not order.path.exists():
        return False
    advice = "Remove it, or choose another folder with -o."
    try:
        found = read_record(str(order.path))
    except ValueError:
        raise FileExistsError(f"{order.path} is in the way, and has no record of ours. {advice}") from None
    wanted = json.loads(json.dumps(record_of(pipeline, order.arguments)))
    left_open = {name for name in ("seed", "system_prompt") if wanted[name] is None}
    for key in sorted({*wanted, *found} - {"format_version", "version", "parallel", *left_open}):
        if found.get(key) != wanted.get(key):
            raise FileExistsError(
                f"{order.path} was made with {key} {shown(found.get(key))}, not {shown(wanted.get(key))}. {advice}"
            )
    return True
