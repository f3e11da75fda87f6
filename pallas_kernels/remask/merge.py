"""Joining the results of a row's chunks, over all shards of the vocabulary."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.remask.types import VocabAxes, first_token


def gather_chunks(
    parts: Float[Array, "rows own_chunks fields"], axes: VocabAxes
) -> Float[Array, "fields rows chunks"]:
    return jnp.moveaxis(lax.all_gather(parts, axes, axis=1, tiled=True), -1, 0)


def winner(
    tokens: Float[Array, "rows chunks"], scores: Float[Array, "rows chunks"], last_token: int
) -> Int[Array, "rows 1"]:
    """The token with the highest score, and the lowest of those that tie."""
    tied = jnp.where(scores == scores.max(axis=1, keepdims=True), tokens, last_token)
    return jnp.minimum(tied.min(axis=1, keepdims=True), last_token).astype(jnp.int32)


def look_up(
    table: Shaped[Array, "table_rows vocab"],
    token: Int[Array, "rows"],
    axes: VocabAxes,
    row: Int[Array, "rows"] | None = None,
) -> Float[Array, "rows"]:
    """Each token's entry in its own row, or in `row`. It is 0 for an id that does not exist."""
    column, width = token - first_token(table, axes), table.shape[1]
    own = table[jnp.arange(len(token)) if row is None else row, jnp.clip(column, 0, width - 1)]
    held_here = (column >= 0) & (column < width)
    return lax.psum(jnp.where(held_here, own.astype(jnp.float32), 0), axes)
