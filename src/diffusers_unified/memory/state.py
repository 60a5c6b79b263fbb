"""What a streamed model shows in place of the weights that it does not hold."""

from typing import Any

import torch
from torch import Tensor, nn


class Absent(nn.Parameter):
    """On the meta device, but it names the device that computes, which is where peft then puts an adapter."""

    home: torch.device

    @staticmethod
    def of(parameter: Tensor, home: torch.device) -> "Absent":
        absent = Absent(parameter.detach(), requires_grad=False)
        absent.home = home
        return absent

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.home

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        # A change to a meta tensor does nothing, so a merged adapter would vanish in silence.
        raise ValueError(
            "A streamed weight cannot be read or changed in place, as peft's merging does. Keep the adapter beside "
            "it, use the pipeline's fuse_lora, or load the model whole."
        )


def leave_out_streamed(model: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """A hook for `state_dict`. peft asks for one to save an adapter, and takes only that from it."""
    if not any(".lora_" in name or "modules_to_save" in name for name in state) and not hasattr(model, "peft_config"):
        raise ValueError(
            "A model whose weights are streamed cannot give a state_dict. Load it again with enough `max_memory`. "
            "A streamed pipeline can be saved with its own save_pretrained."
        )
    for name in [name for name, own in state.items() if name.startswith(prefix) and (own.is_meta or not own.numel())]:
        del state[name]
