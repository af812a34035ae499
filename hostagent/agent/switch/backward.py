"""What undoes each step of a switch.

After a crash nobody knows how far an undo had come. So each of these looks first whether it has anything
to do, and may run any number of times.
"""

from typing import Protocol

from hostagent.agent import standby, uses
from hostagent.agent.gateway_control import reaching
from hostagent.agent.gateway_control.keeper import UsesGateways
from hostagent.agent.switch import handover, overlap, starting, takeover
from hostagent.agent.switch.attempt import Attempt
from hostagent.agent.switch.handover import Handover
from hostagent.findings import Failure
from hostagent.quadlet import unit_name
from hostagent.revision import Revision


class Stopping(handover.Uses, uses.ModelUnits, Protocol): ...


class Withdrawing(uses.ModelUnits, uses.Logs, Protocol): ...


class Units(uses.ModelUnits, UsesGateways, Protocol): ...


class Restoring(takeover.Uses, uses.State, reaching.Uses, uses.Gpus, Protocol): ...


def stop_new(attempt: Attempt, parts: Stopping) -> None:
    # After a reboot, or an earlier round, the unit may already run the old revision again.
    if (target := attempt.target) and parts.units.is_installed(target):
        attempt.progress.step("undo", f"Withdrawing {target.profile}")
        if attempt.handover is None and target.gpus:
            attempt.handover = Handover(parts, target)
            attempt.is_new_on_gpus = not parts.units.state(target.profile).is_idle
        _let_finish(attempt, parts)
        parts.units.end(target)
        parts.systemd.reset_failed(unit_name(target.profile))


def await_memory(attempt: Attempt, _: object) -> None:
    """Memory that is late is waited for, but the old server is tried regardless."""
    was_on_gpus, attempt.is_new_on_gpus = attempt.is_new_on_gpus, False
    if was_on_gpus and attempt.handover and attempt.target and attempt.previous:
        attempt.handover.await_release(attempt.target, attempt.previous, lambda: None)


def restore_old(attempt: Attempt, parts: Restoring) -> None:
    """Returns only once what ran before answers. Where nothing ran, it returns once nothing does."""
    previous, target = attempt.previous, attempt.target
    if previous:
        _restore_revision(attempt, parts, previous)
    elif target:
        if parts.units.is_installed(target):
            parts.units.end(target)
        starting.explain(attempt, parts)
    if target and (displaced := attempt.record.displaced):
        attempt.progress.step("undo", f"Starting the container {displaced.name} again")
        with attempt.incidentally("close the gateway"):
            parts.gateways.arrange(target.group, None)
        attempt.while_undoing(lambda: takeover.restore(parts, displaced, target.start_timeout_s))


def stop_beside(attempt: Attempt, parts: Withdrawing) -> None:
    """Of a server that was started beside the old one, and that its profile's unit never took up."""
    target = attempt.target
    if target and target != attempt.previous and target.is_apart and not standby.is_parked(parts, target):
        if overlap.has_traffic(parts, target):
            _let_finish(attempt, parts)
        starting.explain(attempt, parts)
        if target in parts.units.servers.alive():
            parts.units.servers.stop(target)


def unstage_unit(attempt: Attempt, parts: Units) -> None:
    parts.units.sync(ending=attempt.record.group)
    if attempt.previous and attempt.previous.front:
        parts.gateways.publish()


def _let_finish(attempt: Attempt, parts: uses.ModelUnits) -> None:
    """After an overlap, clients are already on the server that is withdrawn."""
    if attempt.target and overlap.has_traffic(parts, attempt.target):
        with attempt.incidentally("let running requests finish"):
            attempt.report(*attempt.hold.drain(lambda: None))


def _restore_revision(attempt: Attempt, parts: Restoring, previous: Revision) -> None:
    name, expected_s = previous.profile, None
    with attempt.incidentally("look up how long a start takes"):
        expected_s = parts.store.last_start_s(name)
    if not parts.units.is_installed(previous):
        # While the unit runs another revision, starting it would do nothing.
        parts.units.stop(name)
        parts.units.put_back(previous)
    elif attempt.record.profile == name:
        parts.units.reload()
    with attempt.incidentally("arrange the gateway"):
        parts.gateways.arrange(previous.group, previous.front)
    try:
        await_start = starting.begin(parts, previous)
    except Failure:
        if not parts.units.state(name).is_ready:
            raise
    else:
        # The failed run's log is read while the old model loads, so that it costs no downtime.
        starting.explain(attempt, parts)
        # Only now, or that cause would seem to be the old model's.
        attempt.progress.step("undo", f"Restoring {name}", expected_s)
        try:
            starting.require_started(attempt, parts, previous, attempt.while_undoing(await_start))
        except Failure:
            # The next round then has the card to itself.
            starting.has_made_room(attempt, parts, previous)
            raise
    attempt.while_undoing(lambda: _ask(parts, previous))
    if previous.front:
        with attempt.incidentally("update the gateway"):
            parts.gateways.publish()
        attempt.while_undoing(lambda: reaching.await_gateway(parts, previous))


def _ask(parts: uses.ModelServers, revision: Revision) -> None:
    try:
        api_key = parts.api_key(revision)
    except Failure:
        # Without its key, the health check is all that the server can be asked.
        if not parts.servers.is_healthy(revision):
            raise
    else:
        parts.servers.verify(revision, api_key)
