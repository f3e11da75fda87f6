"""`AsyncEngine`: an engine that steps in a thread of its own, for callers on an event loop."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Self

from jetjax import checks
from jetjax.config import EngineConfig
from jetjax.engine.core import CLOSED
from jetjax.engine.engine import Engine, in_prompt_order
from jetjax.engine.intake import Configs
from jetjax.engine.outputs import OutputQueue
from jetjax.engine.request import ProcessedRequest
from jetjax.model.checkpoint.named import NamedTensors
from jetjax.model.params import Params
from jetjax.outputs import Completion, EngineStats, Update
from jetjax.runtime import memory
from jetjax.runtime.memory import OutOfMemoryError
from jetjax.scoring import tokens
from jetjax.scoring.score import Pair
from jetjax.text.prompts import Prompts

logger = logging.getLogger("jetjax")

_MOST_SCORING_CALLS = 4  # That take turns. A long text's layout can take 200 MB.
_POLL_SECONDS = 0.005
_IDLE_SECONDS = 0.25  # How long an engine must have had no work before it compiles in advance.

# What the engine's thread sends to a caller. None means that the call has ended.
type _Message = list[Update] | Exception | None


class EngineUnavailableError(RuntimeError):
    """The engine's thread has died, or is stuck in a step."""


@dataclasses.dataclass(eq=False)
class _AsyncCall:
    outputs: OutputQueue
    messages: asyncio.Queue[_Message] = dataclasses.field(default_factory=asyncio.Queue)


class AsyncEngine:
    """An engine for asyncio. Use it with `async with`. Cancelling a task frees its request.

    It steps in a thread of its own, so the event loop never waits for a step, a compilation, a
    grammar or the tokenizer. If that thread dies, or one step takes more than `stuck_seconds`,
    every waiting caller gets an `EngineUnavailableError`. It runs in one process, and not across
    hosts. Its `stats` are those of the last step.
    """

    def __init__(
        self, params: Params, config: EngineConfig | None = None, *, stuck_seconds: float = 600
    ) -> None:
        self._stuck_seconds = checks.real_number("stuck_seconds", stuck_seconds, 0, above_low=True)
        self._params: Params | None = params  # Dropped on entry, so that `sleep` can free them.
        self._config = config
        self._entered = False
        self._commands: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._waiting: set[_AsyncCall] = set()  # Only the event loop touches this.
        self._running: set[_AsyncCall] = set()  # Only the engine's thread touches this.
        self._busy_since: float | None = None
        self._fatal_error: Exception | None = None
        self._open = False
        self._scoring_calls = asyncio.Semaphore(_MOST_SCORING_CALLS)
        self._scoring_pass = asyncio.Lock()
        self._generating_until = 0.0  # Until then, generation has priority over scoring.

    async def __aenter__(self) -> Self:
        if self._entered:
            raise ValueError("an AsyncEngine can be entered only once")
        self._entered = True
        params: Any = self._params
        self._params = None
        self._engine = await asyncio.to_thread(Engine, params, self._config)
        if self._engine._core.config.placement.spans_hosts:
            raise ValueError("an AsyncEngine runs in one process, since hosts must step alike")
        runner = self._engine._core._runner
        self._scorer = tokens.TokenScorer(
            runner.model,
            runner.weights.on_device(),
            runner.config.placement,
            runner.config.backends,
        )
        self.stats: EngineStats = self._engine.stats  # As of the last step.
        self._loop = asyncio.get_running_loop()
        self._open = True
        self._thread = threading.Thread(target=self._work, name="jetjax-engine", daemon=True)
        self._thread.start()
        self._tasks = [asyncio.create_task(self._watch())]
        return self

    async def __aexit__(self, *_: object) -> None:
        stuck = self.problem
        self._open = False
        for task in self._tasks:
            task.cancel()
        self._fail_waiting(ValueError(CLOSED))
        self._commands.put(None)
        if not stuck:
            await asyncio.to_thread(self._thread.join, self._stuck_seconds)

    async def generate(self, prompts: Prompts, cfg: Configs = None) -> list[Completion]:
        """As `jetjax.generate`."""
        requests = await asyncio.to_thread(self.process_requests, prompts, cfg)
        async with contextlib.aclosing(self.run(requests, streaming=False)) as updates:
            done = [update.completion async for update in updates if update.completion]
        return in_prompt_order(done)

    async def stream(
        self, prompts: Prompts, cfg: Configs = None, *, every_step: bool = False
    ) -> AsyncGenerator[Update]:
        """As `jetjax.stream`."""
        every_step = checks.flag("every_step", every_step)
        requests = await asyncio.to_thread(self.process_requests, prompts, cfg)
        async with contextlib.aclosing(
            self.run(requests, streaming=True, every_step=every_step)
        ) as run:
            async for update in run:
                yield update

    async def warm_up(self, cfg: Configs = None, *, background: bool = False) -> None:
        """As `Engine.warm_up`. It compiles many programs, so `stuck_seconds` does not apply.

        With `background`, it returns once one bucket can serve the first config, and the other
        programs compile while the engine is idle. That needs one GPU and batch-invariant kernels.
        Anywhere else, `background` has no effect.
        """
        background = checks.flag("background", background)
        compile_next = None

        def warm_up() -> None:
            nonlocal compile_next
            self._busy_since = None
            if background:
                compile_next = self._engine.start_warm_up(cfg)
            else:
                self._engine.warm_up(cfg)

        await self._in_engine_thread(warm_up)
        if compile_next:
            self._tasks.append(asyncio.create_task(self._compile_when_idle(compile_next)))

    async def update_params(self, params: Params | NamedTensors) -> None:
        """As `Engine.update_params`."""
        await self._in_engine_thread(lambda: self._engine.update_params(params))

    async def sleep(self, *, keep_weights: bool = True) -> None:
        """As `Engine.sleep`. Requests that are under way wait for `wake`."""
        await self._in_engine_thread(lambda: self._engine.sleep(keep_weights=keep_weights))

    async def wake(self, params: Params | NamedTensors | None = None) -> None:
        """As `Engine.wake`."""
        await self._in_engine_thread(lambda: self._engine.wake(params))

    @property
    def max_length(self) -> int:
        """As `Engine.max_length`."""
        return self._engine.max_length

    @property
    def max_sequences(self) -> int:
        """As `Engine.max_sequences`."""
        return self._engine.max_sequences

    @property
    def free_bytes(self) -> int:
        """The free memory of the engine's device, or of the first device of its mesh."""
        return memory.free_bytes(self._engine._core.config.placement.device)

    @property
    def problem(self) -> str | None:
        """Why the engine cannot serve, if its thread has died or is stuck."""
        if self._fatal_error is not None:
            return f"the engine has stopped, after a {type(self._fatal_error).__name__}"
        if (since := self._busy_since) and time.monotonic() - since > self._stuck_seconds:
            return f"the engine has been in one step for over {self._stuck_seconds:g} s"
        return None

    def process_requests(self, prompts: Prompts, cfg: Configs) -> list[ProcessedRequest]:
        """Checks and tokenises the prompts, for `run`. This can be slow: call it in a thread."""
        self._require_open()
        return self._engine.process_requests(prompts, cfg)

    def dummy_requests(self, cfg: Configs) -> list[ProcessedRequest]:
        """As `Engine.dummy_requests`. It traces samplers, which is slow: call it in a thread."""
        self._require_open()
        return self._engine.dummy_requests(cfg)

    def with_lookahead(
        self, request: ProcessedRequest, *, on_cpu_too: bool = False
    ) -> ProcessedRequest:
        """As `Engine.with_lookahead`."""
        return self._engine.with_lookahead(request, on_cpu_too=on_cpu_too)

    async def run(
        self, requests: Sequence[ProcessedRequest], *, streaming: bool, every_step: bool = False
    ) -> AsyncGenerator[Update]:
        """Yields the requests' updates. Without `streaming`, a sample has only its last update."""
        self._require_open()
        call = _AsyncCall(OutputQueue(streaming=streaming, every_step=every_step))
        # There is no `await` before the `try`, and the thread takes commands in order. So however
        # a task is cancelled, its request is dropped, and no other.
        self._waiting.add(call)
        self._commands.put(functools.partial(self._add, call, requests))
        try:
            while (message := await call.messages.get()) is not None:
                if isinstance(message, Exception):
                    raise message
                for update in message:
                    yield update
        finally:
            self._waiting.discard(call)
            self._commands.put(functools.partial(self._drop, call))

    async def score_tokens(
        self, pairs: Sequence[Pair], *, top: int = 0, block_length: int | None = None
    ) -> list[list[tokens.TokenScore]]:
        """Scores each token of each continuation, by `score`'s left-to-right method.

        Its passes run between the engine's steps, and take at most half of the time while any
        request is generating.
        """
        scores: list[list[tokens.TokenScore]] = [[] for _ in pairs]
        indices = [index for index, pair in enumerate(pairs) if len(pair.continuation)]
        async with self._scoring_calls:
            batches = self._scorer.batches([pairs[index] for index in indices], block_length, top)
            while batch := await asyncio.to_thread(next, batches, None):
                async with self._scoring_pass:
                    results = await self._run_scoring(batch)
                for index, score in tokens.scores(batch, results):
                    scores[indices[index]].append(score)
        return scores

    async def _run_scoring(self, batch: tokens.Batch) -> Any:
        runner, results = self._engine._core._runner, []

        def run() -> None:
            if not self.stats.asleep:
                start = time.monotonic()
                results.append(self._scorer.run(batch, runner.weights.on_device()))
                self._generating_until = 2 * time.monotonic() - start

        # Loading a program while another thread launches collectives can deadlock CUDA's driver.
        if runner.config.placement.mesh is None:
            await asyncio.to_thread(self._scorer.compile, batch)
        else:
            await self._in_engine_thread(lambda: self._scorer.compile(batch))
        while not results:
            self._require_open()
            if self.stats.asleep or (self._waiting and time.monotonic() < self._generating_until):
                await asyncio.sleep(_POLL_SECONDS)
            else:
                await self._in_engine_thread(run)
        return results[0]

    def _require_open(self) -> None:
        if not self._open:
            raise ValueError(CLOSED if self._entered else "use `async with AsyncEngine(...)`")
        if problem := self.problem:
            raise EngineUnavailableError(problem) from self._fatal_error

    async def _in_engine_thread(self, action: Callable[[], None]) -> None:
        """Runs `action` in the engine's thread, between two steps."""
        self._require_open()
        call = _AsyncCall(OutputQueue(streaming=False))

        def command() -> None:
            failure = None
            try:
                action()
            except Exception as error:
                failure = error
            self.stats = self._engine.stats
            self._send([(call, failure)])

        self._waiting.add(call)
        self._commands.put(command)
        try:
            if isinstance(failure := await call.messages.get(), Exception):
                raise failure
        finally:
            self._waiting.discard(call)

    async def _compile_when_idle(self, compile_next: Callable[[], bool]) -> None:
        """Starts one bucket at a time. Lowering holds the interpreter's lock, which slows steps."""
        unfinished = True

        def start_one() -> None:
            nonlocal unfinished
            unfinished = compile_next()

        while unfinished and not self.problem:
            passes = self.stats.forward_passes
            await asyncio.sleep(_IDLE_SECONDS)
            if not self._waiting and self.stats.forward_passes == passes:
                with contextlib.suppress(ValueError, EngineUnavailableError):  # It may be asleep.
                    await self._in_engine_thread(start_one)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(min(self._stuck_seconds / 4, 1))
            if problem := self.problem:
                self._fail_waiting(EngineUnavailableError(problem))

    def _fail_waiting(self, error: Exception) -> None:
        while self._waiting:
            self._waiting.pop().messages.put_nowait(error)

    # The rest runs in the engine's thread.

    def _work(self) -> None:
        try:
            while self._take_commands():
                self._step()
        except Exception as error:
            logger.exception("the engine has stopped")
            self._fatal_error = error
        finally:
            self._engine.close()

    def _take_commands(self) -> bool:
        """Runs the queued commands, and waits for one if idle. Returns False to close."""
        idle = self.stats.asleep or not self._running
        self._busy_since = None
        while idle or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            idle = False
            self._busy_since = time.monotonic()
            command()
        self._busy_since = time.monotonic()
        return True

    def _add(self, call: _AsyncCall, requests: Sequence[ProcessedRequest]) -> None:
        try:
            self._engine._core.add(requests, call.outputs)
        except ValueError as error:
            self._drop(call)
            self._send([(call, error)])
        else:
            self._running.add(call)

    def _drop(self, call: _AsyncCall) -> None:
        self._running.discard(call)
        self._engine._core.abandon(call.outputs)

    def _step(self) -> None:
        core = self._engine._core
        messages: list[tuple[_AsyncCall, _Message]] = []
        try:
            if not self.stats.asleep:
                core.step(None)
        except (OutOfMemoryError, ValueError) as error:  # The engine stays usable after these.
            messages += [(call, error) for call in self._running]
        for call in self._running:
            outputs = call.outputs
            if outputs.updates:
                messages.append((call, outputs.take()))
            if outputs.failures or not outputs.requests:
                messages.append((call, outputs.failures[0].error if outputs.failures else None))
        for call, message in messages:
            if not isinstance(message, list):
                self._drop(call)
        self.stats = core.stats()
        self._send(messages)

    def _send(self, messages: Sequence[tuple[_AsyncCall, _Message]]) -> None:
        """Delivers each message to its caller, and wakes the event loop only once."""

        def post() -> None:
            for call, message in messages:
                call.messages.put_nowait(message)

        if messages:
            with contextlib.suppress(RuntimeError):  # The event loop has closed.
                self._loop.call_soon_threadsafe(post)
