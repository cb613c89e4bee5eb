"""The three transforms of Winograd's method, for a choice of points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import halide as hl
import numpy as np


@dataclass(frozen=True)
class Points:
    """Those of a 4×4 tile are 0, ±near, ±far and infinity. Points in ± pairs share half of their arithmetic.

    Those of a 2×2 tile are 0, ±1 and infinity.
    """

    near: float
    far: float

    def filter_matrix(self, side: int) -> np.ndarray:
        """G: a filter's polynomial at each point, over the denominator of that point's Lagrange polynomial."""
        points = (0, 1, -1) if side == 2 else (0, self.near, -self.near, self.far, -self.far)
        denominators = [[np.prod([point - other for other in points if other != point])] for point in points]
        return np.vstack([np.vander(points, 3, increasing=True) / denominators, [0, 0, 1]])

    def patch_transform(self, d: Sequence[Any]) -> list[Any]:
        """Bᵀ d. Each row of Bᵀ holds the coefficients of the polynomial whose roots are the other finite points."""
        if len(d) == 4:
            return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
        constant, quadratic = self.near**2 * self.far**2, self.near**2 + self.far**2
        at_zero, at_infinity = (d[first] * constant - d[first + 2] * quadratic + d[first + 4] for first in (0, 1))
        at_pairs = []
        for point, other in (self.near, self.far), (self.far, self.near):
            even, odd = d[4] - d[2] * other**2, d[3] - d[1] * other**2
            at_pairs += [even + odd * point, even - odd * point]
        return [at_zero, *at_pairs, at_infinity]

    def tile_transform(self, m: Sequence[hl.Expr]) -> list[hl.Expr]:
        """Aᵀ m. Row k of Aᵀ holds the k-th power of each point, and infinity counts only in the last."""
        if len(m) == 4:
            return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]
        near, far = (m[1] + m[2], m[1] - m[2]), (m[3] + m[4], m[3] - m[4])  # for even powers, and for odd ones
        first, *middle, last = (near[k % 2] * self.near**k + far[k % 2] * self.far**k for k in range(4))
        return [first + m[0], *middle, last + m[5]]
