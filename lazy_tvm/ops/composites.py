"""Decompositions of our own, for ops that are a few others in a row."""

from __future__ import annotations

import torch
from torch import Tensor

from lazy_tvm.graph.value import HALVES
from lazy_tvm.ops.registry import aten, decomposes

_MEAN = 1


@decomposes(aten.addbmm.default)
def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if x.dtype in HALVES and len(a):  # eager rounds after each matrix
        for k in range(len(a)):
            x = torch.addmm(x, a[k], b[k], beta=1 if k else beta, alpha=alpha)
        return x
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes(aten.multilabel_margin_loss_backward.default)
def multilabel_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    """Each row of `target` lists its classes, up to the first negative entry."""
    scores, labels, is_target = (torch.atleast_2d(each) for each in (x, target, is_target))
    listed, labels = (labels < 0).cumsum(1) == 0, labels.clamp_min(0)
    excess = 1 - scores.gather(1, labels)[:, :, None] + scores[:, None]
    active = (excess > 0) & listed[:, :, None] & (is_target == 0)[:, None]
    counts = active.sum(1).scatter_add(1, labels, -active.sum(2))
    share = grad.reshape(-1, 1) / (x.numel() if reduction == _MEAN else scores.shape[1])
    return (counts * share).reshape(x.shape)


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, size: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    wide, unit = grad.to(norms.dtype), direction / norms
    others = [d for d in range(grad.dim()) if d != dim]
    of_size = (wide * unit).sum(others, keepdim=True) if others else wide * unit
    return (size / norms * (wide - unit * of_size)).to(grad.dtype), of_size.to(size.dtype)
