"""What the Mosaic attention kernels are given, and how they find a tile's keys in it."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.layout import KEYS_PER_STEP, Layout, tokens_per_tile
from pallas_kernels.backends import TILE_ROWS
from pallas_kernels.mosaic_parts import Index, Ref, div, operand, rem


class Tile(NamedTuple):
    sequence: Index
    first_token: Index
    num_tokens: Index
    key_end: Index
    common: Index  # The keys before this are seen by all of its tokens.


class Inputs(NamedTuple):
    """Arrays outside a kernel, and their references inside.

    The tables are computed, and so have buffers of their own: XLA passes a slice of a larger array
    as a bare offset, which Mosaic refuses unless it is a multiple of 256 bytes.
    """

    rows: Ref  # Of queries: [kv_heads, tokens * group, head_dim].
    pieces: Ref  # The cache, cut into what one copy brings.
    page_table: Ref
    tiles: Ref  # [bundles, tiles of a bundle, fields of `Tile`].
    # For each of those, the `prefix_end`, `own_start` and `own_end` of its rows. In one list for
    # all tiles, a tile could start at an odd row, and a load of pairs would then be misaligned.
    bounds: Ref

    def tile(self, bundle: Index, member: Index | int) -> Tile:
        return Tile(*(self.tiles[bundle, member, field] for field in range(len(Tile._fields))))


def make_inputs(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Float[Array, "pages kv_heads 2 page_size head_dim"],
    layout: Layout,
    tiles: Int[Array, "bundles members 5"],
) -> Inputs:
    _, kv_heads, group, head_dim = queries.shape
    rows = queries.swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    if rows.shape[1] < TILE_ROWS:  # They are read eight at a time. No pass needs this padding.
        rows = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % 8), (0, 0)))
    start = first_row(Tile(*jnp.moveaxis(tiles, -1, 0)), group, rows)
    token = (start[..., None] + jnp.arange(TILE_ROWS)[None, None]) // group
    bounds = (layout.prefix_end, layout.own_start, layout.own_end)
    return Inputs(
        rows=rows,
        pieces=pages.reshape(-1, math.gcd(pages.shape[3], KEYS_PER_STEP), head_dim),
        page_table=jnp.clip(layout.page_table, 0, len(pages) - 1),
        tiles=tiles,
        bounds=jnp.stack([bound.at[token].get(mode="clip") for bound in bounds], axis=2),
    )


def tile_fields(layout: Layout, group: int) -> Int[Array, "tiles 5"]:
    offsets = jnp.minimum(jnp.arange(tokens_per_tile(group))[None], layout.tiles[:, 2:3] - 1)
    common = layout.prefix_end.at[layout.tiles[:, 1:2] + offsets].get(mode="clip").min(axis=1)
    return jnp.column_stack([layout.tiles, common])


def longest_first(bundles: Int[Array, "bundles members 5"]) -> Int[Array, "bundles members 5"]:
    """So that the card does not end on a few long ones. Those without tokens go last."""
    fields = Tile(*jnp.moveaxis(bundles, -1, 0))
    return bundles[jnp.argsort(jnp.where(fields.num_tokens > 0, -fields.key_end, 1).min(axis=1))]


def first_row(tile: Tile, group: int, rows: Ref) -> Index:
    """Of the 64 that are read. Near the end of the batch it steps back from the tile's own."""
    return jnp.minimum(tile.first_token * group, max(rows.shape[1] - TILE_ROWS, 0))


def count_steps(key_end: Index) -> Index:
    return div(key_end + (KEYS_PER_STEP - 1), KEYS_PER_STEP)


class Stages(NamedTuple):
    """Shared memory for several steps' keys and values, and a barrier for each step."""

    keys: Ref
    values: Ref
    arrived: Ref

    @classmethod
    def types(cls, inputs: Inputs, count: int) -> "Stages":
        _, piece, head_dim = inputs.pieces.shape
        buffer = operand(inputs.pieces.dtype, count, KEYS_PER_STEP, head_dim)
        copies = 2 * KEYS_PER_STEP // piece
        return cls(buffer, buffer, plgpu.Barrier(num_arrivals=copies, num_barriers=count))

    def fetch(self, stage: Index, inputs: Inputs, found: list[tuple[Index, Index]]) -> None:
        piece = inputs.pieces.shape[1]
        for part, sources in enumerate(found):
            for buffer, source in zip((self.keys, self.values), sources, strict=True):
                target = buffer.at[stage, pl.ds(part * piece, piece)]
                plgpu.copy_gmem_to_smem(inputs.pieces.at[source], target, self.arrived.at[stage])


def find_pieces(
    inputs: Inputs, page_size: int, sequence: Index, head: Index, step: Index
) -> list[tuple[Index, Index]]:
    """Those with a step's keys and values."""
    kv_heads, piece = inputs.rows.shape[0], inputs.pieces.shape[1]
    per_step, per_page = KEYS_PER_STEP // piece, page_size // piece
    found = []
    for index in (step * per_step + part for part in range(per_step)):
        column = jnp.minimum(div(index, per_page), inputs.page_table.shape[1] - 1)
        plane = (inputs.page_table[sequence, column] * kv_heads + head) * 2
        keys = plane * per_page + rem(index, per_page)
        found.append((keys, keys + per_page))
    return found
