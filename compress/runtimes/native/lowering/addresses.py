"""Tensors whose elements have been moved about, as by a reshape, a transpose or a crop.

Every element of every node gets an address, and such a tensor is held as a tensor of addresses. Moving it is then
just moving those, with PyTorch itself. Nothing is copied until a layer needs the elements, and not even then if they
turn out to lie in order.
"""

from collections.abc import Callable

import numpy as np

from compress.runtimes.native.lowering.views import View
from compress.runtimes.native.node import Node, Size
from compress.runtimes.native.operators.copies import Grid, Remap


def _as_grid(elements: np.ndarray) -> Grid | None:
    """`elements` is rows × columns × (pixel, channel)."""
    rows, columns = elements[:, 0], elements[0] - elements[0, 0]
    return Grid(rows, columns) if np.array_equal(rows[:, None] + columns, elements) else None


def _move(mask: np.ndarray, read: np.ndarray, write: np.ndarray) -> tuple[Grid, Grid]:
    """The elements under `mask`: as rows and columns if they allow it, which takes far smaller tables."""
    block = np.ix_(mask.any(axis=1), mask.any(axis=0))
    if mask[block].all() and (source := _as_grid(read[block])) and (destination := _as_grid(write[block])):
        return source, destination
    one_column = np.zeros((1, 2), int)
    return Grid(read[mask], one_column), Grid(write[mask], one_column)


class AddressSpace:
    """A *table* is addresses as pixels × channels."""

    def __init__(self) -> None:
        self._starts: dict[Node, int] = {}
        self._end = 0

    def start(self, node: Node) -> int:
        if node not in self._starts:
            self._starts[node], self._end = self._end, self._end + node.pixels * node.channels
        return self._starts[node]

    def table(self, view: View) -> np.ndarray:
        first = np.array([self.start(node) + channel for node, channel in view.places])
        steps = np.array([node.channels for node, _ in view.places])
        return first + np.arange(view.places[0][0].pixels)[:, None] * steps

    def locate(self, addresses: np.ndarray) -> tuple[list[Node], np.ndarray, np.ndarray, np.ndarray]:
        """All nodes; and for each address, the number of its node, its pixel and its channel."""
        nodes, starts = list(self._starts), np.array(list(self._starts.values()))
        numbers = np.searchsorted(starts, addresses, side="right") - 1
        widths = np.array([node.channels for node in nodes])
        return nodes, numbers, *np.divmod(addresses - starts[numbers], widths[numbers])

    def channel_axis(self, addresses: np.ndarray) -> int:
        """The longest axis along which neighbours are channels of one pixel, or else the shortest."""

        def runs_over_channels(axis: int) -> bool:
            line = np.moveaxis(addresses, axis, -1)[(0,) * (addresses.ndim - 1)][:2]
            _, numbers, pixels, channels = self.locate(line)
            return len(line) == 2 and numbers[0] == numbers[1] and pixels[0] == pixels[1] and channels[0] != channels[1]

        axes, extent = range(addresses.ndim)[::-1], addresses.shape.__getitem__
        return max(filter(runs_over_channels, axes), key=extent, default=min(axes, key=extent))

    def remap(self, table: np.ndarray, write: np.ndarray, **fields: object) -> Remap:
        """A copy of each element of `table` to the (pixel, channel) that `write` has for it."""
        nodes, numbers, *elements = self.locate(table)
        read, used = np.stack(elements, axis=-1), np.flatnonzero(np.bincount(numbers.ravel()))
        moves = [_move(numbers == number, read, write) for number in used]
        return Remap(inputs=[nodes[number] for number in used], moves=moves, **fields)  # type: ignore[arg-type]

    def view(self, table: np.ndarray, size: Size, layer: str, any_size: bool = False) -> View:
        """The table as channels of maps of that size, copied only if it is not that already."""
        nodes, numbers, _, channels = self.locate(table[0])
        view = View(tuple(zip([nodes[number] for number in numbers], channels.tolist(), strict=True)))
        fits = {node.size for node in view.parts} == {view.size if any_size else size}
        if fits and np.array_equal(self.table(view), table):
            return view
        write = np.moveaxis(np.indices(table.shape), 0, -1)
        return View.of(self.remap(table, write, shape=(*size, table.shape[1]), layer=layer))

    def per_channel(
        self, addresses: np.ndarray, axis: int, make: Callable[[Node, np.ndarray], Node], min_cover: float
    ) -> np.ndarray | None:
        """A per-channel operator applied before the move, where it can be fused, if that gives the same result.

        `make` gets each node underneath, and for each of its channels the position along `axis` that it ends up at.
        """
        nodes, numbers, _, channels = self.locate(addresses)
        positions: np.ndarray = np.broadcast_to(np.indices(addresses.shape, sparse=True)[axis], addresses.shape)
        used = np.flatnonzero(np.bincount(numbers.ravel()))
        total = sum(nodes[number].pixels * nodes[number].channels for number in used)
        if addresses.size < min_cover * total or any(nodes[number].planar for number in used):
            return None
        moved = addresses.copy()
        for number in used:
            node, own = nodes[number], numbers == number
            ends_at = np.zeros(node.channels, int)
            ends_at[channels[own]] = positions[own]
            if not np.array_equal(ends_at[channels[own]], positions[own]):
                return None
            moved[own] += self.start(make(node, ends_at)) - self.start(node)
        return moved
