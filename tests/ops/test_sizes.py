"""Tensors that are empty, long enough to lose digits, or too large for 32-bit indices."""

import pytest
import torch
import torch.nn.functional as F
from eager import assert_matches_eager

import lazy_tvm

NOTHING, NO_IMAGES, ROWS = torch.zeros(0, 6), torch.zeros(0, 2, 4, 4), torch.randn(3, 6)
NO_INDEX = torch.zeros(0, dtype=torch.int64)

EMPTY = {
    "identities": (lambda x: (x.sum(0), x.detach().prod(), x.mean(0), x.logsumexp(0)), NOTHING),
    "truth": (lambda x: (x.all(), x.any(0), x.count_nonzero()), NOTHING),
    "order": (lambda x: (x.sort(0), x.cumsum(0), x.amax(1), x.median()), NOTHING),
    "product": (lambda x, c: torch.addmm(c[0], x.t(), x), NOTHING, ROWS),
    "cat": (lambda x, y: torch.cat([x, y, x]), NOTHING, ROWS),
    "pad": (lambda x: F.pad(x, (0, 0, 1, 2), value=3), NOTHING),
    "indexing": (lambda x, i: (x[i], x.index_add(0, i, x[:0])), ROWS, NO_INDEX),
    "embedding": (F.embedding, NO_INDEX, ROWS),
    "bags": (F.embedding_bag, NO_INDEX, ROWS, torch.tensor([0, 0])),
    "cross entropy": (F.cross_entropy, NOTHING, NO_INDEX),
    "convolution": (F.conv2d, NO_IMAGES, torch.randn(3, 2, 3, 3), torch.randn(3)),
    "pooling": (lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2), NO_IMAGES),
    "layer norm": (lambda x, w: F.layer_norm(x, [6], w[0], w[1]), NOTHING, ROWS),
}


@pytest.mark.parametrize("name", EMPTY)
def test_empty(name):
    assert_matches_eager(*EMPTY[name], backward=name != "truth")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_accumulate_in_float32(dtype):
    def fold(x):
        bins = x.new_zeros(2)
        places = torch.zeros(6000, dtype=torch.int64, device=x.device)
        pooled = F.avg_pool1d(x, 6000)
        sums = x.sum(1), x.t().sum(0), x.cumsum(1), x @ x.t(), bins.index_add(0, places, x[0])
        return *sums, (x * 64).mean(), (x * 16).norm(), (x * 16).var(1), pooled

    x = (torch.rand(3, 6000) + 0.5).to(dtype)
    for mine, exact in zip(fold(x.to("tvm")), fold(x.double()), strict=True):
        torch.testing.assert_close(mine.cpu(), exact.to(dtype), rtol=1e-2, atol=0)


@pytest.mark.parametrize("shape", [(1 << 25,), (1 << 25, 1), (1 << 25, 3), (2, (1 << 25) - 39)])
def test_float32_sums_count_past_two_to_the_24(shape):
    dim = shape.index(max(shape))
    tenths = torch.tensor([0.1]).to("tvm").expand(shape)
    found = tenths.sum(dim).cpu()
    torch.testing.assert_close(found, torch.full_like(found, 0.1 * shape[dim]), rtol=1e-5, atol=0)


def test_a_long_float32_scan_keeps_its_digits():
    assert_matches_eager(lambda x: x.cumsum(0)[::4096], torch.rand(1 << 18))


def test_indices_past_two_to_the_31():
    """Pages that are never touched take no memory."""
    far = (1 << 31) + 5
    x = torch.empty(far + 64, dtype=torch.uint8, device="tvm")
    torch.tvm.synchronize()
    x[far:] = torch.arange(64, dtype=torch.uint8, device="tvm")
    x[:8] = 200
    places = torch.tensor([far + 3, 1, -2]).to("tvm")
    assert x[places].tolist() == [3, 200, 62]
    x[places] = torch.tensor([7, 8, 9], dtype=torch.uint8).to("tvm")
    assert x.as_strided((2, 4), (far, 1)).sum(1).tolist() == [608, 10]
    assert x[-3:].tolist() == [61, 9, 63]


def test_positions_past_two_to_the_31():
    column, row = (
        torch.zeros(1 << 16, 1, dtype=torch.uint8),
        torch.zeros(1 << 15 | 1, dtype=torch.uint8),
    )
    column[-1], row[-2] = 1, 1
    found = (column.to("tvm") + row.to("tvm")).argmax()
    assert found.item() == column.numel() * row.numel() - 2


def test_an_empty_operand_of_a_fallback_launches_nothing(fallbacks_allowed):
    """A kernel that filled it would write past a buffer of no bytes."""
    table = torch.randn(3, 64).to("tvm")
    nothing = NO_INDEX.to("tvm").view(0, 1).expand(0, 500)
    with torch.no_grad():
        torch.embedding_renorm_(table, nothing, 1.0, float("inf"))
    lazy_tvm.synchronize()
    assert lazy_tvm.metrics().fallbacks == {"aten.embedding_renorm_": 1}
    assert lazy_tvm.metrics().kernel_launches <= 1  # the copy of the result into the table
