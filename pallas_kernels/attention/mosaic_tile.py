"""One warpgroup's attention for one tile and KV head, over keys that its kernel fetches."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic_registers
from pallas_kernels.attention.layout import HIDDEN_SCORE, KEYS_PER_STEP
from pallas_kernels.attention.mosaic_inputs import Inputs, Tile, first_row
from pallas_kernels.backends import TILE_ROWS
from pallas_kernels.mosaic_parts import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    Index,
    Ref,
    across,
    down,
    finished,
    load,
    store,
)

_TINY = 1e-30  # In place of the sum of no weights.
_MOST_EXCESS = 12.0  # Of a score over the peak, in bits. Its weight must fit in float16.
_EIGHT_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (2, 64), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)

type Scores = Float[Array, "rows columns"]
# A step's keys, and a function for its values. Those may take the keys' place in shared memory.
type Fetched = tuple[Ref, Callable[[], Ref]]
type Fetch = Callable[[Index], AbstractContextManager[Fetched]]  # Of a step.
type _Running = tuple[Float[Array, "rows"], Float[Array, "..."], Float[Array, "..."]]


@dataclasses.dataclass(frozen=True)
class TileWork:
    inputs: Inputs
    tile: Tile
    bounds: Ref  # The tile's part of `Inputs.bounds`.
    head: Index
    group: int
    steps: tuple[Index, Index]  # The first, and the end.
    queries: Ref  # Shared memory for the tile's rows.

    @property
    def start(self) -> Index:
        return first_row(self.tile, self.group, self.inputs.rows, self.queries.shape[0])

    @property
    def rows_used(self) -> Index:
        return (self.tile.first_token + self.tile.num_tokens) * self.group - self.start

    def load_queries(self) -> None:
        """Loads the tile's queries into shared memory.

        Rows of other tiles become zeros, which draw less power and so leave a higher clock.
        """
        source, height = self.inputs.rows.at[self.head], self.queries.shape[0]
        if (count := min(source.shape[0], height)) < TILE_ROWS:
            # For a small tile or batch. Other rows hold anything, and are never sent.
            rows = load(source.at[pl.ds(self.start, count)], _EIGHT_ROWS)
            self.queries[:count] = rows.astype(self.queries.dtype)
        else:
            rows = load(source.at[pl.ds(self.start, TILE_ROWS)])
            self.queries[...] = jnp.where(self._own(rows.shape), rows, 0).astype(self.queries.dtype)
        plgpu.commit_smem()

    def attend(self, fetched: Fetch) -> tuple[Float[Array, "rows columns"], Float[Array, "rows"]]:
        """Attention for all of the tile's rows, and log2 of each row's sum of weights."""

        def take(step: Index, running: _Running, hide: Callable[[Scores], Scores]) -> _Running:
            peak, total, out = running
            with fetched(step) as (keys, values):
                scores = hide(product(self.queries, keys.transpose((1, 0))))
                new_peak = jnp.maximum(peak, scores.max(axis=1) * self._scale)
                decay = jnp.exp2(peak - new_peak)
                weights = jnp.exp2(scores * self._scale - across(new_peak, scores))
                total = total * decay + weights.sum(axis=1)
                out = add_product(out * across(decay, out), weights.astype(keys.dtype), values())
            return new_peak, total, out

        # For other tiles' rows, the first peak lies above every score.
        peak = jnp.where(self._own((TILE_ROWS, 8)), self._first_peak, -HIDDEN_SCORE)
        running = (
            peak.astype(jnp.float32).max(axis=1),
            _filled(0, PER_ROW, TILE_ROWS),
            _filled(0, MATRIX, TILE_ROWS, self.inputs.columns),
        )
        peak, total, out = self._each_step(take, running, TILE_ROWS, key_axis=1)
        total = jnp.maximum(total, _TINY)
        return out * across(1 / total, out), peak + jnp.log(total) * math.log2(math.e)

    def attend_transposed(
        self, fetched: Fetch, rows: int, weights_ref: Ref
    ) -> Float[Array, "columns rows"]:
        """Attention for the first `rows` alone, with less arithmetic, power and registers.

        An instruction's left side has 64 rows, so the keys go there, and `fetched` must give the
        values transposed. Only one warpgroup of a program may call this, since all share the
        scratch memory of reductions across warps.
        """
        queries, weights_ref = self.queries.at[:rows], weights_ref.at[:rows]

        def raise_peak(scores: Scores, running: _Running) -> _Running:
            (peak, totals, out), top = running, scores.max(axis=0) * self._scale
            new_peak = jnp.where(top - peak > _MOST_EXCESS, top, peak)  # No row sways another.
            decay = jnp.exp2(peak - new_peak)
            return new_peak, totals * down(decay, totals), out * down(decay, out)

        def take(step: Index, running: _Running, hide: Callable[[Scores], Scores]) -> _Running:
            with fetched(step) as (keys, values):
                scores = hide(product(keys, queries.transpose((1, 0))))
                # A maximum over keys crosses warps, which is slow. So the peak is left to lag.
                excess = scores * self._scale - down(running[0], scores)
                outgrown = mosaic_registers.any_above(excess, _MOST_EXCESS)
                peak, totals, out = lax.cond(outgrown, raise_peak, lambda _, r: r, scores, running)
                weights = jnp.exp2(scores * self._scale - down(peak, scores))
                store_transposed(weights_ref, weights, optimized=True)
                plgpu.commit_smem()
                out = add_product(out, values(), weights_ref.transpose((1, 0)))
            return peak, totals + weights, out

        running = (
            _filled(self._first_peak, PER_COLUMN, rows),
            _filled(0, MATRIX, KEYS_PER_STEP, rows),
            _filled(0, MATRIX, self.inputs.columns, rows),
        )
        _, totals, out = self._each_step(take, running, rows, key_axis=0)
        return out * down(1 / jnp.maximum(totals.sum(axis=0), _TINY), out)

    def send(
        self, result_ref: Ref, out_ref: Ref, offset: Index | int = 0, column: Index | int = 0
    ) -> None:
        """Copies results out token by token, since the rest of the rows belong to other tiles."""
        first, kv_heads, start = self.tile.first_token, self.inputs.rows.shape[0], self.start
        plgpu.commit_smem()

        @pl.loop(first, first + self.tile.num_tokens)
        def _(token: Index) -> None:
            rows = result_ref.at[pl.ds(token * self.group - start, self.group)]
            own = (offset + token) * kv_heads + self.head
            plgpu.copy_smem_to_gmem(rows, out_ref.at[own, :, pl.ds(column, rows.shape[1])])

    @property
    def _scale(self) -> float:
        return math.log2(math.e) / math.sqrt(self.queries.shape[1])

    @property
    def _first_peak(self) -> float:
        """The softmax's first maximum. It is above a hidden score, so that one weighs nothing."""
        return HIDDEN_SCORE * self._scale / 2

    def _own(self, shape: tuple[int, ...]) -> Any:
        row = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=MATRIX)
        return (row >= self.tile.first_token * self.group - self.start) & (row < self.rows_used)

    def _each_step(
        self, take: Callable[..., _Running], running: _Running, rows: int, key_axis: int
    ) -> _Running:
        """Folds `take` over the steps. Only those past the tile's common keys are masked."""
        layout, spread = (PER_ROW, across) if key_axis else (PER_COLUMN, down)

        def read_bounds() -> list[Any]:
            return [load(self.bounds.at[bound, :rows], layout) for bound in range(3)]

        # A program with a smaller tile has no registers to keep them in.
        kept = read_bounds() if self.queries.shape[0] == TILE_ROWS else None

        def hide(step: Index, scores: Scores) -> Scores:
            key = plgpu.broadcasted_iota(jnp.int32, scores.shape, key_axis, layout=MATRIX)
            prefix_end, own_start, own_end = (
                spread(bound - step * KEYS_PER_STEP, scores) for bound in kept or read_bounds()
            )
            visible = (key < prefix_end) | ((key >= own_start) & (key < own_end))
            return jnp.where(visible, scores, HIDDEN_SCORE)

        def turn(step: Index, running: _Running) -> _Running:
            common = (step + 1) * KEYS_PER_STEP <= self.tile.common
            return take(step, running, lambda s: lax.cond(common, lambda: s, lambda: hide(step, s)))

        return lax.fori_loop(*self.steps, turn, running)


def add_product(
    total: Float[Array, "rows columns"], left: Float[Array, "rows inner"] | Ref, right: Ref
) -> Float[Array, "rows columns"]:
    """`total + left @ right` on the tensor cores.

    `left` may be in registers, which Mosaic's interpreter cannot do: tests replace it there.
    """
    add = pl.run_state(lambda sums: plgpu.wgmma(sums, left, right))
    return finished(add(plgpu.ACC.init(total)))


def product(left: Float[Array, "rows inner"] | Ref, right: Ref) -> Float[Array, "rows columns"]:
    """`left @ right`, as in `add_product`."""

    def run(accumulator: Ref) -> Float[Array, "rows columns"]:
        plgpu.wgmma(accumulator, left, right)
        return finished(accumulator[...])

    return pl.run_scoped(run, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _filled(value: float, layout: Any, *shape: int) -> Float[Array, "..."]:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def store_transposed(ref: Ref, values: Float[Array, "columns rows"], *, optimized: bool) -> None:
    layout = plgpu.Layout.WGMMA_TRANSPOSED
    values = plgpu.layout_cast(values.astype(ref.dtype), layout)
    store(ref.transpose((1, 0)), values, optimized=optimized)
