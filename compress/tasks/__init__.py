"""What a model is for. A task owns its output layer, decoding, batches, loss, scores and recipes."""

from collections.abc import Sequence

from torch import Tensor, nn

from compress.card import TaskName, card_of, example_for, preprocess_of
from compress.data.dataset import Dataset, Sample
from compress.data.names import tidy
from compress.errors import UserError, check_choice
from compress.files import validate
from compress.models.classes import with_task
from compress.tasks.base import Task
from compress.tasks.classify import Classify
from compress.tasks.detect import Detect
from compress.tasks.imitate import Imitate
from compress.tasks.recipes import Recipe

TASKS: dict[TaskName, type[Task]] = {task.name: task for task in (Classify, Detect, Imitate)}


def task_of(model: nn.Module, example: Tensor | None = None) -> type[Task]:
    """A module of the user's own is a classifier if it returns logits. If it has no card, it needs `example`."""
    card = card_of(model)
    if card.source is None and (example is not None or card.preprocess):
        card = with_task(card, model, (example_for(model) if example is None else example).shape[1:])
    return TASKS[check_choice("task", card.task, TASKS)]


def recipe_for(task: TaskName, name: str = "default", **changes: object) -> Recipe:
    """The task's recipe of that name, with those of `changes` that are not None."""
    recipes = TASKS[task].recipes
    recipe = recipes[check_choice("recipe", name, recipes)]
    given = {key: value for key, value in changes.items() if value is not None}
    settings = recipe.model_dump() | recipe.implied_by(given) | given
    return validate(type(recipe), settings, f"The training settings for {TASKS[task].noun}")


def check_task(task: TaskName, dataset: Dataset) -> None:
    if task != dataset.task:
        wanted, own = TASKS[dataset.task], TASKS[check_choice("task", task, TASKS)]
        raise UserError(
            f"{dataset.name} is a {wanted.noun} set, but the model is for {own.noun}. "
            f"Use a model such as {wanted.default_model}."
        )


def task_for(model: nn.Module, dataset: Dataset, samples: Sequence[Sample]) -> Task:
    """Decode `samples` for `model`. Labels are matched to the model's classes by name."""
    card = card_of(model)
    check_task(card.task, dataset)
    classes = card.class_names or dataset.classes
    if unknown := sorted(set(dataset.classes) - set(map(tidy, classes))):
        raise UserError(
            f"{dataset.name} has classes that the model lacks: {', '.join(unknown[:5])}. "
            f"The model knows {', '.join(classes[:10])}{', ...' if len(classes) > 10 else ''}. Use data with those."
        )
    return TASKS[card.task](samples, classes, preprocess_of(model), dataset.mirror)
