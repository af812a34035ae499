"""Frees what hostagent fetched and no kept revision needs. What anyone else put here stays."""

from collections.abc import Iterator
from pathlib import Path

from hostagent.agent.parts import Parts
from hostagent.records import Fetched
from hostagent.revision import Revision
from hostagent.runtimes import RUNTIMES


def unneeded(parts: Parts) -> list[Fetched]:
    kept, configuration = list(_kept_revisions(parts)), parts.configuration()
    models = [model for revision in kept for model in revision.models]
    images = {revision.image.id for revision in kept}
    # What a profile's next switch would take, too.
    for profile in configuration.profiles.values():
        runtime = RUNTIMES[profile.runtime]
        models += filter(
            None, (parts.store.model(it, runtime.weight_format) for it in runtime.models(profile))
        )
    images |= {
        image.id
        for name in {it.image for it in configuration.profiles.values()}
        if (image := parts.podman.find(name))
    }
    needed = {*images, *(file.path for model in models for file in model.files)}
    fetched = [item for item in parts.store.fetched() if item.id not in needed]
    return [item for item in fetched if item.kind != "model" or not _is_linked_by_others(item)]


def remove(parts: Parts, item: Fetched) -> None:
    if item.kind == "image":
        parts.podman.remove(item.id, item.name)
    elif item.kind == "tag":
        parts.podman.untag(item.id, item.name)
    else:
        # The snapshot's link, the repository's blob, and where the cache shares blobs, the shared one.
        for link in item.links:
            if (path := Path(link)).is_symlink():
                (path.parent / path.readlink()).unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        Path(item.id).unlink(missing_ok=True)
    parts.store.forget_fetched(item)


def _kept_revisions(parts: Parts) -> Iterator[Revision]:
    """Each unit's, and for each group the one that `rollback` would restore."""
    pulled, committed, running = parts.store.units(), parts.store.committed(), parts.units.running()
    yield from (*pulled.values(), *committed.values(), *running.values())
    for group in {*parts.host().group_names, *(revision.group for revision in pulled.values())}:
        if earlier := parts.store.committed_before(group, running.get(group) or committed.get(group)):
            yield earlier


def _is_linked_by_others(item: Fetched) -> bool:
    repository = next(parent for parent in Path(item.links[0]).parents if parent.name.startswith("models--"))
    links = (repository / "snapshots").rglob("*")
    return any(str(link) not in item.links and str(link.resolve()) == item.id for link in links)
