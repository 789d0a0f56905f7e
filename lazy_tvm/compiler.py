"""What happens when the runtime has no plan for a tape: look on disk, or else compile."""

from __future__ import annotations

import array
import contextlib
import functools
import gc
import hashlib
import os
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from lazy_tvm._extension import _C
from lazy_tvm.cache.repeats import Miss, Recent, Repeats
from lazy_tvm.cache.store import LoadedKernel, Store
from lazy_tvm.counters import counts
from lazy_tvm.graph.tape import Tape
from lazy_tvm.ops.lowering import lower
from lazy_tvm.passes.kernel import Kernel
from lazy_tvm.passes.pipeline import optimize
from lazy_tvm.plan import Draft, Plan, write_plan
from lazy_tvm.settings import config
from lazy_tvm.targets import Binary, find_target

# LLVM lets go of the GIL, but each of its threads needs tens of megabytes.
_MOST_BUILD_THREADS = 8
_MOST_FAILURES_KEPT = 1024
_MOST_BACKGROUND_RESULTS_KEPT = 16

target = find_target(config.target)
_lock = threading.RLock()
_collector_paused = False

Built = tuple[Plan, list[LoadedKernel]]


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """One compile at a time, with none of the user's modes and no garbage collection.

    A finalizer that read a tensor on one of the compiler's threads would wait for itself.
    """
    global _collector_paused
    with _lock, torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        _collector_paused = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            _resume_collector()


def _resume_collector() -> None:
    global _collector_paused
    if _collector_paused:
        gc.enable()
    _collector_paused = False


os.register_at_fork(after_in_child=_resume_collector)


def draft_plan(tape: Tape) -> Draft:
    graph = lower(tape)
    with graph.building():
        return write_plan(optimize(graph, target.prepare), tape)


def _build_missing(store: Store, kernels: Mapping[str, Kernel]) -> list[LoadedKernel]:
    loaded = {key: kernel for key in kernels if (kernel := store.kernel(key))}
    missing = [key for key in kernels if key not in loaded]
    claims = store.claims()

    def obtain(key: str) -> tuple[Binary | None, bool]:
        """The kernel, unless another process is building it, and whether we built it."""
        with claims.hold(key) as ours:
            if (binary := store.read_kernel(key)) or not ours:
                return binary, False
            binary = target.build(kernels[key])
            store.write_kernel(key, binary)
            return binary, True

    # Even one kernel is built on another thread, where Ctrl-C cannot leave TVM half imported.
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_BUILD_THREADS), "lazy_tvm build")
    try:
        while missing:
            try:
                results = pool.map(obtain, missing)
            except RuntimeError:  # Python is exiting, and starts no more threads
                results = map(obtain, missing)
            for key, (binary, built) in zip(missing, results, strict=True):
                if binary:
                    loaded[key] = store.load_kernel(key, binary)
                counts["kernels_built"] += built
            if missing := [key for key in missing if key not in loaded]:
                claims.pause()
    finally:
        pool.shutdown(cancel_futures=True)
        claims.close()
    return [loaded[key] for key in kernels]


def _link(plan: Plan, kernels: Sequence[LoadedKernel]) -> Any:
    steps = [
        step | {"tasks": kernels[step["kernel"]].tasks, "cost": kernels[step["kernel"]].cost}
        if step["kind"] == "launch"
        else step
        for step in plan["steps"]
    ]
    return _C.Plan(plan | {"steps": steps}, [kernel.function.handle for kernel in kernels], kernels)


class _Driver:
    """Everything that is remembered from miss to miss, for one cache folder."""

    def __init__(self, root: Path) -> None:
        self._store = Store(root, target, lambda: config.cache_mb << 20)
        self._repeats = Repeats()
        self._failed: Recent[None] = Recent(_MOST_FAILURES_KEPT)
        self._warned: Recent[None] = Recent(_MOST_FAILURES_KEPT)
        self._background = ThreadPoolExecutor(1, "lazy_tvm compile")
        self._started: Recent[Future[Built]] = Recent(_MOST_BACKGROUND_RESULTS_KEPT)

    def plan_for(self, miss: Miss) -> Any:
        key = None
        try:
            tape = miss.decode(miss.numbers)
            pins = repr(tape.numbers.pins()).encode()
            key = hashlib.sha256(miss.structure + pins).hexdigest()[:32]
            if key in self._failed and not config.strict:
                return None
            if config.compile == "background" and not config.strict:
                built = self._in_background(key, tape)
            else:
                with _undisturbed():
                    built = self._on_disk(key, tape) or self._compile_if_it_pays(key, tape, miss)
            return built and _link(*built)
        except Warning:  # a filter has made one of ours an error
            raise
        except Exception as error:
            if config.strict:
                raise RuntimeError(f"lazy_tvm could not compile a graph: {error!r}") from error
            self._failed[key] = None
            message = f"lazy_tvm could not compile a graph, and runs it through ATen: {error!r}"
            if self._is_news(message):
                warnings.warn(message, stacklevel=3)
            return None

    def _is_news(self, topic: str) -> bool:
        new = topic not in self._warned
        self._warned[topic] = None
        return new

    def _on_disk(self, key: str, tape: Tape) -> Built | None:
        for plan in self._store.plans(key):
            if _C.guards_hold(plan, tape.numbers.words):
                found = [kernel for name in plan["kernels"] if (kernel := self._store.kernel(name))]
                if len(found) == len(plan["kernels"]):
                    counts["disk_hits"] += 1
                    return plan, found
        return None

    def _compile(self, key: str, tape: Tape) -> Built:
        recorded = list(tape.numbers.words)
        plan, kernels = draft_plan(tape)
        if not _C.guards_hold(plan, recorded):
            raise AssertionError("the plan's guards reject the tape that it was compiled for")
        loaded = _build_missing(self._store, kernels)
        self._store.add_plan(key, plan)
        counts["compiles"] += 1
        return plan, loaded

    def _compile_if_it_pays(self, key: str, tape: Tape, miss: Miss) -> Built | None:
        if config.compile == "always" or config.strict or self._repeats.worth_compiling(miss, key):
            return self._compile(key, tape)
        if self._is_news("stopped repeating"):
            warnings.warn(
                f"This program's graphs have stopped repeating: {self._repeats.cause(miss)}. "
                "lazy_tvm now runs each new one through ATen, and compiles only those that recur. "
                "Pad inputs to a few fixed shapes, or set LAZY_TVM_COMPILE=always.",
                stacklevel=4,
            )
        return None

    def _in_background(self, key: str, tape: Tape) -> Built | None:
        def compile() -> Built:
            with _undisturbed():
                return self._compile(key, tape)

        if (started := self._started.get(key)) is not None:
            if not started.done():
                return None
            self._started.pop(key, None)
            if _C.guards_hold(started.result()[0], tape.numbers.words):
                return started.result()
        if built := self._on_disk(key, tape):
            return built
        # One at a time, so that exit has little to wait for. A graph that matters comes again.
        if all(each.done() for each in list(self._started.values())):
            with contextlib.suppress(RuntimeError):  # Python is exiting
                self._started[key] = self._background.submit(compile)
        return None


_driver = functools.lru_cache(maxsize=1)(_Driver)


def compile_tape(
    structure: bytes,
    numbers: bytes,
    ops: Mapping[int, str],
    strings: Sequence[str],
    slots: int,
    unused_alike: int,
    unused_in_a_row: int,
) -> Any:
    """Called by the runtime. Returns a plan, or None to have the tape replayed through ATen."""

    def decode(words: bytes) -> Tape:
        return Tape(array.array("q", structure), array.array("q", words), ops, strings, slots)

    miss = Miss(structure, numbers, decode, unused_alike, unused_in_a_row)
    return _driver(config.cache_dir).plan_for(miss)
