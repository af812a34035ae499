"""The key that hostagent gives a server behind a gateway.

None of this is part of the revision, so a running server keeps going, and has it from its next start.
"""

from pathlib import Path

from hostagent.config.profile import Mount
from hostagent.quadlet.names import key_file
from hostagent.quadlet.syntax import Section, word, words
from hostagent.revision import Revision, mount_options
from hostagent.runtimes import RUNTIMES

GUARD_FILE = "key_guard.py"
_FOLDER, _MODULE = "/hostagent", "hostagent_key_guard"


def key_entries(revision: Revision, state: Path) -> Section:
    if not (variable := revision.given_key_variable):
        return []
    entries: Section = [("EnvironmentFile", word(str(key_file(state, variable))))]
    if guard_args(revision):
        # Environment= would replace the search path that an image has.
        search_path = f"PYTHONPATH={_FOLDER}${{PYTHONPATH:+:$PYTHONPATH}}"
        entries.append(("PodmanArgs", words(["--env-merge", search_path])))
    return entries


def guard_mounts(revision: Revision, state: Path) -> list[Mount]:
    mount = Mount(str(state / GUARD_FILE), f"{_FOLDER}/{_MODULE}.py", mount_options(revision))
    return [mount] if guard_args(revision) else []


def guard_args(revision: Revision) -> tuple[str, ...]:
    """They load `host/key_guard.py`. A server that couldn't import it wouldn't start, so it gets none."""
    settings = [*dict(revision.env), *dict(revision.secrets), *revision.podman_args]
    if not revision.given_key_variable or any("PYTHONPATH" in setting for setting in settings):
        return ()
    return RUNTIMES[revision.runtime].middleware_args(f"{_MODULE}.KeyGuard", revision.entrypoint, settings)
