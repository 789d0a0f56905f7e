"""The order in which a value's dims lie in memory."""

from collections.abc import Sequence

from lazy_tvm.graph.index import Axis, Gathered, Index, Quotient


def rates(offset: Index, rank: int, gathered: Sequence[Sequence[float]] = ()) -> list[float]:
    """About how far a step along each axis moves `offset`; `gathered` has each index's strides."""
    fast, slow = [0.0] * rank, [0.0] * rank
    for atom, scale in offset.terms.items():
        if isinstance(atom, Axis):
            fast[atom.id] += abs(scale)
            continue
        if isinstance(atom, Gathered):
            inner = [float(stride) for stride in gathered[atom.source]]
        else:
            inner = rates(atom.inner, rank, gathered)
        # A quotient moves only now and then, so it counts only where nothing else does.
        moves, divisor = (slow, atom.divisor) if isinstance(atom, Quotient) else (fast, 1)
        for dim, rate in enumerate(inner):
            moves[dim] += abs(scale) * rate / divisor
    return [a or b for a, b in zip(fast, slow, strict=True)]


def memory_order(strides: Sequence[float]) -> list[int]:
    """Dims from outermost to innermost. A broadcast dim stays just outside the one after it."""
    keys, key = [], 0.0
    for stride in reversed(strides):
        key = stride or key
        keys.append(key)
    keys.reverse()
    return sorted(range(len(strides)), key=lambda dim: -keys[dim])


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill a range of memory exactly once."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1:
            if stride != expected:
                return False
            expected *= size
    return True
