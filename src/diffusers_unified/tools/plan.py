"""Will it fit, and how fast: the loader's first stages, on configs and file headers alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from diffusers import DiffusionPipeline

from ..checkpoints.hub import Repository
from ..engine.sizes import Size
from ..layers.forward_batch import Stage
from ..loading.causal_lm import empty_causal_lm
from ..loading.loader import Models, list_weights
from ..loading.options import LoadOptions
from ..loading.transformers_source import TransformersSource
from ..memory import forecast
from ..memory.available import free_bytes, shares_host_memory
from ..memory.budget import CPU, Budget, check_usable, describe_host_cache_limit, format_bytes
from ..memory.cpu_experts import cpu_experts_by_rule, cpu_is_faster, measure_cpu_experts
from ..memory.device_map import as_device_map
from ..memory.forecast import PassCost, Workload, pass_cost, weight_bytes_at_peak
from ..memory.plan import PlacementPlan, minimum_bytes, plan_from_budget, total_bytes
from ..memory.speeds import Speeds, measure_speeds
from ..memory.units import Kind, Unit
from ..pipelines.loading import is_pipeline, open_pipeline
from ..pipelines.registry import family_of
from ..quantization.config import INT4, QuantizationConfig
from .kernel_report import report_kernels

Report = dict[str, Any]  # as `diffusers-unified plan --json` prints it

_FAST_DISK = 6e9  # bytes a second
_KIND_NAMES = {Kind.EXPERT: "experts", Kind.DENSE: "dense weights", Kind.TABLE: "embedding rows"}


@dataclass(frozen=True)
class ModelOutline:
    """What is known of a model before it is loaded."""

    repository: Repository
    options: LoadOptions
    folder: Path
    models: Models  # on the meta device
    units: Sequence[Unit]
    config: object  # of the transformer
    dtype: torch.dtype
    workload: Workload
    size: Size | None = None
    pipeline: DiffusionPipeline | None = None  # on the meta device

    @property
    def is_quantized(self) -> bool:
        return any(weight.packed for unit in self.units for weight in unit.weights)

    @property
    def activation_bytes(self) -> int:
        return forecast.activation_bytes(self.config, self.dtype.itemsize, self.workload)

    def budget(self) -> Budget:
        """The one that loading would get."""
        reserve = forecast.reserved_bytes(self.config, self.dtype.itemsize, self.workload)
        return self.options.budget(reserve) or Budget.free(reserve)


def read_outline(repository: Repository, options: LoadOptions, size: Size | None = None) -> ModelOutline:
    folder = repository.open()
    if not is_pipeline(folder):
        if size:
            raise ValueError(f"{repository.name} generates only text, so it has no image size. Remove --size.")
        model = empty_causal_lm(folder, options.dtype_of(""))
        units = list_weights({"": model}, TransformersSource(repository, folder), options).units
        config = model.config.get_text_config()
        return ModelOutline(repository, options, folder, {"": model}, units, config, model.dtype, Workload())

    empty = open_pipeline(repository, options)
    family = family_of(empty.pipeline)
    size = size or family.default_size
    units = list_weights(empty.models, empty.source, options).units
    model = empty.pipeline.transformer
    workload = family.workload(size)
    return ModelOutline(
        repository, options, folder, empty.models, units, model.config, model.dtype, workload, size, empty.pipeline
    )


def describe_plan(outline: ModelOutline, speeds: Speeds | None = None) -> Report:
    """Times are None for a device that is not here."""
    budget = outline.budget()
    plan = plan_from_budget(outline.units, budget)
    workload = outline.workload
    plan, speeds = _with_cpu_experts(outline, plan, speeds or _measure_speeds(outline, plan))
    activations = outline.activation_bytes + workload.decoding_bytes
    this_process = psutil.Process().memory_info().rss if shares_host_memory(plan.device) else 0
    kernels = report_kernels(outline.units, plan.streamed, plan.device, outline.dtype, outline.pipeline is not None)
    return {
        "format_version": 1,
        "dtype": str(outline.dtype).removeprefix("torch."),
        "quantized": outline.is_quantized,
        "device": str(plan.device),
        "size": outline.size._asdict() if outline.size else None,
        "steps": workload.steps,
        "weight_bytes": total_bytes(outline.units),
        "minimum_bytes": minimum_bytes(outline.units, plan.device),
        "budget_bytes": {str(device): size for device, size in budget.as_max_memory().items()},
        "resident_bytes": {str(device): plan.resident_bytes(device) for device in budget.devices},
        "streamed_bytes": _streamed_bytes(plan),
        "buffer_bytes": plan.buffers.nbytes,
        "cache_bytes": {str(plan.device): plan.device_cache, "cpu": plan.host_cache} if plan.streamed else {},
        "activation_bytes": activations,
        "peak_bytes": this_process + weight_bytes_at_peak(plan) + activations,
        "direct_reads": bool(plan.streamed) and plan.buffers.layout.direct,
        "cpu_experts": plan.cpu_experts,
        "speeds": _speeds_as_json(speeds) if speeds else None,
        **_describe_passes(outline, plan, speeds),
        "device_map": as_device_map(plan),
        "kernels": [asdict(kernel) for kernel in kernels],
        "host_cache_limit": describe_host_cache_limit() if plan.streamed and budget.host else None,
        "advice": list(_advice(outline, plan, speeds)),
    }


def describe_with_int4(outline: ModelOutline) -> Report:
    """For a model that is not quantised yet, the report's "int4" is the report that it would have with int4 weights."""
    report = describe_plan(outline)
    if outline.is_quantized:
        return {**report, INT4: None}
    speeds = _speeds_from_json({**report["speeds"], "cpu_experts": None}) if report["speeds"] else None
    options = replace(outline.options, quantization=QuantizationConfig(INT4))
    try:
        return {**report, INT4: describe_plan(read_outline(outline.repository, options, outline.size), speeds)}
    except ValueError:  # it has nothing to quantise, or packed matrices, which are not cut into pieces, do not fit
        return {**report, INT4: None}


def _with_cpu_experts(
    outline: ModelOutline, plan: PlacementPlan, speeds: Speeds | None
) -> tuple[PlacementPlan, Speeds | None]:
    """The choice that loading would make, and the speeds with the CPU's rate, which depends on the experts' format."""
    choice = cpu_experts_by_rule(plan, outline.options.cpu_experts)
    if speeds and choice is not False and speeds.cpu_experts == math.inf:
        speeds = replace(speeds, cpu_experts=measure_cpu_experts(outline.models, plan))
    if choice is None:
        choice = speeds is not None and cpu_is_faster(speeds.cpu_experts, speeds.link)
    return replace(plan, cpu_experts=choice), speeds


def _describe_passes(outline: ModelOutline, plan: PlacementPlan, speeds: Speeds | None) -> Report:
    def describe(cost: PassCost, overlap: bool) -> Report:
        seconds = cost.seconds(speeds, overlap) if speeds else None
        moved = {"disk_bytes": cost.disk_bytes, "link_bytes": cost.link_bytes, "cpu_bytes": cost.cpu_bytes}
        return {**moved, "seconds": seconds}

    # A token's experts are known only at their layer, so their reads hardly overlap the computing.
    passes = {"token": describe(pass_cost(plan, Stage.TEXT, 1), overlap=False)}
    workload = outline.workload
    if workload.step_tokens:
        attention = forecast.attention_operations(outline.config, workload)
        cost = pass_cost(plan, Stage.DENOISING, workload.step_tokens, attention)
        passes["step"] = describe(cost, overlap=plan.buffers.readers > 1)
    return passes


def _is_here(device: torch.device) -> bool:
    try:
        check_usable(device)
    except ValueError:
        return False
    return True


def _measure_speeds(outline: ModelOutline, plan: PlacementPlan) -> Speeds | None:
    if not _is_here(plan.device):
        return None
    files = list({weight.stored.file for unit in outline.units for weight in unit.weights})
    return measure_speeds(plan.device, outline.dtype, files, outline.folder, plan.buffers.layout.direct)


def _speeds_as_json(speeds: Speeds) -> dict[str, float | None]:
    """JSON has no infinity, which is the rate of a copy that is not needed."""
    return {name: None if rate == float("inf") else rate for name, rate in asdict(speeds).items()}


def _speeds_from_json(rates: dict[str, float | None]) -> Speeds:
    return Speeds(**{name: rate or float("inf") for name, rate in rates.items()})


def _streamed_bytes(plan: PlacementPlan) -> dict[str, int]:
    groups: dict[str, list[Unit]] = {}
    for unit in plan.streamed:
        component = unit.module.partition(".")[0]
        groups.setdefault(component if unit.auxiliary else _KIND_NAMES[unit.kind], []).append(unit)
    return {name: total_bytes(units) for name, units in groups.items()}


def _advice(outline: ModelOutline, plan: PlacementPlan, speeds: Speeds | None) -> Iterator[str]:
    denoises = outline.workload.step_tokens > 0
    stage = Stage.DENOISING if denoises else Stage.TEXT
    name = "step" if denoises else "token"
    cost = pass_cost(plan, stage, outline.workload.step_tokens or 1)
    if cost.disk_bytes:
        every_expert = pass_cost(plan, stage, 2**20).disk_bytes
        yield f"{format_bytes(every_expert)} more memory for weights would end the reads of each {name}."
    if cost.disk_bytes and speeds:
        now = cost.seconds(speeds, overlap=denoises)
        with_fast_disk = cost.seconds(replace(speeds, disk=_FAST_DISK), overlap=denoises)
        if with_fast_disk < 0.8 * now:
            yield f"A disk that reads 6 GB/s would make each {name} {now / with_fast_disk:.1f}x faster."
    if cost.disk_bytes and denoises:
        yield "A batch of images reads no more than one image; fewer steps read less in proportion."
    if plan.streamed and outline.dtype == torch.float32:
        yield "bfloat16 would fit twice the weights in the same memory."
    if plan.streamed and plan.buffers.readers == 1:
        yield "The budget leaves no room to read while computing. Even a little more would help."
    if plan.device == CPU and speeds and cost.operations / speeds.operations > max(1, cost.disk_bytes / speeds.disk):
        yield f"The CPU limits each {name}. A GPU would help, even one with little memory."
    if _is_here(plan.device) and weight_bytes_at_peak(plan) + outline.activation_bytes > free_bytes(plan.device):
        yield f"{plan.device} has only {format_bytes(free_bytes(plan.device))} free. Lower the budget."
