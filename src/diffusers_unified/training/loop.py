"""The optimiser's steps."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from tqdm.auto import tqdm

from .batches import ExampleStream
from .loss import Example, example_losses
from .optimizers import create_optimizer
from .state import Progress, restore_state, save_state
from .stopping import StopSignals

_MAX_GRADIENT_NORM = 1.0


class Trainer:
    """The model is not wrapped for several devices: that would copy streamed weights, and wait for unrouted experts."""

    def __init__(
        self,
        stream: ExampleStream,
        weights: dict[str, nn.Parameter],
        accelerator: Accelerator,
        identity: dict[str, object],
        digest: str,
    ) -> None:
        self.stream = stream
        self.settings = stream.settings
        self.weights = weights
        self.accelerator = accelerator
        self.identity = identity
        self.digest = digest
        self.step = 0
        self.signals = StopSignals()
        self.optimizer = create_optimizer(weights.values(), self.settings)
        runner = stream.objective.runner
        self.scaler = torch.amp.GradScaler(runner.device.type, enabled=runner.model.dtype == torch.float16)

    def restore(self, folder: Path, progress: Progress) -> None:
        restore_state(folder, progress, self.weights, self.optimizer)
        self.step = progress.step
        if progress.scaler:
            self.scaler.load_state_dict(progress.scaler)

    def save(self, folder: Path) -> None:
        progress = Progress(self.step, self.identity, self.digest, self.scaler.state_dict())
        save_state(folder, progress, self.weights, self.optimizer)

    def run(self, after_step: Callable[[], None]) -> None:
        settings = self.settings
        silent = not self.accelerator.is_main_process
        progress = tqdm(total=settings.steps, initial=self.step, desc="Training", unit="step", disable=silent)
        with progress, ThreadPoolExecutor(1) as loader:
            upcoming = loader.submit(self._examples, self.step)
            smoothed = None
            while self.step < settings.steps:
                examples = upcoming.result()
                upcoming = loader.submit(self._examples, self.step + 1)
                metrics = self._take_step(examples)
                smoothed = metrics["loss"] if smoothed is None else 0.9 * smoothed + 0.1 * metrics["loss"]
                progress.set_postfix(loss=f"{smoothed:.4g}", refresh=False)
                progress.update()
                self.accelerator.log(metrics, step=self.step)
                after_step()

    def _examples(self, step: int) -> list[tuple[Example, torch.Generator]]:
        local_count = self.settings.batch_size * self.settings.accumulate
        start = (step * self.accelerator.num_processes + self.accelerator.process_index) * local_count
        return [self.stream[number] for number in range(start, start + local_count)]

    def _take_step(self, examples: Sequence[tuple[Example, torch.Generator]]) -> dict[str, float]:
        settings = self.settings
        weights = list(self.weights.values())
        losses = []
        for start in range(0, len(examples), settings.batch_size):
            batch, generators = zip(*examples[start : start + settings.batch_size], strict=True)
            per_example = example_losses(
                self.stream.objective, batch, generators, settings.system_prompt, settings.timestep_shift
            )
            losses.append(per_example.sum() / len(examples))
            if losses[-1].requires_grad:  # not so if the adapter is only on experts that this batch missed
                self.scaler.scale(losses[-1]).backward()
        gradients = []
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            gradients.append(weight.grad)
        loss = self._average(gradients, torch.stack(losses).detach().sum())
        self.scaler.unscale_(self.optimizer)
        norm = float(nn.utils.clip_grad_norm_(weights, _MAX_GRADIENT_NORM, foreach=True))
        # With float16, the scaler skips a step whose gradients overflowed, and scales less.
        is_gradient_handled = math.isfinite(norm) or self.scaler.is_enabled()
        if not math.isfinite(loss) or not is_gradient_handled:
            raise FloatingPointError(
                f"The loss or its gradient is not finite at step {self.step + 1}. The last saved state is kept. "
                "Lower --learning-rate, or use --dtype bfloat16 or float32."
            )
        if norm == 0 and loss > 0 and self.step == 0:  # a black mask leaves no loss
            raise ValueError("No layer in --modules affects the loss on this data, so nothing would be learnt.")
        rate = settings.rate_at(self.step)
        self.optimizer.param_groups[0]["lr"] = rate
        with self.signals.deferred():  # the weights, the optimiser and the count change together
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.step += 1
        self.optimizer.zero_grad()
        return {"loss": loss, "gradient_norm": norm, "learning_rate": rate}

    def _average(self, gradients: list[Tensor], loss: Tensor) -> float:
        """Over the processes, in one exchange."""
        if self.accelerator.num_processes == 1:
            return float(loss)
        flat = torch.cat([tensor.flatten() for tensor in (*gradients, loss)])
        mean = self.accelerator.reduce(flat, "sum")
        mean /= self.accelerator.num_processes
        sizes = [gradient.numel() for gradient in gradients]
        for gradient, averaged in zip(gradients, mean[:-1].split(sizes), strict=True):
            gradient.copy_(averaged.view_as(gradient))
        return float(mean[-1])
