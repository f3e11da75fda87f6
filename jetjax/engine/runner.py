"""Starts the programs of a step on the device.

Only `Drawn.read` waits for them, and the search for a top-k or top-p cut, whose loop the host runs.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jetjax import memory
from jetjax.engine import step
from jetjax.engine.bundle import Bundle, bundle
from jetjax.engine.cache import KVCache
from jetjax.engine.limits import Limits, next_power_of_two
from jetjax.engine.plan import Plan
from jetjax.engine.request import Request
from jetjax.engine.rows import RowIndices, Rows
from jetjax.engine.scheduler import Span
from jetjax.engine.weights import EngineWeights
from jetjax.model.params import Params
from jetjax.model.sharding import put
from jetjax.model.transformer import head_weight
from pallas_kernels.remask import Allowed, Draw, Logits


class Pass(NamedTuple):
    """A pass of the model that may still be running."""

    plans: list[Plan]  # One for each replica.
    hidden: Float[Array, "capacity hidden"]
    experts_hit: Int[Array, ""] | None

    def settle(self, ended: Container[Request]) -> float | None:
        """As `Plan.settle`, for the replica that needed the largest share."""
        shares = [plan.settle(ended) for plan in self.plans]
        return max((share for share in shares if share is not None), default=None)

    def live_spans(self) -> list[list[Span[Request]]]:
        return [plan.live_spans() for plan in self.plans]


class Drawn(NamedTuple):
    """A draw and its reveal, which may still be running."""

    rows: Rows
    draws: step.Draws

    def read(self) -> list[list[float]]:
        """Waits for each row's token (-1 if it stays masked), log-probability and entropy."""
        return np.asarray(self.draws)[:3, : self.rows.count].T.tolist()


class Runner:
    def __init__(self, params: Params, limits: Limits, cache: KVCache) -> None:
        self.config, self._limits, self.cache = params.config, limits, cache
        self.weights = EngineWeights(params.weights, limits.placement)
        self.weights.on_device()
        most_rows = limits.replicas * limits.step_capacity
        self._no_draws = self._put(np.zeros((len(Draw._fields), most_rows), np.float32))
        self._programs = step.programs(limits.placement)
        self._no_cut: dict[int, Float[Array, "rows"]] = {}
        self._allowed: tuple[tuple[frozenset[int], ...], Allowed] | None = None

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

    def start_pass(
        self, spans: list[list[Span[Request]]], unread: Drawn | None, early_share: float
    ) -> Pass:
        """Runs each replica's spans. `unread` is the draw of the requests still `drawing`."""
        limits = self._limits
        plans = [Plan(own, unread.rows.first_row if unread else {}, early_share) for own in spans]
        size = max(plan.wanted_size(limits) for plan in plans)
        batch, *others = [plan.pack(size, limits) for plan in plans]
        if others:
            batch = jax.tree.map(lambda *arrays: np.concatenate(arrays), batch, *others)
        run = self._programs.small_pass if size <= limits.free_tokens else self._programs.large_pass
        hidden, self.cache.layers, experts_hit = run(
            self.weights.on_device(),
            self.cache.layers,
            bundle(batch),
            unread.draws if unread else self._no_draws,
            *(self.config, limits.backend, limits.step_capacity),
        )
        if experts_hit is not None:
            experts_hit.copy_to_host_async()
        return Pass(plans, hidden, experts_hit)

    def start_draw(self, source: Pass, requests: list[Request]) -> Drawn | None:
        if not requests:
            return None
        origins = {request: at for plan in source.plans for request, at in plan.origins.items()}
        rows = Rows(requests, origins, self._limits)
        draws = self._reveal(source.hidden, rows, self._draw(source.hidden, rows))
        draws.copy_to_host_async()
        return Drawn(rows, draws)

    def _draw(self, hidden: Float[Array, "capacity hidden"], rows: Rows) -> step.Draws:
        backend, allowed = self._limits.backend, self._allowed_tokens(rows.bans)
        draws = self._no_draws
        for chunk in rows.chunks():
            batch, size = rows.batch(chunk), len(chunk)
            packed = bundle(batch)
            # A bucket's first draw runs the optional programs too, to no effect, so that turning
            # on a filter or a penalty later compiles nothing.
            if first := size not in self._no_cut:
                self._no_cut[size] = self._put(np.full(size, -np.inf, np.float32), "cut")
            logits = self._logits(hidden, rows, chunk, packed, first=first)
            cut = self._no_cut[size]
            if first or batch.settings.top_k.any() or (batch.settings.top_p < 1).any():
                top_p_first = self.config.family.top_p_first
                cut = self._programs.find_cut(logits, allowed, packed, backend, top_p_first)
            draws = self._programs.draw(draws, logits, allowed, packed, cut, backend)
            del logits  # Before the next chunk's are made.
        return draws

    def _reveal(
        self, hidden: Float[Array, "capacity hidden"], rows: Rows, draws: step.Draws
    ) -> step.Draws:
        for blocks, structure, chunk in rows.groups():
            if chunk is None:
                vocab_size = self.config.vocab_size
                draws = self._programs.reveal(draws, bundle(blocks), structure, vocab_size)
                continue
            # The head runs again, in whole blocks: keeping the draw's logits would take gigabytes.
            packed, allowed = bundle(rows.batch(chunk)), self._allowed_tokens(rows.bans)
            logits = self._logits(hidden, rows, chunk, packed)
            draws = self._programs.reveal_with_logits(
                draws, logits, allowed, packed, bundle(blocks), structure
            )
            del logits
        return draws

    def _logits(
        self,
        hidden: Float[Array, "capacity hidden"],
        rows: Rows,
        chunk: RowIndices,
        packed: Bundle[step.RowBatch],
        *,
        first: bool = False,
    ) -> Logits:
        logits = self._programs.head(head_weight(self.weights.on_device()), hidden, packed)
        if first or rows.penalised:
            penalties = rows.penalties(chunk, self.config.vocab_size)
            logits = self._programs.penalise(logits, bundle(penalties))
        return logits

    def _allowed_tokens(self, bans: tuple[frozenset[int], ...]) -> Allowed:
        """A row for each set of banned ids. All ban the mask id and ids past the tokenizer."""
        if self._allowed is None or self._allowed[0] != bans:
            config = self.config
            table = np.zeros((max(next_power_of_two(len(bans)), 4), config.vocab_size), np.int8)
            table[:, : config.tokenizer_length] = 1
            if not config.causal:
                table[:, config.mask_token_id] = 0
            for row, banned in enumerate(bans):
                table[row, list(banned)] = 0
            self._allowed = (bans, self._put(table, "allowed"))
        return self._allowed[1]

    def _put(self, array: Any, layout: str = "") -> Any:
        return put(array, self._limits.placement.sharding(layout))
