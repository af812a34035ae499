"""Whether a port is free, and which container holds it."""

import re
import socket
import subprocess
from collections.abc import Sequence

from hostagent.host.podman import ContainerSummary


def bind_error(address: str, port: int) -> OSError | None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
    except OSError as error:
        return error
    return None


def holder(port: int, containers: Sequence[ContainerSummary]) -> ContainerSummary | None:
    if published := next((it for it in containers if port in it.ports), None):
        return published
    # On the host's network nothing is published, but the socket is in the container's cgroup.
    try:
        command = ["ss", "--no-header", "--listening", "--tcp", "--numeric", "--cgroup", f"sport = :{port}"]
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    ids = re.findall(r"libpod-(?:payload-)?([0-9a-f]{64})", listing)
    return next((it for it in containers if it.id in ids), None)
