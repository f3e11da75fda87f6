"""Writes a reply, whole or as server-sent events, and stops the work if the client leaves."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send


class Sender:
    def __init__(self, send: Send) -> None:
        self._send, self.streaming, self.ended = send, False, False

    async def whole(self, response: Response) -> None:
        await self._start(response.status_code, response.raw_headers)
        await self._body(bytes(response.body), last=True)

    async def start_stream(self) -> None:
        self.streaming = True
        await self._start(
            200, [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
        )

    async def event(self, data: dict[str, Any] | str, *, last: bool = False) -> None:
        text = data if isinstance(data, str) else json.dumps(data)
        await self._body(f"data: {text}\n\n".encode(), last=last)

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _body(self, body: bytes, *, last: bool) -> None:
        self.ended = last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


class WhileConnected(Response):
    """A response whose work is cancelled as soon as its client disconnects.

    Starlette's own responses notice a disconnect only when they next write, or not at all.
    """

    def __init__(self, work: Callable[[Sender], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sender = Sender(send)

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not sender.ended:
                work.cancel()

        async with asyncio.TaskGroup() as group:
            work = group.create_task(self._work(sender))
            watch = group.create_task(cancel_on_disconnect())
            work.add_done_callback(lambda _: watch.cancel())
