"""The settings of a training run. It imports nothing heavy, as the command line takes its defaults from here."""

import math
from dataclasses import asdict, dataclass

OPTIMIZERS = ("adamw", "adafactor", "sgd", "prodigy")
_BOUNDS: dict[str, tuple[float, float]] = {
    "learning_rate": (1e-12, 1),
    "weight_decay": (0, 1),
    "caption_dropout": (0, 1),
    "unmasked_weight": (0, 1),
    "alpha": (1e-6, 1e6),
    "timestep_shift": (1e-6, 1e6),
    "resolution": (1, 8192),
    "rank": (1, 4096),
}


@dataclass(frozen=True)
class TrainingSettings:
    steps: int = 1000
    batch_size: int = 1  # in one pass of one process
    accumulate: int = 1
    learning_rate: float = 1e-4
    schedule: str = "constant"
    warmup: int = 0
    weight_decay: float = 0.01
    rank: int = 16
    alpha: float | None = None
    modules: tuple[str, ...] = ("attention", "mlp")
    resolution: int | None = None
    flip: bool = False
    caption_dropout: float = 0.0
    timestep_shift: float = 1.0
    system_prompt: str | None = None
    seed: int = 0
    gradient_checkpointing: bool = True
    save_every: int = 100
    keep_checkpoints: int | None = None
    optimizer: str = "adamw"
    unmasked_weight: float = 0.0

    def __post_init__(self) -> None:
        for name, (least, most) in _BOUNDS.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise ValueError(f"--{name.replace('_', '-')} is {value}. Give a number from {least:g} to {most:g}.")
        if self.optimizer not in OPTIMIZERS:
            raise ValueError(f"--optimizer is {self.optimizer!r}. Choose from {', '.join(OPTIMIZERS)}.")

    def rate_at(self, step: int) -> float:
        if step < self.warmup:
            return self.learning_rate * (step + 1) / self.warmup
        if self.schedule != "cosine":
            return self.learning_rate
        done = (step - self.warmup) / max(1, self.steps - self.warmup)
        decay = (1 + math.cos(math.pi * done)) / 2
        return self.learning_rate * decay

    def identity(self, processes: int) -> dict[str, object]:
        """What a resumed run must share with the one that it continues."""
        changeable = ("steps", "batch_size", "accumulate", "gradient_checkpointing", "save_every", "keep_checkpoints")
        fixed = {name: value for name, value in asdict(self).items() if name not in changeable}
        return {
            **fixed,
            "modules": list(self.modules),
            "examples a step": self.batch_size * self.accumulate * processes,
        }
