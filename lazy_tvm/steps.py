"""Where one graph ends and the next begins."""

import weakref
from typing import Any

from torch.optim import Optimizer

from lazy_tvm._extension import _C

_marks = 0
_marks_at_last_step: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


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
