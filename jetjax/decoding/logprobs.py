"""From logits to the log-probability of a given token, as the draw defines it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.remask import invert_temperature


def penalise(
    logits: Float[Array, "*rows vocab"],
    seen: Bool[Array, "*rows vocab"],
    strength: Float[Array, "*#rows"],
) -> Float[Array, "*rows vocab"]:
    """Transformers' rule: a seen token's logit is divided if positive, and else multiplied."""
    strength = strength[..., None]
    return jnp.where(seen, jnp.where(logits > 0, logits / strength, logits * strength), logits)


def token_logprobs(
    logits: Float[Array, "*rows vocab"],
    tokens: Int[Array, "*rows"],
    temperature: Float[Array, "*#rows"],
) -> Float[Array, "*rows"]:
    # Shifted first, so that a temperature near 0 cannot overflow.
    logits -= jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    logits *= invert_temperature(temperature)[..., None]
    own = jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0]
    return own - jnp.log(jnp.exp(logits).sum(axis=-1))
