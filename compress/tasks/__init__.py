"""The batches, loss, decoding and scores of each task."""

from collections.abc import Sequence

from torch import nn

from compress.card import TaskName, card_of, preprocess_of
from compress.data.dataset import Dataset, Sample
from compress.data.names import tidy
from compress.errors import UserError
from compress.tasks.base import Task
from compress.tasks.classify import Classify
from compress.tasks.detect import Detect

TASKS: dict[TaskName, type[Task]] = {"classify": Classify, "detect": Detect}
_NOUNS = {"classify": "classification", "detect": "detection"}


def check_task(task: TaskName, dataset: Dataset) -> None:
    if task != dataset.task:
        example = "tcpd" if dataset.task == "detect" else "mobilenet-v2"
        raise UserError(
            f"{dataset.name} is a {_NOUNS[dataset.task]} set, but the model is for {_NOUNS[task]}. "
            f"Use a model such as {example}."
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
