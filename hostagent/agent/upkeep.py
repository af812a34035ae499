"""Between operations: recovers an interrupted switch, and follows changes to the configuration."""

import math
import threading
import time
from typing import Any

import structlog

from hostagent.agent.parts import Parts
from hostagent.agent.progress import Progress, as_failure
from hostagent.agent.switch import retention
from hostagent.agent.switch.lock import HostLock
from hostagent.agent.switch.operations import Operations
from hostagent.config.folder import fingerprint, load_host
from hostagent.config.host import Metrics
from hostagent.findings import Failure
from hostagent.host.unit_files import install_wait_ready

LOOK_INTERVAL_S = 2
RETRY_INTERVAL_S = 30

log = structlog.get_logger()


class Upkeep:
    def __init__(self, parts: Parts, lock: HostLock, operations: Operations, wanted: threading.Event) -> None:
        self._parts, self._lock, self._operations, self._wanted = parts, lock, operations, wanted
        self._metrics: tuple[Metrics, Any] | None = None

    def start(self) -> None:
        """Returns once no client can get ahead of the recovery."""
        has_lock = threading.Event()
        threading.Thread(target=self._run, args=(has_lock,), daemon=True).start()
        has_lock.wait()

    def _run(self, has_lock: threading.Event) -> None:
        while True:
            seen = fingerprint(self._parts.locations.config)
            self._wanted.clear()
            retry_at = math.inf if self.tidy(has_lock) else time.monotonic() + RETRY_INTERVAL_S
            while not self._wanted.wait(LOOK_INTERVAL_S):
                if time.monotonic() > retry_at or fingerprint(self._parts.locations.config) != seen:
                    break

    def tidy(self, has_lock: threading.Event) -> bool:
        try:
            is_recovering = not has_lock.is_set() and self._parts.store.in_flight()
            with self._lock.held(
                "recovering an interrupted switch" if is_recovering else None, Progress(), wait=True
            ):
                has_lock.set()
                self._operations.recover()
                install_wait_ready(self._parts.locations.state)
                retention.hold_models(self._parts)
                self._parts.units.sync()
                self._parts.units.reload()
                self._parts.gateways.settle()
            self._serve_metrics()
        except Exception as error:
            log.error("upkeep failed", cause=str(as_failure(error)))
            has_lock.set()
            return False
        return not (self._parts.units.findings or self._parts.gateways.findings)

    def _serve_metrics(self) -> None:
        host = load_host(self._parts.locations.config)
        if host and self._metrics and self._metrics[0] != host.metrics:
            (_, server), self._metrics = self._metrics, None
            server.shutdown()
            server.server_close()
        if host and host.metrics and not self._metrics:
            # Imported here, so that a host without Prometheus doesn't pay for it.
            from hostagent.agent.api import metrics

            try:
                self._metrics = host.metrics, metrics.serve(self._parts, host.metrics)
            except OSError as error:
                message = f"Can't serve metrics on port {host.metrics.port}: {error.strerror}."
                raise Failure.of("port-taken", message, "Change metrics.port in host.yaml.") from error
