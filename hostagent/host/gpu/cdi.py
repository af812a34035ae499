"""The CDI files through which Podman hands GPUs to containers."""

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from hostagent.findings import Finding

FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))
KIND = "nvidia.com/gpu"
_FIX = "Write the CDI file again: sudo nvidia-ctk cdi generate --output="


def problems(gpus: Sequence[str], folders: Sequence[Path]) -> Iterator[Finding]:
    """What would stop Podman from handing over these GPUs."""
    if not gpus:
        return
    devices: dict[str, tuple[Path, list[str]]] = {}
    # As in Podman, a later folder outranks an earlier one.
    for path in _files(folders):
        try:
            devices |= {name: (path, needs) for name, needs in _devices(path.read_bytes()).items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            yield Finding("cdi-unreadable", f"{path} isn't a readable CDI file.", f"{_FIX}{path}", "warning")
    for gpu in gpus:
        if gpu not in devices:
            known = f" They name: {', '.join(devices)}." if devices else ""
            # The first folder outlasts a reboot.
            fix = f"Check gpus in the profile. {_FIX}{folders[0]}/nvidia.yaml"
            yield Finding("gpu-device-missing", f"No CDI file names {KIND}={gpu}.{known}", fix)
            continue
        path, needs = devices[gpu]
        if gone := next((need for need in needs if not Path(need).exists()), None):
            message = f"{path} names {gone}, which doesn't exist; the driver may have changed."
            yield Finding("cdi-stale", message, f"{_FIX}{path}")
            return


def lost_at_reboot(gpus: Sequence[str], folders: Sequence[Path]) -> Iterator[Finding]:
    """For a host where no service writes the file at boot."""
    if not any(problems(gpus, folders)) and any(problems(gpus, folders[:1])):
        message = f"The CDI file is in {folders[-1]}, and nothing writes it again after a reboot."
        yield Finding("cdi-volatile", message, f"{_FIX}{folders[0]}/nvidia.yaml", "warning")


def _files(folders: Sequence[Path]) -> Iterator[Path]:
    paths = (path for folder in folders for path in sorted(folder.glob("*")))
    return (path for path in paths if path.suffix in (".yaml", ".json"))


@functools.lru_cache(maxsize=8)
def _devices(content: bytes) -> dict[str, list[str]]:
    """Each device, with the host's files that it needs."""
    spec = json.loads(content) if content.lstrip().startswith(b"{") else yaml.safe_load(content)
    if spec["kind"] != KIND:
        return {}
    return {str(device["name"]): [*_host_paths(spec), *_host_paths(device)] for device in spec["devices"]}


def _host_paths(owner: dict[str, Any]) -> list[str]:
    edits = owner.get("containerEdits") or {}
    items = [*(edits.get("deviceNodes") or ()), *(edits.get("mounts") or ())]
    return [path for item in items if (path := item.get("hostPath") or item.get("path", "")).startswith("/")]
