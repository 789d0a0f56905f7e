"""Decompositions of our own, for ops that are a few others in a row."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lazy_tvm.ops.registry import aten, decomposes

_KEY_PADDING_MASK = 1


@decomposes(aten.addbmm.default)
def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, size: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    wide, unit = grad.to(norms.dtype), direction / norms
    others = [d for d in range(grad.dim()) if d != dim]
    of_size = (wide * unit).sum(others, keepdim=True) if others else wide * unit
    return (size / norms * (wide - unit * of_size)).to(grad.dtype), of_size.to(size.dtype)


@decomposes(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    """What nn.MultiheadAttention calls in inference. Whatever the mask marks is hidden."""
    projections = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    bias = None
    if mask is not None:
        hidden = mask[:, None, None] if mask.dim() == 2 and mask_type == _KEY_PADDING_MASK else mask
        bias = torch.zeros_like(hidden, dtype=q.dtype).masked_fill(hidden.bool(), -math.inf)
    weights = None
    if need_weights or mask is not None:  # a query that sees nothing gives NaN, as in eager
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if bias is None else scores + bias).softmax(-1)
        mixed = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        mixed = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@decomposes(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    """What nn.TransformerEncoderLayer calls in inference."""

    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return multi_head_attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[
            0
        ]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), down_weight, down_bias)

    for block, scale, shift in (
        (attend, first_scale, first_shift),
        (feed_forward, second_scale, second_shift),
    ):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], scale, shift, eps)
    return x
