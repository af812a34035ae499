"""Between operations: recovers an interrupted switch, and follows changes to the configuration."""

import os
import threading
from pathlib import Path

import structlog

from hostagent.agent.lock import HostLock
from hostagent.agent.operations import Operations
from hostagent.agent.parts import Parts
from hostagent.agent.progress import Progress, as_failure
from hostagent.host.unit_files import install_wait_ready

LOOK_INTERVAL_S = 2
RETRY_INTERVAL_S = 30

log = structlog.get_logger()


class Upkeep:
    def __init__(self, parts: Parts, lock: HostLock, operations: Operations, wanted: threading.Event) -> None:
        self._parts, self._lock, self._operations, self._wanted = parts, lock, operations, wanted

    def start(self) -> None:
        """Returns once no client can get ahead of the recovery."""
        has_lock = threading.Event()
        threading.Thread(target=self._run, args=(has_lock,), daemon=True).start()
        has_lock.wait()

    def _run(self, has_lock: threading.Event) -> None:
        while True:
            seen = _fingerprint(self._parts.locations.config)
            self._wanted.clear()
            is_tidy = self._tidy(has_lock)
            while not self._wanted.wait(LOOK_INTERVAL_S if is_tidy else RETRY_INTERVAL_S):
                if not is_tidy or _fingerprint(self._parts.locations.config) != seen:
                    break

    def _tidy(self, has_lock: threading.Event) -> bool:
        try:
            is_recovering = not has_lock.is_set() and self._parts.store.in_flight()
            with self._lock.held(
                "recovering an interrupted switch" if is_recovering else None, Progress(), wait=True
            ):
                has_lock.set()
                self._operations.recover()
                install_wait_ready(self._parts.locations.state)
                self._parts.units.sync()
                self._parts.units.reload()
                self._parts.gateways.settle()
        except Exception as error:
            log.error("upkeep failed", cause=str(as_failure(error)))
            has_lock.set()
            return False
        return not (self._parts.units.findings or self._parts.gateways.findings)


def _fingerprint(folder: Path) -> object:
    try:
        with os.scandir(folder) as entries:
            return {
                entry.name: entry.is_file() and (entry.stat().st_ino, entry.stat().st_ctime_ns)
                for entry in entries
            }
    except OSError:
        return None
