"""Which revisions and models the host must keep."""

from collections.abc import Iterator
from typing import Protocol

from hostagent.agent import uses
from hostagent.host import holds
from hostagent.revision import Model, Revision
from hostagent.runtimes import RUNTIMES


class Uses(uses.Settings, uses.State, uses.ModelUnits, Protocol): ...


def kept_revisions(parts: Uses) -> Iterator[Revision]:
    """Each unit's, and for each group the one that `rollback` would restore."""
    pulled, committed, running = parts.store.units(), parts.store.committed(), parts.units.running()
    yield from (*pulled.values(), *committed.values(), *running.values())
    for group in {*parts.host().group_names, *(revision.group for revision in pulled.values())}:
        if earlier := parts.store.committed_before(group, running.get(group) or committed.get(group)):
            yield earlier


def kept_models(parts: Uses) -> Iterator[Model]:
    """Those of the kept revisions, and what each profile's next switch would take."""
    for revision in kept_revisions(parts):
        yield from revision.models
    for profile in parts.configuration().profiles.values():
        runtime = RUNTIMES[profile.runtime]
        for reference in runtime.models(profile):
            if not reference.is_path and (model := parts.store.model(reference, runtime.weight_format)):
                yield model


def hold_models(parts: Uses) -> None:
    """Nothing is let go while a profile is broken or a switch is in flight: their needs aren't known."""
    configuration = parts.configuration()
    if configuration.broken or not configuration.host or parts.store.in_flight():
        for model in kept_models(parts):
            holds.hold(model)
    else:
        holds.hold_only(kept_models(parts), parts.store.models())
