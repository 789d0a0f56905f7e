"""Elementary functions and rounding."""

from __future__ import annotations

import functools

from lazy_tvm.graph.value import Value
from lazy_tvm.ops.promotion import elementwise
from lazy_tvm.ops.registry import aten, lowers


def _named(name: str, x: Value, *others: Value) -> Value:
    return x.apply(name, *others)


for _name in (
    "exp exp2 expm1 log log2 log10 log1p sqrt sigmoid erf erfc lgamma "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
).split():
    lowers(getattr(aten, _name).default)(
        elementwise(1, to_float=True)(functools.partial(_named, _name))
    )
for _name in ("atan2", "hypot", "copysign"):
    _op = aten.copysign.Tensor if _name == "copysign" else getattr(aten, _name).default
    lowers(_op)(elementwise(2, to_float=True)(functools.partial(_named, _name)))
for _name in ("floor", "ceil", "trunc", "round"):
    lowers(getattr(aten, _name).default)(functools.partial(_named, _name))


@lowers(aten.reciprocal.default)
@elementwise(1, to_float=True)
def reciprocal(x: Value) -> Value:
    return 1 / x


@lowers(aten.rsqrt.default)
@elementwise(1, to_float=True)
def rsqrt(x: Value) -> Value:
    return 1 / x.apply("sqrt")
