"""`Service`: takes an API request through the engine, within the server's limits."""

import asyncio
import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import sys
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from fastapi import Response

from jetjax.config import GenerationConfig
from jetjax.engine import AsyncEngine, Ending, ProcessedRequest, completion_without_statistics
from jetjax.model.params import Params
from jetjax.outputs import Update
from jetjax.scoring.score import Pair
from jetjax.server import input_limits, limits
from jetjax.server.admission import Admission
from jetjax.server.api_request import ApiRequest, Registered, ServedModel
from jetjax.server.connection import Sender, WhileConnected, read_ahead
from jetjax.server.errors import ApiError, bad_request, json_response
from jetjax.server.log import current_record
from jetjax.server.metrics import Metrics
from jetjax.server.protocol import GRAMMAR_FIELDS, Json, parse_json
from jetjax.server.replies import Reply
from jetjax.text.prompts import Hole, Template

type Reader = Callable[[Json, ServedModel], ApiRequest]

CLIENT_SECONDS = 30  # How long a client may neither send its request nor read its reply.
_CHAT_FIELDS = ("messages", "input", "system", "tools", "chat_template_kwargs")
# Beside a chat's own fields, those that hold the schema in the Responses and Messages APIs.
_SLOW_FIELDS = (*GRAMMAR_FIELDS, "tools", "text", "output_config", "output_format")
_STUCK_READING_SECONDS = 30
_MUCH_TEXT = 1 << 18  # Characters that take about 0.1 s to tokenise.
_MOST_UNSENT_POSITIONS = 1 << 21  # Of the `every_step` blocks that wait for one client.
_LARGE_BODY = 256 << 10  # Bytes.
# The threads of the "grammar" pool mostly wait for a worker process.
_READER_THREADS = {"plain": 8, "large": 2, "grammar": 32}
_malloc_trim = sys.platform == "linux" and getattr(ctypes.CDLL(None), "malloc_trim", None)


class Service:
    """Owns the queue, and each request from its body's bytes to its reply's last event."""

    def __init__(
        self,
        engine: AsyncEngine,
        params: Params,
        name: str,
        max_queue: int,
        *,
        client_seconds: float = CLIENT_SECONDS,
        samplers: Registered = None,
        aliases: Sequence[str] = (),
        lookahead: bool | None = None,
    ) -> None:
        self.engine = engine
        self.name = name
        self.names = [name, *aliases]  # A request may give any of them.
        self.samplers = samplers or {}
        self.params = dataclasses.replace(params, weights={})  # So that `sleep` frees the weights.
        self.dtype = params.dtype
        self.client_seconds = client_seconds
        self.metrics = Metrics(engine, name)
        self.readers = Readers()
        self.admission = Admission(engine, params)
        self.warm = False
        self._lookahead = lookahead  # As in `ServerConfig`.
        self.model = ServedModel(self.params, engine.max_length, self._process, self.samplers)
        self._capacity = engine.max_sequences + max_queue  # Places in the queue, one per sample.
        self._room = self._capacity  # The places that are free.
        self._deadlines: set[asyncio.Timeout] = set()  # One for each request under way.

    async def warm_up(self, *, background: bool = False) -> None:
        """Compiles every bucket for the default settings, and for top-p with and without top-k."""
        usual = GenerationConfig.recommended(self.params)
        length = min(usual.max_tokens or 1, self.engine.max_length // 2)
        usual = dataclasses.replace(usual, max_tokens=length)
        [request] = await asyncio.to_thread(self.engine.dummy_requests, usual)
        method = self.admission.usual_method = self._with_default(request).config.speculation
        filters: list[Any] = [
            {},
            {"top_k": 0, "top_p": 1},
            {"top_k": 0, "top_p": 0.9},
            {"top_k": 20},
        ]
        await self.engine.warm_up(
            [dataclasses.replace(usual, speculation=method, **f) for f in filters],
            background=background,
        )
        self.warm = True

    def require_healthy(self) -> None:
        """Raises a 503 with the reason, unless a plain request could be served now."""
        if problem := self.engine.problem:
            raise ApiError(503, problem)
        if not self.warm:
            raise ApiError(503, "the engine is warming up", code="warming_up")
        if self.readers.are_stuck(_STUCK_READING_SECONDS):
            raise ApiError(503, f"no request has been read for {_STUCK_READING_SECONDS} s")
        self._require_room(1, status_if_full=503)

    async def read[T](self, body: bytes, use: Callable[[Json], T]) -> T:
        """Calls `use` with the body's JSON, in a thread."""

        def checked(content: Json) -> T:
            param = "input" if "input" in content else "messages"
            input_limits.require_small_chat(*map(content.get, _CHAT_FIELDS), param=param)
            if content.get("model") is not None:
                self.require_model(content["model"])
            return use(content)

        context = contextvars.copy_context()  # So that the thread's warnings get the request's id.
        return await self.readers.read(body, lambda content: context.run(checked, content))

    def require_model(self, name: Any) -> None:
        if name not in self.names:
            message = f"there is no model {name!r:.80}: this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def response(self, body: bytes, read: Reader, kind: type[Reply]) -> Response:
        return WhileConnected(lambda send: self._serve(body, read, kind, send))

    def end_requests(self) -> None:
        """Answers every request that is under way with a 503, since the server is shutting down."""
        while self._deadlines:
            self._deadlines.pop().reschedule(0)

    async def _serve(self, body: bytes, read: Reader, kind: type[Reply], send: Sender) -> None:
        outcome, reply = "disconnected", None
        try:
            async with self._until_shutdown():
                with self._reserve(1):  # A full queue refuses before any work.
                    api_request = await self.read(body, functools.partial(self._read_request, read))
                reply = kind(api_request, self.name)
                await self._reply(api_request, reply, send)
            outcome = "finished"
        except Exception as failure:
            outcome = await _send_error(ApiError.from_exception(failure), reply, send)
        finally:
            self.metrics.requests.labels(outcome).inc()

    @contextlib.asynccontextmanager
    async def _until_shutdown(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                try:
                    yield
                finally:
                    self._deadlines.discard(deadline)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise ApiError(503, "the server is shutting down", code="shutting_down") from None

    def _process(self, prompts: list[Any], config: GenerationConfig) -> list[ProcessedRequest]:
        input_limits.require_small_input(prompts, config, self.params.config.vocab_size)
        samples = len(prompts) * config.n
        if samples > self._capacity:
            problem = f"times the prompts exceeds the {self._capacity} places in the queue"
            raise bad_request("n", problem)
        # One prompt shows whether the settings cost too much, before the rest is tokenised.
        if sum(map(_characters, prompts[1:])) > _MUCH_TEXT:
            [first] = self.engine.process_requests(prompts[:1], config)
            limits.require_affordable_prompt(first, samples, self.engine.max_sequences)
        return self.engine.process_requests(prompts, config)

    def _read_request(self, read: Reader, content: Json) -> ApiRequest:
        api_request = read(content, self.model)
        limits.require_affordable(api_request, self.engine.max_sequences)
        limits.require_scorable(api_request, self.params.config)
        requests = limits.with_bounded_jumps(api_request)
        if not api_request.chooses_speculation:
            requests = [*map(self._with_default, requests)]
        return dataclasses.replace(api_request, requests=requests)

    def _with_default(self, request: ProcessedRequest) -> ProcessedRequest:
        """The request with the server's default speculation, where that applies."""
        if self._lookahead is False:
            return request
        return self.engine.with_lookahead(request, on_cpu_too=bool(self._lookahead))

    def _require_room(self, samples: int, status_if_full: int = 429) -> None:
        if self.engine.stats.asleep:
            raise ApiError(503, "the engine is asleep", code="asleep")
        if samples > self._room:
            raise ApiError(status_if_full, "the queue is full: try again soon", code="queue_full")

    @contextlib.contextmanager
    def _reserve(self, samples: int) -> Iterator[Callable[[], None]]:
        """Reserves places in the queue, and yields a function that releases one early."""

        def release(count: int = 1) -> None:
            nonlocal samples
            samples -= count
            self._room += count

        self._require_room(samples)
        self._room -= samples
        try:
            yield release
        finally:
            release(samples)

    async def _generate(
        self, api_request: ApiRequest, reply: Reply
    ) -> AsyncGenerator[Update | None]:
        """Yields None once the request has its places in the queue, and then its updates."""
        state_bytes = max(
            limits.state_bytes(request, api_request.samples, self.engine.max_sequences)
            for request in api_request.requests
        )
        with (
            self._reserve(api_request.samples) as release,
            self.metrics.measuring(api_request.requests) as measure,
        ):
            yield None
            if scoring := api_request.scoring:
                prompts = (np.array(request.prompt, np.int32) for request in api_request.requests)
                scores = await self.engine.score_tokens(
                    [Pair(prompt[:1], prompt[1:]) for prompt in prompts],
                    top=scoring.top,
                    block_length=scoring.block_length,
                )
                reply.add_prompt_scores(scores)
            if not api_request.generates:
                for update in _without_output(api_request.requests):
                    measure(update)
                    yield update
                return
            run = self.engine.run(
                api_request.requests,
                streaming=api_request.stream,
                every_step=api_request.every_step,
            )
            async with (
                self.admission.admitted(api_request.requests[0], state_bytes),
                contextlib.aclosing(run),
            ):
                async for update in run:
                    if update.completion:
                        release()
                    measure(update)
                    yield update

    async def _reply(self, api_request: ApiRequest, reply: Reply, send: Sender) -> None:
        finished = []
        source = self._generate(api_request, reply)
        updates = read_ahead(source, _block_size, _MOST_UNSENT_POSITIONS)
        async with contextlib.aclosing(updates):
            await anext(updates)
            if api_request.stream:
                await send.start_stream()
                await send.events(reply.opening())
            async for update in updates:
                assert update is not None
                if api_request.stream:
                    await send.events(reply.events(update))
                else:
                    finished.append(update)
        if api_request.stream:
            await send.events(reply.closing(), last=True)
        else:  # Serialising a large reply would block the event loop.
            await send.whole(await asyncio.to_thread(lambda: json_response(reply.whole(finished))))


class Readers:
    """The threads that parse and tokenise requests.

    A large body or a grammar can take a second, so each has its own pool and delays nothing else.
    """

    def __init__(self) -> None:
        self._pools = {
            kind: ThreadPoolExecutor(count, f"jetjax-read-{kind}")
            for kind, count in _READER_THREADS.items()
        }
        self._plain_since: dict[Future[Any], float] = {}  # When each unfinished job was submitted.
        self._needs_trim = threading.Event()

    async def read[T](self, body: bytes, use: Callable[[Json], T]) -> T:
        """Calls `use` with the body's JSON, in a thread. Cancelling drops a job that waits."""
        if len(body) > _LARGE_BODY:
            job = self._pools["large"].submit(lambda: use(parse_json(body)))
            job.add_done_callback(lambda _: self._needs_trim.set())
        elif _may_have_grammar(content := parse_json(body)):
            job = self._pools["grammar"].submit(use, content)
        else:
            job = self._pools["plain"].submit(use, content)
            self._plain_since[job] = time.monotonic()
            job.add_done_callback(self._plain_since.pop)
        try:
            return await asyncio.wrap_future(job)
        finally:
            del job  # Its error refers to this frame, and that cycle would keep the body alive.

    def are_stuck(self, seconds: float) -> bool:
        """Whether plain requests that are older than `seconds` occupy all of their threads."""
        old = [since < time.monotonic() - seconds for since in list(self._plain_since.values())]
        return sum(old) >= _READER_THREADS["plain"]

    def return_memory(self) -> None:
        """Gives the memory that large bodies have left in the C heap back to the system.

        glibc would keep hundreds of megabytes, in a separate arena for each thread.
        """
        if self._needs_trim.is_set() and _malloc_trim:
            self._needs_trim.clear()
            self._pools["plain"].submit(_malloc_trim, 0)

    async def aclose(self) -> None:
        """Drops the jobs that wait, and waits for those that run."""
        for pool in self._pools.values():
            await asyncio.to_thread(pool.shutdown, cancel_futures=True)


def _may_have_grammar(content: Json) -> bool:
    return any(content.get(name) is not None for name in _SLOW_FIELDS)


def _without_output(requests: Sequence[ProcessedRequest]) -> Iterator[Update]:
    """The last update of each sample, for requests that only score their prompts."""
    for request in requests:
        for sample_index in range(request.config.n):
            done = completion_without_statistics(request, sample_index, [], Ending("length", 0), 0)
            yield Update(
                prompt_index=request.prompt_index,
                sample_index=sample_index,
                text="",
                token_ids=[],
                completion=done,
            )


async def _send_error(error: ApiError, reply: Reply | None, send: Sender) -> str:
    """Sends the error, and returns its status.

    A variable in the caller would form a cycle with the traceback, and keep the body alive.
    """
    current_record().note(error)
    if reply and send.streaming:
        await send.events([reply.failure(error.body(send.path))], last=True)
    else:
        await send.whole(error.response(send.path))
    return str(error.status)


def _characters(prompt: Any) -> int:
    parts = prompt.parts if isinstance(prompt, Template) else [prompt]
    return sum(len(part) for part in parts if not isinstance(part, Hole))


def _block_size(update: Update | None) -> int:
    """An update's size in positions, for the limit on unsent blocks. Its overhead counts as 16."""
    return len(update.block) + 16 if update and update.block else 0
