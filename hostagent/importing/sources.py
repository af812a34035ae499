"""Tells which kind of file this is, and finds the server in it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from hostagent.config import document
from hostagent.findings import Invalid, suggest
from hostagent.importing import compose, inspected, kubernetes, llama_swap, quadlet_file, run_command
from hostagent.importing.launch import Launch, noted, show_gaps
from hostagent.importing.shell import Shell
from hostagent.runtimes import RUNTIMES

_KINDS = "a podman or docker command, a Compose, Quadlet or llama-swap file, a manifest, or `podman inspect`"
_TYPOGRAPHY = re.compile(r"(?m)^[^#\n\"']*?(\s[–—]\w|[\s=][“”‘’])")  # noqa: RUF001


def read(path: Path, text: str, variables: Mapping[str, str], given: Mapping[str, str]) -> list[Launch]:
    """`variables` are the surroundings, such as HOME; `given` ones overrule the file's own."""
    shell, text = Shell(variables, given), re.sub(r"\r\n?", "\n", text)
    try:
        if re.match(r'\s*\[?\s*\{\s*"Id"', text):
            parsed = json.loads(text)
            return [
                inspected.launch(document) for document in (parsed if isinstance(parsed, list) else [parsed])
            ]
        if re.search(r"(?m)^\[Container\]", text):
            return [quadlet_file.launch(text, path.stem, shell)]
        if re.search(r"""(?m)^services:""", text):
            return compose.launches(_yaml(path, text)[0], shell)
        if re.search(r"(?m)^models:", text):
            return llama_swap.launches(_yaml(path, text)[0])
        if re.search(r'(?m)^[ -]*"?(apiVersion|image)"?:', text):
            return kubernetes.launches(_yaml(path, text))
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a value has the wrong form"
        raise Invalid.of(
            "bad-value", f"Can't read {path}: {cause}.", "Check it with its own tool."
        ) from error
    if found := _TYPOGRAPHY.search(text):
        message = f"Line {text.count(chr(10), 0, found.end()) + 1} has a typographic dash or quote."
        raise Invalid.of("shell-syntax", message, "Type it again as -- or as a plain quote.")
    return run_command.of_script(text, shell)


def choose(launches: list[Launch], name: str | None) -> Launch:
    """The one that is named, or else the only model server."""
    if not launches:
        raise Invalid.of("nothing-to-import", "There is no server in it.", f"Give {_KINDS}.")
    by_name = {show_gaps(launch.name or str(number)): launch for number, launch in enumerate(launches, 1)}
    if len(by_name) < len(launches):
        by_name = {str(number): launch for number, launch in enumerate(launches, 1)}
    servers = [key for key, launch in by_name.items() if _is_model_server(launch)] or list(by_name)
    if name is None and len(servers) == 1:
        (name,) = servers
    if name not in by_name:
        message = f"It has no server {name}." if name else f"It has {len(by_name)} servers."
        raise Invalid.of("import-ambiguous", message, f"Choose with --pick. {suggest(name or '', by_name)}")
    if others := [key for key in by_name if key != name]:
        by_name[name].findings.append(noted(f"It also has {', '.join(others)}.", "Import each with --pick."))
    return by_name[name]


def _is_model_server(launch: Launch) -> bool:
    words = launch.entrypoint + launch.command
    return any(
        runtime.is_own_image(launch.image or "") or runtime.program_length(words)
        for runtime in RUNTIMES.values()
    )


def _yaml(path: Path, text: str) -> list[dict[str, document.Value]]:
    parts, documents, lines_above = re.split(r"(?m)^---.*$", text), [], 0
    for part in parts:
        # The blank lines keep an error's line number true.
        parsed = document.parse(path, ("\n" * lines_above + part).encode(), keeps_spelling=True)
        documents += [parsed.values] if parsed.values else []
        lines_above += part.count("\n")
    return documents
