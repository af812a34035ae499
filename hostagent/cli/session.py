"""What every command shares: its daemon, its output format and the way that it ends."""

import functools
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NoReturn

import click

from hostagent.cli import text
from hostagent.cli.client import Client, Json, NoDaemon
from hostagent.exits import Exit
from hostagent.findings import Failure
from hostagent.locations import Locations


class Session:
    def __init__(self, locations: Locations, has_own_config: bool) -> None:
        self.locations = locations
        self.client = Client(locations, has_own_config)
        self.as_json = False

    @property
    def is_attended(self) -> bool:
        """Whether someone is there to answer a question."""
        return sys.stdin.isatty() and not self.as_json

    def ask_if_possible(self, path: str, **query: object) -> Json | None:
        """For commands that also work alone: None unless a daemon serves this configuration."""
        try:
            return self.client.get(path, **query)
        except Failure as error:
            if isinstance(error, NoDaemon) or error.findings[0].code == "other-configuration":
                return None
            raise

    def finish(self, result: Json, show: Callable[[Json], None], exit_code: int = Exit.DONE) -> NoReturn:
        if self.as_json:
            click.echo(json.dumps(result, indent=2))
        else:
            show(result)
        sys.exit(exit_code)


def command(
    name: str | None = None, hidden: bool = False, is_local: bool = False
) -> Callable[[Callable[..., None]], click.Command]:
    """A command that takes --json, gets the session, and reports a failure without a traceback."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @click.command(name, hidden=hidden)
        @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        @click.pass_obj
        @functools.wraps(function)
        def run(session: Session, /, as_json: bool, **arguments: Any) -> None:
            session.as_json = as_json
            try:
                function(session, **arguments)
            except Failure as failure:
                result = {"findings": [asdict(it) for it in failure.findings], "exit_code": failure.exit_code}
                session.finish(result, text.show_failure, failure.exit_code)

        return run

    return decorate
