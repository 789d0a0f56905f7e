"""The schedule for contractions: matrix products, and convolutions as products over windows.

A task computes one block of the result into scratch, a register tile at a time, and then runs the
fused epilogue over it while it is in the cache. Tiles are always whole: rows past the end repeat
the last one, and packing.py pads the columns.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

from lazy_tvm.graph.index import Axis, Index, axis
from lazy_tvm.passes.kernel import Kernel, Product
from lazy_tvm.passes.stage import BATCH, COLUMNS, DEPTH, ROWS
from lazy_tvm.targets.cpu.frame import Arguments, Frame, decode
from lazy_tvm.targets.cpu.loops import choose_lanes
from lazy_tvm.targets.cpu.machine import VectorUnit
from lazy_tvm.targets.cpu.scalar_ops import register_type
from lazy_tvm.targets.cpu.tir import Register, Variable

_BLOCK_TILES, _BLOCK_COLUMNS = 16, 128
_ENOUGH_TASKS = 8
# A slice of a panel this large stays in the first-level cache while the block's tiles use it.
_PANEL_BYTES = 24 << 10
# Fewer accumulators than this cannot keep two multiply-add units busy.
_LEAST_ACCUMULATORS = 9


def _even_share(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most))


class _Gemm:
    def __init__(self, arguments: Arguments, kernel: Kernel, unit: VectorUnit) -> None:
        self.arguments, self.fn, self.kernel, self.unit = arguments, arguments.fn, kernel, unit
        product: Product = kernel.attr
        self.product, (self.width,) = product, product.tiling
        self.dtype, itemsize = register_type(product.a.dtype), product.a.dtype.itemsize
        self.extents = [extent for _, extent in product.loops]
        self.ids = {
            part: [id for id, (own, _) in enumerate(product.loops) if own == part]
            for part in (BATCH, ROWS, COLUMNS, DEPTH)
        }
        self.batch, self.rows, self.columns, self.depth = (
            math.prod(self.extents[id] for id in ids) for ids in self.ids.values()
        )

        vectors = self.width * itemsize // unit.bytes
        most = min((unit.registers - vectors - 2) // vectors, 12, self.rows)
        self.height = min(
            range(most, 0, -1),
            key=lambda h: math.ceil(self.rows / h) * (max(h * vectors, _LEAST_ACCUMULATORS) + 0.5),
        )
        self.tiles, self.panels = (
            math.ceil(self.rows / self.height),
            math.ceil(self.columns / self.width),
        )
        self.block_tiles = _even_share(self.tiles, _BLOCK_TILES)
        self.block_panels = _even_share(self.panels, max(1, _BLOCK_COLUMNS // self.width))
        while self.tasks < _ENOUGH_TASKS and self.block_tiles * self.block_panels > 1:
            if (
                self.block_tiles * self.height >= self.block_panels * self.width > 0
                and self.block_tiles > 1
                or self.block_panels == 1
            ):
                self.block_tiles = math.ceil(self.block_tiles / 2)
            else:
                self.block_panels = math.ceil(self.block_panels / 2)

        # The depth is cut into slices along one loop; those outside it are a slice each.
        longest, inside = _PANEL_BYTES // (self.width * itemsize), 1
        for self.sliced in reversed(self.ids[DEPTH]):
            if inside * self.extents[self.sliced] > longest or self.sliced == self.ids[DEPTH][0]:
                break
            inside *= self.extents[self.sliced]
        self.slice = _even_share(self.extents[self.sliced], max(1, longest // inside))
        self.pitch = self.block_panels * self.width
        self.scratch = self.fn.local(self.dtype, self.block_tiles * self.height * self.pitch)

    @property
    def blocks(self) -> list[int]:
        """Tasks that follow each other share their columns, the larger operand to stream."""
        rows = math.ceil(self.tiles / self.block_tiles)
        return [self.batch, rows, math.ceil(self.panels / self.block_panels)]

    @property
    def tasks(self) -> int:
        return math.prod(self.blocks)

    def _decode(self, part: int, flat: Register) -> dict[int, Register]:
        ids = self.ids[part]
        return dict(zip(ids, decode(flat, [self.extents[id] for id in ids]), strict=True))

    def emit(self) -> None:
        fn = self.fn
        with fn.rolled_loop(fn.begin, fn.end) as task:
            batch, row_block, column_block = decode(task, self.blocks)
            first_tile, first_panel = row_block * self.block_tiles, column_block * self.block_panels
            tiles = (self.tiles - first_tile).min(self.block_tiles)
            panels = (self.panels - first_panel).min(self.block_panels)
            first_row = first_tile * self.height
            starts = self._row_starts(batch, first_row)

            outer = [id for id in self.ids[DEPTH] if id < self.sliced]
            counts = [self.extents[id] for id in outer]
            counts.append(math.ceil(self.extents[self.sliced] / self.slice))
            with fn.rolled_loop(0, math.prod(counts)) as step:
                *fixed, piece = decode(step, counts)
                at = self._decode(BATCH, batch) | dict(zip(outer, fixed, strict=True))
                at[self.sliced] = piece * self.slice
                with fn.rolled_loop(0, panels) as panel, fn.rolled_loop(0, tiles) as tile:
                    at[self.ids[COLUMNS][0]] = first_panel + panel
                    rows = [starts.load(tile * self.height + k) for k in range(self.height)]
                    place = tile * (self.height * self.pitch) + panel * self.width
                    self._tile(at, rows, place, step > 0 if math.prod(counts) > 1 else None)
            rows_left = (self.rows - first_row).min(self.block_tiles * self.height)
            with fn.rolled_loop(0, rows_left) as row:
                self._epilogue(batch * self.rows + first_row + row, first_panel * self.width, row)

    def _part_of_a(self, depth: bool) -> Index:
        index: Index = self.product.a.attr[1]
        terms = {
            atom: scale
            for atom, scale in index.terms.items()
            if (isinstance(atom, Axis) and atom.id in self.ids[DEPTH]) == depth
        }
        return Index(0 if depth else index.constant, terms)

    def _row_starts(self, batch: Register, first_row: Register):  # type: ignore[no-untyped-def]
        count = self.block_tiles * self.height
        starts = self.fn.local("int64", count)
        with self.fn.rolled_loop(0, count) as k:
            at = self._decode(BATCH, batch) | self._decode(ROWS, (first_row + k).min(self.rows - 1))
            starts.store(k, Frame(self.arguments, at).index(self._part_of_a(depth=False)))
        return starts

    def _tile(
        self,
        at: Mapping[int, Register],
        rows: list[Register],
        place: Register,
        resumed: Register | None,
    ) -> None:
        fn, (column,) = self.fn, self.ids[COLUMNS]
        sums = [Variable(fn.constant(0, self.dtype, self.width)) for _ in rows]
        if resumed is not None:
            with fn.when(resumed):
                for k, total in enumerate(sums):
                    total.set(self.scratch.load(place + k * self.pitch, self.width))
        a, b = (self.arguments.pointers[x.attr[0]] for x in (self.product.a, self.product.b))
        panel_start = axis(column, self.panels) * self.width
        b_index = self.product.b.attr[1].substitute(
            lambda leaf: panel_start if leaf.id == column else Index(0, {leaf: 1})
        )
        at = dict(at)
        with contextlib.ExitStack() as loops:
            start, extent = at[self.sliced], self.extents[self.sliced]
            count = self.slice if extent % self.slice == 0 else (extent - start).min(self.slice)
            at[self.sliced] = start + loops.enter_context(fn.rolled_loop(0, count))
            for id in self.ids[DEPTH]:
                if id > self.sliced:
                    at[id] = loops.enter_context(fn.rolled_loop(0, self.extents[id]))
            frame = Frame(self.arguments, at)
            offset, vector = (
                frame.index(self._part_of_a(depth=True)),
                b.load(frame.index(b_index), self.width),
            )
            for row, total in zip(rows, sums, strict=True):
                total.set(fn.fma(a.load(row + offset), vector, total.get()))
        for k, total in enumerate(sums):
            self.scratch.store(place + k * self.pitch, total.get())

    def _epilogue(self, row: Register, first_column: Register, row_in_block: Register) -> None:
        fn, statements = self.fn, self.kernel.statements
        *outer, _ = (extent for _, extent in self.kernel.loops)
        at = dict(enumerate(decode(row, outer)))
        lanes = min(choose_lanes(statements, len(outer), self.unit), self.width)

        def finish(column: Register, lanes: int) -> None:
            frame = Frame(
                self.arguments, {**at, len(outer): first_column + column}, len(outer), lanes
            )
            frame.members[0] = self.scratch.load(row_in_block * self.pitch + column, lanes)
            for k, statement in enumerate(statements):
                if statement.expression:
                    frame.members[k] = frame.value(statement.expression)
            for k, statement in enumerate(statements):
                if statement.store:
                    pointer, index = statement.store
                    frame.store(self.arguments.pointers[pointer], index, frame.members[k])

        left = self.columns - first_column
        whole = left.min(self.pitch) / lanes
        with fn.rolled_loop(0, whole) as vector:
            finish(vector * lanes, lanes)
        if self.columns % lanes:
            with fn.when(left < self.pitch):
                finish(whole * lanes, self.columns % lanes)


def emit_contraction(arguments: Arguments, kernel: Kernel, unit: VectorUnit) -> int:
    gemm = _Gemm(arguments, kernel, unit)
    gemm.emit()
    return gemm.tasks
