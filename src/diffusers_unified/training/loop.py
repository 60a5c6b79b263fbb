"""The optimiser's steps."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from tqdm.auto import tqdm

from .batches import Stream
from .loss import Example, example_losses
from .state import Progress, restore_state, save_state

_LARGEST_NORM = 1.0


class Trainer:
    """The model is not wrapped for several devices: that would copy streamed weights, and wait for unrouted experts."""

    def __init__(
        self,
        stream: Stream,
        weights: dict[str, nn.Parameter],
        accelerator: Accelerator,
        identity: dict[str, Any],
        digest: str,
    ) -> None:
        self.stream, self.settings, self.weights, self.accelerator = stream, stream.settings, weights, accelerator
        self.identity, self.digest, self.step = identity, digest, 0
        self.optimizer = torch.optim.AdamW(
            weights.values(), self.settings.learning_rate, weight_decay=self.settings.weight_decay, foreach=True
        )
        runner = stream.objective.runner
        self.scaler = torch.amp.GradScaler(runner.device.type, enabled=runner.model.dtype == torch.float16)

    def restore(self, folder: Path, progress: Progress) -> None:
        restore_state(folder, self.weights, self.optimizer)
        self.step = progress.step
        if progress.scaler:
            self.scaler.load_state_dict(progress.scaler)

    def save(self, folder: Path) -> None:
        progress = Progress(self.step, self.identity, self.digest, self.scaler.state_dict())
        save_state(folder, progress, self.weights, self.optimizer)

    def run(self, after_step: Callable[[], None]) -> None:
        settings, silent = self.settings, not self.accelerator.is_main_process
        progress = tqdm(total=settings.steps, initial=self.step, desc="Training", unit="step", disable=silent)
        with progress, ThreadPoolExecutor(1) as loader:
            upcoming, smoothed = loader.submit(self._examples, self.step), None
            while self.step < settings.steps:
                examples, upcoming = upcoming.result(), loader.submit(self._examples, self.step + 1)
                figures = self._take_step(examples)
                self.step += 1
                smoothed = figures["loss"] if smoothed is None else 0.9 * smoothed + 0.1 * figures["loss"]
                progress.set_postfix(loss=f"{smoothed:.4g}", refresh=False)
                progress.update()
                self.accelerator.log(figures, step=self.step)
                after_step()

    def _examples(self, step: int) -> list[tuple[Example, torch.Generator]]:
        own = self.settings.batch_size * self.settings.accumulate
        start = (step * self.accelerator.num_processes + self.accelerator.process_index) * own
        return [self.stream[number] for number in range(start, start + own)]

    def _take_step(self, examples: Sequence[tuple[Example, torch.Generator]]) -> dict[str, float]:
        settings, weights, losses = self.settings, list(self.weights.values()), []
        for start in range(0, len(examples), settings.batch_size):
            batch, generators = zip(*examples[start : start + settings.batch_size], strict=True)
            each = example_losses(
                self.stream.objective, batch, generators, settings.system_prompt, settings.timestep_shift
            )
            losses.append(each.sum() / len(examples))
            if losses[-1].requires_grad:  # not so if the adapter is only on experts that this batch missed
                self.scaler.scale(losses[-1]).backward()
        for weight in weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        loss = self._average([weight.grad for weight in weights], torch.stack(losses).detach().sum())
        self.scaler.unscale_(self.optimizer)
        norm = float(nn.utils.clip_grad_norm_(weights, _LARGEST_NORM, foreach=True))
        # With float16, the scaler skips a step whose gradients overflowed, and scales less.
        if not math.isfinite(loss) or not (math.isfinite(norm) or self.scaler.is_enabled()):
            raise FloatingPointError(
                f"The loss or its gradient is not finite at step {self.step + 1}. The last saved state is kept. "
                "Lower --learning-rate, or use --dtype bfloat16 or float32."
            )
        if norm == 0 and self.step == 0:
            raise ValueError("No layer in --modules affects the loss on this data, so nothing would be learnt.")
        self.optimizer.param_groups[0]["lr"] = rate = settings.rate_at(self.step)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return {"loss": loss, "gradient_norm": norm, "learning_rate": rate}

    def _average(self, gradients: list[Any], loss: Tensor) -> float:
        """Over the processes, in one exchange."""
        if self.accelerator.num_processes == 1:
            return float(loss)
        mean = self.accelerator.reduce(torch.cat([own.flatten() for own in (*gradients, loss)]), "sum")
        mean /= self.accelerator.num_processes
        for gradient, own in zip(gradients, mean[:-1].split([own.numel() for own in gradients]), strict=True):
            gradient.copy_(own.view_as(gradient))
        return float(mean[-1])
