"""What kernels need to know about the host processor, found without importing TVM."""

import functools
import platform
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class VectorUnit:
    bytes: int
    registers: int


@functools.cache
def _description() -> dict[str, str]:
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def features() -> list[str]:
    found = _description()
    return sorted((found.get("flags") or found.get("Features") or "").split())


def identity() -> str:
    """Differs between any two processors that might not run each other's code."""
    fields = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    names = [_description().get(field, "") for field in fields]
    return " ".join([platform.machine(), *names, *features()])


@functools.cache
def vector_unit() -> VectorUnit:
    if "avx512f" in features():
        return VectorUnit(bytes=64, registers=32)
    if "avx2" in features():
        return VectorUnit(bytes=32, registers=16)
    return VectorUnit(bytes=16, registers=32 if platform.machine() in ("aarch64", "arm64") else 16)
