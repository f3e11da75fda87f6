"""uvicorn's server, with an end to its waits for clients."""

import asyncio
import socket
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from jetjax.server.service import Service

_LAST_WORDS_SECONDS = 1  # For the errors of unfinished requests to reach their clients.


class HttpServer(uvicorn.Server):
    """Drops stalled connections, and ends its shutdown after a grace period."""

    def __init__(self, app: ASGIApp, service: Service, shutdown_seconds: float) -> None:
        # uvicorn's own `log_config` closes every logging handler of the process. Its own timeout
        # cancels what is left in the end, such as a load of new weights.
        timeout = int(shutdown_seconds) + _LAST_WORDS_SECONDS + 2
        super().__init__(
            uvicorn.Config(
                app, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=timeout
            )
        )
        self._service, self._shutdown_seconds = service, shutdown_seconds
        self._stalled: dict[Any, tuple[Any, float]] = {}  # A connection's state, and since when.

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # Once a second.
            self._drop_stalled_connections()
            self._service.readers.return_memory()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_requests())
        try:
            await super().shutdown(sockets)
        finally:
            ending.cancel()

    async def _end_requests(self) -> None:
        """Waits for the grace period. A sleeping engine gets none, since nobody can wake it now."""
        deadline = time.monotonic() + self._shutdown_seconds
        while time.monotonic() < deadline and not self._service.engine.stats.asleep:
            await asyncio.sleep(0.1)
        self._service.end_requests()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list[Any](self.server_state.connections):
            connection.transport.abort()  # `close` would wait until the client has read everything.

    def _drop_stalled_connections(self) -> None:
        """Drops those whose client reads none of its reply, or never finishes its headers."""
        now, before, self._stalled = time.monotonic(), self._stalled, {}
        for connection in list[Any](self.server_state.connections):
            unsent, request = connection.transport.get_write_buffer_size(), connection.cycle
            if unsent or request is None or request.response_complete:
                state, since = before.get(connection, (None, now))
                since = since if state == (unsent, request) else now
                self._stalled[connection] = ((unsent, request), since)
                if now - since > self._service.client_seconds:
                    connection.transport.abort()
