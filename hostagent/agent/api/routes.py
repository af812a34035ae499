"""The routes of the control socket, and the one route of the gateways' socket."""

import functools
import queue
import secrets
import socket
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from hostagent import __version__
from hostagent.agent.api import status
from hostagent.agent.api.transport import Answer, Call, Routes, Server
from hostagent.agent.gateway_control import keys
from hostagent.agent.gateway_control.on_demand import OnDemand, StartRequest
from hostagent.agent.gateway_control.publisher import share
from hostagent.agent.parts import Parts
from hostagent.agent.progress import Event, Progress, as_failure
from hostagent.agent.rehearsal.running import rehearse
from hostagent.agent.switch.operations import Operations, Request, RollbackRequest, SwitchRequest, report
from hostagent.agent.switch.resolve import Resolver
from hostagent.agent.tuning.operation import TuneRequest, tune
from hostagent.agent.upgrade.operations import BenchRequest, QualityRequest, UpgradeRequest, Upgrades
from hostagent.agent.watch import memory_check
from hostagent.agent.workers import in_background
from hostagent.config.host import MAIN_GROUP
from hostagent.exporting import endpoints, kserve
from hostagent.findings import Invalid
from hostagent.locations import server_name
from hostagent.quadlet import unit_name
from hostagent.revision import rebuild

Action = Callable[[Any, str, Progress], Mapping[str, Any]]
WITHOUT_DRY_RUN = ("pull", "bench", "quality", "cancel", "try", "tune")


def control_server(listener: socket.socket, operations: Operations, on_change: Callable[[], None]) -> Server:
    routes = {**_Questions(operations.parts).routes(), **_Changes(operations, on_change).routes()}
    return Server(listener, routes, operations.parts.locations.config)


def wake_server(parts: Parts, on_demand: OnDemand) -> Server:
    path, listener = parts.locations.wake_socket, socket.socket(socket.AF_UNIX)
    path.unlink(missing_ok=True)
    listener.bind(str(path))
    share(parts.locations, path, 0o660)
    listener.listen()
    routes = {"POST /v1/start": lambda call: on_demand.start(call.body(StartRequest).profile)}
    return Server(listener, routes, parts.locations.config)


class _Questions:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def routes(self) -> Routes:
        parts = self._parts
        return {
            "GET /v1/version": lambda _: {"version": __version__, "api": 1, "features": ["previews"]},
            "GET /v1/status": lambda _: status.status(parts),
            "GET /v1/profiles": lambda _: status.profiles(parts),
            "GET /v1/profiles/([^/]+)/unit": self._unit,
            "GET /v1/profiles/([^/]+)/kserve": self._kserve,
            "GET /v1/plan": lambda call: memory_check.plan(
                parts, call.query.get("profile"), "declared" in call.query
            ),
            "GET /v1/history": self._history,
            r"GET /v1/history/(\d{1,15})": self._switch,
            "GET /v1/logs": self._logs,
            "GET /v1/diagnosis": lambda call: status.diagnosis(parts, self._profile_to_read(call)),
            "GET /v1/speeds": lambda _: {"upgrade": (last := parts.store.last_upgrade()) and asdict(last)},
            "GET /v1/endpoints": lambda _: endpoints.describe(
                parts.configuration(), parts.store.client_keys()
            ),
            "GET /v1/checkup": lambda _: status.checkup(parts),
            "GET /v1/keys": lambda _: keys.listing(parts),
        }

    def _unit(self, _call: Call, name: str) -> Answer:
        configuration = self._parts.configuration()
        return {
            "unit": self._parts.units.render(
                Resolver(self._parts, configuration, name).local(), configuration
            )
        }

    def _kserve(self, call: Call, name: str) -> Answer:
        parts, configuration = self._parts, self._parts.configuration()
        placement = kserve.Placement(
            **{key: value for key, value in call.query.items() if key in ("claim", "cpus", "memory")}
        )
        # What has been proven here, and not whatever the tag names by now.
        earlier, profile = parts.store.units().get(name), configuration.profile(name)
        pins = rebuild(earlier, name, profile, configuration.valid_host(), parts.nvml.read)
        return kserve.export(pins, configuration, parts.nvml.read, placement)

    def _history(self, call: Call) -> Answer:
        store, limit, profile = self._parts.store, call.count("limit", 20), call.query.get("profile")
        return {
            "switches": [report(self._parts, switch) for switch in store.history(limit, profile)],
            "findings": [
                {**asdict(episode.finding), "opened_at": episode.opened_at, "cleared_at": episode.cleared_at}
                for episode in store.episodes(limit, profile)
            ],
        }

    def _switch(self, _call: Call, number: str) -> Answer:
        if switch := self._parts.store.switch(int(number)):
            return report(self._parts, switch)
        raise Invalid.of("unknown-switch", f"There is no switch {number}.", "See `hostagent history`.")

    def _logs(self, call: Call) -> Answer:
        name = self._profile_to_read(call)
        unit = f"{unit_name(name)} {server_name(name, '?' * 12)}.service"
        self._parts.journal.require_readable()
        entries = self._parts.journal.entries(unit, call.count("lines", 100), "follow" in call.query)
        return ({"event": "line", **asdict(entry)} if entry else None for entry in entries)

    def _profile_to_read(self, call: Call) -> str:
        return status.profile_to_read(self._parts, call.query.get("profile"), MAIN_GROUP)


class _Changes:
    def __init__(self, operations: Operations, on_change: Callable[[], None]) -> None:
        self._operations, self._on_change = operations, on_change

    def routes(self) -> Routes:
        operations, upgrades, parts = self._operations, Upgrades(self._operations), self._operations.parts
        actions: dict[str, tuple[type[Request], Action]] = {
            "switch": (SwitchRequest, upgrades.switch),
            "rollback": (RollbackRequest, operations.rollback),
            "stop": (Request, operations.stop),
            "pull": (Request, operations.pull),
            "cancel": (Request, operations.cancel),
            "bench": (BenchRequest, upgrades.bench),
            "quality": (QualityRequest, upgrades.quality),
            "upgrade": (UpgradeRequest, upgrades.upgrade),
            "tune": (TuneRequest, functools.partial(tune, operations)),
            "prune": (Request, upgrades.prune),
            "try": (Request, functools.partial(rehearse, parts)),
        }
        return {
            **{
                f"POST /v1/{name}": functools.partial(self._operate, name, *how)
                for name, how in actions.items()
            },
            r"POST /v1/operations/(\w+)/cancel": self._cancel,
            "POST /v1/keys": lambda call: self._changing(
                keys.create, parts, call.body(keys.KeyRequest), call.actor()
            ),
            "POST /v1/keys/([^/]+)/revoke": lambda _, name: self._changing(keys.revoke, parts, name),
        }

    def _operate(self, name: str, kind: type[Request], action: Action, call: Call) -> Answer:
        request, actor, key = call.body(kind), call.actor(), secrets.token_hex(8)
        if request.dry_run and name in WITHOUT_DRY_RUN:
            raise Invalid.of(
                "bad-request", f"{name} has no dry run, so nothing was done.", "Leave out dry_run."
            )
        # The operation never waits for the client, which may be suspended or gone.
        events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._operations.under_way[key] = progress = Progress(events.put)
        progress.purpose = None if name == "cancel" else f"{name} by {actor}"

        def operate() -> None:
            try:
                result = action(request, actor, progress)
            except Exception as error:
                result = as_failure(error).report()
            progress.emit("result", result=result)
            events.put(None)
            del self._operations.under_way[key]
            self._on_change()

        progress.emit("accepted", operation=key)
        in_background(operate)
        return iter(events.get, None)

    def _cancel(self, _call: Call, key: str) -> Answer:
        if progress := self._operations.under_way.get(key):
            progress.cancel()
        return {"cancelled": progress is not None}

    def _changing(self, change: Callable[..., Answer], *arguments: object) -> Answer:
        """Even a change that failed may have left something for the daemon's upkeep to finish."""
        try:
            return change(*arguments)
        finally:
            self._on_change()
