"""The attention kernel for a few tokens of each sequence, where reading the cache is the work.

A program is one warpgroup, which fetches its own keys. A batch too small to fill the card shares
each tile's segments out among several programs, and a second kernel merges their results.

A float8 cache is dequantized here, and a warpgroup is then too slow to keep up with memory. So in a
large batch its programs take tiles of half the height, dequantize in registers, and are so small
that three share a multiprocessor. Wider loads of keys, or scaling the scores, gain nothing.

On an H200, in 16 bits, fetching alone would make a layer only 2 to 3% faster. Smaller fetches,
four stages, persistent programs and separate barriers for keys and values gain nothing.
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

from pallas_kernels.attention import mosaic_float8, segments
from pallas_kernels.attention.layout import KEYS_PER_STEP, Layout, cut_smaller
from pallas_kernels.attention.mosaic_inputs import (
    LARGEST_WHOLE_HEAD,
    Inputs,
    Tile,
    count_steps,
    longest_first,
    make_inputs,
    tile_fields,
)
from pallas_kernels.attention.mosaic_keys import Keys, Stages
from pallas_kernels.attention.mosaic_merge import merge_segments
from pallas_kernels.attention.mosaic_tile import (
    Fetched,
    Steps,
    TileWork,
    each_segment,
    fill_ones,
    ones_type,
    spill_shape,
)
from pallas_kernels.attention.pages import Biases, Float8Pages, Pages
from pallas_kernels.attention.shared_prefixes import join_tiles
from pallas_kernels.backends import TILE_ROWS, count_cores
from pallas_kernels.mosaic_parts import (
    MATRIX,
    WARPS,
    Index,
    Ref,
    RefUnion,
    across,
    div,
    limit_registers,
    operand,
    overlap_launch,
    rem,
    store,
    store_transposed,
)

_STAGES = 2  # Fetches in flight. With two, two programs fit in one multiprocessor's shared memory.
_ONE_STAGE = 512  # A head of this size leaves room for no more.
_FEW_ROWS, _HALF_TILE = 16, 32  # The heights that are multiplied transposed.
_LOG_SUM_COPIES = 32  # Of each row's log-sum, since a store moves 128 bytes or more.


@functools.partial(jax.jit, static_argnums=4)  # So that each shape is lowered once.
def attend(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Pages,
    layout: Layout,
    biases: Biases | None,
    splits: int,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    (tokens, kv_heads, group, head_dim), dtype = queries.shape, queries.dtype
    float8, height = isinstance(pages, Float8Pages), TILE_ROWS
    layout = layout.moved_back()
    if float8 and splits == 1 and head_dim <= LARGEST_WHOLE_HEAD and group <= _HALF_TILE:
        height = _HALF_TILE
        layout = cut_smaller(layout, group, height)
    joined = None
    if not float8 and splits == 1 and head_dim <= LARGEST_WHOLE_HEAD:
        joined = join_tiles(layout, group, pages.shape[3], 2 * count_cores() / kv_heads)
        layout = joined.layout
    tiles = tile_fields(layout, group, joined.turns if joined else None)[:, None]
    ordered = longest_first(tiles) if splits == 1 else tiles
    inputs = make_inputs(queries, pages, layout, biases, ordered, height, joined)
    wide = mosaic_float8.DEQUANTIZED if float8 else dtype
    dequantizes_in_shared = float8 and height == TILE_ROWS
    stages = 1 if head_dim >= _ONE_STAGE else _STAGES

    planes, padded_tokens = 1, tokens
    if splits > 1:  # Each segment has a plane of results. A program of the merge takes four rows.
        planes = segments.count_segments(layout, pages.shape[3])
        padded_tokens += -tokens % WARPS

    def output(width: int, own: int, dtype: Any) -> tuple[jax.ShapeDtypeStruct, Any]:
        whole = jax.ShapeDtypeStruct((planes * padded_tokens * kv_heads, group, width), dtype)
        return whole, plgpu.SMEM((height, own), dtype, transforms=())

    outputs = [output(head_dim, inputs.columns, dtype)]
    outputs += [output(_LOG_SUM_COPIES, _LOG_SUM_COPIES, jnp.float32)] * (splits > 1)
    shared: Any = (operand(wide, height, head_dim), [own for _, own in outputs])
    if splits == 1:  # The one result can then take the place of the queries.
        shared = RefUnion(*shared)
    results = plgpu.kernel(
        functools.partial(
            _kernel,
            tokens=padded_tokens,
            page_size=pages.shape[3],
            splits=splits,
            has_branches=layout.displacement is not None,
        ),
        out_type=[whole for whole, _ in outputs],
        scratch_types={
            "shared": shared,
            "ones": ones_type(wide),
            "spill": plgpu.SMEM(spill_shape(height, head_dim), jnp.float32, transforms=())
            if height == _HALF_TILE
            else (),
            "stages": Stages.for_cache(inputs, stages),
            "dequantized": operand(wide, 1, KEYS_PER_STEP, head_dim)
            if dequantizes_in_shared
            else (),
            "weights": operand(wide, _HALF_TILE if float8 else _FEW_ROWS, KEYS_PER_STEP),
        },
        grid=(len(tiles) * kv_heads * splits * head_dim // inputs.columns,),
        grid_names=("program",),
        kernel_name="attend_short_spans",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(inputs)
    if splits == 1:
        return results[0].reshape(queries.shape)
    out, log_sums = (each.reshape(planes, -1, each.shape[2]) for each in results)
    visible = jnp.pad(segments.visible_segments(layout), ((0, 0), (0, padded_tokens - tokens)))
    merged = merge_segments(out, log_sums, visible.repeat(kv_heads * group, axis=1))
    return merged.reshape(-1, *queries.shape[1:])[:tokens]


def _kernel(
    inputs: Inputs,
    *out_refs: Ref,
    shared: tuple[Ref, list[Ref]],
    ones: Ref,
    spill: Ref,
    stages: Stages,
    dequantized: Ref,
    weights: Ref,
    tokens: int,
    page_size: int,
    splits: int,
    has_branches: bool,
) -> None:
    (kv_heads, _, head_dim), group = inputs.rows.shape, out_refs[0].shape[1]
    queries, results = shared
    if halved := queries.shape[0] == _HALF_TILE:
        limit_registers(programs=3)
    overlap_launch()
    program = lax.axis_index("program")
    column: Index | int = 0
    if (sharing := head_dim // inputs.columns) > 1:
        program, column = div(program, sharing), rem(program, sharing) * inputs.columns
    bundle = div(program, splits * kv_heads)  # Each holds one tile.
    tile, bounds = inputs.tile(bundle, 0), inputs.bounds.at[bundle, 0]
    head, split = rem(div(program, splits), kv_heads), rem(program, splits)
    first, end = _own_steps(tile, split, splits)
    turns = inputs.turns(tile)
    keys = Keys(inputs, stages, page_size, tile.sequence, head, column, turns)
    first_turn, end_turn = map(turns.first_of, (first, end)) if turns else (first, end)
    float8 = inputs.scales is not None

    @contextlib.contextmanager
    def stage_of(step: Index) -> Iterator[Index]:
        with keys.stage_of(step, end_turn) as stage:
            if has_branches:
                keys.move_branch(tile, step, stage)
            yield stage

    @contextlib.contextmanager
    def fetched(step: Index) -> Iterator[Fetched]:
        with stage_of(step) as stage:
            if not float8:
                yield stages.keys.at[stage], lambda: stages.values.at[stage]
                return
            write_keys, write_values = (mosaic_float8.to_shared(keys, stage, n) for n in (0, 1))
            # The index is 0. With a constant, the compiler would hold every address in a register.
            write_keys(wide := dequantized.at[step >> 30])

        def values() -> Ref:
            write_values(own := wide.at[:, : inputs.columns])
            return own

        yield wide, values  # The stage is being filled again meanwhile.

    @contextlib.contextmanager
    def transposed(step: Index) -> Iterator[Fetched]:
        with stage_of(step) as stage:
            if float8:
                yield mosaic_float8.in_registers(keys, stage)
            else:
                yield stages.keys.at[stage], lambda: stages.values.at[stage].transpose((1, 0))

    work = TileWork(inputs, tile, bounds, head, group, queries, ones)
    # Results leave in runs of `group` rows. For other runs, Mosaic does not always find a swizzle.
    swizzled = group % 4 == 0 or splits > 1

    def attend_segment(segment: Index, steps: Steps, _: None) -> None:
        out, log_sum = work.attend(fetched, steps)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The previous segment's results.
        store(results[0], out.astype(results[0].dtype), optimized=swizzled)
        results[1][...] = plgpu.layout_cast(across(log_sum, results[1]), MATRIX)
        for result, out_ref in zip(results, out_refs, strict=True):
            work.send(result, out_ref, segment * tokens)

    def attend_all_rows() -> None:
        def finish(out: Float[Array, "rows columns"]) -> None:
            store(results[0], out.astype(results[0].dtype), optimized=swizzled)

        attend = functools.partial(work.attend, fetched)
        if head_dim > segments.LARGEST_SEGMENTED_HEAD:
            finish(attend((first, end))[0])
        else:
            work.over_segments(attend, (first, end), finish)

    def attend_first(rows: int) -> None:
        write = mosaic_float8.store_result if float8 else store_transposed
        finish = functools.partial(write, results[0].at[:rows], optimized=swizzled)
        attend = functools.partial(work.attend_transposed, transposed, rows, weights)
        own_spill = spill.at[: spill_shape(rows, head_dim)[0]] if halved else None
        work.over_segments(attend, (first, end), finish, own_spill, rows)

    # Without splits, a tile of padding has no steps but must still write its zeros.
    @pl.when((tile.num_tokens > 0) & (first < end if splits > 1 else True))
    def serve_tile() -> None:
        keys.start(first_turn, end_turn)
        if not halved:
            fill_ones(ones)
        work.load_queries()
        if splits > 1:
            each_segment((first, end), attend_segment, None)
        else:
            if sharing > 1 or (float8 and not halved):  # Large heads come with whole canvases.
                attend_all_rows()
            else:
                few, half = (functools.partial(attend_first, n) for n in (_FEW_ROWS, _HALF_TILE))
                lax.cond(work.rows_used <= _FEW_ROWS, few, half if halved else attend_all_rows)
            work.send(results[0], out_refs[0], column=column)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _own_steps(tile: Tile, split: Index, splits: int) -> Steps:
    """A program takes the segments that start within its even share of the tile's steps."""
    first = div(jnp.minimum(tile.key_start, tile.key_end), KEYS_PER_STEP)
    end = count_steps(tile.key_end)
    if splits == 1:
        return first, end

    def start_of(share: Index) -> Index:
        even = first + div(share * (end - first) + (splits - 1), splits)
        boundary = segments.first_step_of(segments.segments_before(even))
        return jnp.where(share == 0, first, jnp.minimum(boundary, end))

    return start_of(split), start_of(split + 1)
