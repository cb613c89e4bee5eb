"""Winograd's method for an int8 model on AVX2, whose 16-bit multiply-add has twice the lanes of its float one.

At whole points, the patch of an 8-bit map is exact in 16 bits. The transformed weights are rounded to 16 bits, with a
unit for each point and output channel that is just large enough for no input to overflow the 32-bit sum. The sums are
transformed in floats.
"""

from dataclasses import dataclass, field

import halide as hl
import numpy as np

from compress.runtimes.native.node import FLOAT, Constants
from compress.runtimes.native.operators.parts import LEVELS
from compress.runtimes.native.operators.winograd import Winograd, column, panel, row
from compress.runtimes.native.operators.winograd_points import Points
from compress.runtimes.native.pipeline import Layout, Pipeline, c

LARGEST_WEIGHT, LARGEST_SUM = 2**15 - 1, 2**31 - 1


@dataclass(eq=False, kw_only=True, repr=False)
class IntegerWinograd(Winograd):
    zeros: list[np.ndarray] = field(default_factory=list)  # for each input, what each channel stores for 0

    run = 2
    points = Points(1, 2)

    @property
    def kind(self) -> str:
        return "winograd"

    def _largest_patches(self, patch: int) -> np.ndarray:
        """At each point. A channel's values span `LEVELS`, and 0 is among them."""
        matrix = np.array(self.points.patch_transform(list(np.eye(patch))))
        coefficients = np.kron(matrix, matrix)
        return LEVELS * np.maximum(coefficients.clip(0).sum(axis=1), (-coefficients).clip(0).sum(axis=1))

    def _weights(self, layout: Layout) -> Constants:
        filters, patch = self._at_points(layout), self.plan(layout).patch
        sizes = np.abs(np.concatenate(filters, axis=2))
        rounding = sizes.shape[2] / 2  # the most that it adds to the sum of the weights' sizes
        room = LARGEST_SUM / self._largest_patches(patch)[:, None] - rounding
        unit = np.maximum(sizes.sum(axis=2) / room, sizes.max(axis=2) / LARGEST_WEIGHT).clip(1e-30)
        packed = {"unit": unit.astype(FLOAT).reshape(len(unit), patch, patch, -1)}
        for number, (own, zero) in enumerate(zip(filters, self.zeros, strict=True)):
            in_runs = np.rint(own / unit[:, :, None]).reshape(-1, self.run, own.shape[-1])
            packed[f"weight{number}"] = in_runs.transpose(0, 2, 1).astype(np.int16)
            packed[f"zero{number}"] = layout.per_channel(zero).astype(np.int16)
        return packed

    def _value(self, pipeline: Pipeline, number: int, stored: hl.Expr, channel: hl.Expr) -> hl.Expr:
        return hl.i16(stored) - pipeline.constants[self, f"zero{number}"][channel]

    def _in_floats(self, pipeline: Pipeline, total: hl.Expr) -> hl.Expr:
        return hl.f32(total) * pipeline.constants[self, "unit"][c, column, row, panel]
