"""Starts the programs of a step on the device, and does not wait for them."""

import contextlib
import itertools
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from jetjax import memory
from jetjax.engine import programs
from jetjax.engine.ahead import ahead_for
from jetjax.engine.bundle import bundle
from jetjax.engine.cache import KVCache
from jetjax.engine.drawer import Drawer, Drawn
from jetjax.engine.limits import DRAW_ROWS, Limits
from jetjax.engine.masks import Masks
from jetjax.engine.plan import Plan, SpanBatch
from jetjax.engine.request import Request, Task
from jetjax.engine.scheduler import Span
from jetjax.engine.weights import EngineWeights
from jetjax.model.params import Params
from pallas_kernels.attention import Pages

_launching = ThreadPoolExecutor(8, "jetjax-launch")


class Pass(NamedTuple):
    """A pass of the model that may still be running. The drawer has its hidden states."""

    plans: list[Plan]  # One for each replica.
    experts_hit: Int[Array, ""] | None

    def settle(self, ended: Container[Request]) -> float | None:
        """As `Plan.settle`, for the replica that needed the largest share."""
        shares = [plan.settle(ended) for plan in self.plans]
        return max((share for share in shares if share is not None), default=None)

    def live_spans(self) -> list[list[Span[Request]]]:
        return [plan.live_spans() for plan in self.plans]


class PassShape(NamedTuple):
    """What tells the programs of passes apart."""

    size: int
    last_rows: int | None


class Runner:
    def __init__(self, params: Params, limits: Limits, cache: KVCache) -> None:
        self.config, self._limits, self.cache = params.config, limits, cache
        self.weights = EngineWeights(params, limits.placement)
        self.weights.on_device()
        self._programs = programs.programs(limits.placement)
        self.ahead = ahead_for(params.config, params.dtype, params.quantize, limits)
        self._launched: set[PassShape] = set()
        self.drawer = Drawer(params.config, limits, self.weights, self.ahead)

    def allocate(self) -> None:
        """Puts the weights and the cache on the device, or raises if they do not fit."""
        jax.block_until_ready(self.cache.layers)  # A pass under way still holds the old weights.
        needed = self.weights.bytes_to_place() + (0 if self.cache.layers else self.cache.num_bytes)
        advice = "Free other arrays, or make the engine with a lower memory_fraction"
        memory.require_room(
            "the engine's weights and cache", needed, self._limits.placement.device, advice
        )
        self.weights.on_device()
        self.cache.allocate()

    def compile_ahead(self, tasks: Sequence[Task]) -> None:
        """Starts on the sizes that the steps of `tasks` will take after their prompts."""
        limits = self._limits
        samples = (task for task in tasks for _ in range(task.config.n))
        running = list(itertools.islice(samples, limits.max_sequences))
        if not limits.compiles_ahead or not all(task.policy.on_grid for task in running):
            return
        rows = sum(task.block_length for task in running)
        # A pass also commits the blocks that have just ended: all of them, if they began together.
        together = sum(len(task.prompt) for task in running) + rows <= limits.max_step_tokens
        tokens = rows if self.config.causal else 2 * rows if together else rows * 3 // 2
        passes = limits.buckets(min(tokens, limits.max_step_tokens))
        for size, draw in itertools.zip_longest(passes, limits.buckets(min(rows, DRAW_ROWS))):
            if draw and self.ahead.is_new(("draw", draw)):
                self.drawer.compile_ahead(draw)
            if size and self.ahead.is_new(shape := PassShape(size, last_rows=None)):
                call = self._pass_call(Plan([], {}, 0).pack(size, limits), shape)
                self.ahead.compile(shape, call)

    def start_pass(
        self,
        spans: list[list[Span[Request]]],
        unread: Drawn | None,
        early_share: float,
        meanwhile: Callable[[], None] | None = None,
    ) -> Pass:
        """Runs each replica's spans. `unread` is the draw of the requests still `drawing`.

        XLA takes milliseconds to start a large pass, and needs no Python for most of them. So
        another thread does that, while this one calls `meanwhile`.
        """
        limits = self._limits
        plans = [Plan(own, unread.first_row if unread else {}, early_share) for own in spans]
        size = max(plan.wanted_size(limits) for plan in plans)
        batch, *others = [plan.pack(size, limits) for plan in plans]
        if others:
            batch = jax.tree.map(lambda *arrays: np.concatenate(arrays), batch, *others)
        shape = PassShape(size, limits.last_rows(size, max(plan.logit_tokens for plan in plans)))
        self.ahead.wait_for(shape)
        job = None
        # Not the first of a shape, which may compile for long, out of the reach of Ctrl-C.
        if meanwhile and shape in self._launched and limits.launches_aside(size):
            with contextlib.suppress(RuntimeError):  # Python is shutting down.
                job = _launching.submit(self._launch, batch, shape, self.cache.layers)
        experts_hit = None if job else self._launch(batch, shape)
        self._launched.add(shape)
        if meanwhile:
            meanwhile()
        return Pass(plans, job.result() if job else experts_hit)

    def start_draw(
        self, source: Pass, spans: list[Span[Request]], masks: Masks | None
    ) -> Drawn | None:
        if not spans:
            return None
        origins = {request: at for plan in source.plans for request, at in plan.origins.items()}
        return self.drawer.start(origins, spans, masks)

    def _launch(
        self, batch: SpanBatch, shape: PassShape, layers: list[Pages] | None = None
    ) -> Int[Array, ""] | None:
        """Does nothing if the cache no longer holds `layers`: its step was cut short."""
        with self.cache.lock:
            if layers is not None and self.cache.layers is not layers:
                return None
            program, *arguments = self._pass_call(batch, shape)
            self.drawer.hidden, self.cache.layers, experts_hit = program(*arguments)
        if experts_hit is not None:
            experts_hit.copy_to_host_async()
        return experts_hit

    def _pass_call(self, batch: SpanBatch, shape: PassShape) -> tuple[Any, ...]:
        """The program, and then its arguments."""
        limits, own = self._limits, self._programs
        return (
            own.small_pass if shape.size <= limits.free_tokens else own.large_pass,
            *(self.weights.on_device(), self.cache.layers, self.drawer.hidden),
            *(bundle(batch), self.drawer.draws, self.config, limits.backend, shape.last_rows),
        )
