"""Python runs ahead of the worker, but not far."""

import sys
import threading

import torch

import lazy_tvm
from lazy_tvm._extension import _C


def test_mark_step_returns_before_the_run():
    x = torch.ones(8).to("tvm")
    _C.hold_worker(True)
    y = x + 1
    lazy_tvm.mark_step()
    event = torch.Event("tvm")
    event.record()
    assert lazy_tvm.metrics().flushes == {"mark_step": 1}
    assert lazy_tvm.metrics().kernel_launches == 0
    assert not event.query()
    _C.hold_worker(False)
    assert y.tolist() == [2] * 8
    assert event.query()
    assert lazy_tvm.metrics().kernel_launches == 1


def test_mark_step_can_wait():
    x = torch.ones(8).to("tvm")
    x += 1
    lazy_tvm.mark_step(wait=True)
    assert lazy_tvm.metrics().kernel_launches == 1


def test_the_queue_is_bounded():
    lazy_tvm.config.max_queued_steps = 3
    x, launches_seen = torch.zeros(8).to("tvm"), []
    ahead = threading.Event()

    def trace():
        for step in range(1, 21):
            x.add_(1)
            lazy_tvm.mark_step()
            launches_seen.append(lazy_tvm.metrics().kernel_launches)
            if step == 3:
                ahead.set()

    _C.hold_worker(True)
    thread = threading.Thread(target=trace)
    thread.start()
    assert ahead.wait(60)
    while lazy_tvm.metrics().flushes["mark_step"] < 4:
        assert thread.is_alive()
    assert launches_seen == [0, 0, 0]
    _C.hold_worker(False)
    thread.join()
    assert all(step - ran <= 3 for step, ran in enumerate(launches_seen, 1))
    assert x.tolist() == [20] * 8


def test_a_cache_hit_runs_no_python():
    x, called = torch.ones(8).to("tvm"), []
    x.mul_(2)
    lazy_tvm.mark_step()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        x.mul_(3)
        lazy_tvm.mark_step(wait=True)
    finally:
        sys.setprofile(None)
    assert called == ["mark_step"]
    assert x.tolist() == [6] * 8


def test_an_empty_step_is_not_a_flush():
    lazy_tvm.mark_step()
    assert lazy_tvm.metrics().flushes == {}


def test_threads_train_their_own_weights_at_once(cold_cache):
    def train(device, seed):
        weight = torch.full((5,), float(seed)).to(device).requires_grad_()
        for _ in range(6):
            (weight * weight).sum().backward()
            weight.data -= 0.25 * weight.grad
            weight.grad = None
            lazy_tvm.mark_step()
        return weight.tolist()

    found = {}
    threads = [
        threading.Thread(target=lambda k=k: found.update({k: train("tvm", k)})) for k in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {k: train("cpu", k) for k in range(4)}


def test_an_op_keeps_the_default_dtype_of_its_call():
    x = torch.tensor([1, 2]).to("tvm")
    torch.set_default_dtype(torch.float64)
    try:
        thirds = x / 3
    finally:
        torch.set_default_dtype(torch.float32)
    halves = x / 2
    assert (thirds.tolist(), halves.dtype) == ([1 / 3, 2 / 3], torch.float32)
