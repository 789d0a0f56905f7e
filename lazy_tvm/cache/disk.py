"""A folder of checksummed entries. Whatever goes wrong with it costs only a recompile."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\0" + payload).digest()


class Folder:
    def __init__(self, root: Path, version: str) -> None:
        self._root, self._version = root, version

    def _path(self, name: str) -> Path:
        return self._root / self._version / name

    def names(self, group: str) -> list[str]:
        try:
            entries = sorted(os.listdir(self._path(group)))
        except OSError:
            return []
        return [f"{group}/{entry}" for entry in entries if not entry.startswith(".")]

    def read(self, name: str) -> bytes | None:
        try:
            data = self._path(name).read_bytes()
        except OSError:
            return None
        payload = data[_DIGEST_BYTES:]
        intact = data[:_DIGEST_BYTES] == _checksum(f"{self._version}/{name}", payload)
        return payload if intact else None

    def write(self, name: str, payload: bytes) -> None:
        path = self._path(name)
        with contextlib.suppress(OSError):
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(prefix=".", dir=path.parent)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_checksum(f"{self._version}/{name}", payload) + payload)
                os.replace(temporary, path)
            finally:
                Path(temporary).unlink(missing_ok=True)
