"""Routing in plain XLA."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Backend
from pallas_kernels.grouped_matmul import Tiles, sort_into_tiles
from pallas_kernels.invariance import rounded, row_sum
from pallas_kernels.norm import Quantized, quantize_rows


class Rule(NamedTuple):
    choices: int
    normalise: bool  # Whether a token's shares add up to 1.
    # With a bias, the choices come from the best few of these groups of neighbours.
    groups: int = 1
    kept_groups: int = 1


class Dispatched(NamedTuple):
    rows: Float[Array, "rows hidden"] | Quantized  # In order of expert. Spare rows hold anything.
    tiles: Tiles
    place: Int[Array, "tokens choices"]  # The row of each choice. Past the end for no expert.
    hit: Int[Array, ""]  # How many experts have a row.


def dispatch(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens choices"],
    experts: int,
    float8: bool,
    backend: Backend,
) -> Dispatched:
    """Sorts the rows by expert in XLA, and cuts them into tiles for `backend`."""
    tiles, source, place, sizes = sort_into_tiles(chosen, experts, backend=backend)
    rows = jax.tree.map(
        lambda each: each[source], quantize_rows(x, backend=backend) if float8 else x
    )
    return Dispatched(rows, tiles, place, jnp.count_nonzero(sizes))


def choose_experts(
    scores: Float[Array, "tokens experts"], bias: Float[Array, "experts"] | None, rule: Rule
) -> tuple[Int[Array, "tokens choices"], Float[Array, "tokens choices"]]:
    if bias is None:
        scores = rounded(scores)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=1, keepdims=True)))
        shares, chosen = jax.lax.top_k(weights / row_sum(weights), rule.choices)
    else:
        scores = jax.nn.sigmoid(scores)
        _, chosen = jax.lax.top_k(_in_best_groups(scores + bias[None], rule), rule.choices)
        shares = jnp.take_along_axis(scores, chosen, axis=1)
    if rule.normalise:
        shares /= row_sum(shares) + (0 if bias is None else 1e-20)
    return chosen, shares


def _in_best_groups(
    ranks: Float[Array, "tokens experts"], rule: Rule
) -> Float[Array, "tokens experts"]:
    """Gives -inf to experts outside the best groups. A group is worth its two best."""
    groups = ranks.reshape(len(ranks), rule.groups, -1)
    is_best = jnp.arange(groups.shape[2])[None, None] == groups.argmax(axis=2, keepdims=True)
    worth = groups.max(axis=2) + jnp.where(is_best, -jnp.inf, groups).max(axis=2)
    kept = _places(worth) < rule.kept_groups
    return jnp.where(kept[..., None], groups, -jnp.inf).reshape(ranks.shape)


def _places(values: Float[Array, "tokens n"]) -> Int[Array, "tokens n"]:
    """How many of its row come before each value. For so few, this is quicker than a sort."""
    index, own, other = jnp.arange(values.shape[1]), values[..., None], values[:, None]
    return jnp.where(own == other, (index[None] < index[:, None])[None], other > own).sum(axis=2)
