"""`import`, from its source to the configuration folder."""

import copy
import os
import pwd
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from hostagent.config import document, values
from hostagent.config.folder import load_host
from hostagent.config.host import Host
from hostagent.findings import Finding, Invalid, Refused, has_error
from hostagent.host.gpu.nvml import Nvml
from hostagent.importing import draft, first_steps, inspected, sources
from hostagent.importing.launch import Launch, noted
from hostagent.importing.translate import translate
from hostagent.locations import Locations
from hostagent.memory import cards

TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN")


@dataclass(frozen=True)
class Imported:
    name: str
    profile: str
    listen: str | None
    port: int | None
    findings: tuple[Finding, ...]
    written: tuple[str, ...] = ()


def of_file(source: str, pick: str | None, given: Mapping[str, str]) -> tuple[Launch, Path]:
    """The launch, and the folder where its relative paths start."""
    launches, origin = all_of_file(source, given)
    return sources.choose(launches, pick), origin


def all_of_file(source: str, given: Mapping[str, str]) -> tuple[list[Launch], Path]:
    path = Path("stdin" if source == "-" else source).absolute()
    content = document.limited(path, sys.stdin.buffer) if source == "-" else document.read_bytes(path)
    user = _operator()
    variables = {"HOME": user.pw_dir, "USER": user.pw_name, "UID": str(user.pw_uid), "PWD": str(path.parent)}
    return sources.read(path, document.decode(path, content), variables, given), path.parent


def of_container(locations: Locations, name: str) -> tuple[Launch, Path]:
    from hostagent.host.podman import Podman

    podman = Podman(locations)
    container = podman.inspect(name)
    return inspected.launch(container, podman.image_env(container["Image"])), Path.cwd()


def run(launch: Launch, origin: Path, folder: Path, name: str | None, saves: bool) -> Imported:
    if name and (not values.NAME.fullmatch(name) or name.lower() == "host"):
        raise Invalid.of("bad-name", f"A profile can't be named {values.quoted(name)}.", values.NAME_RULE)
    host, reading = load_host(folder) or Host(), Nvml().read()
    gpu_count = sum(not card.is_slice for card in cards.of_host(host, reading))
    translation = translate(launch, origin, _operator().pw_dir, gpu_count or None)
    written = draft.write(translation, name or launch.label or launch.name)
    port = (
        int(translation.port)
        if translation.port and re.fullmatch(r"[1-9]\d{0,4}", translation.port)
        else None
    )
    listen = _address(translation.address)
    imported = Imported(written.name, written.text, listen, port, written.findings)

    files = {f"{written.name}.yaml": written.text}
    token = next(filter(None, map(translation.settings.get("secrets", {}).get, TOKEN_VARIABLES)), None)
    if saves and not first_steps.existing(folder, "host"):
        files["host.yaml"] = first_steps.host_text(
            reading, listen, port, written.name, token, translation.hub_cache
        )
    else:
        differences = [*_moved_address(host, listen, port), *_moved_cache(host, translation.hub_cache)]
        if token and not host.hub_token_secret:
            message = "The daemon fetches the model, so a gated one needs the token there too."
            differences.append(noted(message, f"Set hub_token_secret to {token} in host.yaml."))
        imported = replace(imported, findings=(*imported.findings, *differences))
    if saves and not has_error(imported.findings):
        return replace(imported, written=tuple(first_steps.write_new(folder, files)))
    return imported


def run_all(launches: list[Launch], origin: Path, folder: Path, saves: bool) -> list[Imported]:
    """One profile for each server. Nothing is saved unless all of them can be."""
    servers = sources.servers(launches)
    drafts = [run(copy.deepcopy(launch), origin, folder, None, saves=False) for launch in servers.values()]
    counts = Counter(imported.name.lower() for imported in drafts)
    names = [
        imported.name if counts[imported.name.lower()] == 1 else f"{imported.name[:58]}-{number}"
        for number, imported in enumerate(drafts, 1)
    ]
    if saves and (taken := [name for name in names if first_steps.existing(folder, name)]):
        raise Refused.of(
            "file-exists", f"{folder} has {', '.join(taken)} already.", "Import with --pick and --name."
        )
    saves = saves and not any(has_error(imported.findings) for imported in drafts)
    return [
        run(launch, origin, folder, name, saves) for launch, name in zip(servers.values(), names, strict=True)
    ]


def _address(text: str | None) -> str | None:
    try:
        return values.parse_address(text or "")
    except values.BadValue:
        return None


def _moved_address(host: Host, listen: str | None, port: int | None) -> Iterator[Finding]:
    if port is None:
        yield noted(f"It published no known port, and will listen on {host.listen}:{host.port}.")
    elif (listen or host.listen, port) != (host.listen, host.port):
        message = (
            f"Clients reach it at {listen or host.listen}:{port}, "
            f"but host.yaml has {host.listen}:{host.port}."
        )
        yield Finding(
            "port-differs",
            message,
            "Change listen and port in host.yaml, or give the profile a group.",
            "warning",
        )


def _moved_cache(host: Host, hub_cache: str | None) -> Iterator[Finding]:
    if hub_cache and hub_cache != (host.hub_cache or str(Path.home() / ".cache/huggingface/hub")):
        yield noted(
            f"Its models are in {hub_cache}.",
            "Set hub_cache to that in host.yaml, or they are fetched again.",
        )


def _operator() -> pwd.struct_passwd:
    """Under sudo, `~` in a script still meant the user's own home."""
    if os.geteuid() == 0 and os.environ.get("SUDO_UID", "").isdigit():
        return pwd.getpwuid(int(os.environ["SUDO_UID"]))
    name = os.environ.get("USER", "")
    return pwd.struct_passwd((name, "", os.getuid(), os.getgid(), "", str(Path.home()), ""))
