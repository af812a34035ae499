"""A script's variables, and what is known of them after a branch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from hostagent.importing.launch import gap, gaps_in

ARGUMENTS = "@"


class Outside(str):
    """A value that whoever runs the script may give: its default, or a gap if it has none."""

    name: str
    is_unset: bool
    is_chosen = False
    """It is one row of a table, whose other rows get profiles of their own."""

    @classmethod
    def of(cls, name: str, default: str | None = None) -> Self:
        value = cls(gap(name) if default is None else default)
        value.name, value.is_unset = name, default is None
        return value

    def edited(self, text: str) -> Self:
        value = self.of(self.name, text)
        value.is_chosen = self.is_chosen
        return value


@dataclass(frozen=True)
class Variable:
    items: Mapping[str, str] = field(default_factory=dict)
    """By index or key. A plain variable has only the index 0."""
    is_exported: bool = False
    doubts: tuple[str, ...] = ()
    """What a branch that wasn't followed would have done to it."""
    shifted: int | None = None
    """Only for arguments that end in the script's own: how many of those are gone."""

    @classmethod
    def of(cls, words: Iterable[str]) -> Self:
        return cls({str(index): word for index, word in enumerate(words)})

    @property
    def words(self) -> list[str]:
        return list(self.items.values())

    @property
    def text(self) -> str:
        return " ".join(self.items.values())


State = dict[str, Variable]


def merged(before: State, ways: Sequence[State], is_first_taken: bool, is_guess: bool, line: int) -> State:
    """The variables after a branch. `is_guess` says that only an unset variable has chosen the first way."""
    after = dict(ways[0])
    for name in {name for way in ways for name, value in way.items() if value is not before.get(name)}:
        earlier, outcomes = before.get(name), [way.get(name) for way in ways]
        known = [outcome for outcome in outcomes if outcome]
        if name == ARGUMENTS or all(outcome and outcome.items == known[0].items for outcome in outcomes):
            continue
        others = [outcome for outcome in outcomes[is_first_taken:] if outcome and outcome is not earlier]
        additions = [_addition(earlier, other) for other in others]
        only_adds = all(added is not None for added in additions)
        is_replaced = earlier and not only_adds and not all(gaps_in(other.text) for other in others)
        if is_first_taken and not (is_guess and is_replaced):
            kept = outcomes[0] or Variable(is_exported=known[0].is_exported)
        elif earlier and only_adds:
            kept = earlier
        else:
            is_optional = earlier is None and None in outcomes
            items = {} if is_optional else {"0": gap(name)}
            kept = Variable(items, any(outcome.is_exported for outcome in known))
        doubts = [] if kept.text == gap(name) else [_doubt(name, added, line) for added in additions]
        inherited = (doubt for outcome in known for doubt in outcome.doubts if outcome is outcomes[0])
        after[name] = replace(kept, doubts=tuple(dict.fromkeys([*kept.doubts, *inherited, *doubts])))
    return after


def _addition(earlier: Variable | None, later: Variable) -> list[str] | None:
    """The flags that were appended. Their values stay out of messages, since one may be a secret."""
    if earlier is None or not f"{later.text} ".startswith(f"{earlier.text} ".lstrip()):
        return None
    added = later.text.removeprefix(earlier.text).split()
    flags = [word.partition("=")[0] for word in added if word.startswith("-")]
    return flags if flags or (added and earlier.text) else None


def _doubt(name: str, flags: list[str] | None, line: int) -> str:
    what = " ".join(flags) if flags else f"a value of {name}"
    return f"{what}, which the script gives only under the condition on line {line}"
