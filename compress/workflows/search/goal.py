"""What a search is for."""

from typing import Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from compress.card import Record


class Goal(Record, allow_inf_nan=False):
    max_loss: float | None = None  # in points
    speedup: float | None = Field(default=None, gt=1)
    max_ms: PositiveFloat | None = None
    max_macs: PositiveFloat | None = None  # a count, or a share if it is at most 1

    @field_validator("max_loss")
    @classmethod
    def _is_a_loss(cls, points: float | None) -> float | None:
        if points is not None and not 0 <= points < 100:
            raise ValueError("the points that may be lost cannot be negative, or 100 or more. Try --max-loss 1")
        return points

    @model_validator(mode="after")
    def _one(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("pass exactly one of --max-loss, --speedup, --max-ms and --max-macs")
        return self

    def share_of(self, baseline: float) -> float:
        """The share of the original's ms or MACs that a goal of speed allows."""
        if self.speedup:
            return 1 / self.speedup
        if self.max_macs and self.max_macs <= 1:
            return self.max_macs
        return (self.max_ms or self.max_macs or baseline) / baseline
