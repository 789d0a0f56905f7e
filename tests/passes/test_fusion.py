"""What runs as one kernel, by counting launches."""

import pytest
import torch
import torch.nn.functional as F
from eager import assert_matches_eager
from torch import nn

import lazy_tvm


def launches(function, *shapes):
    inputs = [torch.randn(shape).to("tvm") for shape in shapes]
    lazy_tvm.synchronize()
    lazy_tvm.reset_metrics()
    result = function(*inputs)
    lazy_tvm.synchronize()
    del result
    return lazy_tvm.metrics().kernel_launches


def test_a_chain_of_pointwise_ops_is_one_kernel():
    assert launches(lambda x, y: ((x * y).tanh() + x).exp(), (33, 65), (33, 65)) == 1


def test_a_norm_and_the_softmax_after_it_are_one_kernel():
    assert launches(lambda x: F.layer_norm(x, (65,)).softmax(-1), (33, 65)) == 1


def test_bias_and_activation_join_their_product():
    assert launches(lambda x, w, b: F.gelu(x @ w + b), (100, 40), (40, 70), (70,)) == 1


def test_an_update_joins_the_product_that_makes_its_gradient():
    net = nn.Sequential(*(nn.Linear(80, 80, bias=False) for _ in range(3))).to("tvm")
    optimizer = torch.optim.AdamW(net.parameters())
    for _ in range(3):
        lazy_tvm.reset_metrics()
        net(torch.randn(96, 80).to("tvm")).backward(torch.randn(96, 80).to("tvm"))
        optimizer.step()
        optimizer.zero_grad()
        lazy_tvm.synchronize()
    # Two forward products (nothing reads the third), two input gradients and three updates.
    assert lazy_tvm.metrics().kernel_launches == 7


def diffuse(u, v):
    u, v = u.clone(), v.clone()
    for _ in range(3):
        mixed = u[1:-1, 1:-1] * v[1:-1, 1:-1]
        for a in (u, v):
            around = a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]
            a[1:-1, 1:-1] += 0.1 * around - mixed
    return u, v


def test_slice_writes_of_a_stencil_copy_nothing():
    assert launches(diffuse, (40, 50), (40, 50)) == 3
    assert_matches_eager(diffuse, torch.randn(40, 50), torch.randn(40, 50))


@pytest.mark.parametrize("after_convolution", [False, True])
def test_group_norm_in_either_layout(after_convolution):
    def normed(x, filters, weight, bias):
        x = F.conv2d(x, filters) if after_convolution else x + filters.sum()
        return F.group_norm(x, 3, weight, bias)

    shapes = (2, 18, 5, 7), (18, 18, 1, 1), (18,), (18,)
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    assert_matches_eager(normed, *inputs, backward=True)
