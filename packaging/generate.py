"""Writes the man pages, the shell completions and the JSON Schemas, from the code and the manual."""

import copy
import json
import re
import sys
from pathlib import Path
from typing import Any, get_args, get_origin

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete
from click_man.core import write_man_pages

from hostagent import __version__
from hostagent.cli import main as command_line
from hostagent.config.host import Host
from hostagent.config.profile import Profile
from hostagent.config.settings import Settings

DOCS = Path(__file__).resolve().parents[1] / "docs"
COMPLETIONS = {
    "bash-completion/completions/hostagent": BashComplete,
    "zsh/site-functions/_hostagent": ZshComplete,
    "fish/vendor_completions.d/hostagent.fish": FishComplete,
}
# Values may be written in many ways (128k, 92%, yes). `hostagent check` judges them.
SCALAR = ["string", "number", "boolean", "null"]


def schema_of(annotation: Any, meanings: dict[str, str]) -> dict[str, Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is tuple:
        # A command may be one string.
        return {"type": ["array", "string", "null"], "items": schema_of(arguments[0], meanings)}
    if origin is dict:
        return {"type": ["object", "null"], "additionalProperties": schema_of(arguments[1], meanings)}
    if origin:
        return schema_of(arguments[0], meanings)
    if not (isinstance(annotation, type) and issubclass(annotation, Settings)):
        return {"type": SCALAR}

    fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
    return {
        # Some have a short form, like `gateway: true`.
        "type": ["object", *SCALAR],
        "required": [key for key, field in fields.items() if field.is_required()],
        "additionalProperties": False,
        "properties": {
            key: schema_of(field.annotation, meanings)
            | ({"description": meanings[key]} if key in meanings else {})
            for key, field in fields.items()
        },
    }


def meanings_in(manual: str) -> dict[str, str]:
    """From tables whose rows begin with keys."""
    meanings: dict[str, str] = {}
    for keys, rest in re.findall(r"^\| (`.*?) \|(.*)\|$", manual, re.MULTILINE):
        text = " / ".join(filter(None, map(str.strip, rest.split("|"))))
        for key in re.findall(r"`(\w+)`", keys):
            meanings.setdefault(key, re.sub(r"\[(.*?)\]\(.*?\)", r"\1", text))
    return meanings


def schemas() -> dict[str, dict[str, Any]]:
    host_part, _, profile_part = (DOCS / "profiles.md").read_text().partition("## Profiles")
    head = {"$schema": "http://json-schema.org/draft-07/schema#"}
    profile = schema_of(Profile, meanings_in(profile_part))
    profile["anyOf"] = [{"required": profile.pop("required")}, {"required": ["extends"]}]
    return {"host": head | schema_of(Host, meanings_in(host_part)), "profile": head | profile}


def _for_the_manual(command: click.Command) -> click.Command:
    """click-man would cut each summary short, and list the hidden commands."""
    command = copy.copy(command)
    command.short_help = " ".join((command.help or "").partition("\n\n")[0].split())
    if isinstance(command, click.Group):
        command.commands = {
            name: _for_the_manual(it) for name, it in command.commands.items() if not it.hidden
        }
    return command


def main(share: Path) -> None:
    files = {
        **{
            name: shell(command_line, {}, "hostagent", "_HOSTAGENT_COMPLETE").source()
            for name, shell in COMPLETIONS.items()
        },
        **{f"hostagent/schema/{name}.json": json.dumps(it, indent=1) for name, it in schemas().items()},
    }
    for name, text in files.items():
        (share / name).parent.mkdir(parents=True, exist_ok=True)
        (share / name).write_text(text + "\n")

    (pages := share / "man/man1").mkdir(parents=True, exist_ok=True)
    write_man_pages("hostagent", _for_the_manual(command_line), version=__version__, target_dir=pages)
    for page in pages.iterdir():
        # click's mark for a paragraph that keeps its line ends.
        page.write_text(page.read_text().replace("\b\n", ""))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
