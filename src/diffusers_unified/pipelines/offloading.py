"""diffusers' own offloading, where it does not clash with ours."""

from typing import Any, cast

import torch
from torch import nn

from ..memory.streaming import Pipeline, stores_of
from ..parallel.ranks import refuse_if_sharded
from .saving import models_of


class OffloadingChecks:
    """Goes before `DiffusionPipeline` among a pipeline's bases."""

    transformer: Any  # its class depends on the family

    def enable_model_cpu_offload(self, gpu_id: int | None = None, device: torch.device | str | None = None) -> None:
        """As in diffusers, for a pipeline that is neither streamed nor sharded."""
        self._refuse_second_offloading()
        super().enable_model_cpu_offload(gpu_id, device)  # type: ignore[misc]

    def enable_group_offload(self, *arguments: Any, **options: Any) -> None:
        """As in diffusers, for a pipeline that is neither streamed nor sharded."""
        self._refuse_second_offloading()
        super().enable_group_offload(*arguments, **options)  # type: ignore[misc]

    def enable_sequential_cpu_offload(
        self, gpu_id: int | None = None, device: torch.device | str | None = None
    ) -> None:
        """As in diffusers, for a pipeline that is neither streamed nor sharded."""
        self._refuse_second_offloading()
        super().enable_sequential_cpu_offload(gpu_id, device)  # type: ignore[misc]
        for model in models_of(self).values():
            for module in model.modules():
                _drop_cpu_index(module)

    def _refuse_second_offloading(self) -> None:
        refuse_if_sharded(self.transformer, "be offloaded, though `max_memory` streams each rank's part")
        if stores_of(cast(Pipeline, self)):
            raise ValueError(
                "This pipeline streams its weights. To offload it, load it without max_memory or device_map."
            )


def _drop_cpu_index(module: nn.Module) -> None:
    """diffusers turns "cpu" into "cpu:0", on which accelerate's hooks fail."""
    outer_hook = getattr(module, "_hf_hook", None)
    if outer_hook is None:
        return
    for hook in getattr(outer_hook, "hooks", [outer_hook]):
        if hook.execution_device == torch.device("cpu:0"):
            hook.execution_device = torch.device("cpu")
