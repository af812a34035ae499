"""A shell script as the words of its commands. `shlex` won't do: it forgets which quotes stop a `$`."""

import re
from collections.abc import Iterator, Mapping

from hostagent.base.sizes import MIB
from hostagent.findings import Invalid
from hostagent.importing.launch import gap

MAX_EXPANDED_CHARACTERS = 2 * MIB
MAX_DEPTH = 8

# As people publish it, a continued line may go on after a space or a comment, or skip whole comments.
_CONTINUATION = r"\\[ \t]*(?:(?<=[ \t])\#[^\n]*)?\n(?:[ \t]*\#[^\n]*\n)*"
_DOLLAR = r"\$\((?:[^()]|\([^()]*\))*+\)|\$\{(?:[^{}]|\{[^{}]*\})*+\}|\$(?:[A-Za-z_]\w*|[\d@*])|`[^`]*`"
_QUOTED = r"""'[^']*'|"(?:\\.|\$\((?:[^()]|\([^()]*\))*+\)|[^"\\])*+\""""
_PLAIN = r"""<[\w-]+>|\\\n|\\\S|\\ (?![ \t]*[#\n])|[^\s'"\\;&|<>()$`]+|\$(?![({])"""
_PART = re.compile(f"{_QUOTED}|{_DOLLAR}|{_PLAIN}", re.DOTALL)
_TOKENS = {
    "skip": rf"[^\S\n]+|{_CONTINUATION}|\\\Z|#[^\n]*|```\w*",
    "heredoc": r"""<<-?[ \t]*['"]?(?P<mark>\w+)['"]?""",
    "word": rf"(?!\d>)(?:{_PART.pattern})++",
    "redirect": r"[\d&]?[<>]+&?[ \t]*[^\s;|&]*",
    "end": r"[\n;&|()]",
}
_TOKEN = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _TOKENS.items()), re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARERS = {"export", "local", "readonly", "declare"}
_KEYWORDS = {"if", "then", "else", "elif", "do", "{", "!", "$", "exec"}


class Shell:
    def __init__(self, variables: Mapping[str, str], fixed: Mapping[str, str] | None = None) -> None:
        """The script can't change the `fixed` variables."""
        self._fixed = fixed or {}
        self._values = {name: [value] for name, value in {**variables, **self._fixed}.items()}
        self._expanded = 0
        self.exported: dict[str, str] = {}

    def commands(self, script: str) -> Iterator[list[str]]:
        open_branches = 0
        for words in _split(script):
            open_branches += sum((first in ("if", "case")) - (first in ("fi", "esac")) for first in words[:1])
            while words and words[0] in _KEYWORDS:
                words.pop(0)
            if is_declared := bool(words) and words[0] in _DECLARERS:
                words = [word for word in words[1:] if not word.startswith("-")]
            assigned = []
            while words and (found := _ASSIGNMENT.fullmatch(words[0])):
                words.pop(0)
                self._assign(found[1], found[2], found[3], is_certain=open_branches <= 0)
                assigned.append(found[1])
            if is_declared or words:
                self.exported |= {name: self._text(name) for name in assigned}
            if not is_declared and (fields := [field for word in words for field in self._fields(word)]):
                yield fields

    def define(self, variables: Mapping[str, str]) -> None:
        self._values |= {name: [value] for name, value in variables.items() if name not in self._fixed}

    def interpolate(self, text: str, depth: int = 0) -> str:
        """As between double quotes, but with no escapes."""
        return re.sub(_DOLLAR, lambda found: " ".join(self._lookup(found[0], depth)), text)

    def _assign(self, name: str, appends: str, source: str, is_certain: bool) -> None:
        if is_array := source.startswith("("):
            value = [
                field for words in _split(source[1:-1]) for word in words for field in self._fields(word)
            ]
        else:
            value = ["".join(self._fields(source, splits=False))]
        if appends:
            value = [*self._values.get(name, ()), *value] if is_array else [self._text(name) + value[0]]
        if name not in self._fixed:
            # Which branch runs can't be told without running it.
            self._values[name] = value if is_certain or name not in self._values else [gap(name)]

    def _text(self, name: str) -> str:
        return " ".join(self._values.get(name, ()))

    def _fields(self, word: str, splits: bool = True) -> list[str]:
        fields: list[str | None] = [None]

        def add(text: str) -> None:
            fields[-1] = (fields[-1] or "") + text

        for part in _PART.findall(re.sub(r"^~(?=/|$)", "${HOME}", word)):
            if re.fullmatch(r'"\$\{\w+\[@\]\}"', part):
                fields += self._lookup(part[1:-1])
            elif part[0] == "'":
                add(part[1:-1])
            elif part[0] == '"':
                add(re.sub(rf'\\([$`"\\\n])|{_DOLLAR}', self._inside_quotes, part[1:-1]))
            elif part[0] in "$`" and part != "$":
                text = " ".join(self._lookup(part))
                for number, piece in enumerate(re.split(r"\s+", text) if splits else [text]):
                    fields += [None] * (number > 0)
                    if piece:
                        add(piece)
            elif part != "\\\n":
                add(part.removeprefix("\\"))
        return [field for field in fields if field is not None]

    def _inside_quotes(self, found: re.Match[str]) -> str:
        return found[1].strip("\n") if found[1] else " ".join(self._lookup(found[0]))

    def _lookup(self, expression: str, depth: int = 0) -> list[str]:
        if expression.startswith(("$(", "`")):
            command = expression.strip("`").removeprefix("$(").removesuffix(")").split()
            if command == ["pwd"]:
                return self._lookup("$PWD")
            # Only its program is named: the rest may hold a secret.
            return [] if not command or command[0][0] == "#" else [gap(f"$({command[0]}…)")]
        found = re.fullmatch(
            r"\$\{?(\w+|[@*])(?:\[[@*]\])?(?:(:?)([-=?])(.*))?", expression.removesuffix("}"), re.DOTALL
        )
        if not found or depth > MAX_DEPTH:
            return [gap(re.sub(r"\W.*", "", expression.lstrip("${#!"), flags=re.DOTALL))]
        name, colon, operator, default = found.groups()
        value = self._values.get(name)
        if operator in ("-", "=") and (value is None or (colon and value == [""])):
            value = [self.interpolate(default.strip("\"'"), depth + 1)]
            if operator == "=":
                self._values[name] = value
        value = [gap(name)] if value is None else value
        self._expanded += sum(len(item) + 1 for item in value)
        if self._expanded > MAX_EXPANDED_CHARACTERS:
            message = f"The variables expand to more than {MAX_EXPANDED_CHARACTERS // MIB} MiB."
            raise Invalid.of("file-too-large", message, "Import only the command.")
        return value


def _split(script: str) -> Iterator[list[str]]:
    """Each command's words, still quoted. An array stays one word."""
    words: list[str] = []
    position, array_from, heredoc = 0, None, None
    while position < len(script):
        if not (token := _TOKEN.match(script, position)):
            line = script.count("\n", 0, position) + 1
            raise Invalid.of(
                "shell-syntax", f"Line {line} has a {script[position]} that isn't closed.", "Close it."
            )
        position = token.end()
        if array_from is not None:
            if token[0] == ")":
                words[-1], array_from = words[-1] + script[array_from:position], None
        elif token[0] == "(" and words and words[-1].endswith("="):
            array_from = token.start()
        elif token["word"]:
            words.append(token[0])
        elif token["heredoc"]:
            heredoc = token["mark"]
        elif token["end"]:
            yield words
            words = []
            if heredoc and token[0] == "\n":
                closing = re.compile(rf"^[ \t]*{heredoc}$", re.MULTILINE).search(script, position)
                position, heredoc = closing.end() if closing else len(script), None
    yield words
