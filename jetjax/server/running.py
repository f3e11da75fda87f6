"""Starts the engine and the routes, serves them on a socket, and shuts them down."""

import asyncio
import contextlib
import dataclasses
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from jetjax.config import EngineConfig, GenerationConfig
from jetjax.engine import AsyncEngine, check_config
from jetjax.model.params import Params
from jetjax.runtime.compilations import watch_compilations
from jetjax.sampling.block import Sampler
from jetjax.sampling.samplers import BY_NAME, WRAPPERS
from jetjax.server import progress
from jetjax.server.app import Guard, is_loopback, make_app
from jetjax.server.log import RequestLog
from jetjax.server.page.routes import page_routes
from jetjax.server.service import CLIENT_SECONDS, Service

_FLUSH_SECONDS = 1  # For the errors of unfinished requests to reach their clients.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerConfig:
    name: str
    api_key: str | None = None
    origins: Sequence[str] = ()
    admin: bool = False
    max_queue: int = 1024  # Samples that wait, beyond those that run.
    stuck_seconds: float = 600
    examples: Sequence[str] = ()
    shutdown_seconds: float = 20  # How long running requests get to finish after a signal.
    client_seconds: float = CLIENT_SECONDS
    # The operator's own samplers, which requests can choose by name.
    samplers: Mapping[str, Sampler] = dataclasses.field(default_factory=dict)
    aliases: Sequence[str] = ()  # Other names that requests may give for the model.
    # Whether requests get `Lookahead` by default, where it applies. None means except on a CPU.
    lookahead: bool | None = None

    def __post_init__(self) -> None:
        if taken := self.samplers.keys() & {*BY_NAME, *WRAPPERS}:
            raise ValueError(f"{min(taken)} is a built-in sampler: register yours by another name")


@contextlib.asynccontextmanager
async def open_server(
    load: Callable[[], Params], limits: EngineConfig, config: ServerConfig, listener: socket.socket
) -> AsyncIterator[tuple[uvicorn.Server, Service]]:
    """Starts an engine and builds a server on it. Only the engine holds what `load` returns."""
    params = load()
    for name, sampler in config.samplers.items():
        try:
            check_config(params, GenerationConfig.recommended(params, sampler=sampler))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    async with AsyncEngine(params, limits, stuck_seconds=config.stuck_seconds) as engine:
        service = Service(
            engine,
            params,
            config.name,
            config.max_queue,
            client_seconds=config.client_seconds,
            samplers=config.samplers,
            aliases=config.aliases,
            lookahead=config.lookahead,
        )
        del params
        progress.log_engine(service, limits.page_size)
        routes = make_app(service, list(config.examples), admin=config.admin)
        local = is_loopback(listener.getsockname()[0])
        app: ASGIApp = Guard(routes, config.api_key, config.origins, local)
        if config.origins:
            app = CORSMiddleware(app, config.origins, ("GET", "POST"), allow_headers=("*",))
        app = RequestLog(app, service.metrics.count_http_request)
        async with contextlib.aclosing(service.readers):
            with watch_compilations() as compiled:
                routes.include_router(page_routes(service, config.examples, compiled))
                yield HttpServer(app, service, config.shutdown_seconds), service


async def serve(
    server: uvicorn.Server, service: Service, listener: socket.socket, on_warm: Callable[[], None]
) -> None:
    """Serves until a signal or `server.should_exit`. Running requests then get a grace period."""
    running = asyncio.create_task(server.serve([listener]))
    warming = asyncio.create_task(_warm_up(service))
    try:
        await asyncio.wait([running, warming], return_when=asyncio.FIRST_COMPLETED)
        if warming.done():
            warming.result()
            on_warm()
        await asyncio.shield(running)
    finally:
        server.should_exit = True
        warming.cancel()
        await asyncio.wait([running])


async def _warm_up(service: Service) -> None:
    with (
        watch_compilations() as compiled,
        progress.stage("compiling", lambda: f", with {compiled.count} programs ready"),
    ):
        await service.warm_up(background=True)


class HttpServer(uvicorn.Server):
    """uvicorn's server, which also drops stalled connections and bounds the time of a shutdown."""

    def __init__(self, app: ASGIApp, service: Service, shutdown_seconds: float) -> None:
        # uvicorn's default `log_config` would close every logging handler of the process. The
        # timeout cancels work that outlasts the grace period, such as loading new weights.
        timeout = int(shutdown_seconds) + _FLUSH_SECONDS + 2
        super().__init__(
            uvicorn.Config(
                app, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=timeout
            )
        )
        self._service = service
        self._shutdown_seconds = shutdown_seconds
        self._load = progress.LoadReport(service)
        self._stalled: dict[Any, tuple[Any, float]] = {}  # A connection's state, and since when.

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # Once a second.
            self._drop_stalled_connections()
            self._service.readers.return_memory()
        if (counter + 1) % (10 * progress.REPORT_SECONDS) == 0:
            self._load.log()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        progress.logger.info("shutting down: requests get %g s to finish", self._shutdown_seconds)
        ending = asyncio.create_task(self._end_requests())
        try:
            await super().shutdown(sockets)
        finally:
            ending.cancel()

    async def _end_requests(self) -> None:
        """Ends all requests after the grace period, or at once if the engine is asleep."""
        deadline = time.monotonic() + self._shutdown_seconds
        while time.monotonic() < deadline and not self._service.engine.stats.asleep:
            await asyncio.sleep(0.1)
        self._service.end_requests()
        await asyncio.sleep(_FLUSH_SECONDS)
        for connection in list[Any](self.server_state.connections):
            connection.transport.abort()  # `close` would wait until the client has read everything.

    def _drop_stalled_connections(self) -> None:
        """Drops each connection whose client stops reading, or never finishes its headers."""
        now = time.monotonic()
        before, self._stalled = self._stalled, {}
        for connection in list[Any](self.server_state.connections):
            unsent, request = connection.transport.get_write_buffer_size(), connection.cycle
            if unsent or request is None or request.response_complete:
                state, since = before.get(connection, (None, now))
                since = since if state == (unsent, request) else now
                self._stalled[connection] = ((unsent, request), since)
                if now - since > self._service.client_seconds:
                    connection.transport.abort()
