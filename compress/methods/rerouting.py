"""Narrowing a stream of shuffles, without changing the model's code.

A narrower copy shows which *routes* its channels take: from which layers, through which, to which. Each is given the
most important channel that took the same route in the wide model.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from compress.card import Edit
from compress.graph.branches import trace_with_heads
from compress.graph.channels import couple
from compress.graph.copying import copy_model
from compress.graph.ops import Op
from compress.graph.streams import Stream
from compress.graph.trace import Graph, TraceFailed
from compress.methods.editor import Editor
from compress.methods.edits import Select

GONE = -1
Stop = tuple[int, int]  # an operator's number, and how often the route has been through it before
Route = dict[Stop, int]  # with the channel's place at each stop


def _routes(graph: Graph, stream: Stream) -> list[Route]:
    channels = couple(graph, by_position=False).bundles
    found: dict[int, Route] = defaultdict(dict)
    for side in stream.sides:
        passes: Counter[int] = Counter()
        for place in np.flatnonzero(stream.holds(side)).tolist():
            channel = channels[side][place]
            found[channel][side.number, passes[channel]] = place
            passes[channel] += 1
    return list(found.values())


def _matched(wanted: list[Route], offered: list[Route]) -> dict[int, dict[int, int]] | None:
    """By operator, the offered channel for each wanted place. A route takes the first with the same stops. Rounding
    leaves a few that have none: they are pieced together from those that share most stops, and a refit mends the joins.
    None if a stop is not offered at all.
    """
    alike: dict[frozenset[Stop], list[Route]] = defaultdict(list)
    for route in offered:
        alike[frozenset(route)].append(route)
    found: dict[int, dict[int, int]] = defaultdict(dict)

    def take(route: Route, other: Route) -> None:
        for stop in route.keys() & other.keys():
            found[stop[0]][route.pop(stop)] = other.pop(stop)

    for route in wanted:
        if same := alike[frozenset(route)]:
            take(route, same.pop(0))
    for route in wanted:
        while route:
            nearest = max(offered, key=lambda other: len(route.keys() & other.keys()))
            if route.keys().isdisjoint(nearest):
                return None
            take(route, nearest)
    return found


@dataclass
class Rerouting:
    editor: Editor
    sources: dict[Op, np.ndarray] = field(default_factory=dict)  # the channel that takes each place, or GONE

    def _keep(self, stream: Stream, side: Op, width: int, channels: list[int] | None = None) -> None:
        """The places that stay are spread evenly, since a concat may hold the stream twice."""
        own = self.sources.setdefault(side, np.arange(len(stream.holds(side))))
        places = np.flatnonzero(stream.holds(side))
        staying = places[np.arange(len(places)) % stream.width < width]
        own[places] = GONE
        own[staying] = staying if channels is None else channels

    def _narrow_graph(self, stream: Stream, width: int) -> Graph | None:
        """None if the model's code has the stream's width written into it."""
        draft, model = Rerouting(self.editor), copy_model(self.editor.model)
        for side in stream.sides:
            draft._keep(stream, side, width)
        for edit in draft.after([]):
            edit.apply(model)
        try:
            graph = trace_with_heads(model, self.editor.example, self.editor.head_holders)
        except TraceFailed:
            return None
        narrow, wide = ([(op.number, op.kind) for op in each.ops] for each in (graph, self.editor.graph))
        return graph if narrow == wide else None

    def narrow(self, stream: Stream, width: int, importance: dict[str, np.ndarray]) -> None:
        """`importance` is of each writer's channels."""
        if width == stream.width or not (graph := self._narrow_graph(stream, width)):
            return
        written = {op.number: importance[op.layer] for op in stream.writers}

        def importance_of(route: Route) -> float:
            return max(written[number][place] for (number, _), place in route.items() if number in written)

        offered = sorted(_routes(self.editor.graph, stream), key=importance_of, reverse=True)
        if not (found := _matched(_routes(graph, Stream(couple(graph), stream.shuffles)), offered)):
            return
        for side in stream.sides:
            self._keep(stream, side, width, [channel for _, channel in sorted(found[side.number].items())])

    def _kept(self, side: Op, others: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if side not in self.sources:
            return others
        sources = self.sources[side][list(others)] if others else self.sources[side]
        return tuple(sources[sources != GONE].tolist())

    def after(self, edits: list[Edit]) -> list[Edit]:
        """These edits, which remove bundles outside the streams, with the streams' own channels selected too."""
        selections = {edit.layer: edit for edit in edits if isinstance(edit, Select)}
        for layer, op in {op.layer: op for op in self.editor.coupling.layers}.items():
            if op in self.sources or op.inputs[0] in self.sources:
                edit = selections.get(layer, Select(layer=layer))
                inputs, outputs = self._kept(op.inputs[0], edit.inputs), self._kept(op, edit.outputs)
                selections[layer] = Select(layer=layer, inputs=inputs, outputs=outputs)
        return [*selections.values(), *(edit for edit in edits if not isinstance(edit, Select))]
