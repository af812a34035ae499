"""Keeps the gateways in line with the store and the configuration."""

from __future__ import annotations

import contextlib
import grp
import os
import ssl
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from hostagent.agent.gateways import tables
from hostagent.agent.gateways.hold import Hold
from hostagent.agent.gateways.sockets import GatewayUnits
from hostagent.config.folder import Configuration
from hostagent.config.host import Host
from hostagent.findings import Failure, Finding
from hostagent.gateway.door import Door, installed_ns
from hostagent.host import ports
from hostagent.host.durable import replace_file
from hostagent.revision import Address, Revision, socket_address

if TYPE_CHECKING:
    from hostagent.agent.parts import Parts

GROUP = "hostagent-gateway"


class Gateways:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._locations = parts, parts.locations
        self._publishing = threading.Lock()
        self._renewed: set[str] = set()
        self.findings: tuple[Finding, ...] = ()

    def door(self, group: str) -> Door:
        return Door(self._locations, group)

    def units(self, group: str) -> GatewayUnits:
        return GatewayUnits(self._locations, self._parts.systemd, group)

    def hold(self, group: str, reason: str) -> Hold:
        return Hold(self.door(group), reason)

    def url(self, revision: Revision) -> str:
        settings = revision.front and self._parts.host().gateway_of(revision.group)
        return revision.url.replace("http:", "https:") if settings and settings.tls else revision.url

    def problems(self, target: Revision, outgoing: Revision | None) -> Iterator[Finding]:
        """For the checks before a switch."""
        if target.front:
            yield from self._unusable(self._parts.host(), target.group)
        elif outgoing and outgoing.front:
            message = f"This revision of {target.profile} has no gateway, so no key is asked for."
            yield Finding(
                "gateway-off", message, f"If host.yaml has one: hostagent switch {target.profile}", "warning"
            )

    def arrange(self, group: str, front: Address | None) -> None:
        """Gives the group's port to its gateway, or frees it for a server."""
        if front:
            self._secure(self._parts.host(), group)
            self.units(group).open(front)
        else:
            self.units(group).close()

    def publish(self) -> None:
        """Writes the tables. It needs no lock on the host, so a key is revoked even during a switch."""
        with self._publishing:
            configuration = self._parts.configuration()
            revisions = self._revisions()
            fronts = {it.group: it.front for it in revisions if it.front} | self._fronts(configuration)
            for group, front in fronts.items():
                if front or self.door(group).table_file.exists():
                    own = [it for it in revisions if it.group == group and it.front]
                    self._publish(
                        configuration,
                        group,
                        [*filter(None, [front]), *(it.front for it in own if it.front)],
                        own,
                    )

    def settle(self) -> None:
        """Between switches. The caller holds the lock."""
        configuration, findings = self._parts.configuration(), list[Finding]()
        fronts, committed = self._fronts(configuration), self._parts.store.committed()
        known = GatewayUnits.groups(self._locations)
        if known or any(fronts.values()):
            self.publish()
        for group in sorted(known | {name for name, front in fronts.items() if front}):
            try:
                findings += self._settle(configuration, group, fronts.get(group), committed.get(group))
            except Failure as error:
                findings += error.findings
        self.findings = tuple(findings)

    def _settle(
        self, configuration: Configuration, group: str, front: Address | None, committed: Revision | None
    ) -> Iterator[Finding]:
        units, host = self.units(group), configuration.host
        if front is None:
            if host:
                units.remove()
            return
        if host and (problems := list(self._unusable(host, group))):
            yield from problems
            return
        if units.port != front.port and (error := ports.bind_error(*front)):
            message = f"The gateway of {group} can't listen on {socket_address(*front)}: {error.strerror}."
            yield Finding("gateway-failed", message, "See `hostagent doctor`.", "warning")
            return
        if host:
            self._secure(host, group)
        units.open(front)
        units.start_at_boot(not committed or committed.front is not None)
        traffic, table = self.door(group).traffic(), self.door(group).table()
        if traffic and traffic.installed_ns != installed_ns() and group not in self._renewed:
            self._renewed.add(group)
            self._parts.systemd.reload_unit(units.service)
        if table and table.needs_key and not table.key_hashes:
            message = (
                f"The gateway of {group} asks for a key, and there is none, so it refuses every request."
            )
            yield Finding(
                "no-keys", message, "Run `hostagent key create NAME`, or set gateway.keys to off.", "warning"
            )

    def _secure(self, host: Host, group: str) -> None:
        if settings := host.gateway_of(group):
            self.units(group).secure(settings.tls)

    def _unusable(self, host: Host, group: str) -> Iterator[Finding]:
        if not self.units(group).is_installed or _group_id(self._locations.is_system) is None:
            message = "The gateway's units or its user aren't installed."
            yield Finding(
                "gateway-missing", message, "Install the package, or copy units/ and the sysusers file again."
            )
        if (settings := host.gateway_of(group)) and (tls := settings.tls):
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls.certificate, tls.key, password="")
            except OSError as error:
                message = f"{tls.certificate} and {tls.key} can't be used: {error.strerror}."
                yield Finding(
                    "tls-unusable", message, "Give a PEM certificate chain, and its key with no password."
                )

    def _fronts(self, configuration: Configuration) -> dict[str, Address | None]:
        """A gateway comes and goes with a switch, as all else does. An empty group follows its file."""
        host = configuration.host
        fronts = (
            {
                name: Address(*host.address_of(name)) if host.group(name).gateway else None
                for name in host.group_names
            }
            if host
            else {}
        )
        in_use = {**self._parts.store.committed(), **self._parts.units.running()}
        return fronts | {group: revision.front for group, revision in in_use.items()}

    def _revisions(self) -> list[Revision]:
        store = self._parts.store
        ids = (it for switch in store.in_flight() for it in (switch.revision, switch.previous_revision))
        return list(dict.fromkeys([*store.units().values(), *filter(None, map(store.find_revision, ids))]))

    def _publish(
        self, configuration: Configuration, group: str, fronts: list[Address], revisions: list[Revision]
    ) -> None:
        store, door, host = self._parts.store, self.door(group), configuration.host
        earlier = door.table()
        rules = tables.rules(configuration, group, earlier.rules if earlier else None)
        usual = store.committed().get(group)
        name = usual.profile if usual else None
        if not name and (rules.is_on_demand or rules.may_switch):
            last = store.committed_before(group, None)
            default = host.default_of(group) if host and group in host.group_names else None
            name = default or (last.profile if last else None)

        def api_key(revision: Revision) -> str | None:
            # A server keeps the key that it started with, and asking wakes Podman.
            known = (
                {it.revision: it.api_key for it in earlier.servers}
                if earlier and not store.in_flight()
                else {}
            )
            return known.get(revision.id) or self._parts.api_key(revision)

        is_exposed = not all(front.is_loopback for front in fronts)
        servers = tables.servers(configuration, group, revisions, api_key)
        if (table := tables.table(group, is_exposed, rules, servers, name, store.client_keys())) == earlier:
            return
        try:
            self._write(door, msgspec.json.encode(table))
        except OSError as error:
            message = f"Can't write {door.table_file}: {error.strerror}."
            raise Failure.of("gateway-failed", message, "Check that its disk has room.") from error

    def _write(self, door: Door, table: bytes) -> None:
        """The folder is closed to all but the gateway, since a table may hold a server's own key."""
        door.table_file.parent.mkdir(mode=0o750, exist_ok=True)
        self.share(door.table_file.parent, 0o750)
        for file, mode in ((door.hold_file, 0o640), (door.busy_file, 0o660)):
            if not file.exists():
                file.touch()
                self.share(file, mode)
        replace_file(door.table_file, table)

    def share(self, path: Path, mode: int) -> None:
        """With the gateway's user, who for an ordinary user's hostagent is that user."""
        group_id = _group_id(self._locations.is_system)
        if self._locations.is_system and group_id is not None:
            os.chown(path, -1, group_id)
        else:
            mode &= 0o700
        path.chmod(mode)


def _group_id(is_system: bool) -> int | None:
    with contextlib.suppress(KeyError):
        return grp.getgrnam(GROUP).gr_gid if is_system else os.getgid()
    return None
