"""What a streamed model shows in place of the weights that it does not hold."""

import torch
from torch import Tensor, nn

_NOT_HELD = (
    "A streamed weight cannot be read, copied or changed in place, as peft does to merge an adapter, and to make one "
    "with DoRA, PiSSA, OLoRA or modules_to_save. Use the pipeline's fuse_lora and load_lora_weights, or load the model "
    "whole."
)


class PlaceholderParameter(nn.Parameter):
    """On the meta device, but it names the device that computes, which is where peft then puts an adapter."""

    compute_device: torch.device

    @staticmethod
    def of(parameter: Tensor, compute_device: torch.device) -> "PlaceholderParameter":
        placeholder = PlaceholderParameter(parameter.detach(), requires_grad=False)
        placeholder.compute_device = compute_device
        return placeholder

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.compute_device

    @property
    def data(self) -> Tensor:
        raise ValueError(_NOT_HELD)  # a change to a meta tensor does nothing, so a merged adapter would vanish

    @data.setter
    def data(self, _: Tensor) -> None:
        raise ValueError(_NOT_HELD)


def leave_out_streamed(model: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """A hook for `state_dict`. peft asks for one to save an adapter, and takes only that from it."""
    has_adapter_weights = any(".lora_" in name or "modules_to_save" in name for name in state)
    if not has_adapter_weights and not hasattr(model, "peft_config"):
        raise ValueError(
            "A model whose weights are streamed cannot give a state_dict. Load it again with enough `max_memory`. "
            "A streamed pipeline can be saved with its own save_pretrained."
        )
    for name, tensor in list(state.items()):
        if name.startswith(prefix) and (tensor.is_meta or not tensor.numel()):
            del state[name]
