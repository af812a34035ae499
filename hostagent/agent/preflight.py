"""Everything that can fail early, while the old model still serves."""

import errno
import shutil
import socket
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hostagent.agent import memory_check
from hostagent.agent.parts import Parts
from hostagent.agent.resolve import lost_weights
from hostagent.findings import Finding, Refused, has_error
from hostagent.host import cdi
from hostagent.host.podman import ContainerSummary
from hostagent.revision import Revision, socket_address
from hostagent.sizes import MIB, format_bytes

# Enough for the database, a unit and a container's writable layer, twice: a rollback needs them too.
MIN_FREE_BYTES = 128 * MIB


def check(parts: Parts, target: Revision, outgoing: Revision | None, force: bool) -> list[Finding]:
    """Refuses with every problem at once, or gives the warnings. `force` overrides only the memory budget."""
    parts.units.require_own_file(target.profile)
    containers = parts.podman.containers()
    findings = [
        *_group(parts, target),
        *_port(target, outgoing, containers),
        *_container_name(target, outgoing, containers),
        *_disk(parts),
        *_volumes(target),
        *_secrets(parts, target),
        *cdi.problems(target.gpus, parts.cdi_folders),
        *_way_back(outgoing),
        *_rejected_before(parts, target),
        *(replace(it, severity="warning") if force else it for it in memory_check.problems(parts, target)),
    ]
    findings = [replace(finding, profile=finding.profile or target.profile) for finding in findings]
    if has_error(findings):
        raise Refused(*findings)
    return findings


def _group(parts: Parts, target: Revision) -> Iterator[Finding]:
    """A profile has one unit, so it can't serve two groups."""
    elsewhere = [*parts.store.committed().values(), *parts.units.running().values()]
    for group in {it.group for it in elsewhere if it.profile == target.profile} - {target.group}:
        message = f"{target.profile} now belongs to {target.group}, but still serves the group {group}."
        yield Finding("group-changed", message, f"First run: hostagent stop --group {group}")


def _port(
    target: Revision, outgoing: Revision | None, containers: list[ContainerSummary]
) -> Iterator[Finding]:
    address = socket_address(target.address, target.port)
    is_held_by_outgoing = outgoing is not None and outgoing.port == target.port
    with socket.socket(socket.AF_INET6 if ":" in target.address else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((target.address, 0 if is_held_by_outgoing else target.port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                message = f"Can't listen on {address}: {error.strerror}."
                yield Finding("port-unusable", message, "Change listen or port in host.yaml.")
            elif holder := next((it.name for it in containers if target.port in it.ports), None):
                fix = f"Stop it (podman stop {holder}), or change the port in host.yaml."
                yield Finding("port-taken", f"{address} is held by the container {holder}.", fix)
            else:
                fix = f"Find the holder (ss -ltnp sport = :{target.port}), or change the port in host.yaml."
                yield Finding("port-taken", f"{address} is in use.", fix)


def _container_name(
    target: Revision, outgoing: Revision | None, containers: list[ContainerSummary]
) -> Iterator[Finding]:
    """Quadlet's `--replace` would destroy a container of the same name."""
    ours = (target.profile, outgoing.profile) if outgoing else (target.profile,)
    if any(it.name == target.container and it.profile not in ours for it in containers):
        message = f"A container named {target.container} exists, and isn't this profile's."
        fix = f"Remove it (podman rm -f {target.container}), or change container in the profile."
        yield Finding("container-taken", message, fix)


def _disk(parts: Parts) -> Iterator[Finding]:
    folders = (parts.locations.state, parts.locations.quadlets, parts.podman.storage)
    existing = (next(it for it in (folder, *folder.parents) if it.exists()) for folder in folders)
    for folder in {it.stat().st_dev: it for it in existing}.values():
        if (free := shutil.disk_usage(folder).free) < MIN_FREE_BYTES:
            message = (
                f"{folder} has {format_bytes(free)} free, and a switch needs {format_bytes(MIN_FREE_BYTES)}."
            )
            yield Finding("disk-full", message, "Free some space.")


def _volumes(target: Revision) -> Iterator[Finding]:
    for volume in target.volumes:
        if volume.source.startswith("/") and not Path(volume.source).exists():
            yield Finding("volume-missing", f"The volume {volume.source} doesn't exist.", "Create it.")


def _secrets(parts: Parts, target: Revision) -> Iterator[Finding]:
    for _, name in target.secrets:
        try:
            parts.podman.secret(name)
        except Refused as refusal:
            yield from refusal.findings


def _way_back(outgoing: Revision | None) -> Iterator[Finding]:
    if outgoing and (problem := lost_weights(outgoing)):
        message = f"{problem} A rollback wouldn't bring back the same weights."
        yield Finding(
            "rollback-at-risk", message, "Give new weights a new file name.", "warning", outgoing.profile
        )


def _rejected_before(parts: Parts, target: Revision) -> Iterator[Finding]:
    if rejection := parts.store.rejection(target.profile, str(target.image.id)):
        message = f"An upgrade once rejected this image: {rejection.reason}"
        yield Finding("image-rejected", message, "`hostagent rollback` goes back.", "warning")
