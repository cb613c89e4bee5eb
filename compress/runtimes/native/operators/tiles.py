"""How many outputs of a dense convolution stay in registers while their sums run, by an estimate of the cycles."""

from dataclasses import dataclass
from functools import cache
from math import ceil

from compress.runtimes.native.node import Size
from compress.runtimes.native.operators import byte_pairs
from compress.runtimes.native.targets import LATENCY, PORTS, Target

MOST_SMLAL_PIXELS = 5  # it takes a lane only from the first 16 registers, which LLVM also gives to the sums


@dataclass(frozen=True)
class Tile:
    vectors: int
    columns: int
    rows: int


def _fits(tile: Tile, target: Target, integer: bool) -> bool:
    """Whether the registers hold its sums, one row of weights and its inputs."""
    pixels = tile.columns * tile.rows
    sums_and_weights = tile.vectors * (pixels + (pixels > 1))
    if integer and target.pairs_bytes:  # a block of weights, their scales and two products. Wider tiles are no faster.
        return tile.vectors == 1 and pixels + byte_pairs.BLOCK + 3 <= target.registers
    if target.multiplies_by_lane:
        if integer and target.dot == 1 and pixels > MOST_SMLAL_PIXELS:
            return False
        return sums_and_weights + pixels + 2 <= target.registers  # and two for LLVM to load ahead into
    # One broadcast input, and the product if it is not fused. With no more to spare than that, LLVM copies the sums
    # of a dot-product loop from register to register.
    return sums_and_weights + (1 if not integer else 2 if target.dot == 2 else 4) <= target.registers


@cache
def best_tile(vectors: int, region: Size, target: Target, integer: bool, threads: int = 1) -> Tile:
    """The tile that covers a `region` of pixels in the fewest cycles, for `threads` that share the `vectors`."""

    def cycles(tile: Tile) -> float:
        pixels = tile.columns * tile.rows
        broadcasts = 0 if target.multiplies_by_lane else pixels  # one in a cycle
        step = max(pixels * tile.vectors / PORTS, broadcasts, tile.vectors * target.weight_cycles, LATENCY)
        # The loop's own cost, and slack for cache misses: fewer loads leave more, and the weights miss most.
        step += 1 + (pixels + 2 * tile.vectors) / 16
        panels = ceil(vectors // tile.vectors / threads)
        return step * panels * ceil(region[1] / tile.columns) * ceil(region[0] / tile.rows)

    tiles = (
        Tile(across, columns, rows)
        for across in range(1, 9)
        for rows in range(1, min(2, region[0]) + 1)
        for columns in range(1, min(16, region[1]) + 1)
        if vectors % across == 0
    )
    return min((tile for tile in tiles if _fits(tile, target, integer)), key=cycles)
