"""`podman run` and `docker run`."""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from hostagent.importing.launch import Launch, Option, gaps_in
from hostagent.importing.shell import Shell
from hostagent.runtimes import RUNTIMES

SHORT = {
    "a": "attach", "c": "cpu-shares", "d": "detach", "e": "env", "h": "hostname", "i": "interactive",
    "l": "label", "m": "memory", "p": "publish", "P": "publish-all", "q": "quiet", "t": "tty", "u": "user",
    "v": "volume", "w": "workdir",
}  # fmt: skip
# Every other option of either program takes a value.
SWITCHES = {
    "detach", "disable-content-trust", "env-host", "http-proxy", "init", "interactive", "no-healthcheck",
    "no-hostname", "no-hosts", "oom-kill-disable", "passwd", "privileged", "publish-all", "quiet",
    "read-only", "read-only-tmpfs", "replace", "rm", "rmi", "rootfs", "sig-proxy", "tls-verify", "tty",
    "unsetenv-all", "use-api-socket",
}  # fmt: skip
ENGINES = {"podman", "docker", "nvidia-docker", "nerdctl", "podman-remote"}


def of_script(script: str, shell: Shell) -> list[Launch]:
    # So that a systemd service reads as a script.
    script = re.sub(r"^ExecStart=", "", script, flags=re.MULTILINE)
    return [launch for words in shell.commands(script) if (launch := of_words(words, shell.exported))]


def of_words(words: list[str], exported: dict[str, str]) -> Launch | None:
    if words[0] in ("echo", "printf"):
        return None
    for position, word in enumerate(words):
        if PurePosixPath(word).name in ENGINES:
            verb = next(
                (
                    following
                    for following in words[position + 1 : position + 6]
                    if following in ("run", "create")
                ),
                None,
            )
            between = words[position + 1 : words.index(verb, position)] if verb else []
            if not verb or {"volume", "network", "secret", "pod", "compose"} & set(between):
                return None
            return _launch(deque(words[position + len(between) + 2 :]), exported)
    if any(runtime.program_length(words) for runtime in RUNTIMES.values()):
        return Launch(
            None, None, [Option("env", f"{name}={value}") for name, value in exported.items()], words
        )
    return None


def read_options(words: deque[str]) -> Iterator[Option]:
    """Takes them off the front of `words`."""
    while words and (words[0].startswith("-") or _hides_options(words)):
        if (word := words.popleft()) == "--":
            return
        if not word.startswith("-"):
            yield Option("", word)
        elif word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            yield Option(name, value if equals or name in SWITCHES or not words else words.popleft())
        else:
            for position, letter in enumerate(word[1:], 2):
                if (name := SHORT.get(letter, letter)) in SWITCHES:
                    yield Option(name)
                    continue
                yield Option(name, word[position:].removeprefix("=") or (words.popleft() if words else ""))
                break


def entrypoint_of(text: str) -> list[str]:
    try:
        return [str(word) for word in json.loads(text)] if text.startswith("[") else [text] if text else []
    except (ValueError, RecursionError):
        return [text]


def _hides_options(words: Sequence[str]) -> bool:
    """An unknown variable before the image."""
    names = gaps_in(words[0])
    return len(words) > 1 and bool(names) and not re.search(r"(?i)image|img|[/:]", words[0])


def _launch(words: deque[str], exported: dict[str, str]) -> Launch | None:
    launch = Launch(None, None)
    for option in read_options(words):
        if option.name == "name":
            launch.name = option.value
        elif option.name == "entrypoint":
            launch.entrypoint = entrypoint_of(option.value)
        elif option.name == "env" and option.value in exported:
            launch.options.append(Option("env", f"{option.value}={exported[option.value]}"))
        else:
            launch.options.append(option)
    if not words:
        return None
    launch.image, *launch.command = words
    return launch
