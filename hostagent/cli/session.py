"""What every command shares: its daemon, its output format and the way that it ends."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

from hostagent import locations
from hostagent.cli import text
from hostagent.cli.client import Client, Json, NoDaemon
from hostagent.exits import Exit
from hostagent.findings import Failure, Invalid


class Session:
    def __init__(
        self, config: Path | None, is_system: bool | None, hosts: list[str], host_timeout_s: float
    ) -> None:
        self._config, self._is_system, self._host_timeout_s = config, is_system, host_timeout_s
        where = locations.chosen(is_system)
        self.locations = where._replace(config=config.absolute()) if config else where
        self.hosts = hosts
        self.client = self.client_for(hosts[0]) if hosts else Client(self.locations, config is not None)
        self.as_json = False

    def client_for(self, host: str, is_hurried: bool = False) -> Client:
        from hostagent.cli.ssh import SshClient

        config = str(self._config) if self._config else None
        return SshClient(host, self._is_system, config, self._host_timeout_s if is_hurried else None)

    @property
    def is_attended(self) -> bool:
        """Whether someone is there to answer a question."""
        return sys.stdin.isatty() and not self.as_json

    def ask_if_possible(self, path: str, **query: object) -> Json | None:
        """For commands that also work alone: None unless a daemon serves this configuration."""
        try:
            return self.client.get(path, **query)
        except Failure as error:
            is_alone = isinstance(error, NoDaemon) or error.findings[0].code == "other-configuration"
            if is_alone and not self.hosts:
                return None
            raise

    def require(self, feature: str, action: str) -> None:
        """For options that an older daemon would pass over in silence."""
        if feature not in self.client.get("/v1/version").get("features", ()):
            message = f"This daemon can't {action}, so nothing was done."
            raise Invalid.of("bad-request", message, "Upgrade it, or restart it if you just have.")

    def finish(self, result: Json, show: Callable[[Json], None], exit_code: int = Exit.DONE) -> NoReturn:
        if self.as_json:
            click.echo(json.dumps(result, indent=2))
        else:
            show(result)
        sys.exit(exit_code)


def command(
    name: str | None = None, hidden: bool = False, is_local: bool = False, takes_hosts: bool = False
) -> Callable[[Callable[..., None]], click.Command]:
    """A command that takes --json, gets the session, and reports a failure without a traceback.

    One that `is_local` refuses --host, and only one that `takes_hosts` may be given several.
    """

    def decorate(function: Callable[..., None]) -> click.Command:
        @click.command(name, hidden=hidden)
        @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        @click.pass_obj
        @functools.wraps(function)
        def run(session: Session, /, as_json: bool, **arguments: Any) -> None:
            session.as_json = as_json
            if is_local and session.hosts:
                raise click.UsageError("This command works where it runs. Run it on that host, through ssh.")
            if len(session.hosts) > 1 and not takes_hosts:
                raise click.UsageError("Only status, list and export litellm take several hosts.")
            try:
                function(session, **arguments)
            except Failure as failure:
                session.finish(failure.report(), text.show_failure, failure.exit_code)

        return run

    return decorate
