"""Sorts rows by group into tiles, so that a program meets one matrix. No row is ever dropped."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels.backends import Backend

Tiles = Int[Array, "tiles"]  # Each tile's group, or -1 if it is idle.

# The fewest and the most rows in a tile. wgmma takes 64 at a time.
_TILE_ROWS: dict[Backend, tuple[int, int]] = {
    "mosaic": (64, 128),
    "triton": (16, 128),
    "xla": (8, 512),
}


class Tiling(NamedTuple):
    tiles: Tiles
    source: Int[Array, "tiles tile_rows"]  # The token in each place. Spare places hold token 0.
    place: Int[Array, "tokens choices"]  # Among all tiles' rows. Past the end for no group.
    sizes: Int[Array, "groups"]


def sort_into_tiles(
    groups: Int[Array, "tokens choices"], num_groups: int, *, backend: Backend
) -> Tiling:
    """A token's choices must differ. One outside `[0, num_groups)` gets no place."""
    tokens, choices = groups.shape
    fewest, most = _TILE_ROWS[backend]
    average = -(-groups.size // num_groups)
    size = min(max(1 << average.bit_length(), fewest), most)  # Most groups then take one tile.
    rows = tokens * min(choices, num_groups)
    num_tiles = min(rows, (rows + num_groups * (size - 1)) // size)

    # Counting stands in for a sort: a row's rank in its group is the number of rows before it.
    chosen = groups[..., None] == jnp.arange(num_groups, dtype=groups.dtype)[None, None]
    counted = chosen.any(axis=1).cumsum(axis=0, dtype=jnp.int32)
    sizes = counted[-1]
    counts = (sizes + (size - 1)) // size
    ends = counts.cumsum()
    places = ((ends - counts) * size)[None] + counted - 1
    place = jnp.where(chosen, places[:, None], num_tiles * size).min(axis=-1)

    token = jnp.broadcast_to(jnp.arange(tokens, dtype=jnp.int32)[:, None], place.shape)
    source = jnp.zeros(num_tiles * size, jnp.int32).at[place].set(token, mode="drop")
    group = jnp.searchsorted(ends, jnp.arange(num_tiles), "right", method="compare_all")
    tiles = jnp.where(group < num_groups, group, -1).astype(jnp.int32)
    return Tiling(tiles, source.reshape(num_tiles, size), place, sizes)
