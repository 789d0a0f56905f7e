"""How a product is cut into register tiles, and into blocks that fit the second-level cache."""

from __future__ import annotations

import math
from typing import NamedTuple

from lazy_tvm.targets.cpu.machine import Machine

# Fewer accumulators than this cannot keep two multiply-add units busy.
_LEAST_ACCUMULATORS = 9
_TALLEST_TILE = 12
# Long enough to hide storing the accumulators, and short enough to leave room for wide blocks.
_SLICE_BYTES = 1536
_SHARE_OF_CACHE = 0.6
# In multiply-adds: starting a task, and bringing in one element of an operand by each route.
_TASK_COST = 4000
FETCHED, COPIED, TRANSPOSED = 3, 12, 16


class Sizes(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int


def _tallest(vectors: int, machine: Machine) -> int:
    return min((machine.registers - vectors - 1) // vectors, _TALLEST_TILE)


def panel_width(columns: int, itemsize: int, machine: Machine) -> int:
    lanes = machine.vector_bytes // itemsize

    def cost(vectors: int) -> float:
        """A narrower tile loads more for each multiplication, so it must save some padding."""
        loads = 1 / vectors + 1 / _tallest(vectors, machine)
        return math.ceil(columns / (vectors * lanes)) * vectors * (1 + 0.4 * loads)

    return lanes * min(range(machine.registers // 8, 0, -1), key=cost)


def tile_height(sizes: Sizes, width: int, machine: Machine, most: int) -> int:
    vectors = width * sizes.itemsize // machine.vector_bytes
    return min(
        range(min(_tallest(vectors, machine), sizes.rows, most), 0, -1),
        key=lambda h: math.ceil(sizes.rows / h) * (max(h * vectors, _LEAST_ACCUMULATORS) + vectors),
    )


def slice_length(sizes: Sizes, multiple: int, left_route: int) -> int:
    """How much of the depth one pass covers. No slice is shorter than `multiple`."""
    wanted = _SLICE_BYTES if left_route == FETCHED else _SLICE_BYTES // 3
    if sizes.depth * sizes.itemsize <= 1.5 * wanted:
        return sizes.depth
    count = math.ceil(sizes.depth * sizes.itemsize / wanted)
    length = math.ceil(sizes.depth / count / multiple) * multiple
    while 0 < sizes.depth % length < multiple:
        length += multiple
    return length


class Blocking:
    """A task computes one block. Its shape changes the speed, but never the order of a sum."""

    def __init__(
        self,
        sizes: Sizes,
        height: int,
        width: int,
        length: int,
        routes: tuple[int, int],
        machine: Machine,
    ) -> None:
        self.sizes, self.height, self.width, self.length = sizes, height, width, length
        self._routes, self._machine = routes, machine
        self.tiles, self.panels = math.ceil(sizes.rows / height), math.ceil(sizes.columns / width)
        self.slices = math.ceil(sizes.depth / length)
        shapes = [(t, p) for t in _even_shares(self.tiles) for p in _even_shares(self.panels)]
        room = machine.cache_bytes * _SHARE_OF_CACHE
        fitting = [shape for shape in shapes if self._bytes(*shape) <= room]
        self.block_tiles, self.block_panels = min(fitting or [(1, 1)], key=self._time)
        self.block_rows, self.block_columns = self.block_tiles * height, self.block_panels * width
        self.grid = self._grid(self.block_tiles, self.block_panels)
        self.tasks = math.prod(self.grid)

    def _grid(self, tiles: int, panels: int) -> list[int]:
        return [self.sizes.batch, math.ceil(self.tiles / tiles), math.ceil(self.panels / panels)]

    def _bytes(self, tiles: int, panels: int) -> int:
        """The slices in use, those on their way in, and the sums that wait for the next."""
        rows, columns = tiles * self.height, panels * self.width
        operands = self.length * 2 * (columns + rows * (self._routes[0] != FETCHED))
        return (operands + rows * columns * (self.slices > 1)) * self.sizes.itemsize

    def _time(self, shape: tuple[int, int]) -> float:
        batch, row_blocks, column_blocks = self._grid(*shape)
        rows, columns = self.tiles * self.height, self.panels * self.width
        fetching = rows * column_blocks * self._routes[0] + columns * row_blocks * self._routes[1]
        tasks, cores = batch * row_blocks * column_blocks, self._machine.cores
        total = batch * self.sizes.depth * (rows * columns + fetching) + tasks * _TASK_COST
        # Threads start and run unevenly, so even a count that divides leaves one waiting a little.
        idle = (-tasks % cores + 0.3 * (cores - 1)) / tasks
        return total * (1 + idle)


def _even_shares(total: int, most: int = 128) -> list[int]:
    """The block sizes that cut `total` with the least left over."""
    counts = {math.ceil(total / size) for size in range(1, min(total, most) + 1)}
    return sorted({math.ceil(total / count) for count in counts})
