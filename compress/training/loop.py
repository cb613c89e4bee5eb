"""The training loop."""

import copy
import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from compress.console import progress, say
from compress.errors import UserError
from compress.tasks.base import Task
from compress.tasks.recipes import Recipe
from compress.training import checkpoint
from compress.training.checkpoint import History
from compress.training.optimiser import build_optimiser, rate_factor


def _batches(count: int, size: int, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Batches of nearly equal size, and never of one image: BatchNorm cannot train on a single value."""
    order = torch.randperm(count, generator=generator).repeat(2 if count == 1 else 1)
    return order.tensor_split(min(math.ceil(count / size), len(order) // 2))


def _floats(model: nn.Module) -> list[Tensor]:
    return [value for value in model.state_dict().values() if value.is_floating_point()]


class Trainer:
    """Trains `model` in place. An epoch's randomness depends on the seed and the epoch alone, so every variant sees
    the same batches, and a resumed run equals an unbroken one."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        recipe: Recipe,
        *,
        seed: int = 0,
        tuning: bool = False,
        teacher: nn.Module | None = None,
    ) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model, self.task, self.recipe, self.seed = self._place(model), task, recipe, seed
        self.teacher = teacher and self._place(copy.deepcopy(teacher)).eval()
        self.average = copy.deepcopy(model) if recipe.average else model
        self.rate = recipe.learning_rate * (recipe.tuning_rate if tuning else 1)
        self.optimiser = build_optimiser(model, recipe)

    def _place(self, model: nn.Module) -> nn.Module:
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _loss(self, indices: Tensor, epoch: int, generator: torch.Generator) -> Tensor:
        inputs, targets = self.task.batch(indices, self.recipe, epoch, generator, self.device)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        mixed = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed):
            with torch.no_grad():
                taught = self.teacher(inputs) if self.teacher else None
            return self.task.loss(self.model, inputs, targets, self.recipe, taught)

    def steps(self, epoch: int, title: str = "Training") -> Iterator[Tensor]:
        """Run one epoch, yielding the loss of each step."""
        seed = int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0])
        torch.manual_seed(seed)  # for dropout
        generator = torch.Generator().manual_seed(seed)
        batches = _batches(len(self.task), self.recipe.batch_size, generator)
        averaged, current = _floats(self.average), _floats(self.model)
        self.model.train()
        for step, indices in enumerate(progress(batches, title), start=epoch * len(batches)):
            for group in self.optimiser.param_groups:
                group["lr"] = self.rate * rate_factor(self.recipe, step, len(batches))
            loss = self._loss(indices, epoch, generator)
            self.optimiser.zero_grad()
            loss.backward()
            if self.recipe.clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip, foreach=True)
            self.optimiser.step()
            if self.recipe.average:
                memory = min(self.recipe.average * self.recipe.epochs * len(batches), step / 4)
                torch._foreach_lerp_(averaged, current, 1 / max(1.0, memory))
            yield loss.detach()

    def fit(self, validation: Task | None = None, resume: Path | None = None, title: str = "Training") -> History:
        """Train to the recipe's last epoch, saving to and continuing from `resume`. The model ends on the CPU."""
        state = nn.ModuleList([self.model, self.average] if self.recipe.average else [self.model])
        history = checkpoint.restore(resume, state, self.optimiser) if resume and resume.exists() else []
        for epoch in range(len(history), self.recipe.epochs):
            label, start = f"{title}, epoch {epoch + 1}/{self.recipe.epochs}", time.perf_counter()
            loss = torch.stack(list(self.steps(epoch, label))).mean().item()
            if not (math.isfinite(loss) and all(value.isfinite().all() for value in _floats(self.model))):
                kept = f" The checkpoint of epoch {epoch} is kept in {resume}." if resume and epoch else ""
                raise UserError(f"{label}: training diverged. Lower the learning rate (--lr).{kept}")
            history.append({"loss": loss})
            if validation:
                self.average.eval()
                predictions = validation.predict(lambda inputs: self.average(inputs.to(self.device)))
                history[-1]["val"] = validation.score(predictions)[validation.metric]
            if resume:
                checkpoint.write(resume, state, self.optimiser, history)
            scored = f", val {validation.metric} {history[-1]['val']:.1f}" if validation else ""
            say(f"{label}: loss {loss:.3f}{scored} ({time.perf_counter() - start:.0f} s)")
        self.model.load_state_dict(self.average.state_dict())
        self.model.zero_grad()
        self.model.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
        return history
