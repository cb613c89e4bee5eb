"""Training recipes, as named values."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from compress.card import Record, TaskName
from compress.errors import check_choice
from compress.files import validate

Share = Annotated[float, Field(ge=0, le=1)]


class Recipe(Record):
    epochs: PositiveInt
    batch_size: PositiveInt
    optimiser: Literal["sgd", "adam", "adamw"]
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat
    tuning_rate: PositiveFloat = 1.0  # multiplies the learning rate when the model has been trained before
    features: NonNegativeFloat = 0.0  # the weight of matching the insides of the model that this one was swapped from
    features_rate: PositiveFloat = 1.0  # then multiplies the learning rate too: so dense a target allows longer steps
    milestones: tuple[int, ...] | None = None  # epochs that divide the rate by 10; None is warm-up, then cosine decay
    clip: PositiveFloat | None = None  # the largest gradient norm
    average: Share = 0.0  # keep a moving average of the weights, which remembers about this share of the steps
    zoom: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)  # the range of random magnifications
    jitter: Share = 0.0  # the strength of random changes to brightness, contrast and saturation
    label_smoothing: Share = 0.0
    # Detection only:
    alpha: PositiveFloat = 0.75  # the width of the centre kernel, relative to the box
    box_loss: Literal["l1", "giou"] = "l1"
    foreground_weight: NonNegativeFloat = 1.0
    windows: Share = 0.0  # the share of the epochs that sees windows around small objects, before whole frames


RECIPES: dict[TaskName, dict[str, Recipe]] = {
    "classify": {
        "default": Recipe(
            epochs=30,
            batch_size=64,
            optimiser="adamw",
            learning_rate=4e-3,
            tuning_rate=0.125,
            features=10.0,
            features_rate=4.0,
            weight_decay=0.05,
            clip=5.0,
            zoom=(0.9, 1.3),
            label_smoothing=0.1,
        ),
        "paper": Recipe(
            epochs=100, batch_size=128, optimiser="sgd", learning_rate=0.1, weight_decay=1e-4, milestones=(30, 60)
        ),
    },
    "detect": {
        "default": Recipe(
            epochs=30,
            batch_size=16,
            optimiser="adamw",
            learning_rate=3e-3,
            tuning_rate=0.33,
            weight_decay=0.05,
            clip=10.0,
            average=0.05,
            # Only shifts and mirrors: a small target's size and brightness are much of what tells its class.
            box_loss="giou",
            foreground_weight=0.1,  # it sums over whole boxes, and at 1 drowns the centre loss
            windows=0.9,
        ),
        "paper": Recipe(
            epochs=150,
            batch_size=32,
            optimiser="adam",
            learning_rate=1.25e-3,
            weight_decay=0.0,
            milestones=(70, 120),
            zoom=(0.6, 1.4),
            jitter=0.4,
        ),
    },
}


def recipe_for(task: TaskName, name: str = "default", **changes: object) -> Recipe:
    """The named recipe, with those of `changes` that are not None."""
    recipe = RECIPES[task][check_choice("recipe", name, RECIPES[task])]
    given = {key: value for key, value in changes.items() if value is not None}
    return validate(Recipe, recipe.model_dump() | given, "The training settings")
