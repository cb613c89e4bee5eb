"""The training loop."""

import contextlib
import math
import time
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.card import card_of, example_for, update_card
from compress.console import heartbeat, progress, say
from compress.data.batches import images_in
from compress.errors import UserError
from compress.graph.copying import copy_model
from compress.tasks.base import Task
from compress.tasks.recipes import Recipe
from compress.training import cluster
from compress.training.checkpoint import Checkpoint
from compress.training.features import Features
from compress.training.on_device import OnDevice
from compress.training.optimiser import build_optimiser, peak_rate, rate_factor
from compress.training.replay import Replayed, is_replayable
from compress.training.settings import History, check_score_repeats
from compress.training.teacher import Accelerate, Teacher


def _batches(count: int, size: int, generator: torch.Generator) -> list[Tensor]:
    """This process's part of each batch. None is of one image, because BatchNorm cannot train on a single value."""
    least = 2 * cluster.size()
    order = torch.randperm(count, generator=generator).repeat(math.ceil(least / count))
    return [cluster.share(batch) for batch in order.tensor_split(min(math.ceil(count / size), len(order) // least))]


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


class _Objective(nn.Module):
    """The loss as a module, because DistributedDataParallel sees only what runs in forward()."""

    def __init__(self, model: nn.Module, task: Task, recipe: Recipe, features: Features | None) -> None:
        super().__init__()
        self.model, self.task, self.recipe, self.features = model, task, recipe, features

    def forward(self, inputs: Tensor, targets: object, taught: Any, wanted: list[Tensor]) -> Tensor:
        loss = self.task.loss(self.model, inputs, targets, self.recipe, taught)
        return loss + self.recipe.features * self.features.loss(wanted) if self.features else loss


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
        teacher: nn.Module | None = None,
        inherited: bool = False,  # whether the model has inherited the teacher's weights
        loader: Collection[Any] | None = None,  # the user's own batches, in place of the task's images
        accelerate: Accelerate | None = None,  # for the teacher
    ) -> None:
        self.loader = loader
        self.device = cluster.device()
        self.model, self.task, self.recipe, self.seed = model, task, recipe, seed
        if card_of(model).trained != "all":
            task.prime(model, recipe)
        self.student = OnDevice(model, self.device)
        self.features = Features(model, teacher) if inherited and teacher is not None and recipe.features else None
        taps = self.features.layers if self.features else []
        self.teacher = None if teacher is None else Teacher(teacher, self.device, taps, accelerate)
        self.objective = cluster.synchronised(_Objective(model, task, recipe, self.features))
        self.average = OnDevice(copy_model(model), self.device) if recipe.average else self.student
        self.rate = peak_rate(recipe, tuning=card_of(model).trained != "none", features=self.features is not None)
        self.optimiser = build_optimiser(model, recipe)
        alone_on_gpu = self.device.type == "cuda" and cluster.size() == 1
        replayable = task.replayable and is_replayable(model) and (teacher is None or is_replayable(teacher))
        self._replayed = Replayed(self._backward, model) if alone_on_gpu and replayable else None

    def _epoch(self, epoch: int) -> tuple[int, Iterator[tuple[Tensor, Any]]]:
        """The number of batches, and the inputs and targets of each."""
        if self.loader is not None:
            shape = example_for(self.teacher.model if self.teacher else self.model).shape[1:]
            return len(self.loader), ((images_in(batch, shape), None) for batch in self.loader)
        order = torch.Generator().manual_seed(_seed(self.seed, epoch))
        batches = _batches(len(self.task), self.task.batch_size(self.recipe), order)
        generator = torch.Generator().manual_seed(_seed(self.seed, epoch, cluster.rank(), 1))
        return len(batches), (self.task.batch(each, self.recipe, epoch, generator, self.device) for each in batches)

    def _loss(self, inputs: Tensor, targets: Any) -> Tensor:
        mixed = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        watching = self.features.watching() if self.features else contextlib.nullcontext()
        with watching, torch.autocast(self.device.type, torch.bfloat16, enabled=mixed):
            taught, wanted = self.teacher(inputs) if self.teacher else (None, [])
            return self.objective(self.student.arrange(inputs), targets, taught, wanted)

    def _backward(self, inputs: Tensor, targets: Any) -> Tensor:
        with self.student.fast():  # backwards too, where a model that checkpoints its activations runs again
            loss = self._loss(inputs, targets)
            loss.backward()
        return loss.detach()

    def steps(self, epoch: int, title: str = "Training") -> Iterator[Tensor]:
        """Run one epoch, yielding the loss of each step."""
        count, batches = self._epoch(epoch)
        torch.manual_seed(_seed(self.seed, epoch, cluster.rank(), 2))  # for dropout
        averaged, current = _floats(self.average.model), _floats(self.model)
        self.model.train()
        for step, (inputs, targets) in enumerate(progress(batches, title, count), start=epoch * count):
            for group in self.optimiser.param_groups:
                group["lr"] = self.rate * rate_factor(self.recipe, step, count)
            self.optimiser.zero_grad()
            loss = (self._replayed or self._backward)(inputs, targets)
            if self.recipe.clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip, foreach=True)
            self.optimiser.step()
            if self.recipe.average:
                memory = min(self.recipe.average * self.recipe.epochs * count, step / 4)
                torch._foreach_lerp_(averaged, current, 1 / max(1.0, memory))
            yield loss

    def _settle_norms(self, epoch: int) -> None:
        """Their moving averages rest on the last few batches, whose luck can cost points. This takes a plain mean."""
        model = self.average.model
        # A momentum of 0 freezes the statistics, and None takes a mean already.
        norms = {each: each.momentum for each in model.modules() if isinstance(each, nn.BatchNorm2d) and each.momentum}
        batches = islice(self._epoch(epoch)[1], self.recipe.settling if norms else 0)
        model.train()
        try:
            for count, (inputs, _) in enumerate(batches, start=1):
                for norm in norms:
                    norm.momentum = 1 / count
                self.average.infer(inputs)
        finally:
            for norm, momentum in norms.items():
                norm.momentum = momentum

    def validate(self, task: Task) -> float:
        """Each process predicts for its own share of the images."""
        self.average.model.eval()
        own = cluster.share(torch.arange(len(task)))
        parts = [task.predict(self.average.infer, own)] if len(own) else []
        return task.headline(torch.cat([part for parts in cluster.gather(parts) for part in parts]))

    @heartbeat()
    def fit(self, validation: Task | None = None, resume: Checkpoint | None = None, title: str = "Training") -> History:
        """Train to the recipe's last epoch, saving to and continuing from `resume`. The model ends on the CPU."""
        state = nn.ModuleList([self.model, self.average.model] if self.recipe.average else [self.model])
        history = resume.restore(state, self.optimiser) if resume else []
        if resume and history:
            if validation:
                check_score_repeats(history, self.validate(validation), resume.path)
            say(f"{title}: continuing after epoch {len(history)}")
        start, standing = time.perf_counter(), ""
        for epoch in range(len(history), self.recipe.epochs):
            label = f"{title}, epoch {epoch + 1}/{self.recipe.epochs}"
            losses = list(self.steps(epoch, f"{label} ({standing})" if standing else label))
            loss = float(np.mean(cluster.gather(torch.stack(losses).mean().item())))
            if self.recipe.settling and epoch + 1 == self.recipe.epochs:
                self._settle_norms(epoch)
            cluster.broadcast(_floats(state))  # each process has its own BatchNorm statistics
            if not (math.isfinite(loss) and all(value.isfinite().all() for value in _floats(self.model))):
                kept = f" The checkpoint of epoch {epoch} is kept in {resume.path}." if resume and epoch else ""
                raise UserError(f"{label}: training diverged. Lower the learning rate (--lr).{kept}")
            history.append({"loss": loss})
            if validation:
                history[-1]["val"] = self.validate(validation)
            if resume and cluster.rank() == 0:
                resume.write(state, self.optimiser, history)
            scored = f", val {validation.metric} {history[-1]['val']:.1f}" if validation else ""
            standing = f"loss {loss:.3f}{scored}"
        if standing:
            say(f"{title}: {standing} at epoch {len(history)} ({time.perf_counter() - start:.0f} s)")
        self.model.load_state_dict(self.average.model.state_dict())
        self.model.zero_grad()
        self._replayed = None  # and with it the graphs' memory
        self.model.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
        update_card(self.model, trained="all", class_names=tuple(self.task.classes) or card_of(self.model).class_names)
        return history
