"""The commands that change a script's own variables."""

import itertools
import posixpath
import re
from dataclasses import replace

from tree_sitter import Node

from hostagent.importing.bash.syntax import text_of
from hostagent.importing.bash.variables import ARGUMENTS, Variable
from hostagent.importing.bash.words import Expander
from hostagent.importing.launch import gap, gaps_in

_ASSIGNMENT = re.compile(r"(?P<name>\w+)(?:\[(?P<key>.*?)\])?(?P<appends>\+?)=(?P<value>.*)", re.DOTALL)


def assign(expander: Expander, node: Node) -> str:
    """Gives the variable's name."""
    if not (found := _ASSIGNMENT.fullmatch(text_of(node))):
        return ""
    name, value, doubts_before = found["name"], found["value"], len(expander.doubts)
    earlier = expander.state.get(name, Variable())
    items = dict(earlier.items) if found["appends"] or found["key"] else {}
    if value.startswith("("):
        for word in expander.fields(value[1:-1]):
            entry = re.fullmatch(r"\[([^]]*)\]=(.*)", word, re.DOTALL)
            items[entry[1] if entry else str(len(items))] = entry[2] if entry else word
    else:
        key, text = expander.text(found["key"] or "0"), expander.text(value)
        # So that --set can give what only a program's output would.
        text = gap(name) if re.fullmatch(r"\$\(.*", "".join(gaps_in(text)[:1])) and " " not in text else text
        items[key] = items.get(key, "") + text if found["appends"] else text
    doubts = (*(earlier.doubts if found["appends"] else ()), *expander.doubts[doubts_before:])
    expander.set(name, Variable(items, earlier.is_exported, tuple(dict.fromkeys(doubts))))
    return name


def export(expander: Expander, name: str) -> None:
    expander.set(name, replace(expander.state.get(name, Variable()), is_exported=True))


def run(expander: Expander, words: list[str], given: str | None, separators: str | None) -> bool:
    """Whether it is one of them. `given` is its input, and `separators` its own IFS."""
    state, operands = expander.state, [word for word in words[1:] if not word.startswith("-")]
    arguments = state.get(ARGUMENTS, Variable())
    match words[0]:
        case "cd" | "pushd":
            target = operands[0] if operands else expander.parameter("HOME")[0]
            here = "" if target.startswith(gap("")[0]) else expander.parameter("PWD")[0]
            state["PWD"] = Variable.of([posixpath.normpath(posixpath.join(here, target))])
        case "shift":
            count = int(operands[0]) if operands and re.fullmatch(r"\d{1,3}", operands[0]) else 1
            shifted = None if arguments.shifted is None else arguments.shifted + count
            state[ARGUMENTS] = replace(Variable.of(arguments.words[count:]), shifted=shifted)
        case "set" if "--" in words:
            state[ARGUMENTS] = Variable.of(words[words.index("--") + 1 :])
        case "read" if given is not None and not gaps_in(given) and re.search(r" -r?a", " ".join(words)):
            expander.set(words[-1], Variable.of(given.strip().split(separators or None)))
        case "read" if given is not None and not gaps_in(given) and all(map(str.isidentifier, operands)):
            values = given.strip().split(separators or None, len(operands) - 1)
            for name, value in itertools.zip_longest(operands, values[: len(operands)], fillvalue=""):
                expander.set(name, Variable.of([value]))
        case "read" | "mapfile" | "readarray":
            for name in filter(str.isidentifier, operands):
                # What someone types is a value from outside, like an argument.
                state.pop(name, None) if given is None and words[0] == "read" else forget(expander, name)
        case "let":
            forget_assigned(expander, " ".join(operands))
        case "printf" if words[1:2] == ["-v"] and operands:
            forget(expander, operands[0])
        case _:
            return False
    return True


def forget(expander: Expander, name: str) -> None:
    expander.set(name, replace(expander.state.get(name, Variable()), items={"0": gap(name)}))


def forget_assigned(expander: Expander, arithmetic: str) -> None:
    for name in re.findall(r"([A-Za-z_]\w*)\s*(?:\+\+|--|[-+*/]?=(?!=))", arithmetic):
        forget(expander, name)
