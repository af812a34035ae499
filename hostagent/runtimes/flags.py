"""Reads a server's argument list the way servers do."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(\.[\w.+-]+)?(?:=(.*))?", re.DOTALL)


class Flag(NamedTuple):
    name: str
    value: str | None
    position: int
    subkey: str | None
    """The `method` of `--speculative-config.method`."""


class Flags:
    def __init__(self, args: Sequence[str]) -> None:
        self.all: list[Flag] = []
        for position, argument in enumerate(args):
            if found := _FLAG.fullmatch(argument):
                value = found[3]
                if value is None and position + 1 < len(args) and not _FLAG.fullmatch(args[position + 1]):
                    value = args[position + 1]
                subkey = found[2] and found[2][1:]
                self.all.append(Flag(found[1].replace("_", "-"), value, position, subkey))

    def find(self, *names: str) -> Flag | None:
        """The last one wins."""
        return next((flag for flag in reversed(self.all) if flag.name in names), None)

    def value(self, *names: str) -> str | None:
        flag = self.find(*names)
        return flag.value if flag else None

    def integer(self, *names: str) -> int | None:
        value = self.value(*names)
        return int(value) if value and re.fullmatch(r"-?\d{1,15}", value) else None


def option(name: str, value: object) -> list[str]:
    return [] if value is None else [name, str(value)]
