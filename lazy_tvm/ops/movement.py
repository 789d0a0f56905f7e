"""Ops that move elements by their positions alone."""

from __future__ import annotations

from collections.abc import Sequence

from lazy_tvm.graph.primitives import concatenate, pad
from lazy_tvm.graph.value import Scalar, Value, where, within
from lazy_tvm.graph.index import axes
from lazy_tvm.ops.promotion import result_type
from lazy_tvm.ops.registry import aten, lowers


@lowers(aten.cat.default)
def cat(parts: Sequence[Value], dim: int = 0) -> Value:
    dtype = result_type(*parts)
    kept = [x for x in parts if x.shape != (0,)]  # these go with any shape
    return concatenate([x.cast(dtype) for x in kept], dim) if kept else parts[0].cast(dtype)


@lowers(aten.constant_pad_nd.default)
def constant_pad(x: Value, widths: Sequence[int], value: Scalar = 0) -> Value:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    return pad(x, [(0, 0)] * (x.rank - len(pairs)) + pairs, value)


@lowers(aten.flip.default)
def flip(x: Value, dims: Sequence[int]) -> Value:
    flipped = {dim % max(x.rank, 1) for dim in dims}
    return x.reindex(
        x.shape, lambda i: [x.shape[d] - 1 - k if d in flipped else k for d, k in enumerate(i)]
    )


def _band(x: Value, low: int, high: int) -> Value:
    *_, row, column = axes(x.shape)
    return where(within(x.shape, column - row, low, high), x, 0)


@lowers(aten.tril.default)
def tril(x: Value, diagonal: int = 0) -> Value:
    return _band(x, -x.shape[-2], diagonal)


@lowers(aten.triu.default)
def triu(x: Value, diagonal: int = 0) -> Value:
    return _band(x, diagonal, x.shape[-1])
