"""What goes into a draw and what comes out of it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Int8, Shaped, UInt32

Logits = Float[Array, "rows vocab"]
Allowed = Int8[Array, "masks vocab"]  # Non-zero where a token may be sampled.
# Under `shard_map`: the mesh axes over which the vocabulary of both is split, if any.
type VocabAxes = tuple[str, ...]


def first_token(table: Shaped[Array, "rows vocab"], axes: VocabAxes) -> Int[Array, ""]:
    """The id of this shard's first column."""
    return jnp.int32(lax.axis_index(axes) * table.shape[1] if axes else 0)


class RowSettings(NamedTuple):
    """The sampling settings of each row of logits."""

    temperature: Float[Array, "rows"]  # 0 takes the top token and reports at temperature 1.
    top_k: Int[Array, "rows"]  # 0 keeps all.
    top_p: Float[Array, "rows"]  # 1 keeps all.
    mask: Int[Array, "rows"]  # Which row of `Allowed` applies. If negative, any result will do.
    key: UInt32[Array, "rows 2"]

    @property
    def inverse_temperature(self) -> Float[Array, "rows"]:
        return invert_temperature(self.temperature)


def invert_temperature(temperature: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
    return 1 / jnp.where(temperature > 0, jnp.clip(temperature, 1e-30, 1e30), 1)


class Samples(NamedTuple):
    """Each row's sampled token and its statistics.

    Unless its name says otherwise, a statistic is taken after temperature and before any filter.
    Tokens that are not allowed stay in the softmax, but are neither sampled nor ranked. `logprob`
    is NaN where a row holds NaN or +inf, or no token that can be sampled.
    """

    token: Int[Array, "rows"]
    logprob: Float[Array, "rows"]
    entropy: Float[Array, "rows"]
    top_token: Int[Array, "rows"]
    top_probability: Float[Array, "rows"]
    second_probability: Float[Array, "rows"]
    filtered_probability: Float[Array, "rows"]  # The sampled token's, among those kept.
    untempered_probability: Float[Array, "rows"]  # The sampled token's, from the raw logits.
    filtered_entropy: Float[Array, "rows"]  # Of the kept tokens.
    filtered_margin: Float[Array, "rows"]  # Between the top two probabilities, among those kept.
    top_logprob: Float[Array, "rows"]  # It stays exact where `top_probability` underflows.
