"""The steps of loading that differ when several ranks share a pipeline."""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ..checkpoints.folder import Tensors
from ..layers.experts import Experts
from ..layers.model_plan import plan_of
from ..layers.sharding_plan import ShardingPlan
from ..parallel.config import ParallelConfig
from ..parallel.ranks import Ranks, join
from ..parallel.sharding import Shard

# Cuts an empty transformer down to this rank's part.
ShardModel = Callable[[nn.Module, ShardingPlan, Ranks], Shard]


class Sharding:
    """Checks the degrees against the model before it joins the other ranks, and before any weight is fetched."""

    _model: nn.Module
    _shard: Shard

    def __init__(self, config: ParallelConfig, device: torch.device, model: nn.Module, shard_model: ShardModel) -> None:
        if not next(model.parameters()).is_meta:
            raise ValueError("A `transformer` that is passed in cannot be divided. Leave out `parallel_config` or it.")
        plan = plan_of(model).sharding
        if plan is None:
            raise ValueError(f"A {type(model).__name__} cannot run on several ranks. Leave out `parallel_config`.")
        plan.check_degrees(config.tensor, config.sequence)
        if config.expert > 1 and not any(isinstance(module, Experts) for module in model.modules()):
            warnings.warn(
                f"This model has no experts, so expert={config.expert} divides no work. Use tensor or sequence.",
                stacklevel=1,
            )
        self.plan = plan
        self.shard_model = shard_model
        self.ranks = join(config, device)

    def shard(self, model: nn.Module, stored: Tensors) -> Tensors:
        """Cut an empty transformer down to this rank's part, and return the tensors of that part."""
        self._model = model
        self._shard = self.shard_model(model, self.plan, self.ranks)
        return self._shard.local_tensors(stored)

    def local_scales(self, scales: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This rank's part of the activation scales from a calibration of the whole pipeline."""
        local = {}
        for name, scale in scales.items():
            module = name.removeprefix("transformer.")
            local_name = self._shard.local_name(module)
            if local_name:
                local[f"transformer.{local_name}"] = self._shard.local_channels(module, 1, scale, 0)
        return local

    def connect(self) -> None:
        """Add the collectives, once the weights are in place."""
        self._shard.connect(self._model)
        self.ranks.patient.gather_objects(None)  # loading at different speeds must not count against the timeout
