"""Revisions as Quadlet files."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hostagent.base.sizes import KIB
from hostagent.config.profile import Mount
from hostagent.locations import SERVING_FOLDER, server_name
from hostagent.revision import ModelFile, Revision, cache_volume, model_mounts, socket_address
from hostagent.runtimes import RUNTIMES
from hostagent.runtimes.base import CACHE_FOLDER

MARKER = "# Written by hostagent."
PROFILE_LABEL = "io.hostagent.profile"
STOP_TIMEOUT_S = 30
RESTART_PAUSE_S = 5
PARK_TIMEOUT_S = 180
# For a wake that fails, before the cold start begins.
WAKE_TIMEOUT_S = 300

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
    may_sleep: bool = False


def unit_name(profile: str) -> str:
    return f"model@{profile}.service"


def server_unit(revision: Revision) -> str:
    """The unit that has the server's processes and its log."""
    apart = f"{server_name(revision.profile, revision.id)}.service"
    return apart if revision.is_apart else unit_name(revision.profile)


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
    """`locate` gives the path to mount for a model's file.

    For a revision that is set apart, this is a thin service, and `render_server` gives the container.
    """
    unit, service = _unit(revision, neighbours), _service(revision, state, neighbours)
    install: Section = [("WantedBy", "default.target")] if at_boot else []
    if revision.is_apart:
        return _text({"Unit": unit, "Service": service, "Install": install})
    container = _container(revision, model_mounts(revision, locate))
    return _text(
        {
            "Unit": unit,
            "Container": container,
            "Service": service,
            "Quadlet": _quadlet(revision),
            "Install": install,
        }
    )


def render_all(
    revision: Revision,
    neighbours: Mapping[str, Neighbour],
    state: Path,
    at_boot: bool = False,
    locate: Callable[[ModelFile], str] | None = None,
) -> str:
    """For showing: the profile's unit, and then that of a server which is set apart."""
    text = render(revision, neighbours, state, at_boot, locate)
    return f"{text}\n{render_server(revision, state, locate)}" if revision.is_apart else text


def render_server(revision: Revision, state: Path, locate: Callable[[ModelFile], str] | None = None) -> str:
    """It is never restarted by itself: its thin unit ends with it, and starts it again."""
    remember = [("ExecStartPost", f"-{_standby(revision, state, 'remember')}")] * bool(revision.standby)
    service: Section = [
        ("ExecStartPost", _wait_ready(revision, state)),
        *remember,
        ("RuntimeDirectory", f"{SERVING_FOLDER}/{server_name(revision.profile, revision.id)}"),
        *_limits(revision.start_timeout_s, STOP_TIMEOUT_S + 30),
    ]
    unit: Section = [
        ("Description", f"Server of {revision.profile} (revision {revision.id})"),
        ("StartLimitIntervalSec", 0),
    ]
    container = _container(revision, model_mounts(revision, locate))
    return _text({"Unit": unit, "Container": container, "Service": service, "Quadlet": _quadlet(revision)})


def _quadlet(revision: Revision) -> Section:
    """Quadlet waits for the network by default, which would hold up a boot without one."""
    return [("DefaultDependencies", "false")] if revision.is_loopback else []


def _text(sections: Mapping[str, Section]) -> str:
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
        ("ContainerName", revision.container_name),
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
    entries += [
        ("Environment", _word(f"{name}={value}")) for name, value in (*revision.env, *_bytecode(revision))
    ]
    entries += [("Secret", f"{secret},type=env,target={name}") for name, secret in revision.secrets]
    if revision.entrypoint:
        entries.append(("Entrypoint", _literal(json.dumps(revision.entrypoint, separators=(",", ":")))))
    if revision.args:
        entries.append(("Exec", _words(revision.args)))
    return entries


def _bytecode(revision: Revision) -> list[tuple[str, str]]:
    """An image has no compiled Python, so each start would compile it all again.

    It is no part of the revision, since it changes nothing but the time of a start.
    """
    variable = RUNTIMES[revision.runtime].bytecode_variable
    if (
        not variable
        or variable in dict(revision.env)
        or cache_volume(revision.profile) not in revision.volumes
    ):
        return []
    # By image, because Python tells an outdated file only by its size and time.
    return [(variable, f"{CACHE_FOLDER}/bytecode/{(revision.image.id or 'image')[:12]}")]


def _service(revision: Revision, state: Path, neighbours: Mapping[str, Neighbour]) -> Section:
    folder, script = f"{SERVING_FOLDER}/{revision.profile}", _words(["/bin/bash", str(state / "standby")])
    if revision.is_apart:
        entries: Section = [
            ("ExecStartPre", _standby(revision, state, "wake")),
            ("ExecStart", f"{script} follow"),
            ("ExecStop", f"-{script} park"),
            ("ExecStopPost", f"-{script} tidy %n"),
            *_limits(revision.start_timeout_s + WAKE_TIMEOUT_S, PARK_TIMEOUT_S),
        ]
    else:
        # Holds the unit in "activating" until the server answers. Notify=healthy would wait on a timer.
        entries = [
            ("ExecStartPost", _wait_ready(revision, state)),
            *_limits(revision.start_timeout_s, STOP_TIMEOUT_S + 30),
        ]
    others = (
        neighbour for name, neighbour in neighbours.items() if name != revision.profile or revision.is_apart
    )
    if any(other.may_sleep and may_share_gpu(revision.gpus, other.gpus) for other in others):
        entries.append(("ExecStopPost", f"-{script} make-room %n"))
    return [
        *entries,
        # Tells a gateway what answers, whoever started it and with no daemon. systemd removes it on a stop.
        ("RuntimeDirectory", folder),
        *[("ExecStartPost", f"/bin/touch %t/{folder}/{revision.id}")] * bool(revision.front),
        # Not on-failure: a server may exit with 0 when its engine dies.
        ("Restart", "always"),
        ("RestartSec", RESTART_PAUSE_S),
    ]


def _limits(start_timeout_s: int, stop_timeout_s: int) -> Section:
    return [
        ("TimeoutStartSec", start_timeout_s),
        ("TimeoutStopSec", stop_timeout_s),
        ("SuccessExitStatus", 143),
    ]


def _wait_ready(revision: Revision, state: Path) -> str:
    return _words(
        [
            "/bin/bash",
            str(state / "wait-ready"),
            revision.local_address,
            str(revision.port),
            revision.health_path,
        ]
    )


def _standby(revision: Revision, state: Path, verb: str) -> str:
    """`host/standby` explains the arguments."""
    key_variable = RUNTIMES[revision.runtime].api_key_variable
    command = ["/bin/bash", str(state / "standby"), verb, server_unit(revision), revision.container_name]
    folder = f"%t/{SERVING_FOLDER}/{server_name(revision.profile, revision.id)}"
    settings = [
        revision.standby or "none",
        revision.server_url,
        revision.health_path if revision.probe == "health" else "-",
        key_variable if key_variable and key_variable in dict(revision.secrets) else "-",
        str(revision.weights_bytes // KIB),
    ]
    return f"{_words(command)} {folder} {_words(settings)}"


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
