"""Serves a model through OpenAI's API, with a page at / that shows the denoising."""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

from jetjax import checks
from jetjax.cli import options, served_model, vllm_flags
from jetjax.extras import require_extra
from jetjax.runtime.background import wait_until_quiet
from jetjax.runtime.process import claim_memory_share, memory_share, share_the_interpreter
from jetjax.sampling.block import Sampler
from jetjax.sampling.speculation import NO_METHOD

logger = logging.getLogger("jetjax.server")

DEMO_EXAMPLES = (
    "Shuffle: A B C D E F G H",
    "Sort: 42, 7, 19, 88, 3",
    "What is 478 + 256?",
    "JSON: Send 12 red kites to Lisbon on Friday.",
)
_KEY_VARIABLE = "JETJAX_API_KEY"
_LOOKAHEAD = {"lookahead": True, NO_METHOD: False}
_EXIT_SECONDS = 5  # From the last connection's end until the process exits by force.


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options]"
    add = parser.add_argument
    add("source", nargs="?", metavar="MODEL", help="a hub id or a folder, as --model takes")
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    add("--api-key", help=f"what clients must send (default: {_KEY_VARIABLE}, if it is set)")
    add("--no-api-key", action="store_true", help="let anyone in, also on a public address")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a site that may call")
    add(
        "--served-model-name",
        nargs="+",
        default=[],
        metavar="NAME",
        help="what requests call the model; replies have the first name (default: MODEL)",
    )
    add("--admin", action="store_true", help="add routes to sleep, wake and take new weights")
    add("--max-queue", type=int, default=1024, metavar="N", help="samples that may wait")
    add("--stuck-seconds", type=float, default=600, help="a longer step fails /health and requests")
    add("--shutdown-seconds", type=float, default=20, help="for requests to finish after SIGTERM")
    add("--client-seconds", type=float, default=30, help="a client that stalls longer is dropped")
    add(
        "--register-sampler",
        action="append",
        default=[],
        metavar="NAME=MODULE:OBJECT",
        help="a sampler of your own, which requests can then choose by NAME; may be repeated",
    )
    add(
        "--speculation",
        choices=_LOOKAHEAD,
        help="for requests that do not say (default: lookahead where it applies, except on a CPU)",
    )
    served_model.add_options(parser)

    add = parser.add_argument_group("log").add_argument
    add(
        "--log-level",
        "--uvicorn-log-level",
        type=str.lower,
        choices=("debug", "info", "warning", "error", "critical"),
        default="info",
        metavar="LEVEL",
        help="debug, info, warning or error (default: info)",
    )
    add(
        "--disable-access-log",
        "--disable-uvicorn-access-log",
        action="store_true",
        help="log only the requests that are refused or fail",
    )
    add("--disable-log-stats", action="store_true", help="do not log the load every 10 seconds")
    options.add_model(parser)
    vllm_flags.add(parser)


def run(arguments: argparse.Namespace) -> None:
    for module in ("fastapi", "pydantic", "uvicorn", "prometheus_client"):
        require_extra("serve", module, "jetjax serve")
    with _logging(arguments):
        _serve(arguments)


def _serve(arguments: argparse.Namespace) -> None:
    from jetjax.server.app import is_loopback
    from jetjax.server.running import ServerConfig, open_server, serve

    key = os.environ.get(_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and (not key.strip() or arguments.no_api_key):
        raise ValueError(f"--api-key or {_KEY_VARIABLE} is empty, or is set beside --no-api-key")
    if key is None and not arguments.no_api_key and not is_loopback(arguments.host):
        raise ValueError(f"on {arguments.host!r} others can call: pass --api-key, or --no-api-key")
    if arguments.gpu_memory_utilization is not None:  # Before anything starts JAX.
        _claim_gpu_memory(arguments.gpu_memory_utilization)
    _choose_model(arguments)
    name, *aliases = arguments.served_model_name or [None]
    is_demo = arguments.model in (None, "demo")
    config = ServerConfig(
        name=name or arguments.model or "demo",
        aliases=aliases,
        api_key=key and key.strip(),
        origins=arguments.allow_origin,
        admin=arguments.admin,
        max_queue=checks.whole_number("--max-queue", arguments.max_queue, 0),
        stuck_seconds=arguments.stuck_seconds,
        shutdown_seconds=checks.real_number("--shutdown-seconds", arguments.shutdown_seconds, 0),
        client_seconds=checks.real_number(
            "--client-seconds", arguments.client_seconds, 0, above_low=True
        ),
        examples=DEMO_EXAMPLES if is_demo else (),
        samplers=_registered_samplers(arguments.register_sampler),
        lookahead=_LOOKAHEAD.get(arguments.speculation),
    )
    settings = vllm_flags.engine_settings(arguments)
    limits = options.engine_config(arguments, **settings)
    if twice := [each for each, value in settings.items() if getattr(limits, each) != value]:
        raise ValueError(f"--engine and one of vLLM's flags give {twice[0]} different values")
    load = served_model.loader(arguments)
    for note in vllm_flags.notes(arguments):
        logger.warning(note)

    # The timer ends the process even if a thread is still in a step, compiling or loading weights.
    status, last_resort = 1, threading.Timer(_EXIT_SECONDS, lambda: os._exit(status))

    async def main(listener: socket.socket) -> None:
        nonlocal status
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        notice = f"jetjax: ready at {address}"
        async with open_server(load, limits, config, listener) as parts:
            logger.info(
                f"listening at {address}, where /health gives 503 until the model is compiled"
            )
            # uvicorn raises the signal again after it has shut down.
            signal.signal(signal.SIGTERM, lambda *_: setattr(parts[0], "should_exit", True))
            try:
                await serve(*parts, listener, lambda: print(notice, file=sys.stderr, flush=True))
                status = 0
            finally:
                last_resort.start()

    port = checks.whole_number("--port", arguments.port, 0, 65535)
    with _bind(arguments.host, port) as listener, share_the_interpreter():
        try:
            asyncio.run(main(listener))
        finally:
            wait_until_quiet()
            last_resort.cancel()


def _registered_samplers(pairs: list[str]) -> dict[str, Sampler]:
    samplers = {}
    for pair in pairs:
        name, equals, reference = pair.partition("=")
        if not name or not equals:
            raise ValueError(f"--register-sampler takes NAME=MODULE:OBJECT, not {pair!r:.80}")
        if name in samplers:
            raise ValueError(f"--register-sampler names {name!r:.80} twice")
        samplers[name] = options.import_sampler("--register-sampler", reference)
    return samplers


def _choose_model(arguments: argparse.Namespace) -> None:
    """Takes the model from its place on the command line or from --model."""
    if len({arguments.model, arguments.source} - {None}) > 1:
        raise ValueError(f"one model can be served, not {arguments.source} and {arguments.model}")
    if arguments.source is not None:
        arguments.model = arguments.source
    if arguments.model is None and len(arguments.served_model_name) > 1:
        raise ValueError("--served-model-name takes all the words after it: put MODEL before it")


def _claim_gpu_memory(share: float) -> None:
    claim_memory_share(checks.real_number("--gpu-memory-utilization", share, 0, 1, above_low=True))
    if memory_share() != share:
        logger.warning(
            f"JAX takes {memory_share():g} of each GPU and not {share:g}, since CUDA needs the "
            "rest or XLA_CLIENT_MEM_FRACTION says so"
        )


@contextlib.contextmanager
def _logging(arguments: argparse.Namespace) -> Iterator[None]:
    """Sends jetjax's log, and the warnings of its libraries, to standard error."""
    from jetjax.server.log import LineFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter())
    handler.setLevel(arguments.log_level.upper())
    levels = {"jetjax": logging.DEBUG}
    if arguments.disable_access_log:
        levels["jetjax.requests"] = logging.WARNING
    if arguments.disable_log_stats:
        levels["jetjax.load"] = logging.WARNING
    with contextlib.ExitStack() as stack:
        for name, level in levels.items():
            own = logging.getLogger(name)
            stack.callback(own.setLevel, own.level)
            own.setLevel(level)
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        yield


def _bind(host: str, port: int) -> socket.socket:
    """Opens the port before the model loads, so that a port that is taken shows at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=2048)
