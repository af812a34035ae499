"""What is found in a script."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Command:
    words: list[str]
    env: dict[str, str] = field(default_factory=dict)
    folder: str | None = None
    line: int = 0
    doubts: tuple[str, ...] = ()
    """What its words would also have held, had a condition gone the other way."""
    env_doubts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    is_skipped: bool = False
    """It is in a branch that the script's defaults don't take, or in a function that nothing calls."""
    document: str | None = None
    """Its here-document."""
    wrapper: tuple[str, ...] = ()
    """The command of which it was one word."""
