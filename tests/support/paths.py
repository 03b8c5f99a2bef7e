"""Where the checkout is. This imports nothing of qconvert, so the peers' processes can use it."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]


def child_environment():
    """For a process that must find the checkout, installed or not."""
    paths = [ROOT, ROOT / "cli", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
