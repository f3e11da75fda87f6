"""`Service`: takes an order through the engine, within the server's limits."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from fastapi import Response

from jetjax.config import GenerationConfig
from jetjax.engine.async_engine import AsyncEngine
from jetjax.engine.task import Task
from jetjax.model.params import Params
from jetjax.server.connection import Sender, WhileConnected
from jetjax.server.errors import ApiError, json_response
from jetjax.server.guards import parse_body
from jetjax.server.metrics import Metrics
from jetjax.server.orders import MakeTasks, Order
from jetjax.server.replies import Reply
from jetjax.server.settings import Fields

type Reader = Callable[[Fields, Params, MakeTasks], Order]

MOST_VARIANTS = 64  # Of sampler, block length and speculation. Each is compiled at its first use.


class Service:
    def __init__(self, engine: AsyncEngine, params: Params, name: str, max_queue: int) -> None:
        self.engine, self.name, self.metrics = engine, name, Metrics(engine)
        self.params = dataclasses.replace(params, weights={})  # So that `sleep` frees them.
        self.dtype, self.warm = params.dtype, False
        self._room = engine.max_sequences + max_queue  # For more samples.
        self._variants: set[Hashable] = set()

    async def warm_up(self) -> None:
        """Compiles every bucket for the default settings, and for top-p with and without top-k."""
        usual = GenerationConfig.recommended(self.params)
        length = min(usual.max_tokens or 1, self.engine.max_length // 2)
        filters: list[Any] = [
            {},
            {"top_k": 0, "top_p": 1},
            {"top_k": 0, "top_p": 0.9},
            {"top_k": 20},
        ]
        await self.engine.warm_up(
            [dataclasses.replace(usual, max_tokens=length, **f) for f in filters]
        )
        self.warm = True

    def fields(self, body: bytes) -> Fields:
        fields = Fields(parse_body(body))
        self.require_model(fields.take("model", self.name))
        return fields

    def require_model(self, name: Any) -> None:
        if name != self.name:
            message = f"there is no model {name!r:.80}: this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def response(self, body: bytes, read: Reader) -> Response:
        return WhileConnected(lambda send: self._serve(body, read, send))

    async def _serve(self, body: bytes, read: Reader, send: Sender) -> None:
        outcome = "disconnected"
        try:
            with self._taking(1):  # A full queue refuses before any work.
                order = await asyncio.to_thread(
                    lambda: read(self.fields(body), self.params, self.engine.make_tasks)
                )
            with self._taking(order.samples):
                self._require_compilable(order.tasks[0])
                await self._reply(order, send)
            outcome = "finished"
        except Exception as failure:
            error = ApiError.of(failure)
            outcome = str(error.status)
            await (
                send.event(error.body(), last=True)
                if send.streaming
                else send.whole(error.response())
            )
        finally:
            self.metrics.requests.labels(outcome).inc()

    @contextlib.contextmanager
    def _taking(self, samples: int) -> Iterator[None]:
        if self.engine.stats.asleep:
            raise ApiError(503, "the engine is asleep")
        if samples > self._room:
            raise ApiError(429, "the queue is full: try again soon", code="queue_full")
        self._room -= samples
        try:
            yield
        finally:
            self._room += samples

    def _require_compilable(self, task: Task) -> None:
        """A variant is compiled while all requests wait, and kept. The default always has room."""
        config, default = task.config, GenerationConfig().for_model(self.params.config)
        method = config.speculation and (config.speculation, task.num_steps)
        variant = (task.sampler.code, task.block_length, method)
        usual = (config.sampler, task.block_length) == (default.sampler, default.block_length)
        usual = usual and not method and len(task.stop_ids) < 8
        if not usual and variant not in self._variants and len(self._variants) >= MOST_VARIANTS:
            raise ApiError(
                400,
                f"the server has compiled {MOST_VARIANTS} variants of sampler, block_length and "
                "speculation, which is its limit: use one of those, or the defaults",
                "block_length" if task.block_length != default.block_length else "sampler",
            )
        self._variants.add(variant)

    async def _reply(self, order: Order, send: Sender) -> None:
        reply, finished = Reply(order, self.name), []
        if order.stream:
            await send.start_stream()
            for chunk in reply.opening():
                await send.event(chunk)
        run = self.engine.run(order.tasks, streaming=order.stream, every_step=order.every_step)
        async with contextlib.aclosing(run) as updates:
            async for update in updates:
                if update.completion and (figures := update.completion.metrics):
                    self.metrics.first_block.observe(figures.first_block_seconds)
                    self.metrics.whole.observe(figures.seconds)
                if order.stream:
                    await send.event(reply.wrap([reply.choice(update)]))
                else:
                    finished.append(update)
        if order.stream and order.include_usage:
            await send.event(reply.wrap([], usage=True))
        if order.stream:
            await send.event("[DONE]", last=True)
        else:  # A large reply takes long to write out.
            await send.whole(await asyncio.to_thread(lambda: json_response(reply.whole(finished))))
        self.metrics.prompt_tokens.inc(reply.prompt_tokens)
        self.metrics.completion_tokens.inc(reply.completion_tokens)
