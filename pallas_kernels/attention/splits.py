"""Joins the results of programs that each attended to a part of the keys."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float


def merge_splits(
    results: Float[Array, "splits *heads head_dim"], log_sums: Float[Array, "splits *heads 1"]
) -> Float[Array, "*heads head_dim"]:
    """`log_sums` is log2 of the sum of each part's softmax weights."""
    # The sums are unrolled, so that XLA makes all of this one kernel.
    peak = functools.reduce(jnp.maximum, list(log_sums))
    shares = [jnp.exp2(log_sum - peak) for log_sum in log_sums]
    total = functools.reduce(jnp.add, map(jnp.multiply, results.astype(jnp.float32), shares))
    return (total / functools.reduce(jnp.add, shares)).astype(results.dtype)
