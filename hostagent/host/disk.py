"""Room on a disk, and writing that survives a power cut."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """After a power cut the file is whole: the old one or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def free_bytes(folders: Iterable[Path]) -> dict[str, int]:
    """For each disk that these folders are on, or would be."""
    existing = (next(it for it in (folder, *folder.parents) if os.path.exists(it)) for folder in folders)  # noqa: PTH110
    return {str(it): shutil.disk_usage(it).free for it in {it.stat().st_dev: it for it in existing}.values()}
