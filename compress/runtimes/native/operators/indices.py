"""Lists of positions that a kernel walks."""

from dataclasses import dataclass
from typing import TypeAlias

import halide as hl
import numpy as np

from compress.runtimes.native.node import Constants, Node
from compress.runtimes.native.pipeline import Pipeline

Index: TypeAlias = hl.Expr | hl.Var | int


@dataclass(frozen=True)
class Indices:
    """Evenly spaced ones are compiled in as arithmetic. Others become a table among the node's constants."""

    name: str
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    @property
    def step(self) -> int | None:
        steps = np.diff(self.values)
        return 1 if not len(steps) else int(steps[0]) if (steps == steps[0]).all() else None

    @property
    def is_run(self) -> bool:
        return self.step == 1

    def settings(self) -> object:
        return len(self), self.step is not None and (int(self.values[0]), self.step)

    def constants(self) -> Constants:
        return {self.name: self.values.astype(np.int32)} if self.step is None else {}

    def at(self, pipeline: Pipeline, node: Node, position: Index) -> hl.Expr:
        if self.step is None:
            return pipeline.constants[node, self.name][position]
        return int(self.values[0]) + position * self.step

    def below(self, limit: int, pipeline: Pipeline, node: Node, position: Index) -> hl.Expr:
        """As `at`, with the promise of a range that Halide needs before it will index with a table's value."""
        value = self.at(pipeline, node, position)
        return hl.unsafe_promise_clamped(value, 0, limit - 1) if self.step is None else value
