"""One change to the host's units at a time."""

import contextlib
import threading
import time
from collections.abc import Iterator

from hostagent.agent.progress import Progress
from hostagent.findings import Refused

CANCEL_POLL_S = 0.2


class HostLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_held = False
        self._holder: str | None = None
        self._since = 0.0
        self._yielding: Progress | None = None

    @contextlib.contextmanager
    def held(
        self, holder: str | None, progress: Progress, wait: bool, gives_way: bool = False
    ) -> Iterator[None]:
        """A holder of None is the daemon's own brief upkeep, for which everyone waits.

        One that `gives_way` is cancelled as soon as a client wants the lock.
        """
        with self._changed:
            announced = None
            while self._is_held:
                if self._yielding and holder:
                    self._yielding.cancel()
                elif self._holder and not wait:
                    message = f"Busy for {time.monotonic() - self._since:.0f} s with {self._holder}."
                    raise Refused.of("busy", message, "Add --wait to go next.")
                if self._holder and self._holder != announced:
                    announced = self._holder
                    progress.step("wait", f"Waiting for {announced}")
                self._changed.wait(CANCEL_POLL_S)
                progress.check()
            self._is_held, self._holder, self._since = True, holder, time.monotonic()
            self._yielding = progress if gives_way else None
        try:
            yield
        finally:
            with self._changed:
                self._is_held = False
                self._changed.notify_all()
