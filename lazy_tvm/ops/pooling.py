"""Max pooling in two and three dims."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from lazy_tvm.graph.index import Index, axes, dense_strides, dot
from lazy_tvm.graph.primitives import identity, pad, reduce, scatter
from lazy_tvm.graph.layout import memory_order
from lazy_tvm.graph.primitives import copy_of
from lazy_tvm.graph.value import Value, constant, index_value, where, within
from lazy_tvm.ops.promotion import widen
from lazy_tvm.ops.registry import aten, lowers

# Windows up to this size are unrolled into pointwise ops; larger ones are reduced.
_MOST_UNROLLED_TAPS = 9


class Window:
    """Where each tap of each output falls, counted from the start of the input."""

    def __init__(
        self,
        x: Value,
        rank: int,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        ceil_mode: bool,
    ) -> None:
        self.kernel, self.stride, self.padding, self.dilation = (
            tuple(each) * (rank // len(each))
            for each in (kernel, stride or kernel, padding, dilation)
        )
        self.rank, self.leading, self.inputs = rank, x.shape[:-rank], x.shape[-rank:]
        outputs = []
        for n, k, s, p, d in zip(
            self.inputs, self.kernel, self.stride, self.padding, self.dilation, strict=True
        ):
            count = (n + 2 * p - (k - 1) * d - 1 + (s - 1) * ceil_mode) // s + 1
            outputs.append(count - (ceil_mode and (count - 1) * s >= n + p))
        self.shape = (*self.leading, *outputs)

    def position(self, output: Sequence[Index], tap: Sequence[Index | int]) -> list[Index]:
        steps = zip(output, self.stride, tap, self.dilation, self.padding, strict=True)
        return [o * s + k * d - p for o, s, k, d, p in steps]

    def read(self, x: Value, tap: Sequence[int] | None = None) -> tuple[Value, Value, Value]:
        """One tap, or all in last dims: the elements, which are real, and their flat positions."""
        shape = self.shape if tap is not None else (*self.shape, *self.kernel)
        own, lead, end = axes(shape), len(self.leading), len(self.shape)
        at = self.position(own[lead:end], own[end:] if tap is None else tap)
        real = constant(True, torch.bool, shape)
        for index, size in zip(at, self.inputs, strict=True):
            real = real & within(shape, index, 0, size - 1)
        clamped = [index.clamp(0, size - 1) for index, size in zip(at, self.inputs, strict=True)]
        places = index_value(shape, lambda _: dot(at, dense_strides(self.inputs)))
        return x.reindex(shape, lambda i: [*i[:lead], *clamped]), real, places


def _max_pool(rank: int, x: Value, *options: object) -> tuple[Value, Value]:
    """The first largest element of each window, or its last NaN."""
    window, wide = Window(x, rank, *options), widen(x)  # type: ignore[arg-type]
    lowest = identity("max", wide.dtype)
    narrow = torch.int32 if math.prod(window.inputs) < 1 << 30 else torch.int64
    if math.prod(window.kernel) <= _MOST_UNROLLED_TAPS:
        best, place = constant(lowest, wide.dtype, window.shape), constant(-1, narrow)
        for tap in itertools.product(*map(range, window.kernel)):
            element, real, places = window.read(wide, tap)
            better = real & ((element > best) | element.ne(element) | (place < 0))
            best, place = (
                best.apply("max", where(real, element, lowest)),
                where(better, places.cast(narrow), place),
            )
        return best.cast(x.dtype), place.cast(torch.int64)
    elements, real, places = window.read(wide)
    taps, places = range(x.rank, x.rank + rank), places.cast(narrow)
    best = reduce(where(real, elements, lowest), "max", taps, keepdim=True)
    first = reduce(where(real & elements.eq(best), places, torch.iinfo(narrow).max), "min", taps)
    last_nan = reduce(where(real & elements.ne(elements), places, -1), "max", taps)
    return best.reshape(window.shape).cast(x.dtype), where(last_nan >= 0, last_nan, first).cast(
        torch.int64
    )


def _max_pool_backward(rank: int, grad: Value, x: Value, *options: object) -> Value:
    places = options[-1]
    assert isinstance(places, Value)
    lead, size = x.rank - rank, math.prod(x.shape[-rank:])
    shape = (*x.shape[:lead], size)
    order = memory_order([*grad.strides[:lead], min(grad.strides[lead:])])
    zeros = copy_of(constant(0, widen(grad).dtype, shape), dense_strides(shape, order))
    total = scatter(zeros, widen(grad), lambda i, pick: [*i[:lead], pick(0, size)], [places], "add")
    return total.reshape(x.shape).cast(x.dtype)


lowers(aten.max_pool2d_with_indices.default)(functools.partial(_max_pool, 2))
lowers(aten.max_pool3d_with_indices.default)(functools.partial(_max_pool, 3))
lowers(aten.max_pool2d_with_indices_backward.default)(functools.partial(_max_pool_backward, 2))
lowers(aten.max_pool3d_with_indices_backward.default)(functools.partial(_max_pool_backward, 3))
