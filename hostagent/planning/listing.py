"""The profiles as `list` shows them, before the daemon adds what only it knows."""

from collections.abc import Iterable
from typing import Any

from hostagent.config.folder import Configuration
from hostagent.runtimes import RUNTIMES


def list_profiles(configuration: Configuration, also: Iterable[str] = ()) -> list[dict[str, Any]]:
    host = configuration.host
    defaults = {configuration.default_of(group) for group in host.group_names} if host else set()
    rows = []
    for name in sorted({*configuration.names, *also}):
        profile = configuration.profiles.get(name)
        models = RUNTIMES[profile.runtime].models(profile) if profile else []
        rows.append(
            {
                "name": name,
                "file": "valid" if profile else "broken" if name in configuration.broken else "deleted",
                "default": name in defaults,
                **{
                    key: getattr(profile, key, None)
                    for key in ("group", "runtime", "image", "context", "description")
                },
                "model": str(models[0]) if models else None,
                **dict.fromkeys(("state", "committed", "revision")),
            }
        )
    return rows
