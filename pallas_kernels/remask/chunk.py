"""What one program computes from one chunk of one row of logits.

The XLA reference and the Mosaic kernel both run these functions; `triton.py` restates them.
Chunks are merged from their results alone, so the same merge joins vocabulary shards.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

CHUNK = 4096  # 32 logits for each of a program's 128 threads, all held in registers.
PIVOTS = 7  # Candidate thresholds that one pass of the top-k and top-p search tries.
LOWEST = -3e38  # Stands for "no logit". Finite, so that it can be subtracted from itself.
UNDERFLOW = -200.0  # Its exponential is 0 in float32, and unlike -inf it can be multiplied by 0.
NO_TOKEN = 2**24  # Ids travel as float32, which is exact up to here.
HASH_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # Those of the lowbias32 integer hash.

type Scalar = Float[Array, ""]


class Summary(NamedTuple):
    """What a draw needs to know of one chunk.

    Sums are of `exp((logit - reference) / temperature)`, unless said otherwise.
    """

    peak: Float[Array, "..."]  # The highest logit, and the reference of the next three.
    total: Float[Array, "..."]
    weighted: Float[Array, "..."]  # Each term times its exponent, for the entropy.
    untempered_total: Float[Array, "..."]
    top: Float[Array, "..."]  # The highest allowed logit, and the reference of the rest.
    top_token: Float[Array, "..."]
    second: Float[Array, "..."]
    kept_total: Float[Array, "..."]  # Over the allowed logits at or above the threshold.
    kept_weighted: Float[Array, "..."]
    best_score: Float[Array, "..."]  # The highest kept exponent plus noise.
    best_token: Float[Array, "..."]


def random_bits(
    token: Int[Array, "n"], key: tuple[UInt32[Array, "..."], UInt32[Array, "..."]]
) -> UInt32[Array, "n"]:
    bits = token.astype(jnp.uint32)
    for word in key:
        bits = bits ^ word
        bits = (bits ^ (bits >> 16)) * jnp.uint32(HASH_MULTIPLIERS[0])
        bits = (bits ^ (bits >> 15)) * jnp.uint32(HASH_MULTIPLIERS[1])
    return bits


def first_where(where: Bool[Array, "chunk"], token: Int[Array, "chunk"]) -> Int[Array, ""]:
    return jnp.where(where, token, NO_TOKEN).min()


def gumbel(
    token: Int[Array, "chunk"], key: tuple[UInt32[Array, ""], UInt32[Array, ""]]
) -> Float[Array, "chunk"]:
    """Gumbel noise that depends on the row's key and the token's id, and on nothing else."""
    bits = random_bits(token, key)
    uniform = ((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31
    # Rare tokens win through the smallest draws, where log(1 - u) would lose every digit.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    direct = -jnp.log(jnp.maximum(1 - uniform, 2.0**-24))
    return -jnp.log(jnp.where(uniform < 1 / 64, series, direct))


def summarise(
    logits: Float[Array, "chunk"],
    token: Int[Array, "chunk"],
    allowed: Bool[Array, "chunk"],
    inverse_temperature: Scalar,
    noise_scale: Scalar,
    threshold: Scalar,
    key: tuple[UInt32[Array, ""], UInt32[Array, ""]],
) -> Summary:
    peak = jnp.maximum(logits.max(), LOWEST)
    exponent = jnp.maximum((logits - peak) * inverse_temperature, UNDERFLOW)
    weight = jnp.exp(exponent)
    total, weighted = weight.sum(), (weight * exponent).sum()
    untempered_total = jnp.exp(logits - peak).sum()

    candidates = jnp.where(allowed, logits, -jnp.inf)
    top = jnp.maximum(candidates.max(), LOWEST)
    top_token = first_where(candidates == top, token)
    second = jnp.where(token == top_token, -jnp.inf, candidates).max()

    kept = jnp.where(candidates >= threshold, (candidates - top) * inverse_temperature, -jnp.inf)
    kept_weight = jnp.exp(kept)
    kept_total = kept_weight.sum()
    kept_weighted = (kept_weight * jnp.maximum(kept, UNDERFLOW)).sum()
    score = kept + noise_scale * gumbel(token, key)
    best_score = score.max()
    best_token = first_where(score == best_score, token)
    return Summary(
        *(peak, total, weighted, untempered_total),
        *(top, top_token.astype(jnp.float32), second, kept_total, kept_weighted),
        *(best_score, best_token.astype(jnp.float32)),
    )


def weigh(
    logits: Float[Array, "chunk"],
    allowed: Bool[Array, "chunk"],
    inverse_temperature: Scalar,
    top: Scalar,
    pivots: list[Scalar],
) -> list[Scalar]:
    """For each pivot the number of allowed logits at or above it, then for each their mass."""
    candidates = jnp.where(allowed, logits, -jnp.inf)
    weight = jnp.exp((candidates - top) * inverse_temperature)
    counts, masses = [], []
    for pivot in pivots:
        # A GPU multiplies at twice the rate at which it selects, and these products are exact.
        above = jnp.where(candidates >= pivot, jnp.float32(1), 0.0)
        counts.append(above.sum())
        masses.append((above * weight).sum())
    return counts + masses
