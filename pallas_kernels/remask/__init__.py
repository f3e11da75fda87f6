"""Drawing a token from each row of logits, with the statistics that samplers rank by."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, implementation
from pallas_kernels.invariance import row_sum
from pallas_kernels.remask.chunk import LOWEST, UNDERFLOW, Summary
from pallas_kernels.remask.merge import gather_chunks, look_up, winner
from pallas_kernels.remask.shortlist import needs_shortlist, shortlist_threshold, suits_shortlist
from pallas_kernels.remask.threshold import find_threshold
from pallas_kernels.remask.types import (
    Allowed,
    Logits,
    RowSettings,
    Samples,
    VocabAxes,
    first_token,
    invert_temperature,
)

__all__ = [
    "Allowed",
    "Logits",
    "RowSettings",
    "Samples",
    "find_threshold",
    "invert_temperature",
    "needs_shortlist",
    "sample",
    "shortlist_threshold",
    "suits_shortlist",
]


def sample(
    logits: Logits,
    allowed: Allowed,
    settings: RowSettings,
    threshold: Float[Array, "rows"] | None = None,
    *,
    backend: Backend,
    axes: VocabAxes = (),
) -> Samples:
    """One pass over the vocabulary: a Gumbel-max draw among allowed logits at or above `threshold`.

    `top_k` and `top_p` act through the result of `find_threshold`. A batch that uses neither
    can leave it out. Shards of the vocabulary exchange a few numbers for each chunk of a row.
    """
    inverse_temperature = settings.inverse_temperature
    if threshold is None:
        threshold = jnp.full_like(inverse_temperature, LOWEST)
    noise_scale = (settings.temperature > 0).astype(jnp.float32)
    scalars = jnp.stack([inverse_temperature, noise_scale, threshold], axis=1)
    parts = implementation(__name__, backend).summarise(
        logits, allowed, settings.mask, scalars, settings.key, first_token(logits, axes)
    )
    summary = Summary(*gather_chunks(parts, axes))
    return _merge(summary, logits, inverse_temperature[:, None], threshold[:, None], axes)


def _merge(
    parts: Summary,
    logits: Logits,
    inverse_temperature: Float[Array, "rows 1"],
    threshold: Float[Array, "rows 1"],
    axes: VocabAxes,
) -> Samples:
    """Joins each row's chunks: the fields of `parts` are `[rows, chunks]`."""
    last_token = logits.shape[1] * lax.axis_size(axes) - 1

    def highest(values: Float[Array, "rows chunks"]) -> Float[Array, "rows 1"]:
        return values.max(axis=1, keepdims=True)

    def total_and_entropy(
        totals: Float[Array, "rows chunks"],
        weighted: Float[Array, "rows chunks"],
        shift: Float[Array, "rows chunks"],
    ) -> tuple[Float[Array, "rows 1"], Float[Array, "rows 1"]]:
        shift = jnp.maximum(shift, UNDERFLOW)
        total = row_sum(totals * jnp.exp(shift))
        return total, jnp.log(total) - row_sum((weighted + shift * totals) * jnp.exp(shift)) / total

    peak = highest(parts.peak)
    shift = (parts.peak - peak) * inverse_temperature
    total, entropy = total_and_entropy(parts.total, parts.weighted, shift)
    untempered_total = row_sum(parts.untempered_total * jnp.exp(parts.peak - peak))

    top, top_token = highest(parts.top), winner(parts.top_token, parts.top, last_token)
    holds_top = parts.top_token.astype(jnp.int32) == top_token
    second = highest(jnp.where(holds_top, parts.second, parts.top))
    kept_shift = (parts.top - top) * inverse_temperature
    kept_total, kept_entropy = total_and_entropy(parts.kept_total, parts.kept_weighted, kept_shift)
    kept_second = jnp.where(second >= threshold, jnp.exp((second - top) * inverse_temperature), 0)
    token = winner(parts.best_token, parts.best_score + kept_shift, last_token)
    sampled = look_up(logits, token[:, 0], axes)[:, None]

    def logprob(logit: Float[Array, "rows 1"]) -> Float[Array, "rows 1"]:
        return (logit - peak) * inverse_temperature - jnp.log(total)

    return Samples(
        token=token[:, 0],
        logprob=jnp.where(top > LOWEST, logprob(sampled), jnp.nan)[:, 0],
        entropy=entropy[:, 0],
        top_token=top_token[:, 0],
        top_probability=jnp.exp(logprob(top))[:, 0],
        second_probability=jnp.exp(logprob(second))[:, 0],
        filtered_probability=(jnp.exp((sampled - top) * inverse_temperature) / kept_total)[:, 0],
        untempered_probability=(jnp.exp(sampled - peak) / untempered_total)[:, 0],
        filtered_entropy=kept_entropy[:, 0],
        filtered_margin=((1 - kept_second) / kept_total)[:, 0],
        top_logprob=logprob(top)[:, 0],
    )
