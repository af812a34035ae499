"""systemd's file format."""

import re
from collections.abc import Iterable, Mapping

MARKER = "# Written by hostagent."

Section = list[tuple[str, object]]


def words(texts: Iterable[str]) -> str:
    return " ".join(map(word, texts))


def word(text: str) -> str:
    """Quoted by the rules of systemd.syntax(7), which are not the shell's."""
    if re.fullmatch(r"[\w@%$+=:,./-]+", text, re.ASCII):
        return literal(text)
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
    return '"' + literal(text.translate(str.maketrans(escapes))) + '"'


def literal(text: str) -> str:
    """Quadlet passes % and $ on, and systemd would expand them."""
    return text.replace("%", "%%").replace("$", "$$")


def unit_text(sections: Mapping[str, Section]) -> str:
    lines = [f"{MARKER} Changes here are lost: edit the profile, or add a drop-in."]
    for name, entries in sections.items():
        if entries:
            lines += ["", f"[{name}]", *(f"{key}={value}" for key, value in entries)]
    return "\n".join(lines) + "\n"
