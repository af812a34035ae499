"""The truth of `[ … ]` and `[[ … ]]`, where the script's own text decides it."""

import fnmatch
import operator
import re

from hostagent.importing.bash.variables import Outside
from hostagent.importing.bash.words import Expander
from hostagent.importing.launch import gaps_in

Truth = bool | None
"""None where only running the script would tell."""

_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def truth_of(words: list[str], expander: Expander) -> Truth:
    """A variable that nothing sets counts as empty."""
    for joiners, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if place := next((index for index, word in enumerate(words) if index and word in joiners), None):
            return either(truth_of(words[:place], expander), truth_of(words[place + 1 :], expander), decisive)
    if words[:1] == ["!"]:
        return negated(truth_of(words[1:], expander))
    if len(words) == 3 and words[1] in ("=", "==", "!="):
        expander.note_choices(words[0], words[2:])
    known = ["" if is_unset(word) else word for word in words]
    if gaps_in("".join(known)):
        return None
    match known:
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [text, "=" | "==" | "!=" as sign, pattern]:
            return fnmatch.fnmatchcase(text, pattern) != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS and re.fullmatch(
            r"(-?\d{1,18} ?){2}", f"{left} {right}"
        ):
            return bool(_COMPARISONS[sign](int(left), int(right))) if left and right else None
    return None


def is_unset(word: str) -> bool:
    return isinstance(word, Outside) and word.is_unset


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def either(one: Truth, other: Truth, decisive: bool) -> Truth:
    """`or` where True decides, and `and` where False does."""
    return decisive if decisive in (one, other) else None if None in (one, other) else not decisive
