"""What the Mosaic attention kernels are given."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.layout import KEYS_PER_STEP, Layout, tokens_per_tile
from pallas_kernels.attention.pages import Biases, Float8Pages, Pages
from pallas_kernels.attention.shared_prefixes import JoinedTiles, Turns
from pallas_kernels.backends import TILE_ROWS
from pallas_kernels.mosaic_parts import Index, Ref, div

LARGEST_WHOLE_HEAD = 128  # That one program serves alone.


class Tile(NamedTuple):
    sequence: Index
    first_token: Index
    num_tokens: Index
    key_end: Index
    common: Index  # The keys before this are seen by all of its tokens.
    key_start: Index  # The keys before this are seen by none, as they lie outside a window.
    own_start: Index  # The keys from here on are stored `displacement` positions further on.
    displacement: Index
    members: Index  # These two are as in `Turns`.
    shared_steps: Index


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
    # If tiles are joined, a fourth entry says which member each row belongs to.
    bounds: Ref
    scales: Ref = None  # These three are for a float8 cache. Each piece has a row of the first two.
    positions: Ref = None
    biases: Any = None

    @property
    def columns(self) -> int:
        """The value columns that one program serves.

        Two programs share a larger head, or more if they need their registers for dequantizing it.
        """
        head_dim = self.pieces.shape[2]
        most = max(head_dim // 2 if self.scales is None else 0, LARGEST_WHOLE_HEAD)
        return min(head_dim, most)

    def turns(self, tile: Tile) -> Turns | None:
        """None if no tile can be joined."""
        return Turns(tile.members, tile.shared_steps) if self.bounds.shape[2] == 4 else None

    def tile(self, bundle: Index, member: Index | int) -> Tile:
        return Tile(*(self.tiles[bundle, member, field] for field in range(len(Tile._fields))))


def make_inputs(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Pages,
    layout: Layout,
    biases: Biases | None,
    tiles: Int[Array, "bundles members fields"],
    height: int = TILE_ROWS,
    joined: JoinedTiles | None = None,
) -> Inputs:
    _, kv_heads, group, head_dim = queries.shape
    rows = queries.swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    if rows.shape[1] < height:  # They are read eight at a time, as every bucket has them.
        rows = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % 8), (0, 0)))
    fields = Tile(*jnp.moveaxis(tiles, -1, 0))
    start = first_row(fields, group, rows, height)
    token = (start[..., None] + jnp.arange(height)[None, None]) // group
    of_tokens = (layout.prefix_end, layout.own_start, layout.own_end)
    bounds = [bound.at[token].get(mode="clip") for bound in of_tokens]
    if joined:
        bounds.append(joined.sequence.at[token].get(mode="clip") - fields.sequence[..., None])
    piece, extras = math.gcd(pages.shape[3], KEYS_PER_STEP), {}
    if isinstance(pages, Float8Pages):
        per_key = {"scales": pages.scales, "positions": pages.positions if biases else None}
        extras = jax.tree.map(lambda array: array.reshape(-1, piece), per_key)
        extras["biases"] = jax.tree.map(lambda bias: bias.astype(jnp.float32), biases)
        pages = pages.values
    return Inputs(
        rows=rows,
        pieces=pages.reshape(-1, piece, head_dim),
        page_table=jnp.clip(layout.page_table, 0, len(pages) - 1),
        tiles=tiles,
        bounds=jnp.stack(bounds, axis=2),
        **extras,
    )


def tile_fields(
    layout: Layout, group: int, turns: Turns | None = None
) -> Int[Array, "tiles fields"]:
    """The fields of `Tile` for each of the layout's tiles."""
    offsets = jnp.minimum(jnp.arange(tokens_per_tile(group))[None], layout.tiles[:, 2:3] - 1)
    displacement = layout.displacement
    if displacement is None:
        displacement = jnp.zeros_like(layout.own_start)
    common, *lowest = (
        bound.at[layout.tiles[:, 1:2] + offsets].get(mode="clip").min(axis=1)
        for bound in (layout.prefix_end, layout.key_start, layout.own_start, displacement)
    )
    turns = turns or Turns(jnp.ones_like(common), jnp.zeros_like(common))
    shared_keys = jnp.where(turns.members > 1, turns.shared_steps * KEYS_PER_STEP, common)
    return jnp.column_stack([layout.tiles, jnp.minimum(common, shared_keys), *lowest, *turns])


def longest_first(
    bundles: Int[Array, "bundles members fields"],
) -> Int[Array, "bundles members fields"]:
    """Puts the bundles with most keys first, so that the card does not end on a few long ones."""
    fields = Tile(*jnp.moveaxis(bundles, -1, 0))
    work = Turns(fields.members, fields.shared_steps * KEYS_PER_STEP).first_of(fields.key_end)
    return bundles[jnp.argsort(jnp.where(fields.num_tokens > 0, -work, 1).min(axis=1))]


def first_row(tile: Tile, group: int, rows: Ref, height: int) -> Index:
    """The first of the `height` query rows that a tile reads.

    Near the batch's end it lies before the tile's own rows, to stay in bounds.
    """
    return jnp.minimum(tile.first_token * group, max(rows.shape[1] - height, 0))


def count_steps(key_end: Index) -> Index:
    return div(key_end + (KEYS_PER_STEP - 1), KEYS_PER_STEP)
