"""Frees what hostagent fetched and no kept revision needs. What anyone else put here stays."""

import fnmatch
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from hostagent.agent import uses
from hostagent.agent.switch import retention
from hostagent.host.disk import used_bytes
from hostagent.revision import cache_volume
from hostagent.state.records import Fetched


class Uses(retention.Uses, uses.Containers, Protocol): ...


def unneeded(parts: Uses) -> list[Fetched]:
    configuration, models = parts.configuration(), retention.kept_models(parts)
    images = {revision.image.id for revision in retention.kept_revisions(parts)}
    # What a profile's next switch would take, too.
    images |= {
        image.id
        for name in {profile.image for profile in configuration.profiles.values()}
        if (image := parts.podman.find(name))
    }
    images |= {
        image_id
        for name, image_id in parts.store.candidates().items()
        if name in configuration.profiles and not parts.store.rejection(name, image_id)
    }
    needed = {*images, *(file.path for model in models for file in model.files)}
    fetched = [item for item in parts.store.fetched() if item.id not in needed]
    return [item for item in fetched if item.kind != "model" or not _is_linked_by_others(item)]


def idle_caches(parts: Uses, of_every_profile: bool) -> Iterator[Fetched]:
    """Of the profiles that are gone, or of all whose server isn't alive. A start fills its cache again."""
    alive = (*parts.units.running().values(), *parts.units.servers.alive())
    configuration, revisions = (
        parts.configuration(),
        alive if of_every_profile else retention.kept_revisions(parts),
    )
    spared = {volume.source for revision in (*alive, *revisions) for volume in revision.volumes}
    spared |= {volume.source for profile in configuration.profiles.values() for volume in profile.volumes}
    spared |= set() if of_every_profile else {cache_volume(name).source for name in configuration.names}
    for name, folder in parts.podman.volumes().items():
        if fnmatch.fnmatchcase(name, cache_volume("?*").source) and name not in spared:
            yield Fetched("cache", name, name, used_bytes(folder))


def remove(parts: Uses, item: Fetched) -> None:
    if item.kind == "cache":
        parts.podman.remove_volume(item.name)
    elif item.kind == "image":
        parts.podman.remove(item.id, item.name)
    elif item.kind == "tag":
        parts.podman.untag(item.id, item.name)
    else:
        # The snapshot's link, the repository's blob, and where the cache shares blobs, the shared one.
        for link in map(Path, item.links):
            # One that leads elsewhere by now is someone else's.
            if link.resolve() == Path(item.id):
                if link.is_symlink():
                    (link.parent / link.readlink()).unlink(missing_ok=True)
                link.unlink(missing_ok=True)
        Path(item.id).unlink(missing_ok=True)
    parts.store.forget_fetched(item)


def _is_linked_by_others(item: Fetched) -> bool:
    repository = next(parent for parent in Path(item.links[0]).parents if parent.name.startswith("models--"))
    links = (repository / "snapshots").rglob("*")
    return any(str(link) not in item.links and str(link.resolve()) == item.id for link in links)
