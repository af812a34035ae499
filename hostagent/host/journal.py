"""Servers' logs, through `journalctl`."""

import json
import os
import select
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from hostagent.runtimes.causes import clean

# A start's facts are at the head of its log, and the cause of its death at the tail.
MAX_LINES = 5000
TIMEOUT_S = 60


@dataclass(frozen=True)
class Entry:
    time: float
    message: str


class Journal:
    def __init__(self, is_system: bool) -> None:
        self._command = [
            "journalctl",
            "--system" if is_system else "--user",
            "--quiet",
            "--all",
            "--no-pager",
        ]

    def run_log(self, invocation: str) -> list[str]:
        """The end of one run's log, with systemd's own remarks. Nothing where it can't be read."""
        command = [*self._command, "--output=cat", f"--lines={MAX_LINES}", *_matches(invocation)]
        try:
            output = subprocess.run(command, capture_output=True, timeout=TIMEOUT_S).stdout
        except (OSError, subprocess.TimeoutExpired):
            return []
        return [clean(line) for line in output.decode(errors="replace").splitlines() if line]

    def entries(self, unit: str, lines: int, follow: bool) -> Iterator[Entry | None]:
        """Gives None after each quiet second, so that the caller can notice that its reader has left."""
        command = [
            *self._command,
            "--output=json",
            "--output-fields=MESSAGE",
            f"--unit={unit}",
            f"--lines={lines}",
        ]
        with subprocess.Popen(
            [*command, *(["--follow"] if follow else [])], stdout=subprocess.PIPE
        ) as process:
            assert process.stdout
            try:
                pending = b""
                while True:
                    if not select.select([process.stdout], [], [], 1)[0]:
                        yield None
                    elif chunk := os.read(process.stdout.fileno(), 65536):
                        *complete, pending = (pending + chunk).split(b"\n")
                        yield from map(_entry, complete)
                    else:
                        return
            finally:
                process.kill()


def _matches(invocation: str) -> list[str]:
    return [
        f"_SYSTEMD_INVOCATION_ID={invocation}",
        "+",
        f"INVOCATION_ID={invocation}",
        "+",
        f"USER_INVOCATION_ID={invocation}",
    ]


def _entry(line: bytes) -> Entry:
    fields = json.loads(line)
    message = fields.get("MESSAGE") or ""
    # Text with control characters comes as a list of bytes.
    text = message if isinstance(message, str) else bytes(message).decode(errors="replace")
    return Entry(int(fields["__REALTIME_TIMESTAMP"]) / 1e6, clean(text))
