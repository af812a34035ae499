"""The kernel's messages, through `journalctl`."""

import json
import math
import subprocess
import time

INTERVAL_S = 30
MAX_LINES = 1000


class KernelLog:
    def __init__(self) -> None:
        self._position = f"--since=@{time.time():.0f}"
        self._read_at = -math.inf

    def new_lines(self) -> list[str]:
        """The warnings and errors since the last call. Nothing for a user who may not read them."""
        if time.monotonic() - self._read_at < INTERVAL_S:
            return []
        self._read_at = time.monotonic()
        command = ["journalctl", "--dmesg", "--quiet", "--priority=warning", f"--lines={MAX_LINES}"]
        command += ["--output=json", "--output-fields=MESSAGE", self._position]
        try:
            output = subprocess.run(command, capture_output=True, timeout=INTERVAL_S).stdout
        except (OSError, subprocess.TimeoutExpired):
            return []
        entries = [json.loads(line) for line in output.splitlines()]
        if entries:
            self._position = f"--after-cursor={entries[-1]['__CURSOR']}"
        return [str(entry.get("MESSAGE")) for entry in entries]
