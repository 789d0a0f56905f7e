"""Integer expressions over loop axes, kept in a simplified linear form with known ranges.

Views compose through these, so a reshape of a transpose of a slice must come out as plain strides
whenever it can: what is left as a division or a remainder costs a gather in the kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any


class _Keyed:
    """Equal when spelled alike. `low` and `high` bound the value, both included."""

    __slots__ = ("high", "key", "low")
    key: str
    low: int
    high: int

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.key == other.key

    def __repr__(self) -> str:
        return self.key


class Axis(_Keyed):
    __slots__ = ("id",)

    def __init__(self, id: int, extent: int) -> None:
        self.id, self.low, self.high, self.key = id, 0, extent - 1, f"i{id}<{extent}"


class Gathered(_Keyed):
    """An index read from data, clamped to the extent so that a bad one stays in bounds."""

    __slots__ = ("source",)

    def __init__(self, source: Any, extent: int) -> None:
        self.source, self.low, self.high, self.key = source, 0, extent - 1, f"[{source}]<{extent}"


class Quotient(_Keyed):
    """Of a never negative `inner`, as is a `Remainder`."""

    __slots__ = ("divisor", "inner")

    def __init__(self, inner: Index, divisor: int) -> None:
        self.inner, self.divisor, self.key = inner, divisor, f"({inner})/{divisor}"
        self.low, self.high = inner.low // divisor, inner.high // divisor


class Remainder(_Keyed):
    __slots__ = ("divisor", "inner")

    def __init__(self, inner: Index, divisor: int) -> None:
        self.inner, self.divisor, self.key = inner, divisor, f"({inner})%{divisor}"
        self.low, self.high = 0, divisor - 1


class Clamp(_Keyed):
    __slots__ = ("inner",)

    def __init__(self, inner: Index, low: int, high: int) -> None:
        self.inner, self.low, self.high, self.key = inner, low, high, f"{low}~({inner})~{high}"


Leaf = Axis | Gathered
Atom = Leaf | Quotient | Remainder | Clamp


class Index(_Keyed):
    """A constant plus a sum of atoms, each with a coefficient."""

    __slots__ = ("constant", "terms")

    def __init__(self, constant: int = 0, terms: dict[Atom, int] | None = None) -> None:
        self.constant = self.low = self.high = constant
        self.terms = {}
        key = str(constant)
        for atom, scale in sorted(terms.items(), key=_term_order) if terms else ():
            if scale:
                self.terms[atom] = scale
                self.low += scale * (atom.low if scale > 0 else atom.high)
                self.high += scale * (atom.high if scale > 0 else atom.low)
                key += f"+{scale}*{atom.key}"
        self.key = key

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms) if other else self
        return dot((self, other), (1, 1))

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return Index(self.constant * factor, {a: s * factor for a, s in self.terms.items()})

    __rmul__ = __mul__

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """(whole, rest) with self = divisor * whole + rest, and rest never negative."""
        rest = Index(0, {a: s for a, s in self.terms.items() if s % divisor})
        carried = (self.constant + min(rest.low, 0)) // divisor
        whole = {a: s // divisor for a, s in self.terms.items() if s % divisor == 0}
        return Index(carried, whole), rest + (self.constant - carried * divisor)

    def _factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """(f, whole, rest) with self = f * whole + rest, rest < f, and f a factor of divisor."""
        for factor in {math.gcd(scale, divisor) for scale in self.terms.values()} - {1}:
            whole, rest = self._split(factor)
            if rest.high < factor:
                return factor, whole, rest
        return None

    def only_atom(self) -> Atom | None:
        """The atom, if this is one of them plus a constant."""
        if len(self.terms) == 1:
            ((atom, scale),) = self.terms.items()
            return atom if scale == 1 else None
        return None

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return whole + rest.low // divisor
        if found := rest._factor(divisor):
            return whole + found[1] // (divisor // found[0])
        for part, scale in rest.terms.items():
            if isinstance(part, Quotient) and scale == 1:
                others = Index(rest.constant, rest.terms | {part: 0})
                return whole + (part.inner + others * part.divisor) // (part.divisor * divisor)
        atom = rest.only_atom()
        if isinstance(atom, Remainder) and not rest.constant and atom.divisor % divisor == 0:
            return whole + atom.inner // divisor % (atom.divisor // divisor)
        return whole + _lone(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> Index:
        rest = self._split(divisor)[1]
        if rest.low // divisor == rest.high // divisor:
            return rest - rest.low // divisor * divisor
        if found := rest._factor(divisor):
            factor, whole, small = found
            return whole % (divisor // factor) * factor + small
        atom = rest.only_atom()
        if isinstance(atom, Remainder) and atom.divisor % divisor == 0:
            return (atom.inner + rest.constant) % divisor
        return _lone(Remainder(rest, divisor))

    def clamp(self, low: int, high: int) -> Index:
        if low <= self.low and self.high <= high:
            return self
        if self.high <= low or self.low >= high or low == high:
            return Index(low if self.high <= low else high)
        return _lone(Clamp(self, max(low, self.low), min(high, self.high)))

    def substitute(self, replace: Callable[[Leaf], Index]) -> Index:
        if not self.terms:
            return self
        parts = [_substitute(atom, replace) for atom in self.terms]
        return dot(parts, self.terms.values(), self.constant)

    def forms(self) -> Iterator[Index]:
        """This sum, and each one nested in it."""
        yield self
        for atom in self.terms:
            if not isinstance(atom, Leaf):
                yield from atom.inner.forms()

    def leaves(self) -> Iterator[Leaf]:
        return (atom for form in self.forms() for atom in form.terms if isinstance(atom, Leaf))

    def stride(self, id: int | None) -> int | None:
        """The coefficient of one axis, if nothing else depends on it."""
        found = 0
        for atom, scale in self.terms.items():
            if isinstance(atom, Axis):
                found = scale if atom.id == id else found
            elif not isinstance(atom, Gathered) and atom.inner.stride(id) != 0:
                return None
        return found

    def strides(self, rank: int) -> list[int] | None:
        """The coefficient of each axis, if there is nothing else."""
        strides = [0] * rank
        for atom, scale in self.terms.items():
            if not isinstance(atom, Axis):
                return None
            strides[atom.id] = scale
        return strides


def _term_order(term: tuple[Atom, int]) -> tuple[int, str]:
    return abs(term[1]), term[0].key


def _lone(atom: Atom) -> Index:
    return Index(atom.low) if atom.low >= atom.high else Index(0, {atom: 1})


def _substitute(atom: Atom, replace: Callable[[Leaf], Index]) -> Index:
    if isinstance(atom, Leaf):
        return replace(atom)
    inner = atom.inner.substitute(replace)
    if isinstance(atom, Clamp):
        return inner.clamp(atom.low, atom.high)
    return inner // atom.divisor if isinstance(atom, Quotient) else inner % atom.divisor


@functools.lru_cache(maxsize=4096)
def axis(id: int, extent: int) -> Index:
    return _lone(Axis(id, extent))


def axes(shape: Sequence[int]) -> list[Index]:
    return [axis(id, extent) for id, extent in enumerate(shape)]


def gathered(source: Any, extent: int) -> Index:
    return _lone(Gathered(source, extent))


def dot(indices: Iterable[Index], scales: Iterable[int], constant: int = 0) -> Index:
    """A weighted sum, in which a quotient and its remainder become their dividend again."""
    terms: dict[Atom, int] = {}
    for index, factor in zip(indices, scales, strict=True):
        constant += index.constant * factor
        for atom, scale in index.terms.items():
            terms[atom] = terms.get(atom, 0) + scale * factor
    total = Index(constant, terms)
    if len(terms) > 1:
        for atom, scale in total.terms.items():
            if isinstance(atom, Remainder) and (joined := _rejoin(total, atom, scale)):
                return joined
    return total


def _rejoin(total: Index, low_part: Remainder, scale: int) -> Index | None:
    inner, divisor = low_part.inner, low_part.divisor
    quotient = inner // divisor
    for atom, weight in total.terms.items():
        if weight != scale * divisor:
            continue
        if quotient.only_atom() == atom:
            whole = inner - quotient.constant * divisor
        elif isinstance(atom, Remainder) and quotient % atom.divisor == _lone(atom):
            whole = inner % (divisor * atom.divisor)
        else:
            continue
        others = {a: s for a, s in total.terms.items() if a not in (atom, low_part)}
        return dot((Index(total.constant, others), whole), (1, scale))
    return None


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps, for dims laid out in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def unflatten(flat: Index, shape: Sequence[int], strides: Sequence[int]) -> list[Index]:
    """The position, in a dense array, of the element at `flat`."""
    # Gathered indices of different graphs can be spelled alike, so they are not remembered.
    known = all(isinstance(leaf, Axis) for leaf in flat.leaves())
    return list((_unflatten if known else _unflatten.__wrapped__)(flat, (*shape,), (*strides,)))


@functools.lru_cache(maxsize=4096)
def _unflatten(flat: Index, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[Index]:
    return [
        flat // stride % size if size > 1 else Index()
        for size, stride in zip(shape, strides, strict=True)
    ]
