"""Give empty models their weights. Pipelines, single components and language models all come through `load`."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from ..checkpoints.folder import Tensors
from ..checkpoints.header import CheckpointError, StoredTensor
from ..memory import stacked_experts
from ..memory.available import free_bytes
from ..memory.budget import CPU, Budget, check_usable, format_bytes
from ..memory.cpu_experts import choose_cpu_experts
from ..memory.device_map import plan_from_map
from ..memory.placement import place
from ..memory.plan import PlacementPlan, plan_from_budget, total_bytes
from ..memory.stacked_experts import ParameterSources
from ..memory.units import Unit, join, list_units
from ..quantization.config import QuantizationConfig
from ..quantization.packing import WeightQuantizer
from .options import LoadOptions
from .sharding import Sharding
from .source import ModelSource

logger = logging.getLogger(__name__)

Models = Mapping[str, nn.Module]  # by component. A model on its own is the component "".
# Runs the model as it is stored, loaded with these options, and returns the size of each linear layer's inputs.
Calibrate = Callable[[QuantizationConfig, LoadOptions], dict[str, Tensor]]


@dataclass
class ModelWeights:
    """What is to be read, and from where."""

    units: list[Unit] = field(default_factory=list)  # of the parameters
    buffers: Tensors = field(default_factory=dict)  # those that the checkpoint holds
    quantizer: WeightQuantizer | None = None


def load(
    models: Models,
    source: ModelSource,
    options: LoadOptions,
    *,
    activation_bytes: int,
    calibrate: Calibrate | None = None,
    sharding: Sharding | None = None,
) -> PlacementPlan:
    """Fill `models`, which are on the meta device, and return where their weights went.

    `activation_bytes` is the room that an automatic budget leaves free.
    """
    # 1. Download, but first rehearse the next two stages on the files' headers: a download can take hours.
    if source.lacks_weights(models):
        _rehearse(copy.deepcopy(models), source, options, activation_bytes, sharding)
    source.fetch(models)

    # 2. Verify, shard and choose formats.
    weights = list_weights(models, source, options, sharding)

    # 3. Plan.
    plan = plan_weights(weights.units, options, activation_bytes)
    for device in plan.devices:
        check_usable(device)
    plan = replace(plan, cpu_experts=choose_cpu_experts(models, plan, options.cpu_experts))

    # 4. Calibrate.
    quantizer = weights.quantizer
    if quantizer and quantizer.calibrates:
        assert calibrate is not None, "a caller that cannot calibrate refuses such a format first"
        scales = calibrate(quantizer.config, options.for_calibration(plan.device))
        quantizer.activation_scales = sharding.local_scales(scales) if sharding else scales

    # 5. Read.
    _read_buffers(models, weights.buffers)
    place(models, weights.units, plan, quantizer.fill if quantizer else None)
    if sharding:
        sharding.connect()
    _log_placement(source, plan)
    return plan


def list_weights(
    models: Models, source: ModelSource, options: LoadOptions, sharding: Sharding | None = None
) -> ModelWeights:
    """Verify the checkpoint, cut out this rank's part and choose the formats, from the headers alone.

    It replaces layers of the models, so call it once for them.
    """
    tensors = {component: source.match(component, model) for component, model in models.items()}
    main = "" if "" in models else "transformer"
    if sharding:
        tensors[main] = sharding.shard(models[main], _stored_whole(tensors[main]))

    weights = ModelWeights()
    if options.quantization:
        if main not in models:
            raise ValueError("A `transformer` that is passed in cannot be quantised. Leave one of the two out.")
        weights.quantizer = WeightQuantizer(options.quantization, options.offload_folder)
        tensors[main] = weights.quantizer.prepare(models[main], tensors[main], main)

    for component, model in models.items():
        stacked = stacked_experts.stacked_parameters(model)
        plain = {name: tensor for name, tensor in _stored_whole(tensors[component]).items() if name not in stacked}
        weights.units += list_units(model, plain, component)
        weights.units += stacked_experts.list_expert_units(model, tensors[component], component)
        for name, _ in model.named_buffers():
            if name in plain:
                weights.buffers[join(component, name)] = plain[name]
    return weights


def plan_weights(units: Sequence[Unit], options: LoadOptions, activation_bytes: int) -> PlacementPlan:
    """Decide which units are resident, and how the rest are streamed."""
    budget = options.budget(activation_bytes)
    if options.module_devices is not None:
        return plan_from_map(units, options.module_devices, options.device or CPU, budget)
    if budget is not None:
        return plan_from_budget(units, budget)

    device = options.device or CPU
    check_usable(device)
    needed = total_bytes(units)
    free = free_bytes(device)
    if needed > free:
        raise ValueError(
            f"The weights need {format_bytes(needed)}, but {device} has {format_bytes(free)} free. "
            "Pass device_map='auto' to stream them from disk."
        )
    return plan_from_budget(units, Budget({device: needed}))


def _rehearse(
    models: Models, source: ModelSource, options: LoadOptions, activation_bytes: int, sharding: Sharding | None
) -> None:
    """Raise what loading would raise later."""
    try:
        units = list_weights(models, source, options, sharding).units
    except CheckpointError:
        raise
    except OSError as error:  # a mirror that serves no ranges; the download will say if anything else is wrong
        logger.info("The checkpoint cannot be checked before it is downloaded: %s", error)
        return
    for device in plan_weights(units, options, activation_bytes).devices:
        check_usable(device)


def _stored_whole(tensors: ParameterSources) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, StoredTensor)}


def _read_buffers(models: Models, buffers: Tensors) -> None:
    root = models.get("") or nn.ModuleDict(models)
    for name, stored in buffers.items():
        root.get_buffer(name).copy_(stored.read())


def _log_placement(source: ModelSource, plan: PlacementPlan) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    logger.info("Loaded %s to compute on %s.", source.repository.name, plan.device)
    for device in plan.devices:
        logger.info("Resident on %s: %s.", device, format_bytes(plan.resident_bytes(device)))
    if plan.streamed:
        logger.info(
            "Streamed: %s, %s, with %s of read buffers and %s of cache.",
            format_bytes(total_bytes(plan.streamed)),
            "read directly" if plan.buffers.layout.direct else "read through the page cache",
            format_bytes(plan.buffers.nbytes),
            format_bytes(plan.device_cache + plan.host_cache),
        )
