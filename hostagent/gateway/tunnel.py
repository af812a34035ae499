"""Passes a WebSocket's messages both ways, until either side closes it."""

import asyncio
import contextlib

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from hostagent.gateway.forwarding import STALL_S

Socket = aiohttp.ClientWebSocketResponse | web.WebSocketResponse
# These only describe how a connection ended, and may not be sent.
UNSPEAKABLE = (1005, WSCloseCode.ABNORMAL_CLOSURE)


async def join(client: Socket, server: Socket) -> None:
    directions = [asyncio.create_task(_pass(*ends)) for ends in ((client, server), (server, client))]
    try:
        await asyncio.wait(directions)
    finally:
        for direction in directions:
            direction.cancel()


async def _pass(source: Socket, sink: Socket) -> None:
    with contextlib.suppress(aiohttp.ClientError, OSError):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            is_text = message.type is WSMsgType.TEXT
            async with asyncio.timeout(STALL_S):
                await (sink.send_str(message.data) if is_text else sink.send_bytes(message.data))
        if message.type is WSMsgType.CLOSE and message.data not in UNSPEAKABLE:
            await sink.close(code=message.data or WSCloseCode.OK, message=(message.extra or "").encode())
    await sink.close(code=WSCloseCode.INTERNAL_ERROR)
