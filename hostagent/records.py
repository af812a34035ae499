"""What the store keeps about the past. Stored as JSON: a new field needs a default."""

from dataclasses import dataclass
from typing import Literal

from hostagent.findings import Finding
from hostagent.runtimes.facts import Facts

Outcome = Literal["done", "unchanged", "refused", "cancelled", "rolled-back", "failed"]


@dataclass(frozen=True)
class Switch:
    """One run of the transaction."""

    kind: Literal["switch", "rollback", "stop"]
    group: str
    profile: str | None
    actor: str
    started_at: float
    id: int = 0
    revision: str | None = None
    previous_profile: str | None = None
    previous_revision: str | None = None
    step: str = "resolve"
    outcome: Outcome | None = None
    """None while it is in flight."""
    duration_s: float | None = None
    start_s: float | None = None
    """From the start job to the first token."""
    forced: bool = False
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Start:
    """A profile's latest successful start, whoever made it."""

    invocation: str
    revision: str
    seen_at: float
    driver: str | None
    facts: Facts
    earlier_kv_tokens: int | None = None
    """From the start before, if that had the same settings."""


@dataclass(frozen=True)
class Episode:
    """A finding of the watch, from when it opened to when it cleared."""

    key: str
    finding: Finding
    opened_at: float
    lasts_until: float = 0
    cleared_at: float | None = None
