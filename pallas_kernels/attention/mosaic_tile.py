"""One warpgroup's attention for one tile and KV head, over keys that its kernel fetches.

A tile is multiplied either as it is or transposed, depending on how many tokens it holds, and both
ways must give a row the same bits. So both raise a row's peak (the softmax's running maximum) by
the same rule, and both sum a row's weights on the tensor cores, as a product with ones.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import mosaic_registers
from pallas_kernels.attention import segments
from pallas_kernels.attention.layout import HIDDEN_SCORE, KEYS_PER_STEP
from pallas_kernels.attention.mosaic_inputs import Inputs, Tile, first_row
from pallas_kernels.attention.mosaic_merge import Weighing, blend
from pallas_kernels.backends import TILE_ROWS
from pallas_kernels.mosaic_parts import (
    EIGHT_ROWS,
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    WARPS,
    Index,
    Ref,
    across,
    down,
    filled,
    finished,
    load,
    operand,
    store,
    store_transposed,
)

_TINY = 1e-30  # In place of the sum of no weights.
# A row's peak is raised once a score exceeds it by more than this many bits. Weights then stay
# below 2**12, which float16 can hold.
_MOST_EXCESS = 11.0
_SPILL_WIDTH = 4 * 128  # Each thread takes four neighbouring values, so accesses are coalesced.
_BY_THREAD = plgpu.Layout.TILED(
    plgpu.Tiling(((1, _SPILL_WIDTH), (128,), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)

type Scores = Float[Array, "rows columns"]
# A step's keys, and a function for its values. Those may take the keys' place in shared memory.
type Fetched = tuple[Ref, Callable[[], Ref]]
type Fetch = Callable[[Index], AbstractContextManager[Fetched]]  # Of a step.
type Steps = tuple[Index, Index]  # The first step, and the end.
# A segment's normalised result, and log2 of each row's sum of weights.
type Partial = tuple[Float[Array, "..."], Float[Array, "rows"]]
type _Running = tuple[Float[Array, "rows"], Float[Array, "..."], Float[Array, "..."]]


@dataclasses.dataclass(frozen=True)
class TileWork:
    inputs: Inputs
    tile: Tile
    bounds: Ref  # The tile's part of `Inputs.bounds`.
    head: Index
    group: int
    queries: Ref  # Shared memory for the tile's rows.
    ones: Ref  # Shared memory that `fill_ones` has filled.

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
            rows = load(source.at[pl.ds(self.start, count)], EIGHT_ROWS)
            self.queries[:count] = rows.astype(self.queries.dtype)
        else:
            rows = load(source.at[pl.ds(self.start, TILE_ROWS)])
            self.queries[...] = jnp.where(self._own(rows.shape), rows, 0).astype(self.queries.dtype)
        plgpu.commit_smem()

    def attend(self, fetched: Fetch, steps: Steps) -> Partial:
        """Attention for all of the tile's rows, over the steps of one segment."""

        def take(step: Index, running: _Running, hide: Callable[[Scores], Scores]) -> _Running:
            with fetched(step) as (keys, values):
                scores = hide(product(self.queries, keys.transpose((1, 0))))
                peak, totals, out = self._raise_peak(scores, running, key_axis=1)
                weights = jnp.exp2(scores * self._scale - across(peak, scores)).astype(keys.dtype)
                totals, out = add_products(
                    (totals, weights, self.ones.transpose((1, 0))), (out, weights, values())
                )
            return peak, totals, out

        # The rows of other tiles start with a peak above every score, so their weights are zeros.
        peak = jnp.where(self._own((TILE_ROWS, 8)), self._first_peak, -HIDDEN_SCORE)
        running = (
            peak.astype(jnp.float32).max(axis=1),
            filled(0, MATRIX, TILE_ROWS, self.ones.shape[0]),
            filled(0, MATRIX, TILE_ROWS, self.inputs.columns),
        )
        return _normalise(self._each_step(take, running, steps, TILE_ROWS, key_axis=1), key_axis=1)

    def attend_transposed(
        self, fetched: Fetch, rows: int, weights_ref: Ref, steps: Steps
    ) -> Partial:
        """As `attend` for the first `rows` alone, with less arithmetic, power and registers.

        The left operand of an instruction has 64 rows, so the keys go there. `fetched` must give
        the values transposed, and the result is transposed too. Only one warpgroup of a program may
        call this, since all warpgroups share the scratch memory of reductions across warps.
        """
        queries, weights_ref = self.queries.at[:rows], weights_ref.at[:rows]
        raise_peak = functools.partial(self._raise_peak, key_axis=0)

        def take(step: Index, running: _Running, hide: Callable[[Scores], Scores]) -> _Running:
            with fetched(step) as (keys, values):
                scores = hide(product(keys, queries.transpose((1, 0))))
                # A maximum over keys crosses warps, which is slow, so it runs only when needed.
                excess = scores * self._scale - down(running[0], scores)
                may_rise = mosaic_registers.any_above(excess, _MOST_EXCESS)
                peak, totals, out = lax.cond(may_rise, raise_peak, lambda _, r: r, scores, running)
                weights = jnp.exp2(scores * self._scale - down(peak, scores))
                store_transposed(weights_ref, weights, optimized=True)
                plgpu.commit_smem()
                ones = plgpu.layout_cast(jnp.ones((64, KEYS_PER_STEP), keys.dtype), MATRIX)
                stored = weights_ref.transpose((1, 0))
                totals, out = add_products((totals, ones, stored), (out, values(), stored))
            return peak, totals, out

        running = (
            filled(self._first_peak, PER_COLUMN, rows),
            filled(0, MATRIX, 64, rows),
            filled(0, MATRIX, self.inputs.columns, rows),
        )
        return _normalise(self._each_step(take, running, steps, rows, key_axis=0), key_axis=0)

    def over_segments(
        self,
        attend: Callable[[Steps], Partial],
        steps: Steps,
        finish: Callable[[Float[Array, "..."]], None],
        spill_ref: Ref = None,
        transposed_rows: int = 0,
    ) -> None:
        """Calls `attend` for each segment of `steps`, and `finish` with the merged result.

        The result so far waits in `spill_ref`, if one is given, and otherwise in registers. Where
        those are short, the compiler's own spills would cost several times as much.
        """
        shape, per_row = (TILE_ROWS, self.inputs.columns), PER_ROW
        if transposed_rows:
            shape, per_row = (self.inputs.columns, transposed_rows), PER_COLUMN
        spread = down if transposed_rows else across

        def add(_: Index, own_steps: Steps, state: tuple[Weighing, Any]) -> tuple[Weighing, Any]:
            out, log_sum = attend(own_steps)
            # A small pass stores each segment's result in 16 bits, so this rounds it too.
            out = out.astype(self.inputs.rows.dtype)
            weighing, share = state[0].add(log_sum)
            if spill_ref is None:
                return weighing, blend(state[1], out, spread(share, out))
            merged = lax.cond(
                own_steps[0] == steps[0],
                lambda: out.astype(jnp.float32),
                lambda: blend(_reload(spill_ref, shape), out, spread(share, out)),
            )
            lax.cond(own_steps[1] == steps[1], finish, functools.partial(_spill, spill_ref), merged)
            return weighing, None

        weighing = Weighing.empty(per_row, transposed_rows or TILE_ROWS)
        zeros = filled(0, MATRIX, *shape) if spill_ref is None else None
        _, merged = each_segment(steps, add, (weighing, zeros))
        if merged is not None:
            finish(merged)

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

    def _raise_peak(self, scores: Scores, running: _Running, key_axis: int) -> _Running:
        """Raises the peak of each row that has a score far above it, and rescales its sums."""
        (peak, totals, out), spread = running, across if key_axis else down
        # With whole-numbered peaks, the comparison and the rescaling are exact.
        top = lax.round(scores.max(axis=key_axis) * self._scale, lax.RoundingMethod.TO_NEAREST_EVEN)
        new_peak = jnp.where(top - peak > _MOST_EXCESS, top, peak)
        decay = jnp.exp2(peak - new_peak)
        return new_peak, totals * spread(decay, totals), out * spread(decay, out)

    def _own(self, shape: tuple[int, ...]) -> Any:
        row = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=MATRIX)
        return (row >= self.tile.first_token * self.group - self.start) & (row < self.rows_used)

    def _each_step(
        self,
        take: Callable[..., _Running],
        running: _Running,
        steps: Steps,
        rows: int,
        key_axis: int,
    ) -> _Running:
        """Folds `take` over the steps. Only those past the tile's common keys are masked."""
        layout, spread = (PER_ROW, across) if key_axis else (PER_COLUMN, down)

        def read_bounds() -> list[Any]:
            return [load(self.bounds.at[bound, :rows], layout) for bound in range(3)]

        # A program with a smaller tile has no registers to keep them in.
        kept = read_bounds() if self.queries.shape[0] == TILE_ROWS else None

        turns = self.inputs.turns(self.tile)

        def hide(step: Index, member: Index | None, scores: Scores) -> Scores:
            key = plgpu.broadcasted_iota(jnp.int32, scores.shape, key_axis, layout=MATRIX)
            prefix_end, own_start, own_end = (
                spread(bound - step * KEYS_PER_STEP, scores) for bound in kept or read_bounds()
            )
            visible = (key < prefix_end) | ((key >= own_start) & (key < own_end))
            if turns:
                apart = load(self.bounds.at[3, :rows], layout) - member
                visible &= spread(apart * (step >= turns.shared_steps).astype(jnp.int32), key) == 0
            return jnp.where(visible, scores, HIDDEN_SCORE)

        def take_turn(turn: Index, running: _Running) -> _Running:
            step, member = turns.locate(turn) if turns else (turn, None)
            common = (step + 1) * KEYS_PER_STEP <= self.tile.common
            masked = functools.partial(hide, step, member)
            return take(turn, running, lambda s: lax.cond(common, lambda: s, lambda: masked(s)))

        first, end = map(turns.first_of, steps) if turns else steps
        return lax.fori_loop(first, end, take_turn, running)


def each_segment[T](steps: Steps, visit: Callable[[Index, Steps, T], T], start: T) -> T:
    """Folds `visit` over the segments that overlap `steps`, with each one's index and steps.

    An empty range of steps counts as one segment.
    """
    first, end = steps

    def turn(segment: Index, carry: T) -> T:
        own_first = jnp.maximum(segments.first_step_of(segment), first)
        own_end = jnp.minimum(segments.first_step_of(segment + 1), end)
        return visit(segment, (own_first, own_end), carry)

    first_segment = segments.segment_of(first)
    end_segment = jnp.maximum(segments.segments_before(end), first_segment + 1)
    return lax.fori_loop(first_segment, end_segment, turn, start)


def _spill(ref: Ref, values: Float[Array, "n m"]) -> None:
    """Stores an accumulator in a buffer of `spill_shape`, each thread's values side by side."""

    def by_thread(array: Any) -> Any:  # From (tile, warp, half, lane, columns, lane, pair).
        parts = array.reshape(len(array) // 64, WARPS, 2, 8, -1, 4, 2)
        return parts.transpose(0, 4, 1, 3, 5, 2, 6).reshape(ref.shape)

    store(ref, mosaic_registers.reorder(values, by_thread, MATRIX, _BY_THREAD))


def _reload(ref: Ref, shape: tuple[int, int]) -> Float[Array, "n m"]:
    """Loads what `_spill` has stored."""

    def as_matrix(array: Any) -> Any:
        parts = array.reshape(shape[0] // 64, -1, WARPS, 8, 4, 2, 2)
        return parts.transpose(0, 2, 5, 3, 1, 4, 6).reshape(shape)

    return mosaic_registers.reorder(load(ref, _BY_THREAD), as_matrix, _BY_THREAD, MATRIX)


def spill_shape(rows: int, columns: int) -> tuple[int, int]:
    """The shape of the float32 buffer in which `over_segments` can keep a result."""
    return rows * columns // _SPILL_WIDTH, _SPILL_WIDTH


def _normalise(running: _Running, key_axis: int) -> Partial:
    (peak, totals, out), spread = running, across if key_axis else down
    total = jnp.maximum(totals.max(axis=key_axis), _TINY)  # The copies are all equal.
    # The maximum separates the product from the sum. Otherwise jax 0.12 fuses the two into a
    # multiply-add in some kernels and not in others, and the segments then weigh differently.
    log_total = jnp.maximum(jnp.log(total) * math.log2(math.e), math.log2(_TINY))
    return out * spread(1 / total, out), peak + log_total


def ones_type(dtype: DTypeLike) -> Any:
    """Shared memory for the matrix of ones with which `attend` sums each row's weights."""
    return operand(dtype, 8, KEYS_PER_STEP)


def fill_ones(ref: Ref) -> None:
    """Fills the matrix of `ones_type`. `load_queries` makes it visible to the tensor cores."""
    store(ref, plgpu.layout_cast(jnp.ones(ref.shape, ref.dtype), EIGHT_ROWS))


def add_products(
    *terms: tuple[Float[Array, "rows columns"], Float[Array, "rows inner"] | Ref, Ref],
) -> list[Float[Array, "rows columns"]]:
    """`total + left @ right` for each `(total, left, right)`, on the tensor cores.

    `left` may be in registers. Mosaic's interpreter cannot do that, so tests replace this function.
    """

    def run(accumulators: list[Ref]) -> None:
        for accumulator, (_, left, right) in zip(accumulators, terms, strict=True):
            plgpu.wgmma(accumulator, left, right)

    sums = pl.run_state(run)([plgpu.ACC.init(total) for total, _, _ in terms])
    return [finished(each) for each in sums]


def product(left: Float[Array, "rows inner"] | Ref, right: Ref) -> Float[Array, "rows columns"]:
    """`left @ right`, as in `add_products`."""

    def run(accumulator: Ref) -> Float[Array, "rows columns"]:
        plgpu.wgmma(accumulator, left, right)
        return finished(accumulator[...])

    return pl.run_scoped(run, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))
