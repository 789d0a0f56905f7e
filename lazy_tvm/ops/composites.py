"""Decompositions of our own, for ops that are a few others in a row."""

from __future__ import annotations

import torch
from torch import Tensor

from lazy_tvm.graph.value import HALVES
from lazy_tvm.ops.registry import aten, decomposes


@decomposes(aten.addbmm.default)
def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if x.dtype in HALVES and len(a):  # eager rounds after each matrix
        for k in range(len(a)):
            x = torch.addmm(x, a[k], b[k], beta=1 if k else beta, alpha=alpha)
        return x
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, size: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    wide, unit = grad.to(norms.dtype), direction / norms
    others = [d for d in range(grad.dim()) if d != dim]
    of_size = (wide * unit).sum(others, keepdim=True) if others else wide * unit
    return (size / norms * (wide - unit * of_size)).to(grad.dtype), of_size.to(size.dtype)
