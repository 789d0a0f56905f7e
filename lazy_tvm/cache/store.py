"""Plans and kernels by key, on disk and loaded."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import json
import struct
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lazy_tvm.cache.claims import Claims
from lazy_tvm.cache.disk import Folder
from lazy_tvm.targets import Binary, Loaded, Target

_PACKAGE = Path(__file__).parent.parent
_HEADER = struct.Struct("<qq")


@dataclass
class LoadedKernel:
    function: Loaded
    tasks: int
    cost: int


@functools.cache
def _version(fingerprint: str, source: Path) -> str:
    """Covers our own source under a folder, so that no edit can meet what was built before it."""
    digest = hashlib.sha256(f"{fingerprint} {torch.__version__}".encode())
    for package in ("apache-tvm", "apache-tvm-ffi"):
        digest.update(importlib.metadata.version(package).encode())
    for path in sorted(source.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


class Store:
    def __init__(self, root: Path, target: Target, limit: Callable[[], int]) -> None:
        self._target, machine = target, target.fingerprint()
        self._root, self._limit = root, limit
        self._plans = Folder(root, f"plans-{_version(machine, _PACKAGE)}", limit)
        # A kernel's key describes it in full, so only the code generators can change its meaning.
        self._kernels = Folder(root, f"kernels-{_version(machine, _PACKAGE / 'targets')}", limit)
        # Plans own their kernels, so this is bounded as they are.
        self._loaded: weakref.WeakValueDictionary[str, LoadedKernel] = weakref.WeakValueDictionary()

    def plans(self, key: str) -> Iterator[dict[str, Any]]:
        """Those of one structure and one set of sizes, which differ in their other guards."""
        for name in self._plans.names(key):
            if (data := self._plans.read(name)) is not None:
                yield json.loads(data)

    def add_plan(self, key: str, plan: dict[str, Any]) -> None:
        data = json.dumps(plan, separators=(",", ":")).encode()
        self._plans.write(f"{key}/{hashlib.sha256(data).hexdigest()[:16]}", data)

    def kernel(self, key: str) -> LoadedKernel | None:
        if (kernel := self._loaded.get(key)) is not None:
            return kernel
        binary = self.read_kernel(key)
        return self.load_kernel(key, binary) if binary else None

    def claims(self) -> Claims:
        return Claims(self._root if self._limit() else None)

    def read_kernel(self, key: str) -> Binary | None:
        data = self._kernels.read(key)
        return None if data is None else Binary(data[_HEADER.size :], *_HEADER.unpack_from(data))

    def write_kernel(self, key: str, binary: Binary) -> None:
        self._kernels.write(key, _HEADER.pack(binary.tasks, binary.cost) + binary.code)

    def load_kernel(self, key: str, binary: Binary) -> LoadedKernel:
        kernel = LoadedKernel(self._target.load(binary.code), binary.tasks, binary.cost)
        self._loaded[key] = kernel
        return kernel
