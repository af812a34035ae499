"""systemd, through D-Bus. Jobs are followed by signal, so a GLib main loop must be running."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import pydbus
from gi.repository import GLib

from hostagent.findings import Failure
from hostagent.host.unit_state import UnitDetails, UnitState

BUS_NAME = "org.freedesktop.systemd1"
RELOAD_TIMEOUT_S = 120


class Systemd:
    def __init__(self, is_system: bool, on_job_done: Callable[[str], None]) -> None:
        self._on_job_done = on_job_done
        self._jobs: dict[str, Future[str]] = {}
        self._jobs_lock = threading.Lock()
        with _explained("connect to systemd"):
            self._bus = pydbus.SystemBus() if is_system else pydbus.SessionBus()
            self._manager = self._bus.get(BUS_NAME)[f"{BUS_NAME}.Manager"]
            self._manager.JobRemoved.connect(self._job_removed)
            self._manager.Subscribe()

    def start(self, unit: str) -> Future[str]:
        """The job's result: `done`, `failed`, `canceled`, `timeout`, `dependency` or `skipped`."""
        with _explained(f"start {unit}"):
            return self._follow(self._manager.StartUnit, unit)

    def stop(self, unit: str) -> Future[str]:
        with _explained(f"stop {unit}"):
            return self._follow(self._manager.StopUnit, unit)

    def reset_failed(self, unit: str) -> None:
        # It fails for a unit that systemd has already forgotten.
        with contextlib.suppress(GLib.Error):
            self._manager.ResetFailedUnit(unit)

    def reload(self) -> None:
        with _explained("reload systemd"):
            self._manager.Reload(timeout=RELOAD_TIMEOUT_S)

    def reload_unit(self, unit: str) -> None:
        with _explained(f"reload {unit}"):
            self._manager.ReloadOrTryRestartUnit(unit, "replace")

    def set_enabled(self, unit: str, is_enabled: bool) -> None:
        with _explained(f"change whether {unit} starts at boot"):
            if is_enabled:
                self._manager.EnableUnitFiles([unit], False, True)
            else:
                self._manager.DisableUnitFiles([unit], False)

    def states(self, pattern: str) -> dict[str, UnitState]:
        with _explained("list units"):
            rows = self._manager.ListUnitsByPatterns([], [pattern])
        return {row[0]: UnitState(active=row[3], sub=row[4], job=row[8]) for row in rows}

    def details(self, unit: str) -> UnitDetails:
        with _explained(f"read {unit}"):
            path = self._manager.LoadUnit(unit)

            def get(interface: str, name: str) -> Any:
                # A proxy would fetch and parse the unit's whole interface first.
                arguments = GLib.Variant("(ss)", (f"{BUS_NAME}.{interface}", name))
                properties = "org.freedesktop.DBus.Properties"
                return self._bus.con.call_sync(
                    BUS_NAME, path, properties, "Get", arguments, None, 0, -1, None
                )[0]

            return UnitDetails(
                load_state=get("Unit", "LoadState"),
                source_path=get("Unit", "SourcePath"),
                invocation=bytes(get("Unit", "InvocationID")).hex() or None,
                active_since=get("Unit", "ActiveEnterTimestamp") / 1e6 or None,
                restarts=get("Service", "NRestarts"),
            )

    def _follow(self, enqueue: Callable[[str, str], str], unit: str) -> Future[str]:
        # The lock keeps a quick job's signal waiting until its path is known.
        with self._jobs_lock:
            return self._jobs.setdefault(enqueue(unit, "replace"), Future())

    def _job_removed(self, _number: int, path: str, unit: str, result: str) -> None:
        with self._jobs_lock:
            job = self._jobs.pop(path, None)
        if job:
            job.set_result(result)
        self._on_job_done(unit)


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except GLib.Error as error:
        cause = error.message.rpartition(": ")[2] if error.message.startswith("GDBus") else error.message
        raise Failure.of("systemd-error", f"Can't {action}: {cause}", "See `journalctl -e`.") from error
