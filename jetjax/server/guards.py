"""What every request passes first: the key, the origin and the size of its body."""

import asyncio
import hmac
import ipaddress
import json
from collections.abc import Collection
from typing import Any

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jetjax.server.errors import ApiError

MOST_BODY_BYTES = 8 << 20
_OPEN_PATHS = ("/", "/health")


class Guard:
    """Checks each request's key and origin before the routes see it.

    It is plain ASGI, since Starlette's `BaseHTTPMiddleware` hides disconnects from the routes.
    """

    def __init__(
        self, app: ASGIApp, key: str | None, origins: Collection[str], local: bool
    ) -> None:
        self._app, self._key, self._origins, self._local = app, key, origins, local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] not in _OPEN_PATHS
        error = self._objection(Headers(scope=scope)) if guarded else None
        await (error.response() if error else self._app)(scope, receive, send)

    def _objection(self, headers: Headers) -> ApiError | None:
        if self._key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode("latin-1"), self._key.encode())
            if scheme.lower() != "bearer" or not right:
                return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
            return None
        # Any page that the user's browser opens can post to loopback, under a name of its own too.
        host, origin = headers.get("host", ""), headers.get("origin")
        if self._local and not is_loopback(host.rpartition(":")[0].strip("[]") or host):
            return ApiError(403, "to be reached under another name, the server needs --api-key")
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & {*self._origins}:
            return ApiError(403, "requests from other sites need --allow-origin")
        return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


async def read_body(request: Request, idle_seconds: float) -> bytes:
    """Reads the body, unless it is too large or the client sends nothing for `idle_seconds`."""
    _require_small(int(request.headers.get("content-length", 0)))
    body, now = bytearray(), asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(idle_seconds) as timeout:
            async for piece in request.stream():
                timeout.reschedule(now() + idle_seconds)
                body += piece
                _require_small(len(body))
    except TimeoutError:
        raise ApiError(408, f"no more of the body arrived for {idle_seconds:g} s") from None
    return bytes(body)


def _require_small(body_bytes: int) -> None:
    if body_bytes > MOST_BODY_BYTES:
        raise ApiError(413, f"the body is larger than {MOST_BODY_BYTES >> 20} MiB")


def parse_body(body: bytes) -> dict[str, Any]:
    """Parses a request's JSON, and drops the nulls that OpenAI's clients send for "not set"."""
    try:
        content = json.loads(body or b"{}")
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {name: value for name, value in content.items() if value is not None}
