"""What runs and what could, read from systemd each time, so that it is true after any `systemctl`."""

import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from hostagent import revision as revisions
from hostagent.agent import results, standby
from hostagent.agent.gateway_control.sockets import GatewayUnits
from hostagent.agent.parts import Parts
from hostagent.agent.switch import probation
from hostagent.agent.watch import memory_check
from hostagent.config.folder import Configuration
from hostagent.config.host import MAIN_GROUP
from hostagent.findings import Finding, Invalid
from hostagent.gateway.table import Traffic
from hostagent.host.unit_state import UnitState
from hostagent.planning.listing import list_profiles
from hostagent.planning.planner import Planner
from hostagent.planning.report import gpus_in_use
from hostagent.planning.shapes import Shapes
from hostagent.quadlet import server_unit, unit_name
from hostagent.revision import Revision
from hostagent.runtimes import RUNTIMES
from hostagent.runtimes.diagnosis import diagnose
from hostagent.state.records import STILL_TRYING


def status(parts: Parts) -> results.Status:
    configuration = parts.configuration()
    committed, running, states = parts.store.committed(), parts.units.running(), parts.units.states()
    in_flight = parts.store.in_flight()
    names = configuration.host.group_names if configuration.host else [MAIN_GROUP]
    groups, findings = [], [*parts.units.findings, *parts.gateways.findings, *parts.store.findings()]
    for name in dict.fromkeys([*names, *committed, *running]):
        revision = running.get(name) or committed.get(name)
        state = states.get(revision.profile, UnitState()) if revision else UnitState()
        groups.append(group := _group(parts, name, revision, state, committed.get(name)))
        if all(switch.group != name for switch in in_flight):
            findings += _unattended(parts, name)
            if revision and group["lent_to"] and group["state"] == "stopped":
                findings.append(_lent(revision, group["lent_to"], is_due=group["lent_to"] not in running))
            elif revision:
                findings += _findings(parts, configuration, revision, committed.get(name), group["state"])
    for switch in parts.store.failed_undos():
        findings += (found for found in switch.findings if found.code in ("rollback-failed", STILL_TRYING))
    if configuration.findings:
        message = f"The configuration has {len(configuration.findings)} error(s)."
        findings.append(Finding("configuration-broken", message, "See `hostagent check`.", "warning"))
    said = {(finding.code, finding.profile) for finding in findings}
    watched = (episode.finding for episode in parts.store.open_episodes())
    findings += (finding for finding in watched if (finding.code, finding.profile) not in said)
    planner = Planner(parts.host(), parts.nvml.read(), Shapes(None), parts.store.measurement)
    return {
        "groups": groups,
        "gpus": gpus_in_use(planner.budget_of(memory_check.in_use(parts))),
        "driver": planner.reading.driver,
        "switch": results.record_of(in_flight[0]) if in_flight else None,
        "switches": [results.record_of(switch) for switch in in_flight],
        "findings": results.listed(findings),
    }


def profiles(parts: Parts) -> dict[str, Any]:
    configuration, pulled, states = parts.configuration(), parts.store.units(), parts.units.states()
    committed = {revision.profile for revision in parts.store.committed().values()}
    rows = list_profiles(configuration, pulled)
    for row in rows:
        name, state = row["name"], states.get(row["name"], UnitState())
        row["committed"] = name in committed
        row["revision"] = pulled[name].id if name in pulled else None
        row["state"] = _state(state) if name in pulled or not state.is_idle else "not-pulled"
    return {"profiles": rows}


def _group(
    parts: Parts, name: str, revision: Revision | None, state: UnitState, committed: Revision | None
) -> results.GroupStatus:
    unit = parts.units.details(revision) if revision else None
    start = parts.store.start(revision.profile) if revision else None
    is_silent = revision and state.is_ready and not parts.servers.is_healthy(revision)
    term = probation.of(parts, revision, time.time(), {}) if revision else None
    pins = results.describe(revision) if revision else results.no_pins(name)
    return {
        "name": name,
        **pins,
        "committed": committed.profile if committed else None,
        "probation_until": term.ends_at if term else None,
        "standby": [
            {"profile": sleeper.profile, "revision": sleeper.id, "since": since}
            for sleeper, since in standby.parked(parts).items()
            if sleeper.group == name
        ],
        "lent_to": next((loan.borrower for loan in parts.store.loans() if loan.lender == name), None),
        "state": "not-answering" if is_silent else _state(state),
        "url": parts.gateways.url(revision) if revision else None,
        "gateway": _gateway(parts, name) if revision and revision.front else None,
        "since": unit.active_since if unit and state.is_ready else None,
        "restarts": unit.restarts if unit else 0,
        "start": asdict(start) if start and unit and start.invocation == unit.invocation else None,
    }


def _unattended(parts: Parts, group: str) -> Iterator[Finding]:
    """A rollback that the daemon made by itself stays in view until the operator has made a change."""
    for switch in parts.store.group_history(group, probation.RECORDS_READ):
        for finding in switch.findings:
            if finding.code == probation.FAILED:
                is_back = switch.outcome == "done"
                ending = "went back" if is_back else "couldn't go back"
                message = (
                    f"{finding.message} hostagent {ending} to {switch.profile} (revision {switch.revision})."
                )
                yield replace(finding, message=message, severity="warning" if is_back else "error")
                return
        if switch.outcome in ("done", "unchanged") and switch.kind not in probation.ROUTINE:
            return


def _lent(revision: Revision, borrower: str, is_due: bool) -> Finding:
    name = revision.profile
    if is_due:
        message = f"{name} lent its GPU to the group {borrower}, and hasn't come back yet."
        return Finding("gpu-lent", message, "If that lasts, see `hostagent history`.", "warning", name)
    message = f"{name} has lent its GPU to the group {borrower}, and comes back when that is idle."
    return Finding("gpu-lent", message, f"To end that now: hostagent stop --group {borrower}", "info", name)


def _gateway(parts: Parts, group: str) -> results.GatewayStatus:
    door = parts.gateways.door(group)
    table, traffic = door.table(), door.traffic() or Traffic()
    return {
        "on_demand": table.rules.is_on_demand if table else None,
        "needs_key": table.needs_key if table else None,
        "running": traffic.running,
        "waiting": traffic.waiting,
    }


def _state(state: UnitState) -> str:
    if state.is_ready:
        return "serving"
    if state.awaits_restart:
        return "restarting"
    if state.is_wanted:
        return "starting"
    return {"deactivating": "stopping", "failed": "failed"}.get(state.active, "stopped")


def _findings(
    parts: Parts, configuration: Configuration, shown: Revision, committed: Revision | None, state: str
) -> Iterator[Finding]:
    name = shown.profile
    logs = f"Read its log: hostagent logs {name}"
    if state == "not-answering":
        yield Finding("not-answering", f"{name} is up, but its health check fails.", logs, profile=name)
    elif state in ("restarting", "failed"):
        yield Finding("server-died", f"{name} has died.", logs, profile=name)
    elif state == "stopped" and (
        configuration.host is None or configuration.host.starts_at_boot(shown.group)
    ):
        message = f"{name} is committed, but was stopped; it comes back at boot."
        yield Finding(
            "stopped", message, f"Run `hostagent switch {name}`, or `hostagent stop`.", "warning", name
        )
    host = configuration.host
    if host and shown.group in host.group_names and host.group(shown.group).idle_s and not shown.front:
        message = f"idle has no effect on {name}, which has no gateway to start it again."
        yield Finding("idle-ignored", message, "Set gateway in host.yaml, and switch again.", "info", name)
    if shown != committed:
        at_boot = f"{committed.profile} comes back" if committed else "nothing starts"
        message = f"{name} was started outside hostagent; at boot {at_boot}."
        yield Finding("not-committed", message, f"To keep it: hostagent switch {name}", "warning", name)
    if name not in configuration.names and configuration.host:
        message = f"{name} has no file any more; it keeps its unit until it is replaced."
        yield Finding("profile-deleted", message, "Switch to another profile.", "info", name)
    elif _is_edited(parts, configuration, shown):
        message = f"{name} has changed since this revision was made."
        yield Finding("profile-edited", message, f"To apply it: hostagent switch {name}", "info", name)


def _is_edited(parts: Parts, configuration: Configuration, revision: Revision) -> bool:
    try:
        profile, host = configuration.profile(revision.profile), configuration.valid_host()
        return revisions.rebuild(revision, revision.profile, profile, host, parts.nvml.read) != revision
    except Invalid:
        return False


def profile_to_read(parts: Parts, name: str | None, group: str) -> str:
    """Whose log is meant: the named profile, or the one that runs, or the last that was tried."""
    if name:
        configuration = parts.configuration()
        if name not in configuration.names and not parts.store.history(1, name):
            configuration.profile(name)
        return name
    if revision := parts.units.running().get(group) or parts.store.committed().get(group):
        return revision.profile
    for switch in parts.store.history(20):
        if last := switch.profile or switch.previous_profile:
            return last
    raise Invalid.of("unknown-profile", "Nothing has run yet.", "Name a profile.")


def diagnosis(parts: Parts, name: str) -> dict[str, Any]:
    """Of a profile's last run."""
    tried = next((switch.revision for switch in parts.store.history(1, name) if switch.profile == name), None)
    is_running = parts.units.state(name).is_wanted
    last = (not is_running and parts.store.find_revision(tried)) or parts.units.installed(name)
    unit = server_unit(last) if last else unit_name(name)
    parts.journal.require_readable()
    if (invocation := parts.systemd.details(unit).invocation or parts.journal.last_invocation(unit)) is None:
        raise Invalid.of("no-log", f"The journal has no run of {name}.", f"Start it: hostagent switch {name}")
    head, tail = parts.journal.start_log(invocation), parts.journal.run_log(invocation)
    log = head if head == tail else [*head, *tail]
    if known := parts.units.installed(name) or parts.configuration().profiles.get(name):
        return diagnose(log, RUNTIMES[known.runtime], wants_gpu=known.gpus != ()).report()
    return diagnose(log).report()


def checkup(parts: Parts) -> dict[str, Any]:
    """The part of `doctor` that only the daemon can do."""
    held = {address.port for revision in parts.units.running().values() for address in revision.addresses}
    held |= {parts.gateways.units(group).port or 0 for group in GatewayUnits.groups(parts.locations)}
    findings = [
        *(parts.units.findings if parts.store.in_flight() else parts.units.drift()),
        *parts.gateways.findings,
    ]
    return {"ports": sorted(held), "findings": [asdict(finding) for finding in findings]}
