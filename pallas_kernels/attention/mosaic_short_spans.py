"""The attention kernel for a few tokens of each sequence, where reading the cache is the work.

A program is one warpgroup, which fetches its own keys. A batch too small to fill the card shares
each tile's keys out among several programs, and XLA joins their results.

On an H200, fetching alone would make a layer only 2 to 3% faster. Smaller fetches, four stages,
persistent programs and separate barriers for keys and values gain nothing.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.attention.layout import KEYS_PER_STEP, Layout
from pallas_kernels.attention.mosaic_inputs import (
    Inputs,
    Stages,
    count_steps,
    find_pieces,
    longest_first,
    make_inputs,
    tile_fields,
)
from pallas_kernels.attention.mosaic_tile import FEW_ROWS, TileWork
from pallas_kernels.backends import TILE_ROWS
from pallas_kernels.mosaic_parts import MATRIX, Index, Ref, across, div, operand, rem

_STAGES = 2  # Fetches in flight. With two, two programs fit in one multiprocessor's shared memory.
_LEVEL_COPIES = 32  # Of each row's log-sum, since a store moves 128 bytes or more.


@functools.partial(jax.jit, static_argnums=3)  # So that each shape is lowered once.
def attend(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Float[Array, "pages kv_heads 2 page_size head_dim"],
    layout: Layout,
    splits: int,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    (tokens, kv_heads, group, head_dim), dtype = queries.shape, queries.dtype
    tiles = tile_fields(layout, group)[:, None]
    inputs = make_inputs(queries, pages, layout, longest_first(tiles) if splits == 1 else tiles)

    def output(width: int, dtype: Any) -> tuple[jax.ShapeDtypeStruct, Any]:
        whole = jax.ShapeDtypeStruct((splits * tokens * kv_heads, group, width), dtype)
        return whole, plgpu.SMEM((TILE_ROWS, width), dtype, transforms=())

    outputs = [output(head_dim, dtype)] + [output(_LEVEL_COPIES, jnp.float32)] * (splits > 1)
    out, *levels = plgpu.kernel(
        functools.partial(_kernel, tokens=tokens, page_size=pages.shape[3], splits=splits),
        out_type=[whole for whole, _ in outputs],
        scratch_types={
            "queries": operand(dtype, TILE_ROWS, head_dim),
            "stages": Stages.types(inputs, _STAGES),
            "weights": operand(dtype, FEW_ROWS, KEYS_PER_STEP),
            "results": [buffer for _, buffer in outputs],
        },
        grid=(len(tiles) * kv_heads * splits,),
        grid_names=("program",),
        kernel_name="attend_short_spans",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(inputs)
    if not levels:
        return out.reshape(queries.shape)
    parts = list(out.reshape(splits, *queries.shape).astype(jnp.float32))
    levels = list(levels[0].reshape(splits, tokens, kv_heads, group, -1)[..., :1])
    peak = functools.reduce(jnp.maximum, levels)  # Unrolled, so that XLA makes it all one kernel.
    shares = [jnp.exp2(level - peak) for level in levels]
    return (sum(map(jnp.multiply, parts, shares)) / sum(shares)).astype(dtype)  # type: ignore[union-attr]


def _kernel(
    inputs: Inputs,
    *out_refs: Ref,
    queries: Ref,
    stages: Stages,
    weights: Ref,
    results: list[Ref],
    tokens: int,
    page_size: int,
    splits: int,
) -> None:
    kv_heads, group, program = inputs.rows.shape[0], out_refs[0].shape[1], lax.axis_index("program")
    bundle = div(program, splits * kv_heads)  # Each holds one tile.
    tile, bounds = inputs.tile(bundle, 0), inputs.bounds.at[bundle, 0]
    head, split = rem(div(program, splits), kv_heads), rem(program, splits)
    first, end = (div((split + i) * count_steps(tile.key_end), splits) for i in (0, 1))
    find = functools.partial(find_pieces, inputs, page_size, tile.sequence, head)

    def fetch(step: Index, found: list[tuple[Index, Index]]) -> None:
        pl.when(step < end)(lambda: stages.fetch(rem(step, _STAGES), inputs, found))

    @contextlib.contextmanager
    def fetched(step: Index) -> Iterator[tuple[Ref, Ref]]:
        stage, upcoming = rem(step, _STAGES), find(step + _STAGES)  # Well before it is needed.
        plgpu.barrier_wait(stages.arrived.at[stage])
        yield stages.keys.at[stage], stages.values.at[stage]
        fetch(step + _STAGES, upcoming)

    work = TileWork(inputs, tile, bounds, head, group, (first, end), fetched, queries)

    def attend_all_rows() -> None:
        out, level = work.attend()
        results[0][...] = out.astype(results[0].dtype)
        if splits > 1:
            results[1][...] = plgpu.layout_cast(across(level, results[1]), MATRIX)

    @pl.when(tile.num_tokens > 0)
    def serve_tile() -> None:
        for step, found in [(first + i, find(first + i)) for i in range(_STAGES)]:
            fetch(step, found)
        work.load_queries()
        if splits > 1:  # So small a batch leaves power to spare.
            attend_all_rows()
        else:
            few = functools.partial(work.attend_transposed, weights, results[0])
            lax.cond(work.rows_used <= FEW_ROWS, few, attend_all_rows)
        for result, out_ref in zip(results, out_refs, strict=True):
            work.send(result, out_ref, split * tokens)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
