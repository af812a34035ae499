"""What `bench`, `quality` and `upgrade` share: their options, their files and a comparison's table."""

import json
import os
from pathlib import Path

import click

from hostagent.cli import text
from hostagent.cli.client import Json
from hostagent.findings import Invalid

FILE = click.Path(dir_okay=False, path_type=Path)

url_option = click.option(
    "--url", metavar="URL", help="Any OpenAI-compatible server. Its key comes from $OPENAI_API_KEY."
)
model_option = click.option("--model", metavar="NAME", help="With --url.  [default: the first that it lists]")


def show_comparison(comparison: Json) -> None:
    def cell(change: Json | None) -> str | None:
        return (
            f"{change['old']:.4g} → {change['new']:.4g} ({change['change']:+.1%}, "
            f"noise {change['noise']:.1%})"
            if change
            else None
        )

    rows = (
        (point["context"], cell(point["decode"]), cell(point["prefill"]), point["verdict"])
        for point in comparison["points"]
    )
    text.show_table(("CONTEXT", "DECODE, TOKENS/S", "PREFILL, TOKENS/S", "VERDICT"), rows)
    if comparison.get("acceptance"):
        click.echo(f"Tokens per step, with the draft: {cell(comparison['acceptance'])}")
    if comparison.get("method"):
        held = text.duration(comparison["held_s"])
        click.echo(
            f"From {comparison['bursts']} bursts ({comparison['method']}). It used {held} of the budget."
        )


def require_one_target(url: str | None, profile: object, model: str | None) -> None:
    if url and profile:
        raise click.UsageError(
            "--url is for a server that hostagent doesn't run; it takes no profile and no --vary."
        )
    if model and not url:
        raise click.UsageError("--model goes with --url.")


def require_writable(path: Path, option: str = "--output") -> None:
    """Before a long run, not after it."""
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise Invalid.of("file-unwritable", f"Can't write {path}.", f"Give another place with {option}.")


def save(content: Json | str, path: Path) -> Path:
    """A measurement that it replaces is kept, since the old image may be gone by now."""
    from hostagent.host.disk import keep_aside

    try:
        if not isinstance(content, str) and (copy := keep_aside(path)):
            text.say(f"{path} existed, and is kept as {copy}.", "yellow")
        path.write_text(
            content if isinstance(content, str) else json.dumps(content, indent=2) + "\n", encoding="utf-8"
        )
    except OSError as error:
        raise Invalid.of(
            "file-unwritable", f"Can't write {path}: {error.strerror}.", "Give another place with --output."
        ) from error
    return path
