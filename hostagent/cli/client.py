"""Talks to the daemon, in plain HTTP/1.0.

Importing http.client, which loads TLS and mail parsing, would add a third to every command's start.
"""

import contextlib
import json
import socket
from collections.abc import Iterable, Iterator
from typing import IO, Any
from urllib.parse import quote, urlencode

from hostagent.findings import Failure, Finding, Invalid, Refused, RolledBack, Unknown
from hostagent.locations import Locations

ANSWER_TIMEOUT_S = 180

Json = dict[str, Any]


class NoDaemon(Failure):
    pass


class Client:
    def __init__(self, locations: Locations, has_own_config: bool) -> None:
        self._locations = locations
        self._expected = {"config": str(locations.config.resolve())} if has_own_config else {}

    def get(self, path: str, **query: object) -> Json:
        return self._one(self._lines("GET", path, query, None, ANSWER_TIMEOUT_S))

    def post(self, path: str, body: Json | None = None) -> Json:
        return self._one(self._lines("POST", path, {}, body, ANSWER_TIMEOUT_S))

    def stream(self, path: str, body: Json | None = None, **query: object) -> Iterator[Json]:
        return self._lines("GET" if body is None else "POST", path, query, body, None)

    def hung_up(self) -> NoDaemon:
        fix = f"See `{self._locations.systemctl} status hostagent`."
        return NoDaemon.of("daemon-unreachable", "The daemon didn't finish its answer.", fix)

    def _one(self, lines: Iterator[Json]) -> Json:
        for line in lines:
            return line
        raise self.hung_up()

    def _lines(
        self, method: str, path: str, query: Json, body: Json | None, timeout_s: int | None
    ) -> Iterator[Json]:
        given = {key: value for key, value in {**query, **self._expected}.items() if value is not None}
        content = b"" if body is None else json.dumps(body).encode()
        url = f"{path}?{urlencode(given, errors='replace')}"
        head = f"{method} {url} HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n"
        with self._exchange(head.encode() + content, timeout_s) as answer:
            try:
                status = answer.readline().split()[1]
                while answer.readline().strip():
                    pass
                if status != b"200":
                    raise failure_of(json.load(answer))
                yield from (json.loads(line) for line in answer if line.strip())
            except (OSError, ValueError, IndexError) as error:
                raise self.hung_up() from error

    @contextlib.contextmanager
    def _exchange(self, request: bytes, timeout_s: int | None) -> Iterator[IO[bytes]]:
        with self.connect(timeout_s) as connection, connection.makefile("rb") as answer:
            # A daemon that has hung up shows in its missing answer.
            with contextlib.suppress(OSError):
                connection.sendall(request)
            yield answer

    def connect(self, timeout_s: int | None) -> socket.socket:
        path = self._locations.control_socket
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(path))
        except OSError as error:
            connection.close()
            fix = f"{self._locations.systemctl} enable --now hostagent.socket hostagent.service"
            if isinstance(error, PermissionError):
                fix = (
                    "Use sudo, or join the group (sudo usermod -aG hostagent $USER) and log in again. "
                    "For a hostagent of your own, run: systemctl --user enable --now hostagent"
                )
            message = f"Can't reach the daemon at {path}: {error.strerror or error}."
            raise NoDaemon.of("daemon-unreachable", message, fix) from error
        connection.settimeout(timeout_s)
        return connection


def failure_of(answer: Json) -> Failure:
    kinds = (Invalid, Refused, RolledBack, Unknown)
    kind = next((kind for kind in kinds if kind.exit_code == answer["exit_code"]), Failure)
    return kind(*(Finding(**finding) for finding in answer["findings"]))


def reports_error(findings: Iterable[Json]) -> bool:
    return any(finding["severity"] == "error" for finding in findings)


def segment(name: str) -> str:
    """A name as part of a route. An empty one must still reach its route, to be refused by name."""
    return quote(name, safe="", errors="replace") or "%20"
