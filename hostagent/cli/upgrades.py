"""Commands that upgrade a server, and free what is left over."""

from typing import Any

import click

from hostagent.base.sizes import format_bytes
from hostagent.cli import measuring, text
from hostagent.cli.changes import force_option, group_option, show_outcome, wait_option
from hostagent.cli.client import Json
from hostagent.cli.completion import profile_argument
from hostagent.cli.follow import follow
from hostagent.cli.session import Session, command


@command()
@profile_argument
@group_option
@click.option(
    "--check", "dry_run", is_flag=True, help="Pull, and say whether the tag has a new image; change nothing."
)
@click.option(
    "--digest", metavar="sha256:…", help="Refuse unless the tag names this digest, as other hosts' did."
)
@click.option("--retry", is_flag=True, help="Try an image that was rejected before.")
@click.option(
    "--auto", is_flag=True, help="Upgrade each running profile that sets upgrade.auto, as the timer does."
)
@wait_option
@force_option
def upgrade(session: Session, **request: Any) -> None:
    """Try the image that the running PROFILE's tag names now, and keep it only if it is no worse."""
    result = follow(
        session.client, "upgrade", request, expected_key="upgrades" if request["auto"] else "moved"
    )

    def show(_: Json) -> None:
        for one in result.get("upgrades", [result]):
            _show_upgrade(one, with_findings=request["auto"])

    session.finish(result, show, result["exit_code"])


@command()
@click.option("-y", "--yes", is_flag=True, help="Remove them without asking.")
@wait_option
def prune(session: Session, yes: bool, wait: bool) -> None:
    """Free images and models that hostagent fetched and no kept revision needs.

    It shows them first, and removes nothing unless you agree or give --yes.
    """
    result = follow(session.client, "prune", {"dry_run": not yes, "wait": wait}, expected_key="items")
    if result["items"] and not yes and session.is_attended:
        _show_items(result["items"])
        click.confirm("Remove them?", abort=True, err=True)
        result = follow(session.client, "prune", {"wait": wait}, expected_key="items")
    session.finish(result, _show_pruned)


def _show_upgrade(result: Json, with_findings: bool) -> None:
    if with_findings:
        text.show_findings(result["findings"], to_errors=True)
    if result.get("moved") is False:
        click.echo(f"{result['profile']} has the newest image: {result['current']['image']}")
    elif result.get("moved"):
        click.echo(f"{result['profile']}: the image has moved")
        for label, side in (("from", result["current"]), ("to", result["candidate"])):
            click.echo(f"  {label:4} {side['image']} ({side['version'] or 'version unknown'})")
    if result.get("comparison"):
        measuring.show_comparison(result["comparison"])
    if "duration_s" in result:
        show_outcome(result)


def _show_items(items: list[Json]) -> None:
    text.show_table(
        ("KIND", "NAME", "SIZE"),
        (
            (
                item["kind"],
                f"{item['name']} {item['id'][:12] if item['kind'] == 'image' else ''}",
                format_bytes(item["size_bytes"]),
            )
            for item in items
        ),
    )


def _show_pruned(result: Json) -> None:
    if not result["items"]:
        text.say("There is nothing to free.")
        return
    _show_items(result["items"])
    # Images share layers, so less may come free.
    total = format_bytes(sum(item["size_bytes"] for item in result["items"]))
    text.say(
        f"Removed up to {total}."
        if result["removed"]
        else f"Nothing was removed. Add --yes to free up to {total}."
    )


COMMANDS = (upgrade, prune)
