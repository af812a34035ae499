"""Revisions as Quadlet files."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hostagent.config.profile import Mount
from hostagent.locations import SERVING_FOLDER
from hostagent.revision import ModelFile, Revision, cache_volume, model_mounts, socket_address

MARKER = "# Written by hostagent."
PROFILE_LABEL = "io.hostagent.profile"
STOP_TIMEOUT_S = 30
RESTART_PAUSE_S = 5

Section = list[tuple[str, object]]

# A target waits for the units that it wants, unless they have no default dependencies. So a loading model
# would hold up the boot, and form a cycle with NVIDIA's refresh service where that follows the target.
_APART_FROM_THE_BOOT: Section = [
    ("DefaultDependencies", "no"),
    ("After", "sysinit.target basic.target firewalld.service"),
    ("Conflicts", "shutdown.target"),
    ("Before", "shutdown.target"),
]


class Neighbour(NamedTuple):
    """What one unit must know about the others."""

    group: str
    gpus: tuple[str, ...]


def unit_name(profile: str) -> str:
    return f"model@{profile}.service"


def file_name(profile: str) -> str:
    return f"model@{profile}.container"


def revision_id(text: str) -> str | None:
    """Of a file that `render` wrote."""
    found = re.search(r"^Description=.* \(revision (\w+)\)$", text, re.MULTILINE)
    return found[1] if found else None


def render(
    revision: Revision,
    neighbours: Mapping[str, Neighbour],
    state: Path,
    at_boot: bool = False,
    locate: Callable[[ModelFile], str] | None = None,
) -> str:
    """`locate` gives the path to mount for a model's file."""
    sections: dict[str, Section] = {
        "Unit": _unit(revision, neighbours),
        "Container": _container(revision, model_mounts(revision, locate)),
        "Service": _service(revision, state),
        # Quadlet waits for the network by default, which would hold up a boot without one.
        "Quadlet": [("DefaultDependencies", "false")] if revision.is_loopback else [],
        "Install": [("WantedBy", "default.target")] if at_boot else [],
    }
    lines = [f"{MARKER} Changes here are lost: edit the profile, or add a drop-in."]
    for name, entries in sections.items():
        if entries:
            lines += ["", f"[{name}]", *(f"{key}={value}" for key, value in entries)]
    return "\n".join(lines) + "\n"


def _unit(revision: Revision, neighbours: Mapping[str, Neighbour]) -> Section:
    others = sorted(name for name in neighbours if name != revision.profile)
    rivals = [name for name in others if neighbours[name].group == revision.group]
    # Any order between two units makes a stop finish before a start, and starts take turns.
    # Ordering by name can't form a cycle.
    earlier = [
        name
        for name in others
        if name < revision.profile
        and (neighbours[name].group == revision.group or may_share_gpu(revision.gpus, neighbours[name].gpus))
    ]
    state = f"revision {revision.id}" if revision.is_pinned else "not pulled yet"
    entries: Section = [("Description", f"Model {revision.profile} ({state})")]
    entries += _APART_FROM_THE_BOOT
    entries += [("Conflicts", unit_name(name)) for name in rivals]
    entries += [("After", unit_name(name)) for name in earlier]
    if revision.gpus:
        entries.append(("After", "nvidia-cdi-refresh.service"))
    if not revision.is_pinned:
        entries.append(("RefuseManualStart", "yes"))
    # Restarts back off instead, so that no start limit can block a rollback.
    return [*entries, ("StartLimitIntervalSec", 0)]


def may_share_gpu(ours: tuple[str, ...], theirs: tuple[str, ...]) -> bool:
    """An index and a UUID may be the same card."""
    return any(a == b or a.isdigit() != b.isdigit() for a in ours for b in theirs)


def _container(revision: Revision, weights: list[Mount]) -> Section:
    entries: Section = [
        ("ContainerName", revision.container),
        ("Image", revision.image.exact_name),
        ("Pull", "never"),
        ("Label", f"{PROFILE_LABEL}={revision.profile}"),
        ("LogDriver", "journald"),
        # As PID 1, a server that is still loading would ignore SIGTERM.
        ("RunInit", "true"),
        ("StopTimeout", STOP_TIMEOUT_S),
        # An image's own check may poll the wrong port. HealthCmd=none would still start its timer.
        ("PodmanArgs", "--no-healthcheck"),
    ]
    if revision.host_network:
        entries.append(("Network", "host"))
    else:
        entries.append(
            ("PublishPort", f"{socket_address(revision.address, revision.port)}:{revision.container_port}")
        )
    entries += [("AddDevice", f"nvidia.com/gpu={gpu}") for gpu in revision.gpus]
    if not revision.selinux_label:
        entries.append(("SecurityLabelDisable", "true"))
    if revision.shm_bytes:
        entries.append(("ShmSize", _size(revision.shm_bytes)))
    if revision.unlimited_processes:
        entries.append(("PidsLimit", -1))
    if revision.podman_args:
        entries.append(("PodmanArgs", _words(revision.podman_args)))
    # Podman hands a volume to the image's user only while it is empty, and the next may have another.
    cache = cache_volume(revision.profile)
    volumes = (replace(mount, options=("U",)) if mount == cache else mount for mount in revision.volumes)
    entries += [("Volume", _volume(mount)) for mount in (*weights, *volumes)]
    entries += [("Environment", _word(f"{name}={value}")) for name, value in revision.env]
    entries += [("Secret", f"{secret},type=env,target={name}") for name, secret in revision.secrets]
    if revision.entrypoint:
        entries.append(("Entrypoint", _literal(json.dumps(revision.entrypoint, separators=(",", ":")))))
    if revision.args:
        entries.append(("Exec", _words(revision.args)))
    return entries


def _service(revision: Revision, state: Path) -> Section:
    probe = [str(state / "wait-ready"), revision.local_address, str(revision.port), revision.health_path]
    folder = f"{SERVING_FOLDER}/{revision.profile}"
    return [
        # Holds the unit in "activating" until the server answers. Notify=healthy would wait on a timer.
        ("ExecStartPost", _words(["/bin/bash", *probe])),
        # Tells a gateway what answers, whoever started it and with no daemon. systemd removes it on a stop.
        ("RuntimeDirectory", folder),
        *[("ExecStartPost", f"/bin/touch %t/{folder}/{revision.id}")] * bool(revision.front),
        ("TimeoutStartSec", revision.start_timeout_s),
        ("TimeoutStopSec", STOP_TIMEOUT_S + 30),
        ("SuccessExitStatus", 143),
        # Not on-failure: a server may exit with 0 when its engine dies.
        ("Restart", "always"),
        ("RestartSec", RESTART_PAUSE_S),
    ]


def _size(size_bytes: int) -> str:
    for suffix, unit in (("g", 2**30), ("m", 2**20)):
        if size_bytes % unit == 0:
            return f"{size_bytes // unit}{suffix}"
    return str(size_bytes)


def _volume(mount: Mount) -> str:
    return _literal(":".join(filter(None, (mount.source, mount.target, ",".join(mount.options)))))


def _words(words: Iterable[str]) -> str:
    return " ".join(map(_word, words))


def _word(text: str) -> str:
    """Quoted by the rules of systemd.syntax(7), which are not the shell's."""
    if re.fullmatch(r"[\w@%$+=:,./-]+", text, re.ASCII):
        return _literal(text)
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
    return '"' + _literal(text.translate(str.maketrans(escapes))) + '"'


def _literal(text: str) -> str:
    """Quadlet passes % and $ on, and systemd would expand them."""
    return text.replace("%", "%%").replace("$", "$$")
