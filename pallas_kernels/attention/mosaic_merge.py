"""Merges the results of a row's segments (see `segments.py`), in a kernel or after one.

Every route calls `Weighing.add` and `blend`. No sum in them has two products as terms, since the
compiler could then fuse either one into a multiply-add, and might choose differently in different
kernels.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.layout import HIDDEN_SCORE
from pallas_kernels.mosaic_parts import (
    LANES,
    WARPS,
    Index,
    Ref,
    across,
    div,
    filled,
    load,
    overlap_launch,
    store,
    warp_rows,
)

_SEGMENTS_AT_ONCE = 4  # Their loads overlap.


class Weighing(NamedTuple):
    """For each row, the sum of the softmax weights of the segments so far: `total * 2**peak`."""

    peak: Float[Array, "rows"]
    total: Float[Array, "rows"]

    @classmethod
    def empty(cls, layout: Any, rows: int) -> Self:
        return cls(filled(HIDDEN_SCORE, layout, rows), filled(0, layout, rows))

    def add(self, log_sum: Float[Array, "rows"]) -> tuple["Weighing", Float[Array, "rows"]]:
        """Adds a segment. Also returns its share of the new sum, which is 1 for the first."""
        peak = jnp.maximum(self.peak, log_sum)
        weight = jnp.exp2(log_sum - peak)
        total = self.total * jnp.exp2(self.peak - peak) + weight
        return Weighing(peak, total), weight / total


type _State = tuple[Weighing, Float[Array, "warps head_dim"]]


def blend(
    merged: Float[Array, "n m"], result: Float[Array, "n m"], share: Float[Array, "n m"]
) -> Float[Array, "n m"]:
    """Adds a segment's 16-bit result to the average so far. A share of 0 changes no bit of it."""
    return merged + (result.astype(jnp.float32) - merged) * share


def merge_segments(
    results: Float[Array, "segments rows head_dim"],
    log_sums: Float[Array, "segments rows copies"],
    visible: Int[Array, "2 rows"],
) -> Float[Array, "rows head_dim"]:
    """Merges the range of segments that `visible` gives for each row. The rest may be unwritten."""
    segments, rows, head_dim = results.shape
    layout = warp_rows(head_dim // LANES)
    at_once = min(segments, _SEGMENTS_AT_ONCE)

    def kernel(
        results_ref: Ref, log_sums_ref: Ref, visible_ref: Ref, longest_ref: Ref, out_ref: Ref
    ) -> None:
        overlap_launch()
        own = pl.ds(lax.axis_index("program") * WARPS, WARPS)
        first, end = (load(visible_ref.at[n, own], layout.reduce(1)) for n in (0, 1))

        def read(segment: Index) -> tuple[Float[Array, "warps head_dim"], Float[Array, "warps"]]:
            index = jnp.minimum(segment, segments - 1)
            out = load(results_ref.at[index, own], layout)
            log_sum = load(log_sums_ref.at[index, own, 0], layout.reduce(1))
            log_sum = jnp.where((first <= segment) & (segment < end), log_sum, HIDDEN_SCORE)
            return jnp.where(across(log_sum, out) == HIDDEN_SCORE, 0, out), log_sum

        def add_some(turn: Index, state: _State) -> _State:
            weighing, merged = state
            for out, log_sum in [read(turn * at_once + n) for n in range(at_once)]:
                weighing, share = weighing.add(log_sum)
                merged = blend(merged, out, across(share, out))
            return weighing, merged

        turns = div(longest_ref[0] + (at_once - 1), at_once)
        start = (Weighing.empty(layout.reduce(1), WARPS), filled(0, layout, WARPS, head_dim))
        _, merged = lax.fori_loop(jnp.int32(0), turns, add_some, start)
        store(out_ref.at[own], merged.astype(results.dtype))

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((rows, head_dim), results.dtype),
        grid=(rows // WARPS,),
        grid_names=("program",),
        kernel_name="merge_segments",
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
    )(results, log_sums, visible, visible[1].max(keepdims=True))
