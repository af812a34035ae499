"""A Quadlet `.container` file."""

import re
from collections import deque
from collections.abc import Iterator

from hostagent.importing.launch import Launch, Option, gap, left_out, noted
from hostagent.importing.run_command import entrypoint_of, read_options
from hostagent.importing.shell import Shell

RENAMED = {
    "PublishPort": "publish", "AddDevice": "device", "AddCapability": "cap-add", "WorkingDir": "workdir",
    "DropCapability": "cap-drop", "EnvironmentFile": "env-file", "UserNS": "userns", "RunInit": "init",
    "HostName": "hostname", "DNS": "dns", "Notify": "sdnotify",
}  # fmt: skip
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "s": " "}


def launch(text: str, name: str, shell: Shell) -> Launch:
    entries = list(_entries(text))
    for section, key, value in entries:
        if (section, key) == ("Service", "Environment"):
            shell.define(dict(word.partition("=")[::2] for word in _words(value)))

    def expanded(value: str) -> str:
        specifiers = {"%": "%", "h": shell.interpolate("$HOME"), "N": name}
        value = re.sub("%(.)", lambda match: specifiers.get(match[1]) or gap(match[0]), value)
        return "$".join(map(shell.interpolate, value.split("$$")))

    found = Launch(name, None)
    for section, key, value in entries:
        match section, key:
            case "Container", "Image":
                found.image = expanded(value)
            case "Container", "ContainerName":
                found.name = expanded(value)
            case "Container", "Exec":
                found.command = list(map(expanded, _words(value)))
            case "Container", "Entrypoint":
                found.entrypoint = entrypoint_of(expanded(value))
            case "Container", "Environment":
                found.options += (Option("env", expanded(word)) for word in _words(value))
            case "Container", "PodmanArgs":
                found.options += read_options(deque(map(expanded, _words(value))))
            case "Container", "SecurityLabelDisable":
                found.options += [Option("security-opt", "label=disable")] * (
                    value.lower() in ("true", "yes", "on", "1")
                )
            case "Container", _:
                option = RENAMED.get(key) or re.sub(r"(?<=.)([A-Z])", r"-\1", key).lower()
                found.options.append(Option(option, re.sub(r"\.volume(?=:)", "", expanded(value))))
            case "Service", "TimeoutStartSec":
                found.options.append(Option("start-timeout", value))
    others = dict.fromkeys(
        key for section, key, _ in entries if section != "Container" and key != "TimeoutStartSec"
    )
    if hooks := [key for key in others if key.startswith("Exec")]:
        found.findings.append(left_out(", ".join(hooks), "Put it in a drop-in for the model's unit."))
    if rest := [key for key in others if key not in hooks]:
        found.findings.append(noted(f"hostagent writes the unit itself, without your {', '.join(rest)}."))
    return found


def _entries(text: str) -> Iterator[tuple[str, str, str]]:
    section = ""
    for line in re.sub(r"(?m)^[ \t]*[#;].*\n?", "", text).replace("\\\n", " ").splitlines():
        key, equals, value = map(str.strip, line.partition("="))
        if equals:
            yield section, key, value
        elif key.startswith("["):
            section = key.strip("[]")


def _words(value: str) -> Iterator[str]:
    """By the rules of systemd.syntax(7)."""

    def unescaped(text: str) -> str:
        return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text)

    part = r"""\"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|(?:\\.|[^ \t"'\\])++"""
    for word in re.findall(f"(?:{part})++", value):
        yield "".join(
            unescaped(piece[1:-1] if piece[0] in "\"'" else piece) for piece in re.findall(part, word)
        )
