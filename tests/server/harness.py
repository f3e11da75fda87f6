"""A real server on loopback, in a thread of the test's process."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import openai

from jetjax import EngineConfig
from jetjax.server.running import ServerConfig, open_server, serve

KEY = "secret"
LIMITS = {"page_size": 16, "num_pages": 32, "max_sequences": 8, "max_step_tokens": 128}


@contextlib.contextmanager
def running(params, limits=None, **options):
    config, ready = (
        ServerConfig(**{"name": "tiny", "api_key": KEY} | options),
        Future(),
    )

    async def main():
        engine_config = EngineConfig(**LIMITS | (limits or {}))
        try:
            async with open_server(lambda: params, engine_config, config, listener) as parts:
                await serve(*parts, listener, lambda: ready.set_result(parts))
        except Exception as error:
            ready.set_exception(error)

    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # A stall shows sooner.
        port, thread = (
            listener.getsockname()[1],
            threading.Thread(target=lambda: asyncio.run(main())),
        )
        thread.start()
        server, service = ready.result()
        try:
            yield SimpleNamespace(
                port=port,
                engine=service.engine,
                service=service,
                http=server,
                thread=thread,
                client=client_for(port, _strict_response_validation=True),
                # Strict validation wrongly refuses the nulls that completions have.
                lenient=client_for(port),
            )
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def serve_command(*flags):
    """`jetjax serve` in a process of its own, once it is ready. `log()` gives its output so far."""
    command = [sys.executable, "-m", "jetjax", "serve", "--port", "0", *flags]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"JETJAX_API_KEY": KEY}}
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(command, stdout=file, stderr=file, **options) as process,
    ):
        try:
            log = Path(file.name).read_text
            wait_until(lambda: "ready at" in log() or process.poll() is not None, 600)
            ready = re.search(r"ready at .*:(\d+)", log())
            assert ready, log()
            yield SimpleNamespace(process=process, port=int(ready[1]), log=log)
        finally:
            process.kill()


def client_for(port, **options):
    address = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=address, **{"api_key": KEY, "max_retries": 0} | options)


def send(port, path, body=None, headers=None, method=None):
    """An open connection, with the request on its way."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    headers = {"authorization": f"Bearer {KEY}"} if headers is None else headers
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
    return connection


def send_raw(port, path, body, missing=0):
    """A socket that has sent a request without its last `missing` bytes, and takes in little."""
    data, connection = json.dumps(body).encode(), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", port))
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {KEY}\r\n"
    request = f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data
    connection.sendall(request[: len(request) - missing])
    return connection


def ask(*request, **options):
    """The status and the body, as JSON if it is that."""
    with contextlib.closing(send(*request, **options)) as connection:
        response = connection.getresponse()
        body = response.read().decode()
    return response.status, json.loads(body) if body.startswith("{") else body


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_idle(engine):
    stats = engine.stats
    return (stats.running, stats.waiting, stats.free_pages) == (0, 0, stats.total_pages)
