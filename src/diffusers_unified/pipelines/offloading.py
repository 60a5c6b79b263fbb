"""diffusers' own offloading, where it does not clash with ours."""

from typing import Any

import torch

from ..memory.streaming import stores_of
from ..parallel.ranks import refuse_if_sharded
from .saving import models_of


class OffloadingChecks:
    """Goes before `DiffusionPipeline` among a pipeline's bases."""

    transformer: Any

    def enable_model_cpu_offload(self, gpu_id: int | None = None, device: Any = None) -> None:
        self._refuse_second_offloading()
        super().enable_model_cpu_offload(gpu_id, device)  # type: ignore[misc]

    def enable_group_offload(self, *arguments: Any, **options: Any) -> None:
        self._refuse_second_offloading()
        super().enable_group_offload(*arguments, **options)  # type: ignore[misc]

    def enable_sequential_cpu_offload(self, gpu_id: int | None = None, device: Any = None) -> None:
        self._refuse_second_offloading()
        super().enable_sequential_cpu_offload(gpu_id, device)  # type: ignore[misc]
        # diffusers turns "cpu" into "cpu:0", on which accelerate's hooks fail.
        for model in models_of(self).values():
            for hook in (module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook")):
                for part in getattr(hook, "hooks", [hook]):
                    if part.execution_device == torch.device("cpu:0"):
                        part.execution_device = torch.device("cpu")

    def _refuse_second_offloading(self) -> None:
        refuse_if_sharded(self.transformer, "be offloaded, though `max_memory` streams each rank's part")
        if stores_of(self):
            raise ValueError(
                "This pipeline streams its weights. To offload it, load it without max_memory or device_map."
            )
