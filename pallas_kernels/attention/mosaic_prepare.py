"""Norm, RoPE and the write to the cache, as one Mosaic kernel.

One warp serves one KV head of one token: its queries, its key and its value.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.layout import HEADS_AT_ONCE
from pallas_kernels.attention.pages import Float8Pages, Pages
from pallas_kernels.mosaic_parts import (
    LANES,
    Ref,
    across,
    div,
    down,
    load,
    overlap_launch,
    rem,
    store,
    vector_ref,
    warp_rows,
)
from pallas_kernels.norm.reference import scale_for
from pallas_kernels.slices import Vector

type _Head = list[Float[Array, "warps pairs"]]  # In parts, of which the first two turn.


@functools.partial(jax.jit, static_argnums=2)  # So that each shape is lowered once.
def prepare_heads(
    heads: Float[Array, "tokens kv_heads group_and_kv head_dim"],
    norms: tuple[Vector, ...],
    epsilon: float,
    rope: Float[Array, "2 tokens pairs"],
    pages: Pages,
    slots: Int[Array, "tokens"],
    positions: Int[Array, "tokens"] | None,
) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pages]:
    (tokens, kv_heads, size, head_dim), (num_pages, _, _, page_size, _) = heads.shape, pages.shape
    group, pairs, cache = size - 2, rope.shape[-1], jax.tree.map(jax.new_ref, pages)
    float8: Any = cache if isinstance(cache, Float8Pages) else None
    pages_ref = float8.values if float8 else cache
    if float8 is None or float8.positions is None:
        positions = None
    places = [pl.ds(first, pairs) for first in range(0, head_dim, pairs)]
    layout = warp_rows(pairs // LANES)

    def kernel(
        heads_ref: Ref, rope_ref: Ref, slots_ref: Ref, positions_ref: Ref, *refs: Ref
    ) -> None:
        *norm_refs, queries_ref = map(vector_ref, refs)
        overlap_launch()
        program = lax.axis_index("program")
        token = div(program, kv_heads // HEADS_AT_ONCE)
        own = pl.ds(rem(program, kv_heads // HEADS_AT_ONCE) * HEADS_AT_ONCE, HEADS_AT_ONCE)

        def read(index: int) -> _Head:
            parts = (heads_ref.at[token, own, index, place] for place in places)
            return [load(part, layout).astype(jnp.float32) for part in parts]

        def for_each_head(ref: Ref) -> Float[Array, "warps pairs"]:
            return down(load(ref, layout.reduce(0)).astype(jnp.float32), key[0])

        def normed(head: _Head, scale: _Head | None) -> _Head:
            if not scale:
                return head
            mean = functools.reduce(jnp.add, map(jnp.square, head)).sum(axis=1) * (1 / head_dim)
            factor = across(lax.rsqrt(mean + epsilon), head[0])
            return [part * factor * own for part, own in zip(head, scale, strict=True)]

        def turn(head: _Head, scale: _Head | None) -> _Head:
            first, second, *rest = normed(head, scale)
            return [first * cos - second * sin, second * cos + first * sin, *rest]

        slot, (*queries, key, value) = slots_ref[token], map(read, range(size))
        cos, sin = (for_each_head(rope_ref.at[index, token]) for index in (0, 1))
        scales = [[for_each_head(ref.at[place]) for place in places] for ref in norm_refs]
        query_scale, key_scale, value_scale = [*scales, None, None, None][:3]
        value = normed(value, value_scale)
        for index, query in enumerate(queries):
            for place, part in zip(places, turn(query, query_scale), strict=True):
                store(queries_ref.at[own, token * group + index, place], part.astype(heads.dtype))

        @pl.when(slot < num_pages * page_size)
        def write() -> None:
            page, offset = div(slot, page_size), rem(slot, page_size)
            finite = [jnp.abs(part) < jnp.inf for part in value]
            for plane, (head, other) in enumerate(((turn(key, key_scale), jnp.nan), (value, 0))):
                head = [jnp.where(*each, other) for each in zip(finite, head, strict=True)]
                if float8:
                    scale = scale_for(functools.reduce(jnp.maximum, map(jnp.abs, head)).max(axis=1))
                    store(float8.scales.at[page, own, plane, offset, 0], scale)
                    head = [part * across(1 / scale, part) for part in head]
                for place, part in zip(places, head, strict=True):
                    target = pages_ref.at[page, own, plane, offset, place]
                    store(target, part.astype(pages_ref.dtype))
            if float8 and positions is not None:
                position = jnp.broadcast_to(positions_ref[token], HEADS_AT_ONCE)
                target = float8.positions.at[page, own, 0, offset, 0]
                store(target, plgpu.layout_cast(position, layout.reduce(1)))

    queries = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((kv_heads, tokens * group, head_dim), heads.dtype),
        grid=(tokens * kv_heads // HEADS_AT_ONCE,),
        grid_names=("program",),
        kernel_name="prepare_heads",
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
    )(heads, rope, slots, positions, *norms)
    # The attention kernel swaps the axes back, so XLA moves nothing.
    queries = queries.reshape(kv_heads, tokens, group, head_dim).swapaxes(0, 1)
    return queries, jax.tree.map(jax.freeze, cache)
