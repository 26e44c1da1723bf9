"""scikit-build-core, asking pip for a torch only if the environment being installed into has none.

A build belongs to one torch version. Listing torch among the build requirements would fetch the newest one and
build for that, whichever the user has.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def _missing_torch() -> list[str]:
    probe = Path(__file__).with_name("torch_probe.py")
    found = subprocess.run([sys.executable, "-E", probe], capture_output=True, check=False)
    return [] if found.returncode == 0 else ["torch>=2.11"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _missing_torch()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _missing_torch()
