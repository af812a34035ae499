"""Clients' keys. Only their hashes are kept."""

import secrets
import time
from dataclasses import dataclass, replace
from typing import Protocol

from hostagent.agent import results, uses
from hostagent.agent.gateway_control.keeper import UsesGateways
from hostagent.agent.gateway_control.sockets import GatewayUnits
from hostagent.base.codec import Strict
from hostagent.config import values
from hostagent.config.host import require_group
from hostagent.findings import Failure, Finding, Invalid, Refused, suggest
from hostagent.gateway.table import Traffic, key_hash
from hostagent.state.records import Key

MAX_KEYS = 10_000


class Uses(uses.Settings, uses.State, UsesGateways, Protocol): ...


@dataclass(frozen=True)
class KeyRequest(Strict):
    name: str
    group: str | None = None


def create(parts: Uses, request: KeyRequest, actor: str) -> results.NewKey:
    host, keys = parts.configuration().valid_host(), parts.store.client_keys()
    if not values.NAME.fullmatch(request.name):
        raise Invalid.of("bad-name", f"A key can't be named {values.quoted(request.name)}.", values.NAME_RULE)
    if request.group:
        require_group(request.group, host.group_names)
    if len(keys) >= MAX_KEYS:
        raise Refused.of(
            "too-many-keys", f"There are {MAX_KEYS:,} keys already.", "Let several clients share one key."
        )
    if any(key.name == request.name and not key.revoked_at for key in keys):
        raise Refused.of(
            "key-exists", f"There is a key {request.name} already.", "Revoke it first, or use another name."
        )

    secret = f"hak_{secrets.token_urlsafe(32)}"
    parts.store.set_key(key := Key(request.name, key_hash(secret), time.time(), actor, request.group))
    parts.gateways.publish()
    findings = []
    for group in [request.group] if request.group else host.group_names:
        if not (settings := host.group(group).gateway) or settings.keys == "off":
            message = f"The group {group} asks for no key."
            findings.append(Finding("keys-unchecked", message, "Give it a gateway in host.yaml.", "warning"))
    return {**_shown(key), "key": secret, "findings": results.listed(findings)}


def revoke(parts: Uses, name: str) -> results.KeyResult:
    tables = (parts.gateways.door(group).table() for group in GatewayUnits.groups(parts.locations))
    accepted = {sha256 for table in tables if table for sha256 in table.key_hashes}
    # A key whose revocation never reached a gateway is revoked again.
    valid = {
        key.name: key for key in parts.store.client_keys() if not key.revoked_at or key.sha256 in accepted
    }
    if name not in valid:
        raise Invalid.of("unknown-key", f"There is no key {values.quoted(name)}.", suggest(name, valid))
    parts.store.set_key(key := replace(valid[name], revoked_at=valid[name].revoked_at or time.time()))
    try:
        parts.gateways.publish()
    except Failure as error:
        message = f"The gateway may still accept the key {name}."
        raise Failure(
            *error.findings, Finding("key-still-works", message, "Mend that, and revoke it again.")
        ) from error
    return _shown(key, last_uses(parts).get(key.sha256))


def listing(parts: Uses) -> results.Keys:
    used_at = last_uses(parts)
    keys = sorted(parts.store.client_keys(), key=lambda key: key.created_at)
    return {"keys": [_shown(key, used_at.get(key.sha256)) for key in keys]}


def last_uses(parts: Uses) -> dict[str, float]:
    """By hash: what is stored, and what the gateways have seen since they started."""
    used_at, known = parts.store.key_uses(), {key.sha256 for key in parts.store.client_keys()}
    for group in GatewayUnits.groups(parts.locations) if known else ():
        for sha256, at in (parts.gateways.door(group).traffic() or Traffic()).keys_used_at.items():
            if sha256 in known:
                used_at[sha256] = max(at, used_at.get(sha256, 0))
    return used_at


def _shown(key: Key, last_used_at: float | None = None) -> results.KeyResult:
    return results.KeyResult(
        name=key.name,
        created_at=key.created_at,
        actor=key.actor,
        group=key.group,
        revoked_at=key.revoked_at,
        last_used_at=last_used_at,
    )
