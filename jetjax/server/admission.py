"""`Admission`: when a request that needs compiling or much device memory may enter the engine.

A *variant* is a combination of sampler, block length and speculation. The engine compiles a
variant at its first step, while all other requests wait, and evicts the least recently used ones.
"""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Hashable

import jax

from jetjax.config import GenerationConfig
from jetjax.engine import AsyncEngine, ProcessedRequest
from jetjax.model.params import Params
from jetjax.runtime.program import MOST_SAMPLER_PROGRAMS
from jetjax.sampling.samplers import BY_NAME

# A variant has up to four programs, so the running ones take at most half of the engine's cache.
# If they did not all fit, every step would compile again.
MOST_RUNNING_VARIANTS = MOST_SAMPLER_PROGRAMS // 8
_REMEMBERED_VARIANTS = MOST_SAMPLER_PROGRAMS // 3
_MOST_STATE_BYTES = 4 << 30
_COMPILING_PASSES = 4  # A new variant has compiled its programs after this many passes.
_POLL_SECONDS = 0.01


class Admission:
    """Makes a request wait for its turn, unless it has the model's default settings."""

    def __init__(self, engine: AsyncEngine, params: Params) -> None:
        self._engine = engine
        self._block_length = params.config.block_length
        usual = GenerationConfig.recommended(params, max_tokens=1).for_model(params.config).sampler
        self._usual_sampler = jax.tree.structure(
            BY_NAME[usual] if isinstance(usual, str) else usual
        )
        self.usual_method: object = None  # The speculation that the warm-up has compiled.
        self.state_budget = min(engine.free_bytes // 2, _MOST_STATE_BYTES)
        self._state_bytes = 0
        self._running = Counter[Hashable]()  # Requests by variant. None stands for the defaults.
        self._compiled = OrderedDict[Hashable, None]()  # The least recently used comes first.
        self._released = asyncio.Event()
        self._compiling = asyncio.Lock()
        self._pacing: asyncio.Task[None] | None = None  # The event loop holds tasks only weakly.

    @contextlib.asynccontextmanager
    async def admitted(self, request: ProcessedRequest, state_bytes: int) -> AsyncIterator[None]:
        """Waits until `request`, whose sampler states take `state_bytes` in all, may run."""
        if (variant := self._variant(request)) is None:
            state_bytes = 0
        while not self._has_room(variant, state_bytes):
            await self._released.wait()
        self._running[variant] += 1
        self._state_bytes += state_bytes
        try:
            if variant is not None:
                await self._wait_to_compile(variant)
            yield
        finally:
            self._running -= Counter([variant])
            self._state_bytes -= state_bytes
            self._released.set()
            self._released.clear()

    def _variant(self, request: ProcessedRequest) -> Hashable:
        """A key for the request's variant, or None if the request has the model's defaults."""
        traced = request.sampler.traced
        method = request.config.speculation
        length = self._block_length
        # Dream has no block length: its block is the completion, padded to a power of two.
        usual_length = traced.width == length if length else traced.width.bit_count() == 1
        usual_method = method in (None, self.usual_method)
        if usual_length and traced.structure == self._usual_sampler and usual_method:
            return None
        return traced, method

    def _has_room(self, variant: Hashable, state_bytes: int) -> bool:
        others = self._running.keys() - {None, variant}
        fits = self._state_bytes + state_bytes <= self.state_budget or not self._state_bytes
        return variant is None or (
            len(others) < MOST_RUNNING_VARIANTS and (fits or not state_bytes)
        )

    async def _wait_to_compile(self, variant: Hashable) -> None:
        """Lets new variants in one at a time."""
        if variant not in self._compiled:
            await self._compiling.acquire()
            self._pacing = asyncio.create_task(self._pace(variant, variant not in self._compiled))
        self._compiled[variant] = None
        self._compiled.move_to_end(variant)
        if len(self._compiled) > _REMEMBERED_VARIANTS:
            self._compiled.popitem(last=False)

    async def _pace(self, variant: Hashable, is_new: bool) -> None:
        """Holds the next new variant back while this one compiles, and then for as long again.

        So compiling takes at most about half of the time of the requests that are running.
        """
        engine = self._engine
        start = time.monotonic()
        compiled_at = engine.stats.forward_passes + _COMPILING_PASSES * is_new
        while engine.stats.forward_passes < compiled_at and (
            variant in self._running or engine.stats.running
        ):
            await asyncio.sleep(_POLL_SECONDS)
        end = 2 * time.monotonic() - start
        while time.monotonic() < end and engine.stats.running:
            await asyncio.sleep(_POLL_SECONDS)
        self._compiling.release()
