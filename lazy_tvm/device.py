"""`torch.tvm`: what users of `torch.cuda` expect of a device."""

from __future__ import annotations

import torch

from lazy_tvm._extension import _C

# Activation checkpointing saves a device's random state only if it says that it is initialised.
_initialized = True
_is_in_bad_fork = _C.in_bad_fork
default_generators = (_C.default_generator(),)

Device = torch.device | str | int | None


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def synchronize(device: Device = None) -> None:
    _C.synchronize("synchronize")


def manual_seed(seed: int) -> None:
    default_generators[0].manual_seed(int(seed))


manual_seed_all = manual_seed


def get_rng_state(device: Device = None) -> torch.Tensor:
    return default_generators[0].get_state()  # type: ignore[no-any-return]


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    default_generators[0].set_state(new_state)
