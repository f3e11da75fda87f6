"""Puts each token's row with those of each of its experts, in one Mosaic kernel.

A program serves one token. It finds its places by counting the choices before its own: XLA counts
each expert's in a few blocks of tokens, and the program adds those within its block.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.grouped_matmul.tiling import Room, Tiles, room_for
from pallas_kernels.mosaic_parts import (
    LANES,
    WARPS,
    Index,
    Ref,
    across,
    column_numbers,
    div,
    down,
    load,
    load_row,
    overlap_launch,
    rem,
    warp_rows,
)
from pallas_kernels.norm import FLOAT8, Quantized
from pallas_kernels.norm.reference import scale_for
from pallas_kernels.routing.reference import Dispatched

_BLOCKS = 16
_TOKENS_AT_ONCE = 32  # Within a block.
_LAYOUT = warp_rows(1)
_COUNTED = 5  # Numbers that `_count` finds for each choice.


@functools.partial(jax.jit, static_argnums=(2, 3))  # So that each shape is lowered once.
def dispatch(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens choices"],
    experts: int,
    float8: bool,
) -> Dispatched:
    tokens, choices = chosen.shape
    room = room_for(tokens, choices, experts, "mosaic")
    block = _TOKENS_AT_ONCE * pl.cdiv(tokens, _TOKENS_AT_ONCE * _BLOCKS)
    width = choices + -choices % WARPS
    padding = ((0, -tokens % block), (0, width - choices))
    blocks = jnp.pad(jnp.where(chosen < experts, chosen, -1), padding, constant_values=-1)
    blocks = blocks.reshape(-1, block * width)
    expert = jnp.arange(experts + -experts % LANES)[None, :, None]
    counts = (blocks[:, None] == expert).sum(axis=2, dtype=jnp.int32)

    shape = jax.ShapeDtypeStruct
    rows: Any = shape((room.rows, x.shape[1]), x.dtype)
    if float8:
        rows = Quantized(rows.update(dtype=FLOAT8), shape((room.rows,), "float32"))  # type: ignore[arg-type]
    rows, table, place, hit = plgpu.kernel(
        functools.partial(_kernel, room=room),
        out_type=(rows, *(shape(each, "int32") for each in ((room.tiles, 3), chosen.shape, (1,)))),
        scratch_types={"counted": plgpu.SMEM((_COUNTED, width), jnp.int32, transforms=())},
        grid=(tokens,),
        grid_names=("token",),
        kernel_name="dispatch",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(x, blocks, counts)
    return Dispatched(rows, Tiles(table, room.size), place, hit[0])


def _kernel(
    x_ref: Ref,
    blocks_ref: Ref,
    counts_ref: Ref,
    rows_ref: Ref,
    table_ref: Ref,
    place_ref: Ref,
    hit_ref: Ref,
    *,
    counted: Ref,
    room: Room,
) -> None:
    overlap_launch()
    token, width, choices = lax.axis_index("token"), counted.shape[1], place_ref.shape[1]
    per_block = blocks_ref.shape[1] // width
    block, offset = div(token, per_block), rem(token, per_block) * width
    row = load_row(x_ref.at[token])
    if float8 := isinstance(rows_ref, Quantized):
        rows_ref, scales_ref = rows_ref
        row *= 1 / (scale := scale_for(jnp.abs(row).max()))
    row = row.astype(rows_ref.dtype)

    sizes = before = plgpu.layout_cast(jnp.zeros(counts_ref.shape[1], jnp.int32), _LAYOUT.reduce(0))
    for index in range(counts_ref.shape[0]):
        counts = load(counts_ref.at[index], _LAYOUT.reduce(0))
        sizes, before = sizes + counts, before + counts * (index < block).astype(jnp.int32)
    for index, each in enumerate(_count(blocks_ref.at[block], offset, width, sizes, before, room)):
        counted[index] = each

    @pl.when(token == 0)
    def _() -> None:
        hit_ref[0] = jnp.minimum(sizes, 1).sum()

    @pl.loop(jnp.int32(0), jnp.int32(choices))
    def _(choice: Index) -> None:
        rank, size, first_row, first_tile, tiles = (counted[n, choice] for n in range(_COUNTED))
        place_ref[token, choice] = place = jnp.where(size > 0, first_row + rank, room.rows)

        def describe(tile: Index, *fields: Index) -> None:
            for index, field in enumerate(fields):
                table_ref[tile, index] = field

        @pl.when(size > 0)
        def _() -> None:
            rows_ref[place] = row
            if float8:
                scales_ref[place] = scale

        @pl.when((size > 0) & (rem(rank, room.size) == 0))
        def start_a_tile() -> None:
            expert = blocks_ref[block, offset + choice]
            describe(first_tile + div(rank, room.size), expert, place, size - rank)

        spare = token * choices + choice  # There are no more tiles than choices.
        pl.when((spare >= tiles) & (spare < room.tiles))(lambda: describe(spare, *[0 * spare] * 3))


def _count(
    block_ref: Ref,
    offset: Index,
    width: int,
    sizes: Int[Array, "experts"],
    before: Int[Array, "experts"],
    room: Room,
) -> list[Int[Array, "width"]]:
    """Counts where each of a token's `width` choices goes. They lie at `offset` in their block.

    For each it returns its rank among its expert's rows, the number of those, their first row and
    first tile, and the number of all tiles. `before` counts the rows of earlier blocks.
    """
    own = load(block_ref.at[pl.ds(offset, width)], _LAYOUT.reduce(1))
    expert = column_numbers(_LAYOUT, width, len(sizes))
    index = column_numbers(_LAYOUT, width, _TOKENS_AT_ONCE * width)
    same, lower = expert == across(own, expert), expert < across(own, expert)

    def total(values: Int[Array, "experts"], among: Any) -> Int[Array, "width"]:
        return jnp.where(among, down(values, expert), 0).sum(axis=1)

    def count(turn: Index, rank: Int[Array, "width"]) -> Int[Array, "width"]:
        start = turn * index.shape[1]
        others = down(load(block_ref.at[pl.ds(start, index.shape[1])], _LAYOUT.reduce(0)), index)
        earlier = (others == across(own, index)) & (index < offset - start)
        return rank + earlier.astype(jnp.int32).sum(axis=1)

    turns = div(offset + (index.shape[1] - 1), index.shape[1])
    rank = lax.fori_loop(jnp.int32(0), turns, count, total(before, same))
    runs, tiles = (div(sizes + (length - 1), length) for length in (room.alignment, room.size))
    firsts = (total(runs, lower) * room.alignment, total(tiles, lower))
    return [rank, total(sizes, same), *firsts, down(tiles, expert).sum(axis=1)]
