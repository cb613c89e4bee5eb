"""The sizes of a Winograd convolution's tiles, blocks, panels and groups, chosen by an estimate of their cycles.

Larger tiles need fewer products, but their weights take more memory and they waste more at a map's edge. Larger blocks
read the weights less often, but push their own patches out of the cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import ceil, gcd

from compress.runtimes.native.node import FLOAT, Size
from compress.runtimes.native.targets import CACHE_LINE, LATENCY, PORTS, Target

SIDES = 2, 4
MOST_TILES, MOST_VECTORS = 64, 4  # in a block, and in a panel
L2_BYTES = 1 << 20
PREFETCH_BYTES = 256 << 10  # fewer weights than this do not repay prefetching
MEMORY_RATE, L3_RATE, L2_RATE = 8, 16, 64  # bytes in a cycle
PATCH_CYCLES, TILE_CYCLES = 3, 2  # of the transforms, for each point of a vector of channels


@dataclass(frozen=True)
class Work:
    """All that the choice of a plan depends on."""

    size: Size
    inputs: int  # runs of channels that are summed
    transformed: int  # vectors of input channels that hold them
    outputs: int  # vectors of output channels
    target: Target
    threads: int
    integer: bool = False

    @property
    def vector_bytes(self) -> int:
        return self.target.lanes * FLOAT.itemsize


@dataclass(frozen=True)
class Plan:
    side: int  # of a tile
    rows: int  # of tiles in a block
    columns: int
    vectors: int  # in a panel
    group: int  # tiles in a group
    panel_tasks: int = 1  # threads that share a block by panels. Each transforms its patches for itself.

    @property
    def patch(self) -> int:
        return self.side + 2

    @property
    def points(self) -> int:
        return self.patch**2

    @property
    def groups(self) -> int:
        return ceil(self.rows * self.columns / self.group)

    @property
    def tiles(self) -> int:
        """In a block, with those that only fill its last group."""
        return self.groups * self.group

    def prefetches(self, work: Work) -> bool:
        return self.points * work.inputs * work.outputs * work.vector_bytes > PREFETCH_BYTES

    def line_vectors(self, work: Work) -> int:
        """The vectors of weights that are loaded together. Halide prefetches properly only a cache line at a time."""
        return gcd(self.vectors, CACHE_LINE // work.vector_bytes) if self.prefetches(work) else self.vectors

    def registers(self, work: Work) -> int:
        """For the sums, the weights, and the inputs, which all stay if they meet the weights in several turns."""
        weights = self.line_vectors(work)
        inputs = self.group if weights < self.vectors else 1
        return self.group * self.vectors + weights + inputs + work.integer  # whose product is not fused with its sum

    def share(self, work: Work) -> tuple[int, int]:
        """The rows of blocks and the panels that one thread takes."""
        block_rows, panels = ceil(work.size[0] / (self.side * self.rows)), work.outputs // self.vectors
        return ceil(block_rows / (work.threads // self.panel_tasks)), ceil(panels / self.panel_tasks)

    def _group_cycles(self, work: Work) -> float:
        """To sum over all input channels at one point, and store the sums."""
        sums = self.group * self.vectors
        # Only AVX-512 broadcasts an input within the multiply-add. Elsewhere that is an instruction of its own.
        broadcasts = self.group / PORTS if "avx512" in work.target.halide else self.group
        # The loop's own cost, and slack for cache misses: fewer loads leave more, and the weights miss most.
        slack = 0.25 + (self.group + 3 * self.vectors) / 16
        return work.inputs * (max(sums / PORTS, broadcasts, LATENCY) + slack) + sums + LATENCY

    def cycles(self, work: Work) -> float:
        """For one thread's share."""
        block_rows, panels = self.share(work)
        blocks = block_rows * ceil(work.size[1] / (self.side * self.columns))
        products = blocks * panels * self.points * self.groups * self._group_cycles(work)

        patch_bytes = self.tiles * self.points * work.transformed * work.vector_bytes
        block_bytes = patch_bytes + self.tiles * self.points * self.vectors * work.vector_bytes
        per_point = work.transformed * PATCH_CYCLES + panels * self.vectors * TILE_CYCLES
        transforms = blocks * self.tiles * self.points * per_point * (1 + block_bytes / L2_BYTES)

        weight_bytes = panels * self.points * work.inputs * self.vectors * work.vector_bytes
        weight_rate = L2_RATE if weight_bytes + block_bytes < L2_BYTES else L3_RATE
        patch_rate = L2_RATE if block_bytes < L2_BYTES else L3_RATE
        loads = weight_bytes / MEMORY_RATE + (blocks - 1) * weight_bytes / weight_rate
        loads += blocks * panels * patch_bytes / patch_rate
        return transforms + max(products, loads) + min(products, loads) / 4  # the two overlap, but not wholly


def _even_pieces(count: int) -> list[int]:
    """For each number of pieces, the smallest size that covers `count`."""
    return sorted({ceil(count / pieces) for pieces in range(1, count + 1)})


def _divisors(count: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, most + 1) if count % divisor == 0]


def plans(work: Work) -> Iterator[Plan]:
    """Those whose sums fit in the target's registers."""
    widths, panel_tasks = _divisors(work.outputs, MOST_VECTORS), _divisors(work.threads, work.threads)
    for side in SIDES[-1:] if work.integer else SIDES:  # in integers, small tiles save too little
        for rows, columns in product(*(_even_pieces(ceil(pixels / side)) for pixels in work.size)):
            if rows * columns > MOST_TILES:
                continue
            for vectors, group, tasks in product(widths, _even_pieces(rows * columns), panel_tasks):
                plan = Plan(side, rows, columns, vectors, group, tasks)
                if plan.registers(work) <= work.target.registers:
                    yield plan


@cache
def best_plan(work: Work) -> Plan:
    return min(plans(work), key=lambda plan: plan.cycles(work))
