"""`replay`: one pass over the final text and, beside it, every state that its blocks were in."""

import functools
from collections.abc import Iterable
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jetjax import memory
from jetjax.decoding.logprobs import penalise, token_logprobs
from jetjax.jax_settings import own_settings
from jetjax.model import transformer
from jetjax.model.attention import BranchAttention
from jetjax.model.chunks import map_in_chunks
from jetjax.model.config import ModelConfig
from jetjax.model.params import Params, check_token_ids, check_weights
from jetjax.outputs import Completion, list_completions
from jetjax.rollouts.batch import NEVER, ReplayBatch, pick
from jetjax.rollouts.canvas import canvas_states

MOST_KEPT_VALUES = 2**29  # A gradient that would keep more activations recomputes them instead.


@overload
def replay(params: Params, completions: ReplayBatch) -> Float[Array, "batch new"]: ...
@overload
def replay(params: Params, completions: Iterable[Completion]) -> list[Float[Array, "tokens"]]: ...


@own_settings()
def replay(params: Params, completions: ReplayBatch | Iterable[Completion]) -> Any:
    """Each token's log-probability under `params`, in the block state in which it was revealed.

    It is differentiable. Completions give one array each. A `ReplayBatch`, which can be passed into
    a jitted function, gives one padded array that is 0 outside `batch.mask`. A token that a
    grammar forced gets 0 too.
    """
    check_weights(params)
    if isinstance(completions, ReplayBatch):
        params.config.resolve_block_length(completions.longest_block)
        if completions.off_grid and not params.config.full_attention:
            raise ValueError(
                "the completions come from a model with full attention, "
                f"and model_type {params.config.model_type!r} is not one"
            )
        if not isinstance(completions.tokens, jax.core.Tracer):
            check_token_ids("completions", np.asarray(completions.tokens), params.config)
        with memory.advising("Replay fewer completions at a time, or let the engine sleep first"):
            return _replay(params.config, params.weights, completions)
    if not (listed := list_completions(completions)):
        return []
    padded = replay(params, ReplayBatch.from_completions(listed))
    return [row[: len(each.token_ids)] for row, each in zip(padded, listed, strict=True)]


@functools.partial(jax.jit, static_argnums=0)
def _replay(
    config: ModelConfig, weights: transformer.Weights, batch: Any
) -> Float[Array, "batch new"]:
    rows, length = batch.tokens.shape
    position = batch.prompt_length[:, None] + jnp.arange(batch.mask.shape[1])[None]
    position = jnp.minimum(position, length - 1)
    if config.full_attention:
        states = canvas_states(config, weights, batch, position)
    elif config.causal:  # Each token is read off the one before it, so the text is all there is.
        no_states = batch.state_start[:, :0]
        hidden = _hidden(
            config, weights, batch.replace(state_start=no_states, state_step=no_states)
        )
        states = pick(hidden, position - 1)
    else:
        hidden = _hidden(config, weights, batch)
        within = position % batch.block_length[:, None]
        states = pick(hidden, length + batch.state_of_token * batch.longest_block + within)

    never = jnp.full((rows, config.vocab_size), NEVER, jnp.int32)
    first_seen = never.at[jnp.arange(rows)[:, None], batch.tokens].min(batch.revealed_at)

    def one_position(column: tuple[Array, Array, Array]) -> Float[Array, "batch"]:
        states, tokens, steps = column
        logits = transformer.head(transformer.head_weight(weights), states)
        logits = penalise(logits, first_seen < steps[:, None], batch.repetition_penalty)
        return token_logprobs(logits, tokens, batch.temperature)

    columns = (
        states,
        pick(batch.tokens, position),
        pick(batch.revealed_at, position),
    )
    by_position = tuple(column.swapaxes(0, 1) for column in columns)
    logprobs = map_in_chunks(one_position, by_position, rows * config.vocab_size)
    drawn = batch.mask if batch.forced is None else batch.mask & ~batch.forced
    return jnp.where(drawn, logprobs.T, 0)


def _hidden(
    config: ModelConfig, weights: transformer.Weights, batch: Any
) -> Float[Array, "batch length+states*longest_block hidden"]:
    rows, length = batch.tokens.shape
    block_length = batch.block_length[:, None]
    text = jnp.broadcast_to(jnp.arange(length), (rows, length))
    within = jnp.arange(batch.longest_block)[None]
    states = batch.state_start[..., None] + within[None]
    known = pick(batch.revealed_at, states) < batch.state_step[..., None]
    state_tokens = jnp.where(known, pick(batch.tokens, states), config.mask_token_id or 0)

    tokens = jnp.concatenate([batch.tokens, jax.lax.collapse(state_tokens, 1)], axis=1)
    positions = jnp.concatenate([text, jax.lax.collapse(states, 1)], axis=1)
    attention = BranchAttention(
        trunk_ends=(text // block_length + 1) * block_length,
        branch_starts=batch.state_start,
        in_branch=within < block_length,
    )
    per_token = config.activations_per_token + 2 * config.num_attention_heads * length
    recompute = tokens.size * config.num_hidden_layers * per_token > MOST_KEPT_VALUES
    return transformer.hidden_states(
        config, weights, tokens, positions, attention, recompute=recompute
    )
