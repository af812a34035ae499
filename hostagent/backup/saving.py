"""Writes a backup. It only reads the database, so it needs no daemon and disturbs none."""

import os
import socket
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from hostagent import __version__
from hostagent.backup import CONFIGURATION, DATABASE, FORMAT, MANIFEST, MAX_FILE_BYTES, MAX_FILES, Manifest
from hostagent.base import codec
from hostagent.base.sizes import format_bytes
from hostagent.config.folder import Configuration
from hostagent.findings import Finding, Invalid, Refused
from hostagent.host.podman import Podman
from hostagent.locations import Locations
from hostagent.revision import Revision
from hostagent.runtimes import load_configuration
from hostagent.state import copies


def save(locations: Locations, file: Path, with_secrets: bool) -> tuple[list[str], list[Finding]]:
    """Gives the names in it, and what has to be brought along besides."""
    if os.path.lexists(file):
        raise Refused.of("file-exists", f"{file} exists already.", "Give another name, or remove it.")
    configuration = load_configuration(locations.config)
    try:
        # Beside it, so that it appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".hostagent-") as folder:
            scratch, contents = Path(folder), dict(_files(locations.config))
            large = [
                contents.pop(name)
                for name, path in [*contents.items()]
                if path.stat().st_size > MAX_FILE_BYTES
            ]
            copies.snapshot(locations.database, scratch / DATABASE)
            committed = copies.committed_in(scratch / DATABASE)
            names = _secrets(configuration, committed)
            secrets = {name: Podman(locations).secret(name) if with_secrets else None for name in names}
            manifest = Manifest(FORMAT, __version__, socket.gethostname(), time.time(), secrets)
            (scratch / MANIFEST).write_text(codec.dump(manifest))
            contents = {MANIFEST: scratch / MANIFEST, DATABASE: scratch / DATABASE, **contents}
            (draft := scratch / "draft").touch(0o600)
            with tarfile.open(draft, "w:gz", dereference=True) as archive:
                for name, path in contents.items():
                    archive.add(path, name)
            draft.rename(file)
    except OSError as error:
        message = f"Can't make the backup: {error.filename or file}: {error.strerror}."
        raise Invalid.of("file-unwritable", message, "Use sudo, or give another place.") from error
    return list(contents), list(_left_out(configuration, committed, large, [] if with_secrets else names))


def _files(folder: Path) -> Iterator[tuple[str, Path]]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    visible = [path for path in paths if not any(part[0] == "." for part in path.relative_to(folder).parts)]
    if len(visible) > MAX_FILES - 2:
        raise Refused.of("file-too-large", f"{folder} has more than {MAX_FILES:,} files.", "Move some away.")
    return ((f"{CONFIGURATION}/{path.relative_to(folder)}", path) for path in visible)


def _secrets(configuration: Configuration, committed: list[Revision]) -> list[str]:
    names: set[str | None] = {name for revision in committed for _, name in revision.secrets}
    names |= {name for profile in configuration.profiles.values() for name in profile.secrets.values()}
    if host := configuration.host:
        names |= {host.hub_token_secret, host.notify.webhook_secret}
        names |= {judge.key_secret for judge in host.quality.judges}
    return sorted(filter(None, names))


def _left_out(
    configuration: Configuration, committed: list[Revision], large: list[Path], secrets: list[str]
) -> Iterator[Finding]:
    host = configuration.host
    gateways = filter(None, map(host.gateway_of, host.group_names)) if host else ()
    paths = [
        *(model.reference.name for each in committed for model in each.models if model.reference.is_path),
        *(volume.source for each in committed for volume in each.volumes if volume.source.startswith("/")),
        *(path for gateway in gateways if gateway.tls for path in (gateway.tls.certificate, gateway.tls.key)),
        *(f"{path} ({format_bytes(path.stat().st_size)})" for path in large),
    ]
    if paths:
        message = f"The backup doesn't hold {', '.join(dict.fromkeys(paths))}."
        yield Finding("not-backed-up", message, "On a new host, copy them to the same place first.", "info")
    if local := sorted({each.image.reference for each in committed if not each.image.digest}):
        message = f"No registry has {', '.join(local)}."
        yield Finding("not-backed-up", message, "Move them with `podman save` and `podman load`.", "info")
    if secrets:
        message = f"The backup doesn't hold the Podman secrets {', '.join(secrets)}."
        yield Finding("not-backed-up", message, "Create them on the new host, or add --with-secrets.", "info")
