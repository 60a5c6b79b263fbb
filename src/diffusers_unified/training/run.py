"""A whole training run: check, load, train, save, publish."""

import hashlib
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import cycle
from pathlib import Path
from typing import Any

from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers
from huggingface_hub import create_repo, upload_folder

from ..checkpoints.hub import Repository
from ..checkpoints.writing import check_disk_space
from ..engine.arguments import warn
from ..layers.forward_batch import Stage
from ..loading.options import LoadOptions
from ..lora.writing import PEFT_WEIGHTS
from ..memory.available import shares_host_memory
from ..memory.budget import CPU, Budget, format_bytes, parse_bytes, parse_device
from ..pipelines import loading
from .batches import Stream, check_records
from .cache import ImageCache
from .card import adapter_card, sample_file
from .folders import FolderReader, Record
from .footprint import step_bytes
from .loop import Trainer
from .loss import objective_of
from .samples import make_samples, save_grid, save_png
from .settings import TrainingSettings
from .state import STATE_FILE, Progress, read_progress
from .targets import add_trainable_adapter, choose_targets

_LONGEST_WAIT = timedelta(hours=6)  # for the main process, which may be drawing samples from a streamed model
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Base:
    """The model to train on."""

    name: str | None = None
    dtype: str | None = None
    device: str = "auto"
    max_memory: dict[Any, Any] | None = None
    quantize: str | None = None

    def identity(self) -> dict[str, Any]:
        """By the last part of its name, so that the model may move between a run and its resumption."""
        return {"the base model": Path(self.name or loading.BUILTIN_MODEL).resolve().name, "quantize": self.quantize}


@dataclass(frozen=True)
class Reporting:
    samples: int = 4
    sample_prompts: Sequence[str] = ()
    sample_every: int | None = None
    sample_steps: int | None = None
    trackers: Sequence[Any] = ()
    repository: str | None = None
    private: bool = False


def train(
    reader: FolderReader, output: Path, base: Base, settings: TrainingSettings, reporting: Reporting, resume: bool
) -> None:
    # 1. Check everything before the weights are loaded.
    accelerator = _accelerator(base, reporting, output)
    main, survey = accelerator.is_main_process, reader.read()
    _say(accelerator, str(survey))
    records, digest = survey.records, _digest(survey.records)
    identity = settings.identity(accelerator.num_processes) | base.identity()
    progress = _earlier_progress(output, identity, digest, resume)
    base = replace(base, dtype=base.dtype or _DTYPES.get(accelerator.mixed_precision))
    stages = {Stage.DENOISING if record.answer is None else Stage.TEXT for record in records}
    shown = _sample_records(records, reporting)
    needed = _check_model(base, [*records, *shown], settings, stages, output)
    repository = _create_repository(reporting) if main and reporting.repository else None
    accelerator.wait_for_everyone()  # every process has looked at the output folder

    # 2. Load the base, with room for the step.
    _say(accelerator, f"A step needs about {format_bytes(needed)} besides the base model's weights.")
    pipeline = _load(base, accelerator, needed)
    model = pipeline.transformer
    cache = ImageCache(output / ".cache", f"{pipeline.name_or_path} {model.dtype}")
    repeated = [record for record in records for _ in range(record.repeats)]
    stream = Stream(repeated, objective_of(pipeline, cache), settings)
    targets = choose_targets(model, settings.modules, stages)
    weights = add_trainable_adapter(model, targets, settings, stream.objective.runner.device)
    if settings.gradient_checkpointing:
        with warnings.catch_warnings():  # the name that replaces it is missing from the oldest transformers
            warnings.filterwarnings("ignore", "`gradient_checkpointing_enable` is deprecated")
            model.gradient_checkpointing_enable()
        model.disable_input_require_grads()  # or a frozen text pathway would get a backward pass
    trainer = Trainer(stream, weights, accelerator, identity, digest)
    if progress:
        trainer.restore(output, progress)
    elif main:
        trainer.save(output)  # also marks the folder as an output

    # 3. Train.
    def after_step() -> None:
        if main and (trainer.step % settings.save_every == 0 or trainer.step == settings.steps):
            trainer.save(output)
            pipeline.save_lora_weights(output)
        if main and reporting.sample_every and trainer.step % reporting.sample_every == 0:
            _show(make_samples(stream, shown, reporting.sample_steps), output, f"step-{trainer.step}")

    accelerator.init_trackers("diffusers-unified", {name: str(value) for name, value in vars(settings).items()})
    trainer.run(after_step)
    accelerator.end_training()

    # 4. Sample from the saved file, as its users will.
    if main:
        pipeline.save_lora_weights(output)
        pipeline.unload_lora_weights()
        pipeline.load_lora_weights(output)
        samples = make_samples(stream, shown, reporting.sample_steps)
        _show(samples, output, "final")
        for index, sample in enumerate(samples):
            if sample.picture:
                save_png(sample.picture, output / sample_file(index))
        adapter_card(pipeline, settings, records, samples, reader.trigger, repository).save(output / "README.md")
        if repository:
            files = [PEFT_WEIGHTS, "adapter_config.json", "README.md", *map(sample_file, range(len(samples)))]
            Repository(repository).ask_hub(
                lambda name, **_: upload_folder(repo_id=name, folder_path=output, allow_patterns=files)
            )
        print(output)


def _say(accelerator: Accelerator, text: str) -> None:
    if accelerator.is_main_process:
        print(text, file=sys.stderr)


def _accelerator(base: Base, reporting: Reporting, output: Path) -> Accelerator:
    installed = [str(tracker) for tracker in get_available_trackers()]
    if absent := [name for name in reporting.trackers if isinstance(name, str) and name not in installed]:
        raise ValueError(f"--report-to has {absent[0]!r}. Install it, or use one that is installed: {installed}.")
    return Accelerator(
        cpu=base.device == "cpu",
        log_with=list(reporting.trackers) or None,
        project_dir=output / "logs",
        kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=_LONGEST_WAIT)],
    )


def _digest(records: Sequence[Record]) -> str:
    described = [
        (own.prompt, own.answer, own.repeats, [(f.name, f.stat().st_size) for f in (own.picture, *own.sources) if f])
        for own in records
    ]
    return hashlib.sha256(ascii(described).encode()).hexdigest()


def _earlier_progress(output: Path, identity: dict[str, Any], digest: str, resume: bool) -> Progress | None:
    if output.exists() and not output.is_dir():
        raise NotADirectoryError(f"{output} is a file. Give a folder with -o.")
    progress = read_progress(output)
    if progress is None:
        names = (PEFT_WEIGHTS, "README.md", "config.json", "model_index.json")
        if taken := [name for name in names if (output / name).exists()]:
            raise FileExistsError(f"{output} already has {taken[0]}, and no run to resume. Choose another with -o.")
        return None
    if progress.step == 0:
        return None
    if not resume:
        raise FileExistsError(f"{output} holds a run at step {progress.step}. Add --resume, or choose another with -o.")
    for name, value in progress.identity.items():
        if identity.get(name, value) != value:
            raise ValueError(
                f"The run in {output} has {name} {value!r}, not {identity[name]!r}. Resume with its settings, or "
                "choose another folder."
            )
    if progress.data != digest:
        warn(f"The examples have changed since {output / STATE_FILE} was saved. The run goes on with the new ones.")
    return progress


def _check_model(
    base: Base, records: Sequence[Record], settings: TrainingSettings, stages: set[Stage], output: Path
) -> int:
    """Returns the memory that a step needs."""
    empty = loading.open_pipeline(Repository(base.name or loading.BUILTIN_MODEL), LoadOptions.parse(base.dtype))
    pipeline = empty.pipeline
    objective = objective_of(pipeline)
    if output.resolve().is_relative_to(empty.source.folder.resolve()):
        raise ValueError(f"{output} is inside the model's folder. Choose another with -o.")
    if Stage.DENOISING in stages and objective.is_distilled:
        warn("This checkpoint is distilled, and training undoes that. Train on Instruct, and try the adapter here.")
    pictures = max(len(record.sources) + (record.picture is not None) for record in records)
    needed, values = step_bytes(pipeline, settings, stages, pictures)
    check_disk_space(output, 28 * values, "Saving the run")  # the state twice while it is replaced, and the adapter
    check_records(pipeline, records, settings.system_prompt)
    return needed


def _load(base: Base, accelerator: Accelerator, needed: int) -> Any:
    """Each process has the whole base on its own device, streamed if need be."""
    several = accelerator.num_processes > 1
    device = (
        parse_device(accelerator.device) if several else None if base.device == "auto" else parse_device(base.device)
    )
    free = Budget.free(needed, device)
    neighbours = accelerator.num_processes if several else 1  # at most; they share the host's memory
    budget: dict[Any, int] = {
        own: size // (neighbours if shares_host_memory(own) else 1) for own, size in free.devices.items()
    }
    budget |= {"cpu": free.host // neighbours} if free.host else {}
    if base.max_memory is not None:
        given = {parse_device(own): parse_bytes(size) for own, size in base.max_memory.items()}
        budget = {free.main if several and own != CPU else own: size for own, size in given.items()}
        if several and free.host and CPU in budget:
            budget[CPU] = min(budget[CPU], free.host // neighbours)
    options = LoadOptions.parse(base.dtype, device or "auto", budget, base.quantize)
    pipeline = loading.load_pipeline(Repository(base.name or loading.BUILTIN_MODEL), options)
    pipeline.set_progress_bar_config(desc="Sampling", leave=False, delay=2)
    return pipeline


def _create_repository(reporting: Reporting) -> str:
    try:
        return create_repo(reporting.repository or "", private=reporting.private or None, exist_ok=True).repo_id
    except Exception as error:  # the Hub's HTTP library has errors of its own
        raise OSError(
            f"The repository {reporting.repository} cannot be created ({error}). Check its name, and `hf auth login`."
        ) from error


def _sample_records(records: Sequence[Record], reporting: Reporting) -> list[Record]:
    """A prompt of the user's goes with an example's input pictures and shape."""
    if reporting.sample_prompts:
        return [
            replace(record, origin="--sample-prompt", prompt=own)
            for record, own in zip(cycle(records), reporting.sample_prompts)
        ]
    return list(records[:: max(1, len(records) // max(1, reporting.samples))][: reporting.samples])


def _show(samples: Sequence[Any], output: Path, name: str) -> None:
    if pictures := [sample.picture for sample in samples if sample.picture]:
        save_grid(pictures, output / "samples" / f"{name}.png")
    for sample in samples:
        if sample.text is not None:
            print(f"{sample.record.prompt} -> {sample.text}", file=sys.stderr)
