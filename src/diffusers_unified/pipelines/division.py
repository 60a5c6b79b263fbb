"""The steps of loading that differ when several ranks share a pipeline."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..checkpoints.folder import Tensors
from ..engine.arguments import warn
from ..layers.experts import Experts
from ..parallel.config import as_parallel_config
from ..parallel.devices import own_memory, rank_device
from ..parallel.ranks import join


class Sharding:
    """Checks the degrees against the model before it joins the other ranks, and before any weight is fetched."""

    def __init__(self, given: Any, pipeline: Any, device_map: Any, max_memory: Any) -> None:
        config, model = as_parallel_config(given), pipeline.transformer
        if not next(model.parameters()).is_meta:
            raise ValueError("A `transformer` that is passed in cannot be divided. Leave out `parallel_config` or it.")
        self.pipeline, self.plan = pipeline, pipeline._sharding_plan(config)
        self.plan.check_degrees(config.tensor, config.sequence)
        if config.expert > 1 and not any(isinstance(module, Experts) for module in model.modules()):
            warn(f"This model has no experts, so expert={config.expert} divides no work. Use tensor or sequence.")
        self.device, self.asked = rank_device(device_map, max_memory), (device_map, max_memory)
        self.ranks = join(config, self.device)

    def placement(self, activations: int) -> tuple[Any, Any]:
        """This rank's `device_map` and `max_memory`."""
        if self.asked == (None, None) and self.device.type == "cpu":
            return self.asked
        return self.device, own_memory(self.device, *self.asked, activations)

    def divide(self, model: Any, stored: Tensors) -> Tensors:
        """Cut an empty transformer down to this rank's part, and return the tensors of that part."""
        return self.pipeline._divide(model, self.plan, self.ranks).local_tensors(stored)

    def local_scales(self, activation_scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From a calibration of the whole pipeline."""
        shard, own = self.pipeline.transformer.shard, {}
        for name, sizes in activation_scales.items():
            if local_name := shard.local_name(module := name.removeprefix("transformer.")):
                own[f"transformer.{local_name}"] = shard.local_channels(module, 1, sizes, 0)
        return own

    def finish(self) -> None:
        self.pipeline.transformer.shard.connect(self.pipeline.transformer)
        if self.ranks.world.rank:
            self.pipeline.set_progress_bar_config(disable=True)
        self.ranks.patient.every_value(None)  # loading at different speeds must not count against the timeout
