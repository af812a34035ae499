"""Reads a server's argument list the way servers do."""

import re
from collections.abc import Sequence
from itertools import takewhile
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


class Arguments:
    """A server's arguments, from which `import` takes those that become keys."""

    def __init__(self, words: Sequence[str]) -> None:
        self.rest = list(words)

    def names(self) -> list[str]:
        return list(dict.fromkeys(flag.name for flag in Flags(self.rest).all))

    def has(self, *names: str) -> bool:
        return Flags(self.rest).find(*names) is not None

    def peek(self, *names: str) -> str | None:
        return Flags(self.rest).value(*names)

    def take(self, *names: str, pattern: str = r"(?s).+") -> str | None:
        """The flag's last value. One that doesn't match stays an argument."""
        flag = Flags(self.rest).find(*names)
        if not flag or flag.subkey or not flag.value or not re.fullmatch(pattern, flag.value):
            return None
        self._remove(names, most_values=1)
        return flag.value

    def take_switch(self, *names: str) -> bool:
        return self._remove(names, most_values=0)

    def take_all(self, name: str) -> None:
        self._remove((name,), most_values=len(self.rest))

    def values(self, *names: str) -> list[str]:
        """For a flag that takes several."""
        flag = Flags(self.rest).find(*names)
        return self._values(flag, len(self.rest)) if flag else []

    def _values(self, flag: Flag, most: int) -> list[str]:
        following = self.rest[flag.position + 1 : flag.position + 1 + most]
        return (
            []
            if "=" in self.rest[flag.position]
            else list(takewhile(lambda word: not _FLAG.fullmatch(word), following))
        )

    def _remove(self, names: Sequence[str], most_values: int) -> bool:
        flags = [flag for flag in Flags(self.rest).all if flag.name in names]
        for flag in reversed(flags):
            del self.rest[flag.position : flag.position + 1 + len(self._values(flag, most_values))]
        return bool(flags)
