"""A whole training run: check, load, train, save, publish."""

import hashlib
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import cycle
from pathlib import Path

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.tracking import GeneralTracker, get_available_trackers
from diffusers import DiffusionPipeline
from huggingface_hub import create_repo, upload_folder

from ..checkpoints.builtin import BUILTIN_MODEL, FIRST_VERSION, LATEST_VERSION
from ..checkpoints.hub import Repository
from ..checkpoints.writing import check_disk_space
from ..engine.arguments import warn, whole_number
from ..layers.forward_batch import Stage
from ..loading.options import LoadOptions
from ..lora.writing import PEFT_CONFIG, PEFT_WEIGHTS
from ..memory.available import shares_host_memory
from ..memory.budget import CPU, Budget, DeviceName, format_bytes, parse_bytes, parse_device
from ..pipelines import loading
from ..pipelines.card_text import CARD_FILE, is_users_card, write_card
from ..pipelines.single_file import model_repository
from .batches import ExampleStream, check_records
from .cache import ImageCache
from .card import sample_file, training_card
from .footprint import admit_step, step_bytes
from .images import byte_count
from .loop import Trainer
from .loss import objective_of
from .optimizers import STATE_VALUES, check_optimizer
from .output import Saver, check_output, claim_output, list_checkpoints
from .records import Reader, Record
from .samples import Sample, make_samples, save_grid, save_png
from .settings import TrainingSettings
from .state import STATE_FILE, Progress, check_layers, read_progress
from .targets import add_trainable_adapter, choose_targets

_LONGEST_WAIT = timedelta(hours=6)  # for the main process, which may be generating samples from a streamed model
_BUILTIN_VERSION = "the built-in model's version"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Base:
    """The model to train on."""

    name: str | None = None
    dtype: str | None = None
    device: str = "auto"
    max_memory: Mapping[torch.device, int] | Mapping[DeviceName, int | str] | None = None
    quantize: str | None = None
    config: str | None = None  # these two go with a single file
    companions: Sequence[str] = ()
    builtin_version: str | None = None  # if it has no name; by default the latest

    def repository(self) -> Repository:
        return model_repository(self.name or None, self.builtin_version, self.config, self.companions)

    def identity(self) -> dict[str, object]:
        """By the last part of its name, so that the model may move between a run and its resumption."""
        identity: dict[str, object] = {"the base model": Path(self.name or BUILTIN_MODEL).resolve().name}
        if not self.name:
            identity[_BUILTIN_VERSION] = self.builtin_version or LATEST_VERSION
        return identity | {"quantize": self.quantize}

    def as_in(self, progress: Progress | None) -> "Base":
        """A run on the built-in model goes on with the version that it began on."""
        if self.name or progress is None or progress.step == 0:
            return self
        return replace(self, builtin_version=str(progress.identity.get(_BUILTIN_VERSION, FIRST_VERSION)))


@dataclass(frozen=True)
class Reporting:
    samples: int = 4
    sample_prompts: Sequence[str] = ()
    sample_every: int | None = None
    sample_steps: int | None = None
    trackers: Sequence[str | GeneralTracker] = ()
    repository: str | None = None
    private: bool = False


def train(
    reader: Reader, output: Path, base: Base, settings: TrainingSettings, reporting: Reporting, resume: bool
) -> None:
    _check_options(base, settings, reporting)
    check_output(output)
    accelerator = _accelerator(base, reporting, output)
    with claim_output(output) if accelerator.is_main_process else nullcontext():
        _train(accelerator, reader, output, base, settings, reporting, resume)


def _train(
    accelerator: Accelerator,
    reader: Reader,
    output: Path,
    base: Base,
    settings: TrainingSettings,
    reporting: Reporting,
    resume: bool,
) -> None:
    # 1. Check everything before the weights are loaded.
    main = accelerator.is_main_process
    survey = reader.read()
    _print_once(accelerator, str(survey))
    records = survey.records
    digest = _digest(records)
    base = base.as_in(read_progress(output))
    identity = settings.identity(accelerator.num_processes) | base.identity()
    progress = _earlier_progress(output, settings, identity, digest, resume)
    base = replace(base, dtype=base.dtype or _DTYPES.get(accelerator.mixed_precision))
    stages = {Stage.DENOISING if record.answer is None else Stage.TEXT for record in records}
    sample_records = _sample_records(records, reporting)
    _warn_of_idle_options(settings, records, stages)
    device = _chosen_device(base, accelerator)
    needed = _check_model(base, [*records, *sample_records], settings, stages, output, progress is not None, device)
    repository = _create_repository(reporting) if main and reporting.repository else None
    accelerator.wait_for_everyone()  # every process has looked at the output folder
    accelerator.init_trackers("diffusers-unified", {name: str(value) for name, value in vars(settings).items()})

    # 2. Load the base, with room for the step.
    _print_once(accelerator, f"A step needs about {format_bytes(needed)} besides the base model's weights.")
    pipeline = _load(base, accelerator, needed)
    model = pipeline.transformer
    cache = ImageCache(output / ".cache", f"{pipeline.name_or_path} {model.dtype}")
    repeated = []
    for record in records:
        repeated += [record] * record.repeats
    stream = ExampleStream(repeated, objective_of(pipeline, cache), settings)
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
    saver = Saver(trainer, pipeline, output)

    def after_step() -> None:
        if main and (trainer.step % settings.save_every == 0 or trainer.step == settings.steps):
            saver.save()
        if main and reporting.sample_every and trainer.step % reporting.sample_every == 0:
            _report_samples(
                make_samples(stream, sample_records, reporting.sample_steps), output, f"step-{trainer.step}"
            )

    with saver.saving_on_stop():
        trainer.run(after_step)
    accelerator.end_training()
    if not main:
        return

    # 4. Sample from the saved file, as its users will.
    with saver.saving_on_stop():
        pipeline.save_lora_weights(output)
        pipeline.unload_lora_weights()
        pipeline.load_lora_weights(output)
        samples = make_samples(stream, sample_records, reporting.sample_steps)
        _report_samples(samples, output, "final")
        for index, sample in enumerate(samples):
            if sample.image:
                save_png(sample.image, output / sample_file(index))
        if not is_users_card(output / CARD_FILE):
            card = training_card(pipeline, settings, records, samples, reader.trigger, repository)
            write_card(card, output / CARD_FILE)
        if repository:
            files = [PEFT_WEIGHTS, PEFT_CONFIG, CARD_FILE, *map(sample_file, range(len(samples)))]
            Repository(repository).ask_hub(
                lambda name, **_: upload_folder(repo_id=name, folder_path=output, allow_patterns=files)
            )
        print(output)


def _check_options(base: Base, settings: TrainingSettings, reporting: Reporting) -> None:
    check_optimizer(settings)
    if base.device != "auto":
        parse_device(base.device)
    if reporting.sample_steps is not None:
        try:
            whole_number(reporting.sample_steps, "num_inference_steps")
        except ValueError as error:
            raise ValueError(f"--sample-steps: {error}") from None
    if settings.warmup > settings.steps:
        warn(f"--warmup is {settings.warmup} of {settings.steps} steps, so --learning-rate is never reached.")
    if reporting.private and not reporting.repository:
        warn("--private has no effect without --push-to-hub.")
    if reporting.sample_every and not reporting.samples and not reporting.sample_prompts:
        warn("--sample-every has no effect with --samples 0.")


def _warn_of_idle_options(settings: TrainingSettings, records: Sequence[Record], stages: set[Stage]) -> None:
    if settings.unmasked_weight and not any(record.mask for record in records):
        warn("--unmasked-weight has no effect, as no image has a mask.")
    if Stage.DENOISING not in stages and (settings.flip or settings.caption_dropout or settings.timestep_shift != 1):
        warn("--flip, --caption-dropout and --timestep-shift have no effect, as every example has an answer.")


def _print_once(accelerator: Accelerator, text: str) -> None:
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
    described = []
    for record in records:
        files = [(file.name, byte_count(file)) for file in record.files]
        described.append((record.prompt, record.answer, record.repeats, files))
    return hashlib.sha256(ascii(described).encode()).hexdigest()


def _earlier_progress(
    output: Path, settings: TrainingSettings, identity: dict[str, object], digest: str, resume: bool
) -> Progress | None:
    progress = read_progress(output)
    if progress is None:
        names = [PEFT_WEIGHTS, PEFT_CONFIG, CARD_FILE, "config.json", "model_index.json"]
        if settings.keep_checkpoints:
            names += [folder.name for folder in list_checkpoints(output)]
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
    if progress.step > settings.steps:
        raise ValueError(f"The run in {output} is at step {progress.step}, past --steps {settings.steps}. Give more.")
    if progress.data != digest:
        warn(f"The examples have changed since {output / STATE_FILE} was saved. The run goes on with the new ones.")
    return progress


def _check_model(
    base: Base,
    records: Sequence[Record],
    settings: TrainingSettings,
    stages: set[Stage],
    output: Path,
    is_resumed: bool,
    device: torch.device | None,
) -> int:
    """Returns the memory that a step needs."""
    empty = loading.open_pipeline(base.repository(), LoadOptions.parse(base.dtype))
    pipeline = empty.pipeline
    objective = objective_of(pipeline)
    if output.resolve().is_relative_to(empty.source.folder.resolve()):
        raise ValueError(f"{output} is inside the model's folder. Choose another with -o.")
    if Stage.DENOISING in stages and objective.is_distilled:
        warn("This checkpoint is distilled, and training undoes that. Train on Instruct, and try the adapter here.")
    images = max(len(record.sources) + (record.image is not None) for record in records)
    admit_step(pipeline, settings, stages, images, Budget.free(0, device).main)
    needed, values = step_bytes(pipeline, settings, stages, images)
    state_bytes = 4 * values * (1 + STATE_VALUES[settings.optimizer])
    save_bytes = state_bytes + 4 * values
    saves_left = settings.steps // settings.save_every + 1
    checkpoints = min(settings.keep_checkpoints + 1, saves_left) if settings.keep_checkpoints else 0
    checkpoints = max(0, checkpoints - len(list_checkpoints(output)))
    # The state is there twice while it is replaced.
    check_disk_space(output, state_bytes + (1 + checkpoints) * save_bytes, "Saving the run")
    if is_resumed:
        check_layers(output, choose_targets(pipeline.transformer, settings.modules, stages), settings.rank)
    check_records(pipeline, records, settings.system_prompt)
    return needed


def _chosen_device(base: Base, accelerator: Accelerator) -> torch.device | None:
    """None leaves the choice to the loader."""
    if accelerator.num_processes > 1:
        return parse_device(accelerator.device)
    return None if base.device == "auto" else parse_device(base.device)


def _load(base: Base, accelerator: Accelerator, needed: int) -> DiffusionPipeline:
    """Each process has the whole base on its own device, streamed if need be."""
    device = _chosen_device(base, accelerator)
    budget = _weight_budget(base, Budget.free(needed, device), accelerator.num_processes)
    options = LoadOptions.parse(base.dtype, device or "auto", budget, base.quantize)
    pipeline = loading.load_pipeline(base.repository(), options)
    pipeline.set_progress_bar_config(desc="Sampling", leave=False, delay=2)
    return pipeline


def _weight_budget(base: Base, free: Budget, processes: int) -> dict[torch.device, int]:
    """This process's memory for weights. All the processes may be on one host, so each takes a share of its memory."""
    host_share = (free.host or 0) // processes
    budget = {}
    if base.max_memory is None:
        for device, size in free.devices.items():
            budget[device] = size // processes if shares_host_memory(device) else size
        if free.host:
            budget[CPU] = host_share
        return budget

    for name, amount in base.max_memory.items():
        device = parse_device(name)
        if processes > 1 and device != CPU:
            device = free.main
        budget[device] = parse_bytes(amount)
    if processes > 1 and free.host and CPU in budget:
        budget[CPU] = min(budget[CPU], host_share)
    return budget


def _create_repository(reporting: Reporting) -> str:
    try:
        return create_repo(reporting.repository or "", private=reporting.private or None, exist_ok=True).repo_id
    except Exception as error:  # the Hub's HTTP library has errors of its own
        raise OSError(
            f"The repository {reporting.repository} cannot be created ({error}). Check its name, and `hf auth login`."
        ) from error


def _sample_records(records: Sequence[Record], reporting: Reporting) -> list[Record]:
    """A prompt of the user's goes with an example's input images and shape."""
    if reporting.sample_prompts:
        pairs = zip(cycle(records), reporting.sample_prompts)
        return [replace(record, origin="--sample-prompt", prompt=prompt) for record, prompt in pairs]
    stride = max(1, len(records) // max(1, reporting.samples))
    return list(records[::stride][: reporting.samples])


def _report_samples(samples: Sequence[Sample], output: Path, name: str) -> None:
    if images := [sample.image for sample in samples if sample.image]:
        save_grid(images, output / "samples" / f"{name}.png")
    for sample in samples:
        if sample.text is not None:
            print(f"{sample.record.prompt} -> {sample.text}", file=sys.stderr)
