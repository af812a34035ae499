"""Shows an operation's steps as they happen, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

from hostagent.base.sizes import format_bytes
from hostagent.cli import text
from hostagent.cli.client import Json

if TYPE_CHECKING:
    from rich.progress import TaskID


class PlainSteps:
    """For logs and pipes: a line as each step begins, and one for each tenth of a download."""

    def __init__(self) -> None:
        self._tenths_shown = 0

    def step(self, event: Json) -> None:
        self._tenths_shown = 0
        text.say(_title(event))

    def transfer(self, event: Json) -> None:
        if (tenths := event["done_bytes"] * 10 // max(event["total_bytes"], 1)) > self._tenths_shown:
            self._tenths_shown = tenths
            text.say(f"  {_amount(event)}")

    def note(self, line: str) -> None:
        click.echo(line, err=True)

    def close(self) -> None:
        pass


class TerminalSteps(PlainSteps):
    """A spinner and a clock for the current step, with a bar where its length is known."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._display = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeElapsedColumn(),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[amount]}"),
            console=Console(stderr=True),
            transient=True,
        )
        self._current: tuple[TaskID, str, float] | None = None
        self._display.start()

    def step(self, event: Json) -> None:
        self._end_step()
        self._current = (
            self._display.add_task(_title(event), total=None, amount=""),
            event["text"],
            time.monotonic(),
        )

    def transfer(self, event: Json) -> None:
        if self._current:
            done, total = event["done_bytes"], event["total_bytes"]
            self._display.update(self._current[0], completed=done, total=total, amount=_amount(event))

    def note(self, line: str) -> None:
        from rich.text import Text

        self._end_step()
        self._display.console.print(Text.from_ansi(line), soft_wrap=True)

    def close(self) -> None:
        self._end_step()
        self._display.stop()

    def _end_step(self) -> None:
        if self._current:
            (task, title, began), self._current = self._current, None
            self._display.remove_task(task)
            self.note(f"  {title} {click.style(text.duration(time.monotonic() - began), dim=True)}")


def steps() -> PlainSteps:
    return TerminalSteps() if sys.stderr.isatty() else PlainSteps()


@contextlib.contextmanager
def shown_steps() -> Iterator[Callable[[str], None]]:
    """For work that this process does itself."""
    with contextlib.closing(steps()) as display:
        yield lambda title: display.step({"text": title, "expected_s": None})


def _title(event: Json) -> str:
    expected_s = event["expected_s"]
    if left_s := event.get("left_s"):
        return f"{event['text']} (about {text.duration(left_s)} left)"
    return (
        f"{event['text']} (took {text.duration(expected_s)} last time)" if expected_s else str(event["text"])
    )


def _amount(event: Json) -> str:
    return f"{format_bytes(event['done_bytes'])} of {format_bytes(event['total_bytes'])}"
