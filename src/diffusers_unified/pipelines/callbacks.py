"""diffusers' step callbacks, for pipelines whose calls keep their state in jobs."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from diffusers import callbacks
from torch import Tensor

from ..engine.arguments import one_of, real_number, warn
from ..engine.call_state import CallState
from ..engine.denoising import BoundCallback
from ..engine.params import GenerationParams
from ..forking import ForkSafeLock

_OFFERED_TENSORS = ("latents",)
_CUTOFF_CALLBACKS = (
    callbacks.SDCFGCutoffCallback,
    callbacks.SDXLCFGCutoffCallback,
    callbacks.SDXLControlnetCFGCutoffCallback,
    callbacks.SD3CFGCutoffCallback,
)


@dataclass
class _Calls:
    """Those of one pipeline."""

    latest: CallState
    alive: WeakSet[CallState] = field(default_factory=WeakSet)


_calls: WeakKeyDictionary[object, _Calls] = WeakKeyDictionary()
_lock = ForkSafeLock()
# The pipeline and the call whose step callback is running.
_in_callback: ContextVar[tuple[object, CallState] | None] = ContextVar("in_callback", default=None)


class CallAttributes:
    """Inside a step callback, these are that call's alone. Anywhere else they are read from the latest call."""

    config: Any

    @property
    def guidance_scale(self) -> float:
        """A step callback may set it for the remaining steps. At 1 or less they are not guided."""
        return _visible_call(self).guidance_scale

    @guidance_scale.setter
    def guidance_scale(self, value: float) -> None:
        call = _call_of_callback(self)
        if call is None:
            warn(
                "Setting `guidance_scale` has no effect outside a step callback. Pass it to the call, or change the "
                "default with pipe.register_to_config(guidance_scale=...)."
            )
            return
        call.guidance_scale = real_number(value.item() if isinstance(value, Tensor) else value, "guidance_scale")

    _guidance_scale = guidance_scale

    @property
    def do_classifier_free_guidance(self) -> bool:
        """Whether `guidance_scale` is above 1."""
        return self.guidance_scale > 1

    @property
    def num_timesteps(self) -> int:
        """How many times the step callback is called for an image."""
        return _visible_call(self).num_timesteps

    _num_timesteps = num_timesteps

    @property
    def current_timestep(self) -> Tensor | None:
        """That of the running step, or None while no image is being denoised."""
        return _visible_call(self).current_timestep

    @property
    def interrupt(self) -> bool:
        """As in diffusers, a step callback that sets `pipe._interrupt = True` ends the denoising early."""
        return self._interrupt

    @property
    def _interrupt(self) -> bool:
        return _visible_call(self).interrupt.is_set()

    @_interrupt.setter
    def _interrupt(self, value: bool) -> None:
        """Set from outside a callback, it ends all running calls."""
        calling = _call_of_callback(self)
        with _lock:
            running = list(_calls[self].alive) if self in _calls else []
        for call in [calling] if calling else running:
            if value:
                call.interrupt.set()
            else:
                call.interrupt.clear()


def register_call(pipeline: CallAttributes, call: CallState) -> None:
    with _lock:
        calls = _calls.setdefault(pipeline, _Calls(call))
        calls.alive.add(call)
        calls.latest = call


def bind_callback(pipeline: CallAttributes, params: GenerationParams, call: CallState) -> BoundCallback | None:
    callback = params.callback_on_step_end
    for name in params.callback_on_step_end_tensor_inputs or ():
        one_of(name, "callback_on_step_end_tensor_inputs", _OFFERED_TENSORS)
    if callback is None:
        return None
    if not callable(callback):
        raise TypeError("`callback_on_step_end` must be a function of (pipeline, step, timestep, tensors).")
    placeholders = _placeholders_for(callback)

    def bound(step: int, timestep: Tensor, latents: Tensor) -> Tensor:
        token = _in_callback.set((pipeline, call))
        try:
            changes = callback(pipeline, step, timestep, {**placeholders, "latents": latents}) or {}
        finally:
            _in_callback.reset(token)
        for name in changes.keys() - placeholders.keys():
            if name not in _OFFERED_TENSORS:
                warn(f"`callback_on_step_end` returned {name!r}, which has no effect: it can replace only 'latents'.")
        return changes.get("latents", latents)

    return bound


def _placeholders_for(callback: object) -> dict[str, Tensor]:
    """diffusers' cut-off callbacks drop the unconditional half of some embeddings. Here setting the scale is enough."""
    if isinstance(callback, _CUTOFF_CALLBACKS):
        return {name: torch.empty(0, device="cpu") for name in callback.tensor_inputs}
    placeholders: dict[str, Tensor] = {}
    if isinstance(callback, callbacks.MultiPipelineCallbacks):
        for member in callback.callbacks:
            placeholders |= _placeholders_for(member)
    elif isinstance(callback, callbacks.PipelineCallback):
        for name in callback.tensor_inputs:
            one_of(name, f"{type(callback).__name__}.tensor_inputs", _OFFERED_TENSORS)
    return placeholders


def _call_of_callback(pipeline: object) -> CallState | None:
    current = _in_callback.get()
    if current is None or current[0] is not pipeline:
        return None
    return current[1]


def _visible_call(pipeline: CallAttributes) -> CallState:
    calls = _calls.get(pipeline)
    if calls is None:
        return CallState(pipeline.config.guidance_scale)
    return _call_of_callback(pipeline) or calls.latest
