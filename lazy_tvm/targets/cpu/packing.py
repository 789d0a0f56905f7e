"""Lays out the operands of contractions for gemm.py.

The left operand is read one element at a time, so any strides will do. The right one is read as
vectors of columns, panel by panel, and is copied into panels unless it already lies well.
"""

import math
from collections.abc import Sequence

from lazy_tvm.graph.index import Axis
from lazy_tvm.graph.primitives import copy_of, stored
from lazy_tvm.graph.value import Value
from lazy_tvm.targets.cpu.machine import VectorUnit

# Rows this short are nearly a panel already.
_LONGEST_UNPACKED_ROW = 256


def panel_width(columns: int, itemsize: int, unit: VectorUnit) -> int:
    lanes = unit.bytes // itemsize
    options = [lanes * n for n in (4, 2, 1) if n <= unit.registers // 8]
    # A narrower tile loads more for each multiplication, so it must save a fair share of padding.
    return min(options, key=lambda w: math.ceil(columns / w) * w * (1 + 0.2 * lanes / w))


def _in_panels(b: Value, batch: int, width: int) -> Value:
    *leading, columns = b.shape
    shape = (*leading[:batch], math.ceil(columns / width), *leading[batch:], width)
    panels = b.reindex(
        shape,
        lambda i: [
            *i[:batch],
            *i[batch + 1 : -1],
            (i[batch] * width + i[-1]).clamp(0, columns - 1),
        ],
    )
    return copy_of(panels, packed=True).reindex(
        b.shape, lambda i: [*i[:batch], i[-1] // width, *i[batch:-1], i[-1] % width]
    )


def _lies_well(b: Value, width: int) -> bool:
    strides = b.address()[1].strides(b.rank)
    if strides is None or strides[-1] != 1 or b.shape[-1] % width:
        return False
    return abs(strides[-2]) * b.dtype.itemsize <= _LONGEST_UNPACKED_ROW


def _has_plain_depth(a: Value, depth: int) -> bool:
    nested = (form for form in a.address()[1].forms())
    next(nested)
    leaves = (leaf for form in nested for leaf in form.leaves())
    return not any(isinstance(leaf, Axis) and leaf.id >= a.rank - depth for leaf in leaves)


def prepare_contractions(order: Sequence[Value], unit: VectorUnit) -> None:
    for value in order:
        if value.op != "contract":
            continue
        (a, b), (batch, depth) = value.inputs, value.attr
        width = panel_width(b.shape[-1], value.dtype.itemsize, unit)
        if not _has_plain_depth(a, depth):
            a = stored(a)
        if not _lies_well(b, width):
            b = _in_panels(b, batch, width)
        value.inputs, value.attr = (a, b), (batch, depth, width)
