"""Which revisions and models the host must keep."""

from collections.abc import Iterator

from hostagent.agent.parts import Parts
from hostagent.host import holds
from hostagent.revision import Model, Revision
from hostagent.runtimes import RUNTIMES


def kept_revisions(parts: Parts) -> Iterator[Revision]:
    """Each unit's, and for each group the one that `rollback` would restore."""
    pulled, committed, running = parts.store.units(), parts.store.committed(), parts.units.running()
    yield from (*pulled.values(), *committed.values(), *running.values())
    for group in {*parts.host().group_names, *(revision.group for revision in pulled.values())}:
        if earlier := parts.store.committed_before(group, running.get(group) or committed.get(group)):
            yield earlier


def kept_models(parts: Parts) -> Iterator[Model]:
    """Those of the kept revisions, and what each profile's next switch would take."""
    for revision in kept_revisions(parts):
        yield from revision.models
    for profile in parts.configuration().profiles.values():
        runtime = RUNTIMES[profile.runtime]
        for reference in runtime.models(profile):
            if not reference.is_path and (model := parts.store.model(reference, runtime.weight_format)):
                yield model


def hold_models(parts: Parts) -> None:
    """What a broken profile needs can't be told, so nothing is let go while there is one."""
    configuration = parts.configuration()
    if configuration.broken or not configuration.host:
        for model in kept_models(parts):
            holds.hold(model)
    else:
        holds.hold_only(kept_models(parts), parts.store.models())
