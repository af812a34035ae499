"""The daemon's own side of systemd's protocols: its socket, its notifications and its log."""

import os
import socket
from typing import Any

import structlog

FIRST_PASSED_DESCRIPTOR = 3
_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}


class Service:
    """Takes systemd's variables out of the environment, so that no child process answers for the daemon."""

    def __init__(self) -> None:
        self._notify_socket = os.environ.pop("NOTIFY_SOCKET", None)
        self.watchdog_s = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        is_activated = os.environ.pop("LISTEN_PID", "") == str(os.getpid())
        self.listener = socket.socket(fileno=FIRST_PASSED_DESCRIPTOR) if is_activated else None

    def notify(self, state: str) -> None:
        if address := self._notify_socket:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state.encode(), f"\0{address[1:]}" if address.startswith("@") else address)


def log_to_journal() -> None:
    """One line an event on standard output, with the priority prefix of sd-daemon(3)."""
    logfmt = structlog.processors.LogfmtRenderer(key_order=["event"], bool_as_flag=False)

    def render(logger: Any, method: str, event: Any) -> str:
        return f"<{_PRIORITIES.get(method, 3)}>{logfmt(logger, method, event)}"

    structlog.configure(
        processors=[structlog.processors.format_exc_info, render], cache_logger_on_first_use=True
    )
