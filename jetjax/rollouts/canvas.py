"""Replay under full attention, where every step changes the hidden state of every token."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jetjax.decoding.policies import CACHES
from jetjax.model import transformer
from jetjax.model.attention import DenseAttention
from jetjax.model.config import ModelConfig
from jetjax.rollouts.batch import pick


def canvas_states(
    config: ModelConfig,
    weights: transformer.Weights,
    batch: Any,
    position: Int[Array, "batch new"],
) -> Float[Array, "batch new hidden"]:
    """The hidden state that gave each token its logits: one pass for each of the batch's steps."""
    length = batch.tokens.shape[1]

    @jax.checkpoint
    def one_step(index: Int[Array, ""]) -> Float[Array, "batch new hidden"]:
        tokens, visible, source = jax.vmap(_lay_out, (None, 0, 0, None))(
            config, batch, position - config.family.shifted, index
        )
        positions = jnp.arange(tokens.shape[1])[None] % length
        hidden = transformer.hidden_states(
            config, weights, tokens, positions, DenseAttention(visible), recompute=True
        )
        return jnp.where((batch.state_of_token == index)[..., None], pick(hidden, source), 0)

    start = jnp.zeros((*position.shape, config.hidden_size), weights["embedding"].dtype)
    steps = jnp.arange(batch.state_step.shape[1])
    return jax.lax.scan(lambda total, index: (total + one_step(index), None), start, steps)[0]


def _lay_out(
    config: ModelConfig, row: Any, source: Int[Array, "new"], index: Int[Array, ""]
) -> tuple[Int[Array, "tokens"], Bool[Array, "tokens tokens"], Int[Array, "new"]]:
    """One completion at one step: its tokens, what each sees, and where `source` is among them.

    With a cache there are two copies of the canvas. The first is as the block's first step found
    it, and gives the keys that were kept. The second holds the tokens that this step ran.
    """
    mask_id, length = config.mask_token_id or 0, len(row.tokens)
    state = jnp.where(row.revealed_at < row.state_step[index], row.tokens, mask_id)
    query, key = jnp.arange(length)[:, None], jnp.arange(length)[None]
    if not row.any_cache:
        return state, jnp.broadcast_to(key < row.canvas_end, (length, length)), source

    def uses(*caches: str) -> Bool[Array, ""]:
        return jnp.isin(row.cache, jnp.array([CACHES.index(cache) for cache in caches]))

    def within(start: Any, end: Any) -> Bool[Array, "length length"]:
        return jnp.broadcast_to((key >= start) & (key < end), (length, length))

    size, start = row.block_length, row.state_start[index]
    first = row.prompt_length - uses("block") * (row.prompt_length % size)
    block_end = jnp.where(query < first, first, query + size - (query - first) % size)
    horizon = jnp.where(uses("var", "block"), block_end, row.canvas_end)

    # Under `var`, a block was kept beside the masks of the next. The second copy has those too.
    beside_masks = within(block_end, block_end + size) & uses("var") & (query < start)
    kept_sees = (within(0, horizon) | beside_masks & (key >= start), beside_masks & (key < start))
    run_start = jnp.select([uses("none"), uses("var")], [0 * query, block_end - size], start)
    run_end = jnp.where(uses("dual"), start + size, horizon)
    run = within(run_start, run_end)

    earlier = (query[:, 0] < start) & ~uses("none")
    kept = jnp.where(earlier, row.tokens, mask_id)
    tokens = jnp.concatenate([kept, jnp.where(earlier, mask_id, state)])
    visible = jnp.block([[*kept_sees], [within(0, horizon) & ~run, run]])
    return tokens, visible, source + length * ((source >= start) | uses("none"))
