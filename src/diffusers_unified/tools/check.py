"""The stages of `diffusers-unified check`. Each returns what it found, or raises what is wrong."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..checkpoints.derived import stored_sources
from ..checkpoints.header import CheckpointError, StoredTensor
from ..checkpoints.hub import Repository
from ..checkpoints.matching import describe
from ..checkpoints.scanning import scan
from ..engine.arguments import warn
from ..engine.params import Task
from ..engine.sizes import Size
from ..layers.model_plan import plan_of
from ..loading.loader import list_weights
from ..loading.options import LoadOptions
from ..memory.available import free_bytes
from ..memory.budget import CPU, Budget, describe_host_cache_limit, format_bytes
from ..memory.device_map import DISK, Place
from ..memory.plan import minimum_bytes, total_bytes
from ..memory.streaming import stores_of, streaming_stats
from ..memory.units import Kind, Unit
from ..pipelines.loading import load_pipeline, open_pipeline
from ..pipelines.registry import family_of
from .kernel_report import report_kernels
from .placement import describe_placement

PROMPT = "a red circle"
QUESTION = "who are you?"
_SIDE = 256
ANSWER_TOKENS = 16
# These are shares of the output's norm. A chunked matmul and a GPU's grouped matmul round differently.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}


class Skipped(Exception):
    """The stage does not apply, or needs one that failed."""


class _FirstStepDone(Exception):
    """Ends a call after its first step."""


class Checkup:
    def __init__(self, repository: Repository, options: LoadOptions, size: Size | None, steps: int) -> None:
        self.repository = repository
        self.options = options
        self.size = size
        self.steps = steps
        self.budget = options.budget(0) or Budget.free(0, options.device)
        self.folder: Path | None = None
        self.image: Image.Image | None = None
        self.units: Sequence[Unit] = ()
        self.first_layer = ""
        self._pipeline: DiffusionPipeline | None = None

    @property
    def stages(self) -> list[Callable[[], str]]:
        """The layer is compared before the model takes all the memory."""
        return [self.files, self.weights, self.layer, self.load, self.generate, self.answer]

    def files(self) -> str:
        self.folder = self.repository.open()
        empty = open_pipeline(self.repository, self.options)
        empty.source.fetch(empty.models)
        self.units = list_weights(empty.models, empty.source, self.options).units
        pipeline = empty.pipeline
        self.first_layer = f"transformer.{plan_of(pipeline.transformer).blocks[0]}.0."
        if not self.size:
            side = min(pipeline.config.image_size, _SIDE)
            self.size = Size(side, side)
        return f"{family_of(pipeline).name}: {self.describe_files()}"

    def describe_files(self) -> str:
        stored = self._stored_tensors()
        files = {tensor.file for tensor in stored}
        dtypes = {str(tensor.dtype).removeprefix("torch.") for tensor in stored}
        nbytes = sum(tensor.nbytes for tensor in stored)
        return f"{len(stored):,} tensors in {len(files)} file(s), {format_bytes(nbytes)} of {', '.join(sorted(dtypes))}"

    def weights(self) -> str:
        folder = self.folder or Path()
        files = {tensor.file for tensor in self._stored_tensors()}
        if self.folder and not files:  # one file is bad, and there may be others
            for pattern in ("[!.]*.safetensors", "*/[!.]*.safetensors"):
                files.update(file for file in folder.glob(pattern) if file.is_file())
        if not files:
            raise Skipped("no weights were found")
        total = sum(file.stat().st_size for file in files)
        faults = []
        blank = []
        verified = 0
        with tqdm(total=total, desc="Reading every weight", unit="B", unit_scale=True, delay=2, disable=None) as bar:
            for file in sorted(files):
                name = file.relative_to(folder).as_posix() if file.is_relative_to(folder) else file.name
                try:
                    found = scan(file, bar.update, keep_cached=total < free_bytes(CPU))
                except OSError as error:
                    faults.append(f"{name} {error}")
                    continue
                if found.not_finite:
                    faults.append(f"{name} has {describe('tensor(s) with NaN or infinity', found.not_finite)}")
                if found.checksum_matches is False:
                    faults.append(f"{name} does not match the Hub's checksum")
                blank += found.blank
                verified += bool(found.checksum_matches)
        if blank:
            warn(f"{describe('matrices with long runs of zeros', blank)}. A broken download leaves such holes.")
        if faults:
            raise CheckpointError(f"{'; '.join(faults)}. Delete these files and download them again.")
        return f"{format_bytes(total)} read, all finite; {verified} of {len(files)} file(s) had a checksum to match"

    def layer(self) -> str:
        self.need_files()
        first_layer = [unit for unit in self.units if unit.module.startswith(self.first_layer)]
        streamable = [unit for unit in first_layer if unit.kind is not Kind.SMALL]
        room = self.budget.devices[self.budget.main] - minimum_bytes(self.units, self.budget.main)
        if self.options.max_memory is None:
            room //= 2  # the rest is for read buffers and activations
        held: list[Unit] = []
        for unit in streamable:
            if unit.nbytes <= room:
                held.append(unit)
                room -= unit.nbytes
        if not held:
            raise Skipped("no part of a layer fits in memory. Raise --max-memory.")
        streamed, dtype = self._first_layers_output([])
        resident, _ = self._first_layers_output(held)
        difference = float((streamed - resident).norm() / resident.norm().clamp(min=1e-30))
        found = f"streamed differs from resident by {difference:.1e} (at most {_TOLERANCES[dtype]:.0e})"
        if not difference <= _TOLERANCES[dtype]:
            raise ValueError(f"In {self.first_layer[:-1]}, {found}.")
        held_size = format_bytes(total_bytes(held))
        layer_size = format_bytes(total_bytes(streamable))
        return f"{found}, with {held_size} of the first layer's {layer_size} resident"

    def load(self) -> str:
        self.need_files()
        self._pipeline = self._load(self.options)
        return "; ".join(f"{label.lower()} {text}" for label, text in describe_placement(self._pipeline).items())

    def generate(self) -> str:
        pipeline = self._loaded()
        image = self._generate(pipeline, self.steps)
        self.image = image
        pixels = np.asarray(image)
        if (pixels == pixels[0, 0]).all():
            raise ValueError(f"The image is all one colour, {tuple(pixels[0, 0].tolist())}.")
        return (
            f"{image.width} x {image.height} in {self.steps} step(s), mean {pixels.mean():.1f} and deviation "
            f"{pixels.std():.1f} of 255; read {format_bytes(streaming_stats(pipeline).bytes_read)}"
        )

    def answer(self) -> str:
        pipeline = self._loaded()
        if not family_of(pipeline).supports(Task.TEXT):
            raise Skipped("this model generates only images")
        answer = pipeline.generate_text(QUESTION, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        if not answer.texts[0].strip():
            raise ValueError(f"The answer to {QUESTION!r} is empty. Its tokens are {answer.token_ids[0]}.")
        return f"{QUESTION!r} gets {answer.texts[0]!r} ({len(answer.token_ids[0])} tokens)"

    def describe_choices(self) -> list[str]:
        """What was chosen for the loaded model on its device, and why."""
        if self._pipeline is None:
            return []
        return self.choices_for(self._pipeline, self._pipeline.transformer.dtype, denoises=True)

    def choices_for(self, loaded: DiffusionPipeline | nn.Module, dtype: torch.dtype, denoises: bool) -> list[str]:
        streamed: list[Unit] = []
        for store in stores_of(loaded):
            streamed.extend(store.plan.streamed)
        kernels = report_kernels(self.units, streamed, self.budget.main, dtype, denoises)
        lines = [str(kernel) for kernel in kernels]
        if streamed and self.budget.host:
            lines.append(f"host cache: unless --max-memory has cpu=SIZE, {describe_host_cache_limit()}")
        return lines

    def _stored_tensors(self) -> set[StoredTensor]:
        stored: set[StoredTensor] = set()
        for unit in self.units:
            for weight in unit.weights:
                stored.update(stored_sources(weight.stored))
        return stored

    def need_files(self) -> None:
        if not self.units:
            raise Skipped("the files are not in order")

    def _loaded(self) -> DiffusionPipeline:
        if self._pipeline is None:
            raise Skipped("the model did not load")
        return self._pipeline

    def free_memory(self) -> None:
        gc.collect()
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()

    def _load(self, options: LoadOptions) -> DiffusionPipeline:
        self.free_memory()
        pipeline = load_pipeline(self.repository, options)
        pipeline.set_progress_bar_config(delay=2, disable=None, leave=False)
        return pipeline

    def _generate(self, pipeline: DiffusionPipeline, steps: int, **options: object) -> Image.Image:
        options |= self.size._asdict() if self.size else {}
        generator = torch.Generator().manual_seed(0)
        return pipeline(PROMPT, num_inference_steps=steps, think=False, generator=generator, **options).images[0]

    def _first_layers_output(self, resident: Sequence[Unit]) -> tuple[Tensor, torch.dtype]:
        """Over the prompt and one step, in a model whose other layers are cut off so that they are never read."""
        device = self.budget.main
        places: dict[str, Place] = {"": DISK, **{unit.module: device for unit in resident}}
        pipeline = self._load(replace(self.options, device=device, automatic=False, module_devices=places))
        outputs: list[Tensor] = []

        def keep(_: nn.Module, __: object, output: Tensor | tuple[Tensor, ...]) -> None:
            parts = output if isinstance(output, tuple) else (output,)
            for part in parts:
                outputs.append(part.cpu().double().flatten())

        def stop(*_: object) -> None:
            raise _FirstStepDone

        for name in plan_of(pipeline.transformer).blocks:
            del pipeline.transformer.get_submodule(name)[1:]
        layer_name = self.first_layer.removeprefix("transformer.").removesuffix(".")
        pipeline.transformer.get_submodule(layer_name).register_forward_hook(keep)
        with suppress(_FirstStepDone):
            self._generate(pipeline, 1, callback_on_step_end=stop)
        return torch.cat(outputs), pipeline.transformer.dtype
