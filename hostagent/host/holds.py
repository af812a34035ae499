"""Keeps pinned files of the hub's cache, which other tools share and clean.

Each file gets a hard link that those tools don't know of, and units mount that link. Its revision also gets
a ref, so that `hf cache prune` leaves it alone, even on a file system without hard links.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from hostagent.revision import Model, ModelFile

# Root's daemon and a user's may share a cache, and each lets go only of its own.
OWNER = f"hostagent-{os.getuid()}"

_CACHE = re.compile(r"(.*?)/(?:models--[^/]+/(?:blobs|snapshots)/.+|blobs/[0-9a-f]{2}/[0-9a-f]{64})")


def location(file: ModelFile) -> str:
    """Where to read the file: its hold, if it has one."""
    link = _link(file)
    return str(link) if link and os.path.isfile(link) else file.path  # noqa: PTH113


def hold(model: Model) -> None:
    """As far as the cache allows. One that is read-only can't be cleaned either."""
    for file in model.files:
        with contextlib.suppress(OSError):
            _hold_file(file)
    for ref in _refs(model):
        # A ref to a revision that is gone would make the cache count as corrupt.
        with contextlib.suppress(OSError):
            if not ref.exists() and (ref.parents[1] / "snapshots" / str(model.commit)).is_dir():
                ref.parent.mkdir(exist_ok=True)
                ref.write_text(str(model.commit))


def hold_only(needed: Iterable[Model], others: Iterable[Model]) -> None:
    """Lets go of everything else, in the caches of both."""
    models = set(needed)
    for model in models:
        hold(model)
    kept = {path for model in models for path in (*map(_link, model.files), *_refs(model))}
    for cache in {cache for model in {*models, *others} for cache in _caches(model)}:
        for path in {*cache.glob(f".{OWNER}/*"), *cache.glob(f"models--*/refs/{OWNER}-*")} - kept:
            with contextlib.suppress(OSError):
                path.unlink()


def _hold_file(file: ModelFile) -> None:
    link, source = _link(file), Path(file.path)
    # A damaged file that was downloaded again is another file under the same name.
    if link and source.stat().st_size == file.size_bytes and not (link.exists() and link.samefile(source)):
        link.parent.mkdir(exist_ok=True)
        (fresh := link.with_suffix(".new")).unlink(missing_ok=True)
        fresh.hardlink_to(source)
        fresh.replace(link)


def _link(file: ModelFile) -> Path | None:
    found = _CACHE.fullmatch(file.path)
    return found and Path(found[1], f".{OWNER}", hashlib.sha256(file.path.encode()).hexdigest()[:32])


def _caches(model: Model) -> set[Path]:
    return {Path(found[1]) for file in model.files if (found := _CACHE.fullmatch(file.path))}


def _refs(model: Model) -> Iterator[Path]:
    if model.repository and model.commit:
        for cache in _caches(model):
            yield cache / f"models--{model.repository.replace('/', '--')}/refs/{OWNER}-{model.commit[:12]}"
