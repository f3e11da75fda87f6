"""Tiles that hold the tokens of several sequences, so that a prefix they share is read once.

The samples of one prompt have the same first pages, and lie side by side in a batch. A *joined*
tile takes the steps of those pages once. It takes each later step once for each of its sequences,
with the rows of the others hidden. A hidden key changes no bit of a row's sums, so joining tiles
changes no result.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from pallas_kernels.attention.layout import KEYS_PER_STEP, Layout, cut_tiles, tokens_per_tile

type Index = Int[Array, "*#tiles"]

_FULL_TILE_COST = 1.3  # The time of a step for a full tile, over that for a few rows.


class Turns(NamedTuple):
    """The order in which a tile reads keys. A *turn* is one step of one of its sequences."""

    members: Index  # The number of its sequences, which are consecutive.
    shared_steps: Index

    def first_of(self, step: Index) -> Index:
        """The first turn that takes a step."""
        return step + jnp.maximum(step - self.shared_steps, 0) * (self.members - 1)

    def locate(self, turn: Index) -> tuple[Index, Index]:
        """A turn's step, and which of the members it serves if the step is not shared."""
        later = jnp.maximum(turn - self.shared_steps, 0)
        return turn - later + lax.div(later, self.members), lax.rem(later, self.members)


class JoinedTiles(NamedTuple):
    layout: Layout
    turns: Turns
    sequence: Int[Array, "tokens"]  # Each token's own.


def join_tiles(layout: Layout, group: int, page_size: int, tiles_at_once: float) -> JoinedTiles:
    """Cuts the batch into tiles again, across neighbouring sequences wherever that saves time.

    `tiles_at_once` is the number of tiles that fill the card.
    """
    sequence, first, count, key_end = layout.tiles.T
    size, tokens, table = tokens_per_tile(group), len(layout.prefix_end), layout.page_table
    differs = table != jnp.roll(table, 1, axis=0)
    shared_pages = jnp.where(differs, jnp.arange(table.shape[1])[None], table.shape[1]).min(axis=1)
    steps = (key_end + (KEYS_PER_STEP - 1)) // KEYS_PER_STEP
    shared = jnp.minimum(shared_pages[sequence] * page_size // KEYS_PER_STEP, steps)

    # Fewer and longer programs take less time in all, but may leave part of the card idle.
    members, waves = size / jnp.maximum(count, 1), (key_end > 0).sum() / tiles_at_once
    joined = _FULL_TILE_COST * (shared + members * (steps - shared)) * jnp.ceil(waves / members)
    can_join = (key_end > 0) & (count < size)
    if layout.displacement is not None:
        can_join &= layout.displacement.at[first].get(mode="clip") == 0
    joins = can_join & jnp.roll(can_join, 1) & (sequence == jnp.roll(sequence, 1) + 1)
    joins &= (joined < steps * jnp.maximum(waves, 1)) & (jnp.arange(len(steps)) > 0)

    # A run of old tiles that join is cut as one span is.
    old_tile = jnp.searchsorted(first + count, jnp.arange(tokens), "right", method="compare_all")
    run = (~joins).cumsum() - 1
    run_lengths = ((run[None] == jnp.arange(len(run))[:, None]) * count[None]).sum(axis=1)
    _, first, count, key_end = cut_tiles(run_lengths, key_end[old_tile], group)[: len(run)].T

    offsets = jnp.clip(jnp.arange(size)[None], 0, count[:, None] - 1)
    parts = old_tile.at[first[:, None] + offsets].get(mode="clip")
    shared = jnp.where(parts > parts[:, :1], shared[parts], jnp.iinfo(jnp.int32).max).min(axis=1)
    members = parts[:, -1] - parts[:, 0] + 1
    tiles = jnp.stack([sequence[parts[:, 0]], first, count, key_end], axis=1)
    turns = Turns(members, jnp.where(members > 1, shared, 0))
    return JoinedTiles(layout._replace(tiles=tiles), turns, sequence[old_tile])
