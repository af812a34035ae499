"""Commands that check a server's answers, upgrade it, and free what is left over."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from hostagent.cli import bench, live, text
from hostagent.cli.changes import force_option, group_option, show_outcome, wait_option
from hostagent.cli.client import Json
from hostagent.cli.completion import profile_argument
from hostagent.cli.follow import follow
from hostagent.cli.session import Session, command
from hostagent.exits import Exit
from hostagent.sizes import format_bytes


@command()
@profile_argument
@group_option
@bench.url_option
@bench.model_option
@click.option(
    "--tasks", type=bench.FILE, multiple=True, help="With --url: more tasks, besides those in tasks/."
)
@click.option("--skip", metavar="TASK", multiple=True, help="Leave a task out.")
@click.option("--against", type=bench.FILE, help="An earlier result to compare with.")
@click.option("-o", "--output", type=bench.FILE, help="Save the result.")
@wait_option
def quality(
    session: Session,
    url: str | None,
    model: str | None,
    tasks: tuple[Path, ...],
    against: Path | None,
    output: Path | None,
    **request: Any,
) -> None:
    """Check the answers of the running PROFILE, or of any server.

    Exits with 1 if a task fails, and with 5, giving no score, if one couldn't be graded.
    """
    from hostagent import codec
    from hostagent.bench import results
    from hostagent.bench.quality import scoring

    bench.require_one_target(url, request["profile"], model)
    if tasks and not url:
        raise click.UsageError(
            "The daemon reads no file that a client names; put the tasks in its folder tasks/."
        )
    if output:
        bench.require_writable(output)
    earlier = results.read(scoring.Quality, against) if against else None
    if url:
        result = _examine_url(session, url, model, tasks, request["skip"])
    else:
        result = follow(session.client, "quality", request, expected_key="tasks", shows_findings=False)
    if output:
        bench.save(result, output)
    if earlier:
        result["comparison"] = asdict(
            scoring.compare(earlier, codec.load(scoring.Quality, json.dumps(result)))
        )
    has_failure = any(task["outcome"] == "fail" for task in result["tasks"])
    session.finish(
        result,
        _show_quality,
        Exit.UNKNOWN if result["score"] is None else Exit.FAILED if has_failure else Exit.DONE,
    )


@command()
@profile_argument
@group_option
@click.option("--check", "dry_run", is_flag=True, help="Pull, and say what moved; change nothing.")
@click.option(
    "--digest", metavar="sha256:…", help="Refuse unless the tag names this digest, as other hosts' did."
)
@click.option("--retry", is_flag=True, help="Try an image that was rejected before.")
@click.option(
    "--auto", is_flag=True, help="Every running profile that has upgrade.auto. The timer uses this."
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


def _examine_url(
    session: Session, url: str, model: str | None, files: tuple[Path, ...], skipped: tuple[str, ...]
) -> Json:
    from hostagent import examining
    from hostagent.bench.endpoint import Endpoint
    from hostagent.config.host import Host
    from hostagent.host.podman import Podman
    from hostagent.runtimes import load_configuration

    folder = session.locations.config
    host = load_configuration(folder).valid_host() if folder.exists() else Host()
    examiner = examining.examiner(folder, host, Podman(session.locations), skipped, files)
    with live.shown_steps() as report:
        return asdict(examiner.examine(Endpoint(url, os.environ.get("OPENAI_API_KEY")), report, model))


def _show_quality(result: Json) -> None:
    text.show_table(
        ("TASK", "OUTCOME", ""), ((it["name"], it["outcome"], it["reason"] or "") for it in result["tasks"])
    )
    text.show_findings(result["findings"])
    click.echo(
        "No score, since a task couldn't be graded."
        if result["score"] is None
        else f"Score: {result['score']:.3f}"
    )
    if change := result.get("comparison"):
        click.echo(
            "Against the earlier "
            f"{change['old_score'] if change['old_score'] is not None else 'run'}: {change['verdict']}"
        )
        for label, key in (("Now failing", "newly_failing"), ("Now passing", "newly_passing")):
            if change[key]:
                click.echo(f"  {label}: {', '.join(task['name'] for task in change[key])}")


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
        bench.show_comparison(result["comparison"])
    if "duration_s" in result:
        show_outcome(result)


def _show_items(items: list[Json]) -> None:
    text.show_table(
        ("KIND", "NAME", "SIZE"),
        (
            (
                it["kind"],
                f"{it['name']} {it['id'][:12] if it['kind'] == 'image' else ''}",
                format_bytes(it["size_bytes"]),
            )
            for it in items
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


COMMANDS = (quality, upgrade, prune)
