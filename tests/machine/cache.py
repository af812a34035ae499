"""Builds each slow thing once, and keeps it outside the checkout."""

import fcntl
import hashlib
import os
import shutil
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hostagent-tests"


def cached(name, inputs, build):
    """Return the folder that `build(folder)` fills. It is built again when `inputs` change."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(item.read_bytes() if isinstance(item, Path) else str(item).encode())
    folder = CACHE / f"{name}.{digest.hexdigest()[:12]}"
    complete = folder / ".complete"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f".{name}.lock").open("w") as lock:
        # Another worker may be building it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"Building {name} in {folder}", file=sys.stderr, flush=True)
            for outdated in CACHE.glob(f"{name}.*"):
                shutil.rmtree(outdated)
            folder.mkdir(parents=True)
            build(folder)
            complete.touch()
    return folder
