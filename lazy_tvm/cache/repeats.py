"""Tells when a program's graphs have stopped repeating, so that compiling them cannot pay."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from lazy_tvm.graph.numbers import Number
from lazy_tvm.graph.tape import HostScalar, Operand, Tape

# This many plans that were compiled and never found again are enough: for one sequence of ops,
# and in a row for any. A model's set-up and first steps must stay well below both.
_MOST_UNUSED_ALIKE = 8
_MOST_UNUSED_IN_A_ROW = 32
# After that, a graph is compiled only once it has come this often.
_SIGHTINGS = 3
_MOST_SIGHTINGS_KEPT = 4096
# What differs between two tapes, from the most likely to need a new plan to the least.
_SHAPES, _OFFSETS, _SCALARS = range(3)

Item = TypeVar("Item")


class Recent(OrderedDict[Any, Item], Generic[Item]):
    """A dict that forgets what was least recently stored."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def __setitem__(self, key: Any, value: Item) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._most:
            self.popitem(last=False)


class Miss(NamedTuple):
    """A tape for which the runtime has no plan."""

    structure: bytes
    numbers: bytes
    # Reads the tape, or one of the same structure with other numbers.
    decode: Callable[[bytes], Tape]
    # Plans never found again: those of this structure, and the newest of any.
    unused_alike: int
    unused_in_a_row: int


class Repeats:
    def __init__(self) -> None:
        self._sightings: Recent[int] = Recent(_MOST_SIGHTINGS_KEPT)
        self._compiles: Recent[int] = Recent(_MOST_SIGHTINGS_KEPT)
        self._last_numbers: Recent[bytes] = Recent(_MOST_UNUSED_IN_A_ROW)
        self._compiles_in_a_row = 0

    def worth_compiling(self, miss: Miss, key: str) -> bool:
        """`key` stands for the structure and the sizes."""
        self._compiles_in_a_row = min(self._compiles_in_a_row, miss.unused_in_a_row)
        alike = miss.unused_alike >= _MOST_UNUSED_ALIKE
        if alike or self._compiles_in_a_row >= _MOST_UNUSED_IN_A_ROW:
            # With several plans for these very sizes, it is some other number that keeps moving.
            exact = self._compiles.get(key, 0) > 1
            seen = (key, hashlib.sha256(miss.numbers).digest()) if exact else key
            self._sightings[seen] = self._sightings.get(seen, 0) + 1
            if self._sightings[seen] < _SIGHTINGS:
                return False
        self._compiles_in_a_row += 1
        self._compiles[key] = self._compiles.get(key, 0) + 1
        self._last_numbers[hash(miss.structure)] = miss.numbers
        return True

    def cause(self, miss: Miss) -> str:
        earlier = self._last_numbers.get(hash(miss.structure))
        if earlier is None or len(earlier) != len(miss.numbers):
            return "each step records a different sequence of ops"
        nodes = zip(miss.decode(earlier).nodes, miss.decode(miss.numbers).nodes, strict=True)
        changes = [
            (detail, f"{new.op} took {before}, and now takes {after}")
            for old, new in nodes
            for detail in (_SHAPES, _OFFSETS, _SCALARS)
            for x, y in zip(old.arguments, new.arguments, strict=True)
            if (before := _describe(x, detail)) != (after := _describe(y, detail))
        ]
        return min(changes, key=lambda x: x[0])[1] if changes else "a tensor's size keeps changing"


def _describe(argument: Any, detail: int) -> str:
    if isinstance(argument, Operand):
        text = f"a tensor of shape {list(argument.sizes)} and strides {list(argument.strides)}"
        return f"{text} at offset {argument.offset.hint}" if detail >= _OFFSETS else text
    if isinstance(argument, list):
        return f"[{', '.join(_describe(item, detail) for item in argument)}]"
    if isinstance(argument, HostScalar):
        argument = argument.value
    if isinstance(argument, Number):
        return str(argument.hint) if detail >= _SCALARS else "a number"
    return repr(argument)
