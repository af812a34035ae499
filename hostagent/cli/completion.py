"""Profile names for the shell's completion."""

import contextlib

import click

from hostagent import locations
from hostagent.config.names import is_yaml


def profile_names(context: click.Context, _parameter: click.Parameter, begun: str) -> list[str]:
    """From the files' names alone, since it runs at a key press."""
    given = context.find_root().params
    with contextlib.suppress(OSError):
        files = (given.get("config") or locations.chosen(given.get("is_system")).config).iterdir()
        names = (file.stem for file in files if is_yaml(file) and file.stem.lower() != "host")
        return sorted(name for name in names if name.startswith(begun))
    return []


profile_argument = click.argument("profile", required=False, shell_complete=profile_names)
