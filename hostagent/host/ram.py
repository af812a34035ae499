"""The host's own memory."""

import re
from pathlib import Path

from hostagent.base.sizes import KIB


def available_bytes() -> int:
    return _field("MemAvailable")


def total_bytes() -> int:
    return _field("MemTotal")


def _field(name: str) -> int:
    found = re.search(rf"{name}: +(\d+)", Path("/proc/meminfo").read_text())
    return int(found[1]) * KIB if found else 0
