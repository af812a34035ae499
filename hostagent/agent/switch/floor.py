"""Where a trial takes place. It can give the host to either revision, while neither is committed."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from hostagent.agent import standby, uses
from hostagent.agent.gateway_control.keeper import UsesGateways
from hostagent.agent.switch import starting
from hostagent.agent.switch.attempt import Attempt, TwoSided
from hostagent.agent.switch.handover import Handover
from hostagent.revision import Revision


class Uses(standby.Uses, uses.ModelServers, uses.Logs, UsesGateways, Protocol): ...


class Floor:
    def __init__(self, attempt: Attempt, parts: Uses) -> None:
        assert attempt.target
        self._attempt, self._parts = attempt, parts
        self.old, self.new = attempt.previous, attempt.target
        self.is_shared = attempt.record.was_overlapped
        """Whether both are awake. The old one then has the clients."""
        self._serving = self.new

    @property
    def has_wakes(self) -> bool:
        """Whether a change of turns takes seconds."""
        return bool(self.old and self.new.standby and standby.is_parked(self._parts, self.old))

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Clients of a shared floor wait only meanwhile. On any other, the switch holds them already."""
        if not self.is_shared:
            yield
            return
        with self._parts.gateways.hold(self.new.group, "an upgrade's trial") as hold:
            self._attempt.report(*hold.drain(self._attempt.progress.check))
            yield
            self._attempt.report(*hold.losses())

    def give_to(self, incoming: Revision) -> None:
        """A failure or a crash in the middle of this is undone like any other during a trial."""
        if self.is_shared or incoming == self._serving:
            return
        attempt, parts, is_new = self._attempt, self._parts, incoming == self.new
        verb = "Waking" if standby.is_parked(parts, incoming) else "Starting"
        attempt.begin(f"{verb} the {'new' if is_new else 'old'} image again")
        self._clear(self._serving, incoming)
        (parts.units.stage if is_new else parts.units.put_back)(incoming)
        parts.gateways.arrange(incoming.group, incoming.front)
        self._serving, attempt.is_new_on_gpus = incoming, is_new and bool(incoming.gpus)
        result = attempt.progress.run(starting.begin(parts, incoming))
        starting.require_started(attempt, parts, incoming, result)
        attempt.progress.run(lambda: parts.servers.verify(incoming, parts.api_key(incoming)))
        if incoming.front:
            parts.gateways.publish()

    def _clear(self, outgoing: Revision, incoming: Revision) -> None:
        attempt, parts, release = self._attempt, self._parts, Handover(self._parts, outgoing, incoming)
        if outgoing.standby:
            parts.units.stop(outgoing.profile)
        if not standby.is_parked(parts, outgoing):
            parts.units.end(outgoing)
            release.await_release(outgoing, incoming, attempt.progress.check)
        if sleepers := standby.in_the_way(parts, incoming):
            starting.take_off_standby(attempt, parts, sleepers, incoming)


def hold_trial(attempt: Attempt, parts: Uses) -> None:
    floor, trial = Floor(attempt, parts), attempt.trial
    if isinstance(trial, TwoSided):
        attempt.report(*trial.judge(floor.new, floor))
        floor.give_to(floor.new)
    elif trial:
        with floor.undisturbed():
            attempt.report(*trial(floor.new))
