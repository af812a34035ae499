"""A request's way through the gateway: its key, its route, its model, its wait, and its server."""

import asyncio
import contextlib
import functools
import hmac
import time
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from hostagent.gateway import body as bodies
from hostagent.gateway import names, waking
from hostagent.gateway.body import Body
from hostagent.gateway.door import Door, installed_ns
from hostagent.gateway.forwarding import Forwarder, NeverSent, Pieces, relay
from hostagent.gateway.lane import GRACE_S, Lane
from hostagent.gateway.names import Wish
from hostagent.gateway.refusal import Refusal
from hostagent.gateway.routes import Route, is_for_sleep, route_of
from hostagent.gateway.table import Server, Table, Traffic, key_hash
from hostagent.locations import GATEWAY_PING, Locations

BODY_TIMEOUT_S = 120
HEALTH_S = 10
RECONNECT_S = 0.2


class Front:
    def __init__(self, locations: Locations, group: str) -> None:
        self._locations, self._group = locations, group
        self._lanes: dict[str, Lane] = {}
        self._forwarder = Forwarder()
        self._buffered_bytes = 0
        self._traffic = Traffic(installed_ns())
        self.is_retiring = False

    async def close(self) -> None:
        await self._forwarder.close()

    def traffic(self) -> Traffic:
        self._traffic.running = sum(lane.running for lane in self._lanes.values())
        self._traffic.waiting = sum(lane.waiting for lane in self._lanes.values())
        return self._traffic

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            lane = self._lane(self._group)
            table = lane.table
            if _is_daemon(table, request):
                return await self._for_daemon(request, lane)
            _require_key(table, request)
            route = route_of(request.method, request.rel_url.raw_path, table.rules.paths)
            if (
                route is Route.EXTRA
                and is_for_sleep(request.path)
                and any(server.standby == "sleep" for server in table.servers)
            ):
                route = None
            match route:
                case Route.WORK | Route.EXTRA:
                    return await self._work(request, table, route)
                case Route.MODELS:
                    return self._ending(_models(table, lane.serving(), request.path.partition("models/")[2]))
                case Route.HEALTH | Route.LOOK:
                    return await self._look(request, lane, route)
            raise Refusal(404, "unknown_route", "The gateway doesn't pass this route. See gateway.paths.")
        except Refusal as refusal:
            self._count("", str(refusal.status))
            self._traffic.turned_away += refusal.code in ("queue_full", "wait_timeout")
            return self._ending(refusal.response(), closes=request.can_read_body)

    async def _work(self, request: web.BaseRequest, table: Table, route: Route) -> web.StreamResponse:
        with contextlib.ExitStack() as until_answered:
            server, answer = await self._deliver(request, table, route, until_answered)
            response = self._ending(web.StreamResponse(status=answer.status, reason=answer.reason))
            status = "broken"
            try:
                status = str(answer.status) if await relay(request, answer, response) else status
            finally:
                self._count(server.profile, status)
        return response

    async def _deliver(
        self, request: web.BaseRequest, table: Table, route: Route, until_answered: contextlib.ExitStack
    ) -> tuple[Server, aiohttp.ClientResponse]:
        """The body lives only this long, so an open stream doesn't keep its prompt in memory."""
        deadline, unreachable_since = time.monotonic() + table.rules.max_wait_s, None
        async with self._buffer(request, table) as content:
            may_be_anything = route is Route.EXTRA or "Content-Encoding" in request.headers
            body = bodies.parse(content, request.content_type, may_be_anything)
            while True:
                lane, server = await self._enter(table, body, deadline)
                with contextlib.ExitStack() as attempt, contextlib.suppress(NeverSent):
                    attempt.callback(lane.leave)
                    attempt.enter_context(lane.using(server))
                    # The key may have been revoked while the request waited.
                    _require_key(self._lane(self._group).table, request)
                    answer = await self._forwarder.send(request, _for(server, body), server, table.needs_key)
                    until_answered.enter_context(attempt.pop_all())
                    return server, answer
                unreachable_since = unreachable_since or time.monotonic()
                if time.monotonic() > min(deadline, unreachable_since + GRACE_S) and not lane.hold_reason():
                    raise Refusal(503, "not_running", f"{server.profile} doesn't take connections.")
                await asyncio.sleep(RECONNECT_S)

    async def _enter(self, table: Table, body: Body, deadline: float) -> tuple[Lane, Server]:
        began = time.monotonic()
        first, *fallbacks = names.wishes(table, body.model, self._lane(self._group).serving())
        try:
            return await self._enter_for(table, first, deadline)
        except Refusal:
            if not fallbacks:
                raise
            return await self._enter_for(table, fallbacks[0], deadline)
        finally:
            self._traffic.waited_s += time.monotonic() - began

    async def _enter_for(self, table: Table, wish: Wish, deadline: float) -> tuple[Lane, Server]:
        lane = self._lane(table.rules.other_groups.get(wish[0], self._group) if wish else self._group)
        return lane, await lane.enter(wish, deadline)

    async def _look(self, request: web.BaseRequest, lane: Lane, route: Route) -> web.StreamResponse:
        table = lane.table
        if route is Route.HEALTH and (lane.hold_reason() or table.lent_to):
            # A load balancer must keep sending what the gateway is there to hold.
            return self._ending(web.json_response({"status": "switching"}))
        if server := lane.serving():
            with contextlib.suppress(NeverSent, TimeoutError):
                async with asyncio.timeout(HEALTH_S if route is Route.HEALTH else None):
                    answer = await self._forwarder.send(request, b"", server, table.needs_key)
                await relay(
                    request, answer, response := self._ending(web.StreamResponse(status=answer.status))
                )
                return response
        elif route is Route.HEALTH and table.usual and table.may_start(table.usual):
            return self._ending(web.json_response({"status": "asleep"}))
        raise Refusal(503, "not_running", "No model is answering, and this route doesn't start one.")

    async def _for_daemon(self, request: web.BaseRequest, lane: Lane) -> web.StreamResponse:
        if request.path == GATEWAY_PING:
            return web.Response(status=204)
        if server := lane.serving():
            with contextlib.suppress(NeverSent):
                # Not through `_buffer`, which the waiting clients may have filled.
                answer = await self._forwarder.send(request, await request.read(), server, swaps_key=True)
                await relay(request, answer, response := web.StreamResponse(status=answer.status))
                return response
        raise Refusal(503, "not_running", "The gateway finds no server to pass this to.")

    @contextlib.asynccontextmanager
    async def _buffer(self, request: web.BaseRequest, table: Table) -> AsyncIterator[bytearray]:
        """The body, which counts against the limit until its server begins to answer."""
        rules, content, counted = table.rules, bytearray(), 0
        too_large = Refusal(413, "body_too_large", f"A body may have {rules.max_body_bytes:,} bytes.")
        if (request.content_length or 0) > rules.max_body_bytes:
            raise too_large
        try:
            try:
                async with asyncio.timeout(BODY_TIMEOUT_S):
                    if request.headers.get("Expect", "").lower() == "100-continue":
                        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                        request.writer.output_size = 0
                    while chunk := await request.content.readany():
                        if counted + len(chunk) > rules.max_body_bytes:
                            raise too_large
                        if self._buffered_bytes + len(chunk) > rules.max_buffered_bytes:
                            raise Refusal(
                                503, "queue_full", "The requests that are waiting take too much memory."
                            )
                        content += chunk
                        counted += len(chunk)
                        self._buffered_bytes += len(chunk)
            except TimeoutError:
                raise Refusal(408, "body_timeout", f"The body took more than {BODY_TIMEOUT_S} s.") from None
            except (HttpProcessingError, web.RequestPayloadError, OSError):
                raise Refusal(400, "bad_request", "The body broke off.") from None
            yield content
        finally:
            self._buffered_bytes -= counted

    def _lane(self, group: str) -> Lane:
        if group not in self._lanes:
            start = functools.partial(waking.start, self._locations.wake_socket)
            try:
                self._lanes[group] = Lane(Door(self._locations, group), start)
            except OSError:
                raise Refusal(503, "not_ready", f"The group {group} has no gateway yet.") from None
        return self._lanes[group]

    def _ending(self, response: web.StreamResponse, closes: bool = False) -> web.StreamResponse:
        if closes or self.is_retiring:
            response.force_close()
        return response

    def _count(self, profile: str, status: str) -> None:
        counts = self._traffic.requests.setdefault(profile, {})
        counts[status] = counts.get(status, 0) + 1


def _is_daemon(table: Table, request: web.BaseRequest) -> bool:
    offered = request.headers.get("Authorization", "").encode(errors="replace")
    return bool(table.daemon_key) and hmac.compare_digest(offered, f"Bearer {table.daemon_key}".encode())


def _require_key(table: Table, request: web.BaseRequest) -> None:
    if not table.needs_key:
        return
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
    if table.key_hashes.isdisjoint(key_hash(key.strip()) for key in offered):
        raise Refusal(
            401,
            "invalid_api_key",
            "A valid key is needed. The operator makes one with `hostagent key create`.",
        )


def _for(server: Server, body: Body) -> Pieces:
    is_understood = not body.model or not server.served_names or body.model in server.served_names
    return [body.content] if is_understood else body.pieces_naming(server.served_names[0])


def _models(table: Table, serving: Server | None, only: str) -> web.Response:
    models = {
        name: {"id": name, "object": "model", "created": 0, "owned_by": "hostagent"}
        | {"profile": server.profile, "max_model_len": server.context}
        for name, server in names.offered(table, serving).items()
    }
    if only and only not in models:
        raise names.unknown(table, "There is no such model.", serving)
    return web.json_response(models[only] if only else {"object": "list", "data": list(models.values())})
