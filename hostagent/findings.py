"""The one way in which anything wrong is reported."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, Self

from hostagent.exits import Exit

Severity = Literal["info", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    fix: str
    severity: Severity = "error"
    profile: str | None = None
    file: str | None = None
    line: int | None = None


class Failure(Exception):
    """Work that can't go on, with the findings that say why."""

    exit_code: ClassVar[Exit] = Exit.FAILED

    def __init__(self, *findings: Finding) -> None:
        super().__init__(" ".join(finding.message for finding in findings))
        self.findings = findings

    @classmethod
    def of(cls, code: str, message: str, fix: str) -> Self:
        return cls(Finding(code, message, fix))

    def report(self) -> dict[str, Any]:
        return {"findings": [asdict(finding) for finding in self.findings], "exit_code": self.exit_code}


class Invalid(Failure):
    """The request or the configuration is wrong."""

    exit_code = Exit.INVALID


class Refused(Failure):
    """The host isn't ready for the request, and nothing was changed."""

    exit_code = Exit.REFUSED


class RolledBack(Failure):
    exit_code = Exit.ROLLED_BACK


class Unknown(Failure):
    """The outcome can't be told."""

    exit_code = Exit.UNKNOWN


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The fix for a word that isn't among the choices."""
    import difflib

    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    if close := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[close[0]]}?"
    if not by_lower_case:
        return "There is none to choose from yet."
    shown = list(by_lower_case.values())
    return f"Use one of: {', '.join(shown[:30])}{', …' if len(shown) > 30 else '.'}"
