"""What a changed model would cost, without compiling it.

A layer's time is a weighted sum of its work. Where native's profile of the original is known, each layer's sum is
scaled to its measured time. Only the proportions matter, since the search times whole models as it goes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from compress.graph.ops import Op
from compress.graph.trace import Graph
from compress.store.results import Layer


class Prices(NamedTuple):
    """In MACs of a dense layer."""

    depthwise_mac: float = 1
    input_value: float = 0
    output_value: float = 0
    weight: float = 0
    layer: float = 0


MACS = Prices()
NATIVE = {"fp32": Prices(3, 1, 3, 2, 30_000), "int8": Prices(3, 2, 7, 1, 150_000)}
OTHER_RUNTIMES = {"fp32": Prices(4, 2, 4, 2, 100_000), "int8": Prices(8, 4, 12, 1, 400_000)}

# An effect is an array with these rows and a column for each layer. The effects of several changes add up.
ROWS = INPUTS_LOST, OUTPUTS_LOST, REMOVED, SAVED = range(4)  # all as shares; the last is of the cost, by a block


def layers_of(graph: Graph) -> list[Op]:
    return [op for op in graph.ops if op.macs]


def _terms(op: Op, prices: Prices) -> tuple[float, float, float, float]:
    """The parts of a layer's cost that grow with both of its widths, its inputs, its outputs, and neither."""
    reading = prices.input_value * math.prod(op.inputs[0].shape[1:])
    writing = prices.output_value * math.prod(op.shape[1:])
    if op.depthwise:
        return 0, reading, writing + prices.depthwise_mac * op.macs, prices.layer
    return op.macs + prices.weight * op.attrs["weight"].numel(), reading, writing, prices.layer


def cost_of(ops: Sequence[Op], prices: Prices) -> float:
    return sum(sum(_terms(op, prices)) for op in ops)


@dataclass(frozen=True)
class CostModel:
    prices: Prices
    terms: np.ndarray  # 4 × layers
    scales: np.ndarray  # from each layer's terms to its share of the original's cost

    @classmethod
    def fitted(cls, graph: Graph, prices: Prices, profile: Sequence[Layer] = ()) -> "CostModel":
        layers = layers_of(graph)
        terms = np.array([_terms(op, prices) for op in layers], dtype=float).reshape(-1, 4).T
        predicted, measured = terms.sum(axis=0), np.zeros(len(layers))
        charged = np.arange(len(layers)) == 0
        for kernel in profile:
            own = np.array([op.layer in kernel.layers for op in layers], dtype=bool)
            charged = own if own.any() else charged  # a copy shrinks with the layers that made what it copies
            measured[charged] += kernel.ms * predicted[charged] / predicted[charged].sum()
        costs = measured if measured.any() else predicted
        return cls(prices, terms, costs / predicted / costs.sum())

    def resized(self, graph: Graph) -> "CostModel":
        """For the same model traced at another size."""
        return CostModel(self.prices, CostModel.fitted(graph, self.prices).terms, self.scales)

    def layer_shares(self, effects: np.ndarray) -> np.ndarray:
        inputs, outputs, present, unswapped = np.moveaxis(1 - effects, -2, 0).clip(min=0)
        both, by_inputs, by_outputs, fixed = self.terms * self.scales
        return present * unswapped * (both * inputs * outputs + by_inputs * inputs + by_outputs * outputs + fixed)

    def share(self, effects: np.ndarray) -> np.ndarray:
        """Of the original's cost, for each of any number of effects."""
        return self.layer_shares(effects).sum(axis=-1)
