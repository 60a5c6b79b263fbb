"""What a step callback can read of its call, and change."""

import threading
from dataclasses import dataclass, field

from torch import Tensor

from ..lora.choice import ACTIVE_ADAPTERS, AdapterChoice


@dataclass(eq=False)
class CallState:
    guidance_scale: float
    num_timesteps: int = 0
    adapters: AdapterChoice = ACTIVE_ADAPTERS
    current_timestep: Tensor | None = None
    interrupt: threading.Event = field(default_factory=threading.Event)
