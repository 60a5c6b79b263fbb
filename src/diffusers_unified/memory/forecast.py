"""What a plan will cost: bytes moved for each step and token, memory, and time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..layers.forward_batch import Stage
from .available import is_integrated
from .budget import CPU
from .plan import FEW_TOKENS, LENT_SHARE, PlacementPlan
from .ranking import Ranking
from .speeds import Speeds
from .units import Kind, Unit


@dataclass(frozen=True)
class Workload:
    """A call to plan for."""

    image_tokens: int = 0  # of one branch; 0 for a model that generates only text
    branches: int = 1
    steps: int = 0
    prefix_tokens: int = 4096
    decoding_bytes: int = 0  # activations of the VAE

    @property
    def step_tokens(self) -> int:
        return self.image_tokens * self.branches


@dataclass(frozen=True)
class PassCost:
    """One pass over the weights, once the caches are warm. Routing is taken to be even, which is the worst case."""

    disk_bytes: int
    link_bytes: int  # from the host to a GPU
    used_bytes: int
    operations: int
    cpu_bytes: int = 0  # of the used ones: experts that the CPU multiplies beside a GPU

    def seconds(self, speeds: Speeds, overlap: bool) -> float:
        from_host = self.link_bytes / speeds.link + self.cpu_bytes / speeds.cpu_experts
        moving = max(self.disk_bytes / speeds.disk, from_host)  # the host's experts are used while others are read
        computing = max(self.operations / speeds.operations, (self.used_bytes - self.cpu_bytes) / speeds.memory)
        return max(moving, computing) if overlap else moving + computing


def activation_bytes(config: object, itemsize: int, workload: Workload) -> int:
    """The KV caches, and the tensors of one layer."""
    width = _size(config, "hidden_size")
    inner_width = _size(config, "intermediate_size") or width
    live_per_token = width * (8 + 8 // itemsize) + 3 * inner_width
    cached_tokens = workload.branches * workload.prefix_tokens + workload.step_tokens
    live_tokens = max(workload.step_tokens, workload.prefix_tokens)
    return cached_bytes_per_token(config, itemsize) * cached_tokens + itemsize * live_per_token * live_tokens


def cached_bytes_per_token(config: object, itemsize: int) -> int:
    heads = _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads") or heads
    head_size = _size(config, "head_dim") or _size(config, "hidden_size") // max(heads, 1)
    return 2 * _size(config, "num_hidden_layers") * kv_heads * head_size * itemsize


def reserved_bytes(config: object, itemsize: int, workload: Workload) -> int:
    """What an automatic budget leaves free: enough for an edit of two images of the usual size."""
    edit = replace(workload, prefix_tokens=workload.prefix_tokens + 5 * workload.image_tokens // 2)
    return activation_bytes(config, itemsize, edit) + workload.decoding_bytes


def attention_operations(config: object, workload: Workload) -> int:
    """Of one denoising step."""
    width = _size(config, "num_attention_heads") * _size(config, "head_dim")
    keys = workload.prefix_tokens + workload.image_tokens
    return 4 * _size(config, "num_hidden_layers") * width * workload.step_tokens * keys


def _size(config: object, name: str) -> int:
    """The largest, if it differs from layer to layer."""
    holder: Any = config
    if name in (getattr(config, "per_layer_attributes", None) or ()):
        return max(_size(layer, name) for layer in holder.per_layer_config)
    size = getattr(config, name, 0)
    return size if isinstance(size, int) else 0


def kept_units(plan: PlacementPlan, stage: Stage) -> tuple[set[Unit], set[Unit]]:
    """What the device's cache and the host's settle on in a stage."""
    lends = any(unit.stage == Stage.DENOISING for unit in [*plan.resident, *plan.streamed])  # it generates images
    ranking = Ranking(plan.cacheable)
    ranking.enter(stage)
    device_room = plan.device_cache
    if stage == Stage.TEXT and lends:
        device_room += int(LENT_SHARE * plan.activation_room)
    host_room = plan.host_cache
    on_device: set[Unit] = set()
    on_host: set[Unit] = set()
    for unit in sorted(_in_stage(plan.cacheable, stage), key=ranking.value, reverse=True):
        size = plan.buffers.layout.size(unit)
        if size <= device_room:
            device_room -= size
            on_device.add(unit)
        elif size <= host_room:
            host_room -= size
            on_host.add(unit)
    return on_device, on_host


def pass_cost(plan: PlacementPlan, stage: Stage, tokens: int, extra_operations: int = 0) -> PassCost:
    on_device, on_host = kept_units(plan, stage)
    disk = copied = on_cpu = used = operations = 0.0
    for unit in _in_stage([*plan.resident, *plan.streamed], stage):
        chance = 1 - (1 - unit.share) ** tokens  # that any token needs it
        used += chance * unit.nbytes
        operations += 2 * unit.share * tokens * sum(weight.multiplications for weight in unit.weights)
        if unit in plan.resident or unit in on_device:
            continue
        if plan.cpu_experts and unit.kind is Kind.EXPERT and tokens <= FEW_TOKENS:
            on_cpu += chance * unit.nbytes
        elif plan.device != CPU:
            copied += chance * unit.nbytes
        if unit not in on_host:
            disk += chance * sum(weight.stored.nbytes for weight in unit.weights)
    return PassCost(round(disk), round(copied), round(used), round(operations) + extra_operations, round(on_cpu))


def weight_bytes_at_peak(plan: PlacementPlan) -> int:
    """On the device that computes. A cache fills up only if there is enough to keep."""
    cache = plan.host_cache if plan.device == CPU else plan.device_cache
    keepable = sum(plan.buffers.layout.size(unit) for unit in plan.cacheable if not unit.auxiliary)
    peak = plan.resident_bytes(plan.device) + plan.buffers.nbytes + min(cache, keepable)
    if is_integrated(plan.device):  # the host's buffers and cache come out of the same memory
        peak += plan.buffers.lane_bytes + min(plan.host_cache, keepable)
    return peak


def _in_stage(units: Sequence[Unit], stage: Stage) -> list[Unit]:
    in_passes = (unit for unit in units if unit.kind in (Kind.DENSE, Kind.EXPERT) and not unit.auxiliary)
    return [unit for unit in in_passes if unit.stage in (None, stage)]
