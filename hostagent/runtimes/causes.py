"""Finds why a server died, from its log."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hostagent.findings import Finding
from hostagent.runtimes.secrecy import redact

MAX_LINE_CHARACTERS = 2000

_COLOUR = re.compile(r"(\x1b|\^\[|#033|\\x1b|\\u001b)\[[0-9;?]*[A-Za-z]")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")
_COMPLAINT = re.compile(r"\b(\w*Error|\w*Exception|error|fatal|FATAL|panic)\b")
# systemd's and Podman's own accounts say that it died, never why.
_BYSTANDER = re.compile(
    r"Failed with result|process exited, code=|Failed to start| container \w+ [0-9a-f]{64} "
)


@dataclass(frozen=True)
class Cause:
    """A fatal message. The log's own words are quoted from the match on; `fix` may use named groups."""

    code: str
    pattern: str
    fix: str


CONTAINER_CAUSES = (
    Cause(
        "gpu-device-missing",
        r"unresolvable CDI devices|failed to stat CDI host device|cannot stat `[^`]*(nvidia|cuda)",
        "Write the CDI file again: nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml",
    ),
    Cause("port-taken", r"[Aa]ddress already in use", "Find what listens there with `ss -ltnp`."),
    Cause("disk-full", r"[Nn]o space left on device", "Free some disk space."),
    Cause("image-missing", r"\S+: image not known", "Fetch it again with `hostagent pull`."),
    Cause("model-missing", r"statfs \S.*: no such file", "Put the file back, or run `hostagent pull`."),
    Cause(
        "entrypoint-missing",
        r"executable file `.*` not found|failed to exec pid1",
        "Check that the image holds this runtime, or set `entrypoint`.",
    ),
    Cause("host-out-of-memory", r"killed by the OOM killer|result 'oom-kill'", "Free RAM, or add swap."),
    Cause(
        "start-timeout",
        r"start(-post)? operation timed out",
        "Raise `start_timeout` in the profile if the server was still loading; else check `health`.",
    ),
)


def clean(line: str) -> str:
    """A log line that is safe to print and to store."""
    line = _CONTROL.sub("", _COLOUR.sub("", line[:MAX_LINE_CHARACTERS]))
    return redact(line).rstrip()


def known_cause(lines: Sequence[str], causes: Sequence[Cause]) -> Finding | None:
    """Causes are listed from the most specific to the least; each is looked for from the end."""
    for cause in (*causes, *CONTAINER_CAUSES):
        pattern = re.compile(cause.pattern)
        for line in reversed(lines):
            if found := pattern.search(line):
                message = f"The log says: {line[found.start() :][:600]}"
                return Finding(cause.code, message, cause.fix.format(**found.groupdict()))
    return None


def root_cause(lines: Sequence[str], causes: Sequence[Cause]) -> Finding:
    """Why a server that is known to have died did so."""
    if finding := known_cause(lines, causes):
        return finding
    own_words = [line for line in lines if line.strip() and not _BYSTANDER.search(line)]
    complaints = [
        line for line in own_words if _COMPLAINT.search(line) and "See root cause above" not in line
    ]
    evidence = (
        f" Its log ends: {(complaints or own_words)[-1].strip()[:600]}" if own_words else " It left no log."
    )
    return Finding(
        "unknown-cause", f"The cause isn't one that hostagent knows.{evidence}", "Read the whole log."
    )
