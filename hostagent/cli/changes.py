"""Commands that change what runs."""

from collections.abc import Callable
from typing import NoReturn

import click

from hostagent.cli import text
from hostagent.cli.client import Json
from hostagent.cli.completion import profile_argument
from hostagent.cli.follow import follow
from hostagent.cli.session import Session, command

group_option = click.option("--group", metavar="GROUP", help="The group to act on.  [default: main]")
wait_option = click.option("--wait", is_flag=True, help="If another switch is under way, go next.")

force_option = click.option("--force", is_flag=True, help="Go on even if it doesn't seem to fit the GPUs.")


@command()
@profile_argument
@group_option
@wait_option
@force_option
@click.option("--take-over", is_flag=True, help="Stop a hand-started container that holds the port.")
@click.option("--dry-run", is_flag=True, help="Check and show what would change; fetch and change nothing.")
def switch(session: Session, **request: object) -> None:
    """Replace the running model, or put it back if PROFILE fails.

    Without PROFILE, switches to the default of host.yaml. Ctrl-C undoes the switch; closing the
    terminal doesn't stop it.
    """
    if request["dry_run"]:
        _operate(session, "switch", request, _show_dry_run)
    result = follow(session.client, "switch", request, expected_key="group")
    is_offered = any(finding["code"] == "takeover-offered" for finding in result["findings"])
    if is_offered and session.is_attended and click.confirm("Take over?", err=True):
        _operate(session, "switch", {**request, "take_over": True}, show_outcome)
    session.finish(result, show_outcome, result["exit_code"])


@command()
@group_option
@wait_option
@force_option
def rollback(session: Session, **request: object) -> None:
    """Go back to the revision that ran before this one."""
    _operate(session, "rollback", request, show_outcome)


@command()
@profile_argument
@group_option
@wait_option
def stop(session: Session, **request: object) -> None:
    """Stop a group's model, and keep it from starting at boot."""
    _operate(session, "stop", request, show_outcome)


@command()
@profile_argument
def pull(session: Session, **request: object) -> None:
    """Fetch a profile's image and models ahead of time."""
    _operate(session, "pull", request, _show_pins)


def _operate(session: Session, name: str, request: Json, show: Callable[[Json], None]) -> NoReturn:
    result = follow(session.client, name, request, expected_key="group")
    session.finish(result, show, result["exit_code"])


def show_outcome(result: Json) -> None:
    profile, previous = result["profile"], result["previous_profile"]
    took = text.duration(result["duration_s"])
    match result["outcome"]:
        case "done" if profile:
            text.say(
                f"{profile} is serving at {result['url']} (revision {result['revision']}, {took}).", "green"
            )
        case "done":
            text.say(
                f"Stopped {previous}." if previous else "Nothing was running; nothing starts at boot now."
            )
        case "unchanged":
            text.say(
                f"{profile} is already serving at {result['url']}." if profile else "Nothing is running."
            )
        case "rolled-back" if not previous:
            text.say(
                f"Rolled back: the container {result['displaced']['name']} is serving again ({took}).",
                "yellow",
            )
        case "rolled-back":
            revision = result["previous_revision"]
            text.say(f"Rolled back: {previous} is serving again (revision {revision}, {took}).", "yellow")
        case "failed":
            text.say(
                "Failed."
                if previous or result.get("displaced")
                else "Failed. Nothing was running before, and nothing runs now.",
                "red",
            )
        case outcome:
            text.say(f"{outcome.capitalize()}. Nothing was changed.", "yellow")


def _show_dry_run(result: Json) -> None:
    if not result["changes"]:
        click.echo(f"{result['profile']} already runs this revision; a switch would do nothing.")
        return
    for name in result["to_fetch"]:
        click.echo(f"Would fetch {name}.")
    stopping = f"stop {result['previous_profile']} and " if result["previous_profile"] else ""
    click.echo(f"Would {stopping}start {result['profile']}.")
    click.echo(text.printable(result["unit_diff"]), nl=False)


def _show_pins(result: Json) -> None:
    click.echo(f"{result['profile']}: revision {result['revision']}\n  {result['image']}")
    for model in result["models"]:
        click.echo(f"  {model['repository']}@{model['commit']}" if model["commit"] else f"  {model['name']}")


COMMANDS = (switch, rollback, stop, pull)
