"""Clients' keys. Only their hashes are kept."""

import secrets
import time
from dataclasses import asdict, dataclass, replace

from hostagent.agent.parts import Parts
from hostagent.agent.switch.operations import Result
from hostagent.base.codec import Strict
from hostagent.config import values
from hostagent.config.host import require_group
from hostagent.findings import Finding, Invalid, Refused, suggest
from hostagent.gateway.table import key_hash
from hostagent.state.records import Key

MAX_KEYS = 10_000


@dataclass(frozen=True)
class KeyRequest(Strict):
    name: str
    group: str | None = None


def create(parts: Parts, request: KeyRequest, actor: str) -> Result:
    host, keys = parts.configuration().valid_host(), parts.store.client_keys()
    if not values.NAME.fullmatch(request.name):
        raise Invalid.of("bad-name", f"A key can't be named {values.quoted(request.name)}.", values.NAME_RULE)
    if request.group:
        require_group(request.group, host.group_names)
    if len(keys) >= MAX_KEYS:
        raise Refused.of(
            "too-many-keys", f"There are {MAX_KEYS:,} keys already.", "Share one among alike clients."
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
    return {**_shown(key), "key": secret, "findings": list(map(asdict, findings))}


def revoke(parts: Parts, name: str) -> Result:
    valid = {key.name: key for key in parts.store.client_keys() if not key.revoked_at}
    if name not in valid:
        raise Invalid.of("unknown-key", f"There is no key {values.quoted(name)}.", suggest(name, valid))
    parts.store.set_key(key := replace(valid[name], revoked_at=time.time()))
    parts.gateways.publish()
    return _shown(key)


def listing(parts: Parts) -> Result:
    return {"keys": [_shown(key) for key in sorted(parts.store.client_keys(), key=lambda it: it.created_at)]}


def _shown(key: Key) -> Result:
    return {name: value for name, value in asdict(key).items() if name != "sha256"}
