"""What firewalld means for a model's port."""

import re
from collections.abc import Iterator
from pathlib import Path

from hostagent.findings import Finding

RUNNING = Path("/run/firewalld")
SETTINGS = Path("/etc/firewalld/firewalld.conf")


def forbids_publishing() -> bool:
    """Root's Podman then refuses every port, on loopback too. Only root may read the setting."""
    try:
        settings = SETTINGS.read_text(errors="replace") if RUNNING.exists() else ""
    except OSError:
        return False
    return bool(re.search(r"(?im)^\s*StrictForwardPorts\s*=\s*(yes|true)\s*$", settings))


def publishing_problems(profile: str, is_forbidden: bool) -> Iterator[Finding]:
    if is_forbidden:
        message = f"firewalld has StrictForwardPorts=yes, so Podman can't publish the port of {profile}."
        yield Finding("port-forbidden", message, "Set `network: host` in the profile.", profile=profile)


def opening(port: int) -> str:
    """With no reload, which would drop the rules that running containers depend on."""
    command = f"sudo firewall-cmd --add-port={port}/tcp"
    return f"{command} && {command} --permanent"
