"""What every task's training recipes have. A task subclasses `Recipe` to add fields of its own."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from compress.card import Record

Share = Annotated[float, Field(ge=0, le=1)]


class Recipe(Record):
    kept_once_begun: ClassVar[tuple[str, ...]] = ()  # the settings whose defaults differ between releases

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
    settling: NonNegativeInt = 0  # the most batches over which BatchNorm takes its final statistics
    zoom: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)  # the range of random magnifications
    jitter: Share = 0.0  # the strength of random changes to brightness, contrast and saturation

    def implied_by(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Further changes, without which a user's own would not hold."""
        return {}
