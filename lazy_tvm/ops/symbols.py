"""Run-time numbers as `torch.SymInt` and `torch.SymFloat`, which decompositions accept."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from lazy_tvm.graph.numbers import Number, pinned


def _binary(apply: Callable[[Any, Any], Any]) -> Callable[[_Node, _Node], _Node]:
    return lambda a, b: _Node(apply(a.value, b.value))


class _Node:
    """The part of PyTorch's `SymNode` that a `Number` can do.

    Arithmetic stays free, a comparison records a guard, and a conversion pins. Anything else is
    an AttributeError.
    """

    def __init__(self, value: Number | float) -> None:
        self.value = value

    def is_float(self) -> bool:
        value = self.value
        return value.is_float if isinstance(value, Number) else isinstance(value, float)

    def is_bool(self) -> bool:
        return isinstance(self.value, bool)

    def is_int(self) -> bool:
        return not self.is_float() and not self.is_bool()

    is_constant = is_bool

    def is_nested_int(self) -> bool:
        return False

    def maybe_as_int(self) -> None:
        return None

    def wrap_int(self, value: float) -> _Node:
        return _Node(value)

    wrap_float = wrap_bool = wrap_int

    def guard_int(self, *_: object) -> float:
        return pinned(self.value)

    guard_float = guard_bool = int_ = guard_int

    def bool_(self) -> bool:
        return bool(self.value)

    def sym_float(self) -> _Node:
        return _Node(self.value * 1.0)

    def neg(self) -> _Node:
        return _Node(-self.value)

    add, sub, mul = map(_binary, (operator.add, operator.sub, operator.mul))
    float_truediv = int_truediv = _binary(operator.truediv)
    eq, ne, lt = map(_binary, (operator.eq, operator.ne, operator.lt))
    le, gt, ge = map(_binary, (operator.le, operator.gt, operator.ge))


def to_symbol(number: Number) -> torch.SymInt | torch.SymFloat:
    return (torch.SymFloat if number.is_float else torch.SymInt)(_Node(number))


def from_symbol(symbol: torch.SymInt | torch.SymFloat) -> Number | float:
    node: _Node = symbol.node
    return node.value
