"""The control socket: HTTP and JSON. Long answers are streams of events, one JSON object a line."""

import contextlib
import json
import pwd
import queue
import re
import secrets
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import ValidationError

from hostagent import __version__, codec
from hostagent.agent import memory_check, operations, status
from hostagent.agent.gateways import keys
from hostagent.agent.gateways.on_demand import OnDemand, StartRequest
from hostagent.agent.operations import Operations, Request, Result, SwitchRequest
from hostagent.agent.progress import Event, Progress, as_failure
from hostagent.agent.resolve import Resolver
from hostagent.agent.upgrade.operations import BenchRequest, QualityRequest, UpgradeRequest, Upgrades
from hostagent.config.host import MAIN_GROUP
from hostagent.exits import Exit
from hostagent.exporting import endpoints, kserve
from hostagent.findings import Invalid, Refused
from hostagent.quadlet import unit_name
from hostagent.revision import rebuild

MAX_BODY_BYTES = 4096
MAX_CONNECTIONS = 128
MAX_ROWS = 1_000_000
CLIENT_TIMEOUT_S = 600

T = TypeVar("T")
Answer = dict[str, Any] | Iterator[Event | None]


class Api(socketserver.ThreadingMixIn, socketserver.UnixStreamServer):
    daemon_threads = True

    def __init__(
        self, listener: socket.socket, operations: Operations, on_change: Callable[[], None]
    ) -> None:
        socketserver.BaseServer.__init__(self, listener.getsockname(), _Handler)
        self.socket = listener
        self.parts, self.operations, self.on_change = operations.parts, operations, on_change
        upgrades = Upgrades(operations)
        self.actions: dict[str, tuple[type[Request], Callable[[Any, str, Progress], Result]]] = {
            "switch": (SwitchRequest, operations.switch),
            "rollback": (Request, operations.rollback),
            "stop": (Request, operations.stop),
            "pull": (Request, operations.pull),
            "bench": (BenchRequest, upgrades.bench),
            "quality": (QualityRequest, upgrades.quality),
            "upgrade": (UpgradeRequest, upgrades.upgrade),
            "prune": (Request, upgrades.prune),
        }
        self.vacancies = threading.BoundedSemaphore(MAX_CONNECTIONS)


class StartApi(Api):
    """The gateways' own socket, which has one route."""

    def __init__(self, operations: Operations, on_demand: OnDemand, on_change: Callable[[], None]) -> None:
        path, listener = operations.parts.locations.wake_socket, socket.socket(socket.AF_UNIX)
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        operations.parts.gateways.share(path, 0o660)
        listener.listen()
        super().__init__(listener, operations, on_change)
        self.RequestHandlerClass, self.on_demand = _StartHandler, on_demand


class _Handler(BaseHTTPRequestHandler):
    server: Api
    timeout = CLIENT_TIMEOUT_S

    def do_GET(self) -> None:
        self._serve(
            {
                "/v1/status": lambda: status.status(self.server.parts),
                "/v1/profiles": lambda: status.profiles(self.server.parts),
                "/v1/profiles/([^/]+)/unit": self._unit,
                "/v1/profiles/([^/]+)/kserve": self._kserve,
                "/v1/endpoints": self._endpoints,
                "/v1/speeds": self._speeds,
                "/v1/version": lambda: {"version": __version__, "api": 1},
                "/v1/history": self._history,
                r"/v1/history/(\d{1,15})": self._switch,
                "/v1/checkup": lambda: status.checkup(self.server.parts),
                "/v1/keys": lambda: keys.listing(self.server.parts),
                "/v1/logs": self._logs,
                "/v1/plan": self._plan,
                "/v1/diagnosis": lambda: status.diagnosis(self.server.parts, self._profile_to_read()),
            }
        )

    def do_POST(self) -> None:
        parts = self.server.parts
        self._serve(
            {
                f"/v1/({'|'.join(self.server.actions)})": self._operate,
                r"/v1/operations/(\w+)/cancel": self._cancel,
                "/v1/keys": lambda: self._changed(
                    keys.create(parts, self._request(keys.KeyRequest), _actor(self.connection))
                ),
                "/v1/keys/([^/]+)/revoke": lambda name: self._changed(keys.revoke(parts, name)),
            }
        )

    def log_message(self, format: str, *args: Any) -> None:
        """Operations log themselves."""

    def _serve(self, routes: dict[str, Callable[..., Answer]]) -> None:
        has_room = self.server.vacancies.acquire(blocking=False)
        try:
            try:
                if not has_room:
                    raise Refused.of(
                        "busy", f"The daemon already has {MAX_CONNECTIONS} clients.", "Try again."
                    )
                code, answer = HTTPStatus.OK, self._route(routes)
            except Exception as error:
                answer = _failed(error)
                code = {Exit.INVALID: HTTPStatus.BAD_REQUEST, Exit.REFUSED: HTTPStatus.CONFLICT}.get(
                    answer["exit_code"], HTTPStatus.INTERNAL_SERVER_ERROR
                )
            # A client that leaves stops nothing but its own stream.
            with contextlib.suppress(OSError):
                self._send(code, answer)
        finally:
            if has_room:
                self.server.vacancies.release()

    def _route(self, routes: dict[str, Callable[..., Answer]]) -> Answer:
        url = urlsplit(self.path)
        self._query = dict(parse_qsl(url.query))
        # Only compared: the daemon never reads a folder that a client names.
        own = self.server.parts.locations.config
        if (expected := self._query.get("config")) and expected != str(own.resolve()):
            message = f"The daemon serves {own}, not {expected}."
            raise Invalid.of(
                "other-configuration", message, f"Copy the profiles to {own}, and leave out --config."
            )
        for pattern, answer in routes.items():
            if found := re.fullmatch(pattern, url.path):
                return answer(*map(unquote, found.groups()))
        message = f"The daemon has no route {self.command} {url.path[:100]}."
        raise Invalid.of(
            "unknown-route", message, f"It is {__version__}. Upgrade it, or restart it if you just have."
        )

    def _send(self, code: HTTPStatus, answer: Answer) -> None:
        self.send_response(code)
        self.send_header(
            "Content-Type", "application/json" if isinstance(answer, dict) else "application/x-ndjson"
        )
        self.end_headers()
        lines: Iterable[Event | None] = [answer] if isinstance(answer, dict) else answer
        for line in lines:
            self.wfile.write(b"\n" if line is None else json.dumps(line).encode() + b"\n")

    def _operate(self, name: str) -> Answer:
        kind, action = self.server.actions[name]
        request, actor = self._request(kind), _actor(self.connection)
        # The operation never waits for the client, which may be suspended or gone.
        events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        api, key = self.server, secrets.token_hex(8)
        api.operations.under_way[key] = progress = Progress(events.put)

        def operate() -> None:
            try:
                result = action(request, actor, progress)
            except Exception as error:
                result = _failed(error)
            progress.emit("result", result=result)
            events.put(None)
            del api.operations.under_way[key]
            api.on_change()

        progress.emit("accepted", operation=key)
        threading.Thread(target=operate, daemon=True).start()
        return iter(events.get, None)

    def _cancel(self, key: str) -> Answer:
        if progress := self.server.operations.under_way.get(key):
            progress.cancel()
        return {"cancelled": progress is not None}

    def _changed(self, result: Result) -> Result:
        self.server.on_change()
        return result

    def _request(self, kind: type[T]) -> T:
        length = self.headers.get("Content-Length", "0")
        if not re.fullmatch(r"\d{1,9}", length, re.ASCII) or int(length) > MAX_BODY_BYTES:
            raise Invalid.of("bad-request", f"A request may have {MAX_BODY_BYTES} bytes.", "Send names only.")
        try:
            return codec.load(kind, self.rfile.read(int(length)) or b"{}")
        except ValidationError as error:
            problem = error.errors()[0]
            message = f"Bad request: {'.'.join(map(str, problem['loc']))}: {problem['msg']}."
            is_newer = problem["type"] == "unexpected_keyword_argument"
            fix = (
                f"This daemon is {__version__}. A newer client may know more."
                if is_newer
                else "Send names only."
            )
            raise Invalid.of("bad-request", message, fix) from error

    def _unit(self, name: str) -> Answer:
        parts = self.server.parts
        configuration = parts.configuration()
        return {"unit": parts.units.render(Resolver(parts, configuration, name).local(), configuration)}

    def _kserve(self, name: str) -> Answer:
        parts = self.server.parts
        configuration = parts.configuration()
        placement = kserve.Placement(
            **{key: it for key, it in self._query.items() if key in ("claim", "cpus", "memory")}
        )
        # What has been proven here, and not whatever the tag names by now.
        pins = rebuild(
            parts.store.units().get(name),
            name,
            configuration.profile(name),
            configuration.valid_host(),
            parts.nvml.read,
        )
        return kserve.export(pins, configuration, parts.nvml.read, placement)

    def _endpoints(self) -> Answer:
        return endpoints.describe(
            self.server.parts.configuration(), bool(self.server.parts.store.client_keys())
        )

    def _speeds(self) -> Answer:
        upgraded = self.server.parts.store.last_upgrade()
        return {"upgrade": asdict(upgraded) if upgraded else None}

    def _history(self) -> Answer:
        parts, limit, profile = self.server.parts, self._count("limit", 20), self._query.get("profile")
        return {
            "switches": [operations.report(parts, switch) for switch in parts.store.history(limit, profile)],
            "findings": [
                {**asdict(it.finding), "opened_at": it.opened_at, "cleared_at": it.cleared_at}
                for it in parts.store.episodes(limit, profile)
            ],
        }

    def _switch(self, number: str) -> Answer:
        if switch := self.server.parts.store.switch(int(number)):
            return operations.report(self.server.parts, switch)
        raise Invalid.of("unknown-switch", f"There is no switch {number}.", "See `hostagent history`.")

    def _logs(self) -> Answer:
        unit = unit_name(self._profile_to_read())
        entries = self.server.parts.journal.entries(unit, self._count("lines", 100), "follow" in self._query)
        return ({"event": "line", **asdict(entry)} if entry else None for entry in entries)

    def _plan(self) -> Answer:
        return memory_check.plan(self.server.parts, self._query.get("profile"), "declared" in self._query)

    def _profile_to_read(self) -> str:
        return status.profile_to_read(self.server.parts, self._query.get("profile"), MAIN_GROUP)

    def _count(self, name: str, default: int) -> int:
        text = self._query.get(name, str(default))
        if not re.fullmatch(r"\d{1,9}", text, re.ASCII) or int(text) > MAX_ROWS:
            raise Invalid.of("bad-request", f"{name} must be a number up to {MAX_ROWS}.", "Correct it.")
        return int(text)


class _StartHandler(_Handler):
    server: StartApi

    def do_GET(self) -> None:
        self._serve({})

    def do_POST(self) -> None:
        self._serve({"/v1/start": lambda: self.server.on_demand.start(self._request(StartRequest).profile)})


def _failed(error: Exception) -> dict[str, Any]:
    return as_failure(error).report()


def _actor(connection: socket.socket) -> str:
    """Who asks, by the kernel's word. Under sudo, that is the user who logged in."""
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    with contextlib.suppress(OSError, ValueError):
        login_uid = int(Path(f"/proc/{pid}/loginuid").read_text())
        uid = login_uid if uid == 0 and login_uid != 2**32 - 1 else uid
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:
        name = f"uid {uid}"
    return f"{name} (pid {pid})"
