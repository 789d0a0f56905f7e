"""Ops that move elements to or from places read from a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lazy_tvm.graph.primitives import check, scatter
from lazy_tvm.graph.value import Value, broadcast_shapes, constant, where
from lazy_tvm.ops.promotion import widen
from lazy_tvm.ops.registry import UnsupportedError, aten, lowers, lowers_in_decompositions


def checked(index: Value, size: int, *, wraps: bool = False) -> Value:
    """An int64 index that fails the step if it is out of range. With `wraps`, -1 is the last."""
    index = index.cast(torch.int64)
    check((index < (-size if wraps else 0)) | (index >= size))
    return where(index < 0, index + size, index) if wraps else index


def _along(index: Value, shape: Sequence[int], first: int) -> Value:
    """`index`, broadcast to `shape`, in which its own dims start at `first`."""
    return index.reindex(shape, lambda i: i[first : first + index.rank])


def take_along(x: Value, dim: int, index: Value) -> Value:
    """The slices of `x` along `dim` that `index` names, in its shape."""
    shape = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    return x.gather(
        [_along(index, shape, dim)],
        lambda i, pick: [*i[:dim], pick(0, x.shape[dim]), *i[dim + index.rank :]],
    )


@lowers(aten.embedding.default)
def embedding(table: Value, index: Value, *_: object) -> Value:
    return take_along(table, 0, checked(index, table.shape[0]))


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: Value, index: Value, rows: int, padding: int, scale_by_frequency: bool
) -> Value:
    index, wide = index.cast(torch.int64), widen(grad)
    if scale_by_frequency:
        ones, none = constant(1, wide.dtype, index.shape), constant(0, wide.dtype, [rows])
        counts = scatter(none, ones, lambda _, pick: [pick(0, rows)], [index], "add")
        wide = wide / take_along(counts, 0, index).unsqueeze(-1)
    index = _along(index, grad.shape, 0)
    kept = where(index.ne(padding) & (index >= 0) & (index < rows), wide, 0)
    table = constant(0, wide.dtype, (rows, grad.shape[-1]))
    return scatter(table, kept, lambda i, pick: [pick(0, rows), i[-1]], [index], "add").cast(
        grad.dtype
    )


@lowers(aten.index_select.default)
def index_select(x: Value, dim: int, index: Value) -> Value:
    if x.rank == 0:
        return index_select(x.reshape([1]), 0, index).reshape([])
    dim %= x.rank
    return take_along(x, dim, checked(index.reshape([index.numel]), x.shape[dim]))


@lowers(aten.gather.default)
def gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    source, places = (each if each.rank else each.reshape([1]) for each in (x, index))
    dim %= source.rank
    size = source.shape[dim]
    picked = source.gather(
        [checked(places, size)], lambda i, pick: [*i[:dim], pick(0, size), *i[dim + 1 :]]
    )
    return picked.reshape(index.shape)


@lowers(aten.index.Tensor)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    if any(each.dtype in (torch.bool, torch.uint8) for each in given.values()):
        raise UnsupportedError("a mask gives a shape that depends on data")
    block = broadcast_shapes(*(each.shape for each in given.values()))
    dims, others = list(given), [dim for dim in range(x.rank) if dim not in given]
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    rest = [x.shape[dim] for dim in others]
    shape = (*rest[:first], *block, *rest[first:])
    places = [
        _along(checked(given[d], x.shape[d], wraps=True).expand(block), shape, first) for d in dims
    ]

    def position(i, pick):  # type: ignore[no-untyped-def]
        plain = dict(zip(others, i[:first] + i[first + len(block) :], strict=True))
        return [plain[d] if d in plain else pick(dims.index(d), x.shape[d]) for d in range(x.rank)]

    return x.gather(places, position)


lowers_in_decompositions(aten._unsafe_index.Tensor)(index)
