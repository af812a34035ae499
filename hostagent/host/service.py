"""A service's own side of systemd's protocols: its socket and its notifications."""

import os
import socket

FIRST_PASSED_DESCRIPTOR = 3


class Service:
    """Takes systemd's variables out of the environment, so that no child process answers for it."""

    def __init__(self) -> None:
        self._notify_socket = os.environ.pop("NOTIFY_SOCKET", None)
        self.watchdog_s = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        is_activated = os.environ.pop("LISTEN_PID", "") == str(os.getpid())
        self.listener = socket.socket(fileno=FIRST_PASSED_DESCRIPTOR) if is_activated else None

    def notify(self, state: str) -> None:
        if address := self._notify_socket:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state.encode(), f"\0{address[1:]}" if address.startswith("@") else address)

    def inherited(self) -> dict[str, str]:
        """For a process that is to take this one's place."""
        return {"NOTIFY_SOCKET": self._notify_socket} if self._notify_socket else {}
