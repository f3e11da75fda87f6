"""Drawing a token from each row of logits, with the statistics that samplers rank by."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Backend, implementation
from pallas_kernels.remask.chunk import LOWEST, UNDERFLOW, Summary
from pallas_kernels.remask.cut import find_cut
from pallas_kernels.remask.types import Allowed, Draw, Logits, RowSettings, invert_temperature

__all__ = ["Allowed", "Draw", "Logits", "RowSettings", "draw", "find_cut", "invert_temperature"]


def draw(
    logits: Logits,
    allowed: Allowed,
    settings: RowSettings,
    cut: Float[Array, "rows"] | None = None,
    *,
    backend: Backend,
) -> Draw:
    """One pass over the vocabulary: a Gumbel-max draw among allowed logits at or above `cut`.

    `top_k` and `top_p` act through the `cut` that `find_cut` returns. A batch that uses neither
    can leave it out.
    """
    inverse_temperature = settings.inverse_temperature
    if cut is None:
        cut = jnp.full_like(inverse_temperature, LOWEST)
    noise_scale = (settings.temperature > 0).astype(jnp.float32)
    scalars = jnp.stack([inverse_temperature, noise_scale, cut], axis=1)
    parts = implementation(__name__, backend).summarise(
        logits, allowed, settings.mask, scalars, settings.key
    )
    return _merge(Summary(*jnp.moveaxis(parts, -1, 0)), logits, inverse_temperature[:, None])


def _merge(parts: Summary, logits: Logits, inverse_temperature: Float[Array, "rows 1"]) -> Draw:
    """Joins each row's chunks: the fields of `parts` are `[rows, chunks]`."""

    def summed(terms: Float[Array, "rows chunks"]) -> Float[Array, "rows 1"]:
        return terms.sum(axis=1, keepdims=True)

    def highest(values: Float[Array, "rows chunks"]) -> Float[Array, "rows 1"]:
        return values.max(axis=1, keepdims=True)

    def winner(
        tokens: Float[Array, "rows chunks"], scores: Float[Array, "rows chunks"]
    ) -> Int[Array, "rows 1"]:
        tied = jnp.where(scores == highest(scores), tokens, logits.shape[1] - 1)
        return jnp.minimum(tied.min(axis=1, keepdims=True), logits.shape[1] - 1).astype(jnp.int32)

    peak = highest(parts.peak)
    shift = jnp.maximum((parts.peak - peak) * inverse_temperature, UNDERFLOW)
    total = summed(parts.total * jnp.exp(shift))
    mean_exponent = summed((parts.weighted + shift * parts.total) * jnp.exp(shift)) / total
    untempered_total = summed(parts.untempered_total * jnp.exp(parts.peak - peak))

    top, top_token = highest(parts.top), winner(parts.top_token, parts.top)
    holds_top = parts.top_token.astype(jnp.int32) == top_token
    second = highest(jnp.where(holds_top, parts.second, parts.top))
    kept_shift = (parts.top - top) * inverse_temperature
    kept_total = summed(parts.kept_total * jnp.exp(kept_shift))
    token = winner(parts.best_token, parts.best_score + kept_shift)
    drawn = jnp.take_along_axis(logits, token, axis=1).astype(jnp.float32)

    def logprob(logit: Float[Array, "rows 1"]) -> Float[Array, "rows 1"]:
        return (logit - peak) * inverse_temperature - jnp.log(total)

    return Draw(
        token=token[:, 0],
        logprob=jnp.where(top > LOWEST, logprob(drawn), jnp.nan)[:, 0],
        entropy=(jnp.log(total) - mean_exponent)[:, 0],
        top_token=top_token[:, 0],
        top_probability=jnp.exp(logprob(top))[:, 0],
        second_probability=jnp.exp(logprob(second))[:, 0],
        filtered_probability=(jnp.exp((drawn - top) * inverse_temperature) / kept_total)[:, 0],
        untempered_probability=(jnp.exp(drawn - peak) / untempered_total)[:, 0],
    )
