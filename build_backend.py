"""Setuptools' build backend, plus the choice of the torch to build against.

The extension works only with the torch release that it was compiled for. An isolated build hides
the environment being installed into, so we look for that environment's torch and compile against
it where it lies: nothing is downloaded, and nightly or source builds work too. Where there is none,
the build asks for `DEFAULT_TORCH`. Setting ``TORCH_VERSION`` overrides both. Whichever it is, the
wheel requires that release.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version
from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

DEFAULT_TORCH = "2.13.0"
OLDEST_TORCH = (2, 11)

# Importing torch would take seconds, and needs dependencies that a build has no use for.
_DESCRIBE_TORCH = """
import importlib.util, runpy
root = importlib.util.find_spec("torch").submodule_search_locations[0]
print(runpy.run_path(root + "/version.py")["__version__"], root, sep="\\n")
"""


@dataclass(frozen=True)
class Torch:
    version: Version
    root: Path | None = None  # None until it is installed

    @property
    def requirement(self) -> str:
        return f"torch=={self.version.public}"


def _installed_torches() -> Iterator[Torch]:
    # pip isolates a build by running the target's own Python with these two variables set.
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    unhidden = {name: value for name, value in os.environ.items() if name not in hiding}
    places = [(sys.executable, dict(os.environ)), (sys.executable, unhidden)]
    # Other front ends build in an environment of their own, so only the active one can be found.
    if active := os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX"):
        places.append((os.path.join(active, "bin", "python"), unhidden))
    for python, env in places:
        if not os.path.exists(python):
            continue
        answer = subprocess.run(
            [python, "-c", _DESCRIBE_TORCH], env=env, capture_output=True, text=True
        )
        if answer.returncode == 0:
            version, root = answer.stdout.splitlines()[-2:]
            yield Torch(Version(version), Path(root))


def choose_torch() -> Torch:
    asked = os.environ.get("TORCH_VERSION")
    wanted = Version(asked or DEFAULT_TORCH)
    fitting = (
        torch
        for torch in _installed_torches()
        if not asked or Version(torch.version.public) == Version(wanted.public)
    )
    chosen = next(fitting, Torch(wanted))
    if chosen.version.release < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        sys.exit(f"lazy_tvm needs torch {oldest} or newer, not {chosen.version}: upgrade it first.")
    return chosen


def _missing_torch() -> list[str]:
    torch = choose_torch()
    return [] if torch.root else [torch.requirement]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_wheel(config_settings), *_missing_torch()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_editable(config_settings), *_missing_torch()]
