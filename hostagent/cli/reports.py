"""Commands that ask the daemon what runs and what happened."""

import contextlib
import json
import time

import click

from hostagent.cli import bars, text
from hostagent.cli.client import Json, NoDaemon, reports_error
from hostagent.cli.completion import profile_argument
from hostagent.cli.session import Session, command
from hostagent.exits import Exit

WATCH_INTERVAL_S = 2
COUNT = click.IntRange(0, 1_000_000)


@command(takes_hosts=True)
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
def status(session: Session, watch: bool) -> None:
    """Show what runs, the GPUs' memory, and anything wrong."""
    if len(session.hosts) > 1:
        from hostagent.cli import fleet

        if watch:
            raise click.UsageError("--watch takes one host.")
        fleet.report(session, "/v1/status", _show_status)
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _keep_showing(session)
        return
    result = session.client.get("/v1/status")
    session.finish(result, _show_status, Exit.FAILED if reports_error(result["findings"]) else Exit.DONE)


@command()
@profile_argument
@click.option(
    "-n", "--limit", type=COUNT, metavar="N", default=20, show_default=True, help="How many to show."
)
def history(session: Session, profile: str | None, limit: int) -> None:
    """Show past switches and findings."""
    session.finish(session.client.get("/v1/history", profile=profile, limit=limit), _show_history)


@command()
@profile_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines.")
@click.option(
    "-n", "--lines", type=COUNT, metavar="N", default=100, show_default=True, help="How many to show."
)
def logs(session: Session, profile: str | None, follow: bool, lines: int) -> None:
    """Show a server's log; by default, the running one's."""
    with contextlib.suppress(KeyboardInterrupt):
        for entry in session.client.stream("/v1/logs", profile=profile, lines=lines, follow=follow or None):
            line = f"{text.clock(entry['time'])} {entry['message']}"
            click.echo(
                json.dumps({key: entry[key] for key in ("time", "message")}) if session.as_json else line
            )


def _keep_showing(session: Session) -> None:
    while True:
        try:
            result, show = session.client.get("/v1/status"), _show_status
        except NoDaemon as error:
            result, show = error.report(), text.show_failure
        if session.as_json:
            click.echo(json.dumps(result))
        else:
            click.clear()
            show(result)
        time.sleep(WATCH_INTERVAL_S)


def _show_status(result: Json) -> None:
    text.show_table(
        ("GROUP", "PROFILE", "STATE", "FOR", "URL", "REVISION", "COMMITTED"),
        (
            (
                group["name"],
                group["profile"],
                group["state"],
                group["since"] and text.duration(max(time.time() - group["since"], 0)),
                group["url"],
                group["revision"],
                group["committed"],
            )
            for group in result["groups"]
        ),
    )
    for group in result["groups"]:
        if gateway := group.get("gateway"):
            is_asleep = gateway["on_demand"] and group["state"] == "stopped"
            doing = (
                "starts it on the next request"
                if is_asleep
                else f"has {gateway['running']} request(s) running"
            )
            click.echo(f"The gateway of {group['name']} {doing}, and {gateway['waiting']} waiting.")
        for sleeper in group.get("standby", ()):
            since = text.duration(max(time.time() - sleeper["since"], 0))
            click.echo(
                f"{sleeper['profile']} (revision {sleeper['revision']}) has been on standby for {since}."
            )
        if until := group.get("probation_until"):
            left = text.duration(max(until - time.time(), 0))
            click.echo(f"{group['profile']} is on probation for {left} more; if it fails, it is rolled back.")
    # An older daemon names only one.
    for switch in filter(None, result.get("switches", [result["switch"]])):
        click.echo(f"Under way: {_action(switch)} by {switch['actor']}, at the step {switch['step']}.")
    if result["gpus"]:
        click.echo()
        bars.show_gpus(result["gpus"], with_parts=False)
    text.show_findings(result["findings"])


def _show_history(result: Json) -> None:
    def causes(switch: Json) -> str:
        codes = [finding["code"] for finding in switch["findings"]]
        marks = {"forced": "forced", "was_woken": "woken", "was_overlapped": "overlapped"}
        phases = [f"{name} {text.duration(seconds)}" for name, seconds in switch.get("phases_s", {}).items()]
        return ", ".join([*(word for key, word in marks.items() if switch.get(key)), *codes, *phases])

    text.show_table(
        ("WHEN", "WHAT", "REVISION", "FROM", "OUTCOME", "TOOK", "BY", "NOTES"),
        (
            (
                text.clock(switch["started_at"]),
                _action(switch),
                switch["revision"],
                switch["previous_profile"],
                switch["outcome"] or f"at {switch['step']}",
                None if switch["duration_s"] is None else text.duration(switch["duration_s"]),
                switch["actor"].partition(" (")[0],
                causes(switch),
            )
            for switch in reversed(result["switches"])
        ),
    )
    if result["findings"]:
        click.echo()
        text.show_table(
            ("OPENED", "CLEARED", "FINDING", ""),
            (
                (
                    text.clock(episode["opened_at"]),
                    text.clock(episode["cleared_at"]) if episode["cleared_at"] else "still open",
                    episode["code"],
                    episode["message"].partition("\n")[0],
                )
                for episode in reversed(result["findings"])
            ),
        )


def _action(switch: Json) -> str:
    joint = " to" if switch["kind"] in ("switch", "rollback") else ""
    return f"{switch['kind']}{joint} {switch['profile'] or switch['group']}"


COMMANDS = (status, history, logs)
