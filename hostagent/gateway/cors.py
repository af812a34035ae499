"""Which web pages may read the gateway's answers."""

from collections.abc import Sequence

from aiohttp import web

from hostagent.gateway.refusal import Refusal

ANY_ORIGIN = "*"
PREFLIGHT_LASTS_S = 600


def headers(request: web.BaseRequest, origins: Sequence[str]) -> dict[str, str]:
    if not origins:
        return {}
    if not (origin := request.headers.get("Origin")) or not _allows(origins, origin):
        return {"Vary": "Origin"}
    return {"Vary": "Origin", "Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"}


def is_preflight(request: web.BaseRequest) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def preflight(request: web.BaseRequest) -> web.Response:
    """A browser sends no key with it, and it reaches no server."""
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", "*"),
        "Access-Control-Max-Age": str(PREFLIGHT_LASTS_S),
    }
    return web.Response(headers=allowed)


def require_allowed(request: web.BaseRequest, origins: Sequence[str]) -> None:
    """Browsers send a WebSocket or a plain form without asking first, so headers alone wouldn't stop them."""
    origin = request.headers.get("Origin")
    if origins and origin and origin.partition("://")[2] != request.host and not _allows(origins, origin):
        raise Refusal(403, "origin_not_allowed", "This page's origin isn't listed in gateway.cors.")


def _allows(origins: Sequence[str], origin: str) -> bool:
    return ANY_ORIGIN in origins or origin.lower() in origins
