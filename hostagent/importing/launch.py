"""The one form that every source is read into: what `podman run` would be given."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from hostagent.findings import Finding

# Private-use characters, so that no text of the user's is taken for a gap.
_GAP = re.compile("\ue000(.*?)\ue001", re.DOTALL)


class Option(NamedTuple):
    name: str
    """Long, and without its dashes."""
    value: str = ""


@dataclass
class Launch:
    name: str | None
    image: str | None
    """None for a server that runs outside a container, whose paths are the host's."""
    options: list[Option] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    entrypoint: list[str] = field(default_factory=list)
    model: str | None = None
    served_name: str | None = None
    """Both only where the source names them apart from the command."""
    findings: list[Finding] = field(default_factory=list)


def left_out(what: str, fix: str = "Check that the server works without it.") -> Finding:
    return Finding("not-imported", f"Left out: {what}.", fix, "warning")


def noted(message: str, fix: str = "") -> Finding:
    return Finding("import-note", message, fix, "info")


def gap(name: str) -> str:
    """Stands for a value that only running something would give."""
    return f"\ue000{name}\ue001"


def gaps_in(text: str) -> list[str]:
    return _GAP.findall(text)


def show_gaps(text: str) -> str:
    return _GAP.sub(lambda found: found[1] if found[1].startswith("$(") else f"${{{found[1]}}}", text)
