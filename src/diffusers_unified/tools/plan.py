"""Will it fit, and how fast: from configs and file headers alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from ..checkpoints.hub import Repository
from ..engine.template import Size
from ..loading.causal_lm import empty_causal_lm
from ..loading.component import resolve_dtype
from ..loading.transformers_source import read_contents
from ..memory.available import free_bytes, shares_host_memory
from ..memory.budget import CPU, Budget, check_usable, describe_host_cache_limit, format_bytes
from ..memory.device_map import as_device_map
from ..memory.forecast import (
    Workload,
    activation_bytes,
    attention_operations,
    pass_cost,
    reserved_bytes,
    weight_bytes_at_peak,
)
from ..memory.plan import PlacementPlan, minimum_bytes, plan_from_budget, total_bytes
from ..memory.speeds import Speeds, measure_speeds
from ..memory.units import DENOISING, TEXT, Kind, Unit
from ..pipelines.loading import is_pipeline, read_blueprint
from ..quantization.config import INT4, QuantizationConfig
from ..quantization.packing import WeightQuantizer
from .kernel_report import report_kernels


@dataclass(frozen=True)
class Subject:
    """A model that has not been loaded."""

    units: Sequence[Unit]
    config: Any
    dtype: torch.dtype
    workload: Workload
    folder: Path
    size: Size | None = None
    pipeline: Any = None

    @property
    def is_quantized(self) -> bool:
        return any(weight.packed for unit in self.units for weight in unit.weights)

    @property
    def activations(self) -> int:
        return activation_bytes(self.config, self.dtype.itemsize, self.workload)


def read_subject(
    source: Repository, dtype: Any = None, size: Size | None = None, quantize: str | None = None
) -> Subject:
    folder = source.open()
    quantizer = WeightQuantizer(QuantizationConfig(quantize)) if quantize else None
    if not is_pipeline(folder):
        if size:
            raise ValueError(f"{source.name} writes only text, so it has no picture size. Remove --size.")
        model = empty_causal_lm(folder, resolve_dtype(dtype))
        units = read_contents(model, folder, source.header_reader(folder), quantizer).units
        return Subject(units, model.config.get_text_config(), model.dtype, Workload(), folder)
    blueprint = read_blueprint(source)
    blueprint.set_dtype(dtype)
    pipeline = blueprint.pipeline
    size = size or Size(pipeline.config.image_size, pipeline.config.image_size)
    units = blueprint.list_units(source.header_reader(folder), quantizer)
    model = pipeline.transformer
    return Subject(units, model.config, model.dtype, pipeline._workload(size), folder, size, pipeline)


def describe_plan(subject: Subject, max_memory: Any = None, speeds: Speeds | None = None) -> dict[str, Any]:
    """The report of `diffusers-unified plan --json`. Times are None for a device that is not here."""
    reserve = reserved_bytes(subject.config, subject.dtype.itemsize, subject.workload)
    budget = Budget.free(reserve) if max_memory is None else Budget.given(max_memory)
    plan, workload = plan_from_budget(subject.units, budget), subject.workload
    running = psutil.Process().memory_info().rss if shares_host_memory(plan.device) else 0
    speeds = speeds or _speeds(subject, plan)
    costs = {"token": pass_cost(plan, TEXT, 1)}
    if workload.step_tokens:
        costs["step"] = pass_cost(plan, DENOISING, workload.step_tokens, attention_operations(subject.config, workload))
    # A token's experts are known only at their layer, so their reads hardly overlap the computing.
    overlaps = {"token": False, "step": plan.buffers.readers > 1}
    kernels = report_kernels(subject.units, plan.streamed, plan.device, subject.dtype, subject.pipeline is not None)
    report = {
        "format_version": 1,
        "dtype": str(subject.dtype).removeprefix("torch."),
        "quantized": subject.is_quantized,
        "device": str(plan.device),
        "size": subject.size and subject.size._asdict(),
        "steps": workload.steps,
        "weight_bytes": total_bytes(subject.units),
        "minimum_bytes": minimum_bytes(subject.units, plan.device),
        "budget_bytes": {str(device): size for device, size in budget.devices.items()}
        | ({"cpu": budget.host} if budget.host else {}),
        "resident_bytes": {str(device): plan.resident_bytes(device) for device in budget.devices},
        "streamed_bytes": _streamed_bytes(plan),
        "buffer_bytes": plan.buffers.nbytes,
        "cache_bytes": {str(plan.device): plan.device_cache, "cpu": plan.host_cache} if plan.streamed else {},
        "activation_bytes": subject.activations + workload.decoding_bytes,
        "peak_bytes": running + weight_bytes_at_peak(plan) + subject.activations + workload.decoding_bytes,
        "direct_reads": bool(plan.streamed) and plan.buffers.layout.direct,
        "speeds": speeds and {name: None if rate == float("inf") else rate for name, rate in asdict(speeds).items()},
        **{
            name: {
                "disk_bytes": cost.disk_bytes,
                "link_bytes": cost.link_bytes,
                "seconds": speeds and cost.seconds(speeds, overlaps[name]),
            }
            for name, cost in costs.items()
        },
        "device_map": as_device_map(plan),
        "kernels": [asdict(kernel) for kernel in kernels],
        "host_cache_limit": describe_host_cache_limit() if plan.streamed and budget.host else None,
    }
    return {**report, "advice": list(_advice(subject, plan, budget, speeds))}


def describe_with_int4(subject: Subject, read_packed: Callable[[str], Subject], max_memory: Any) -> dict[str, Any]:
    """For a model that is not quantised yet, the report's "int4" is the report that it would have with int4 weights."""
    report = describe_plan(subject, max_memory)
    rates = report["speeds"] and {name: rate or float("inf") for name, rate in report["speeds"].items()}
    try:
        speeds = Speeds(**rates) if rates else None
        return {**report, INT4: None if subject.is_quantized else describe_plan(read_packed(INT4), max_memory, speeds)}
    except ValueError:  # it has nothing to quantise, or packed matrices, which are not cut into pieces, do not fit
        return {**report, INT4: None}


def _speeds(subject: Subject, plan: PlacementPlan) -> Speeds | None:
    try:
        check_usable(plan.device)
    except ValueError:
        return None
    files = list({weight.stored.file for unit in subject.units for weight in unit.weights})
    return measure_speeds(plan.device, subject.dtype, files, subject.folder, plan.buffers.layout.direct)


def _streamed_bytes(plan: PlacementPlan) -> dict[str, int]:
    groups: dict[str, list[Unit]] = {}
    names = {Kind.EXPERT: "experts", Kind.DENSE: "dense weights", Kind.TABLE: "embedding rows"}
    for unit in plan.streamed:
        groups.setdefault(unit.module.partition(".")[0] if unit.auxiliary else names[unit.kind], []).append(unit)
    return {name: total_bytes(units) for name, units in groups.items()}


def _advice(subject: Subject, plan: PlacementPlan, budget: Budget, speeds: Speeds | None) -> Iterator[str]:
    stage, tokens = (DENOISING, subject.workload.step_tokens) if subject.workload.step_tokens else (TEXT, 1)
    cost, name = pass_cost(plan, stage, tokens), "step" if stage == DENOISING else "token"
    if cost.disk_bytes:
        everything = pass_cost(plan, stage, 2**20).disk_bytes
        yield f"{format_bytes(everything)} more memory for weights would end the reads of each {name}."
    if cost.disk_bytes and speeds:
        now, with_fast_disk = (cost.seconds(own, stage == DENOISING) for own in (speeds, replace(speeds, disk=6e9)))
        if with_fast_disk < 0.8 * now:
            yield f"A disk that reads 6 GB/s would make each {name} {now / with_fast_disk:.1f}x faster."
    if cost.disk_bytes and stage == DENOISING:
        yield "A batch of pictures reads no more than one picture; fewer steps read less in proportion."
    if plan.streamed and subject.dtype == torch.float32:
        yield "bfloat16 would fit twice the weights in the same memory."
    if plan.streamed and plan.buffers.readers == 1:
        yield "The budget leaves no room to read while computing. Even a little more would help."
    if plan.device == CPU and speeds and cost.operations / speeds.operations > max(1, cost.disk_bytes / speeds.disk):
        yield f"The CPU limits each {name}. A GPU would help, even one with little memory."
    if speeds and weight_bytes_at_peak(plan) + subject.activations > free_bytes(budget.main):
        yield f"{budget.main} has only {format_bytes(free_bytes(budget.main))} free. Lower the budget."
