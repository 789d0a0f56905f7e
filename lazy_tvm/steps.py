"""Where one graph ends and the next begins, and how a training loop survives a failed step."""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lazy_tvm._extension import _C

_marks = 0
_marks_at_last_step: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def mark_step(wait: bool = False) -> None:
    """End the step: hand everything recorded to the worker, and return while it runs.

    A new graph is compiled first. With `wait`, return only when the step has run.
    """
    global _marks
    _marks += 1
    (_C.synchronize if wait else _C.flush)("mark_step")


def synchronize() -> None:
    """Run everything recorded, and wait for it."""
    _C.synchronize("synchronize")


def cut_unmarked_loop(optimizer: Optimizer, *_: Any) -> None:
    """After an optimizer's step: flush, if the loop around it never calls `mark_step`."""
    unmarked = _marks_at_last_step.get(optimizer) == _marks
    _marks_at_last_step[optimizer] = _marks
    if unmarked:
        first = next((p for group in optimizer.param_groups for p in group["params"]), None)
        if first is not None and first.device.type == "tvm":
            _C.flush("optimizer step")


def note_optimizer(optimizer: Optimizer, *_: Any) -> None:
    _optimizers.add(optimizer)


def forget_lost_state() -> None:
    """Before a failure is raised: remove the gradients and state that dropped ops were to create.

    Autograd and the optimizers then make them afresh, as they do on a first step.
    """

    def lost(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and _C.is_lost(value)

    for optimizer in list(_optimizers):
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if parameter.is_leaf and lost(parameter.grad):
                parameter.grad = None
            if any(map(lost, tree_leaves(optimizer.state.get(parameter)))):
                del optimizer.state[parameter]
