"""What happens when the runtime has no plan for a tape: look on disk, or else compile."""

from __future__ import annotations

import array
import contextlib
import functools
import hashlib
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from lazy_tvm._extension import _C
from lazy_tvm.cache.store import LoadedKernel, Store
from lazy_tvm.counters import counts
from lazy_tvm.graph.tape import Tape
from lazy_tvm.ops.lowering import lower
from lazy_tvm.passes.kernel import Kernel
from lazy_tvm.passes.pipeline import optimize
from lazy_tvm.plan import Draft, Plan, write_plan
from lazy_tvm.settings import config
from lazy_tvm.targets import find_target

# LLVM lets go of the GIL, but each of its threads needs tens of megabytes.
_MOST_BUILD_THREADS = 8

target = find_target(config.target)
_lock = threading.RLock()


@functools.lru_cache(maxsize=1)
def _store(root: Path) -> Store:
    return Store(root, target)


@contextlib.contextmanager
def _without_user_modes() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


def draft_plan(tape: Tape) -> Draft:
    graph = lower(tape)
    with graph.building():
        return write_plan(optimize(graph, target.prepare), tape)


def _build_missing(store: Store, kernels: Mapping[str, Kernel]) -> list[LoadedKernel]:
    loaded = {key: kernel for key in kernels if (kernel := store.kernel(key))}
    missing = [key for key in kernels if key not in loaded]
    threads = min(torch.get_num_threads(), _MOST_BUILD_THREADS, len(missing))
    pool = ThreadPoolExecutor(threads, "lazy_tvm build") if threads > 1 else None
    try:
        binaries = (pool.map if pool else map)(target.build, [kernels[key] for key in missing])
        for key, binary in zip(missing, binaries, strict=True):
            loaded[key] = store.add_kernel(key, binary)
            counts["kernels_built"] += 1
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
    return [loaded[key] for key in kernels]


def _link(plan: Plan, kernels: Sequence[LoadedKernel]) -> Any:
    steps = [
        step | {"tasks": kernels[step["kernel"]].tasks, "cost": kernels[step["kernel"]].cost}
        if step["kind"] == "launch"
        else step
        for step in plan["steps"]
    ]
    return _C.Plan(plan | {"steps": steps}, [kernel.function.handle for kernel in kernels], kernels)


def _find_or_compile(structure: bytes, tape: Tape) -> Any:
    store, numbers = _store(config.cache_dir), list(tape.numbers.words)
    key = hashlib.sha256(structure + repr(tape.numbers.pins()).encode()).hexdigest()[:32]
    for plan in store.plans(key):
        if _C.guards_hold(plan, numbers):
            found = [kernel for name in plan["kernels"] if (kernel := store.kernel(name))]
            if len(found) == len(plan["kernels"]):
                counts["disk_hits"] += 1
                return _link(plan, found)
    plan, kernels = draft_plan(tape)
    loaded = _build_missing(store, kernels)
    store.add_plan(key, plan)
    counts["compiles"] += 1
    return _link(plan, loaded)


def compile_tape(
    structure: bytes, numbers: bytes, ops: Mapping[int, str], strings: Sequence[str], slots: int
) -> Any:
    """Called by the runtime. Returns a plan, or None to have the tape replayed through ATen."""
    try:
        with _lock, _without_user_modes():
            words = (array.array("q", stream) for stream in (structure, numbers))
            return _find_or_compile(structure, Tape(*words, ops, strings, slots))  # type: ignore[call-arg]
    except Exception as error:
        if config.strict:
            raise RuntimeError(f"lazy_tvm could not compile a graph: {error!r}") from error
        warnings.warn(
            f"lazy_tvm could not compile a graph, and runs it through ATen: {error!r}", stacklevel=2
        )
        return None
