"""Puts the engine, the routes and the guards together, and runs them on a socket."""

import asyncio
import contextlib
import dataclasses
import socket
from collections.abc import AsyncIterator, Callable, Sequence

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from jetjax.config import EngineConfig
from jetjax.engine.async_engine import AsyncEngine
from jetjax.model.params import Params
from jetjax.server.app import make_app
from jetjax.server.guards import Guard, is_loopback
from jetjax.server.http_server import HttpServer
from jetjax.server.service import CLIENT_SECONDS, Service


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


@contextlib.asynccontextmanager
async def open_server(
    load: Callable[[], Params], limits: EngineConfig, config: ServerConfig, listener: socket.socket
) -> AsyncIterator[tuple[uvicorn.Server, Service]]:
    """Starts an engine and builds a server on it. Only the engine holds what `load` returns."""
    params = load()
    async with AsyncEngine(params, limits, stuck_seconds=config.stuck_seconds) as engine:
        service = Service(
            engine, params, config.name, config.max_queue, client_seconds=config.client_seconds
        )
        del params
        app: ASGIApp = make_app(service, list(config.examples), admin=config.admin)
        app = Guard(app, config.api_key, config.origins, is_loopback(listener.getsockname()[0]))
        if config.origins:
            app = CORSMiddleware(app, config.origins, ("GET", "POST"), allow_headers=("*",))
        async with contextlib.aclosing(service.readers):
            yield HttpServer(app, service, config.shutdown_seconds), service


async def serve(
    server: uvicorn.Server, service: Service, listener: socket.socket, on_warm: Callable[[], None]
) -> None:
    """Serves until a signal or `server.should_exit`. Running requests then get a grace period."""
    running = asyncio.create_task(server.serve([listener]))
    warming = asyncio.create_task(service.warm_up())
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
