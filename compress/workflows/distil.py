"""Training a changed model to give the original's outputs, on the user's own batches."""

from collections.abc import Iterable, Sized
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from compress.card import IMITATE, card_of, default_preprocess, preprocess_of, set_card, update_card
from compress.data.batches import images_in
from compress.errors import UserError
from compress.graph.copying import float_copy
from compress.models.probe import run_once
from compress.tasks import recipe_for
from compress.tasks.imitate import SCALE_IMAGES, Imitate, unless_worse
from compress.training import cluster
from compress.training.loop import Trainer


def _first_images(loader: Iterable[Any], model: nn.Module) -> Tensor:
    preprocess = card_of(model).preprocess
    shape = (preprocess.channels, *preprocess.size) if preprocess else None
    batches: list[Tensor] = []
    for batch in islice(loader, SCALE_IMAGES):
        batches.append(images_in(batch, shape))
        shape = (batches[0].shape[1], batches[0].shape[2], batches[0].shape[3])
        if sum(map(len, batches)) >= SCALE_IMAGES:
            break
    if not batches:
        raise UserError("The loader yields no batches. Give one over your training images.")
    return torch.cat(batches).cpu()


def _is_swapped_from(model: nn.Module, original: nn.Module) -> bool:
    """Whether it has the original's layers but for its later edits, so that their features can be compared."""
    card, earlier = card_of(model), card_of(original).edits
    inherits = card.trained == card_of(original).trained and card.edits[: len(earlier)] == earlier
    later = card.edits[len(earlier) :]
    if not (inherits and later and type(model) is type(original)):
        return False
    theirs = dict(original.named_parameters())
    untouched = [
        (name, weight)
        for name, weight in model.named_parameters()
        if not any(f"{name}.".startswith(f"{edit.layer}.") for edit in later)
    ]
    return all(name in theirs and theirs[name].shape == weight.shape for name, weight in untouched)


def distil(
    model: nn.Module,
    original: nn.Module,
    loader: Iterable[Any],
    *,
    epochs: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    device: str = "auto",
) -> nn.Module:
    """A copy of `model`, trained to give the outputs of `original`, and its features too if it was swapped from it.

    `loader` yields batches of preprocessed images. Any labels in them are ignored.
    """
    exact = None if learning_rate is None else 1
    recipe = recipe_for(IMITATE, epochs=epochs, learning_rate=learning_rate, tuning_rate=exact)
    batches: Any = loader if _has_length(loader) else list(loader)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        student, teacher = float_copy(model), float_copy(original)
        if not any(weight.requires_grad for weight in original.parameters()):  # frozen to teach, and then swapped
            student.requires_grad_()
        typical = _first_images(batches, teacher if card_of(teacher).preprocess else student)
        size = typical.shape[2], typical.shape[3]
        for each in (student, teacher):
            update_card(each, preprocess=card_of(each).preprocess or default_preprocess(size, typical.shape[1]))
        task = Imitate([], preprocess_of(student), False, teacher, typical)
        inherited = _is_swapped_from(student, teacher)
        with unless_worse(student, lambda own: task.on_typical(run_once(own, task.typical))), cluster.joined(device):
            trainer = Trainer(student, task, recipe, seed=seed, teacher=teacher, inherited=inherited, loader=batches)
            trainer.fit(title="Distilling")
    names = card_of(model).class_names or card_of(original).class_names
    set_card(student, card_of(student).model_copy(update={"class_names": names}))
    return student.to(next(model.parameters()).device)


def _has_length(loader: Iterable[Any]) -> bool:
    """A DataLoader over a stream has the method, but no answer."""
    try:
        return isinstance(loader, Sized) and len(loader) >= 0
    except TypeError:
        return False
