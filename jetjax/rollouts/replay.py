"""`replay`: the log-probabilities of completions, as a differentiable function of the weights."""

import functools
from collections.abc import Iterable
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jetjax import memory
from jetjax.decoding.logprobs import penalise, penalise_counts, token_logprobs
from jetjax.decoding.outcome import MASKED
from jetjax.jax_settings import own_settings
from jetjax.model import transformer
from jetjax.model.chunks import map_in_chunks
from jetjax.model.config import ModelConfig
from jetjax.model.params import Params, check_token_ids, check_weights
from jetjax.model.weights import Weights
from jetjax.outputs import Completion, list_completions
from jetjax.rollouts.batch import ReplayBatch, pick
from jetjax.rollouts.visibility import hidden_at, tokens_at
from pallas_kernels.remask import invert_temperature


@overload
def replay(params: Params, completions: ReplayBatch) -> Float[Array, "batch new"]: ...
@overload
def replay(params: Params, completions: Iterable[Completion]) -> list[Float[Array, "tokens"]]: ...


@own_settings()
def replay(params: Params, completions: ReplayBatch | Iterable[Completion]) -> Any:
    """Each token's log-probability under `params`, in the block state in which it was last written.

    It is differentiable. Completions give one array each. A `ReplayBatch`, which can be passed into
    a jitted function, gives one padded array that is 0 outside `batch.mask`. A token that a
    grammar forced or a template gave gets 0 too.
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
def _replay(config: ModelConfig, weights: Weights, batch: Any) -> Float[Array, "batch new"]:
    rows, length = batch.tokens.shape
    position = batch.prompt_length[:, None] + jnp.arange(batch.mask.shape[1])[None]
    position = jnp.minimum(position, length - 1)
    states, row = hidden_at(config, weights, batch, position), jnp.arange(rows)[:, None]

    def one_position(column: dict[str, Any]) -> Float[Array, "batch"]:
        logits = transformer.head(transformer.head_weight(weights), column["states"])
        if batch.logit_temperature is not None:
            logits *= invert_temperature(column["logit_temperature"])[:, None]
        if batch.bias_ids is not None:
            logits = logits.at[row, batch.bias_ids].add(batch.bias_values)
        # The penalties count what the step found, up to the end of its block.
        found = jax.vmap(tokens_at, (0, 0, None, None))(batch, column["steps"], 0, length)
        index = jnp.arange(length)[None]
        counted = (found != MASKED) & (index < column["block_ends"][:, None])
        seen = jnp.zeros(logits.shape, bool).at[row, found].max(counted)
        logits = penalise(logits, seen, batch.repetition_penalty)
        if batch.count_penalties is not None:
            counted &= index >= batch.prompt_length[:, None]
            counts = jnp.zeros(logits.shape, jnp.int32).at[row, found].add(counted)
            logits = penalise_counts(logits, counts, *batch.count_penalties.T)
        return token_logprobs(logits, column["tokens"], batch.temperature)

    columns = {
        "states": states,
        "tokens": pick(batch.tokens, position),
        "steps": pick(batch.revealed_at, position),
        "block_ends": pick(batch.state_start, batch.state_of_token) + batch.block_length[:, None],
        "logit_temperature": batch.logit_temperature,
    }
    by_position = jax.tree.map(lambda column: column.swapaxes(0, 1), columns)
    logprobs = map_in_chunks(one_position, by_position, rows * config.vocab_size)
    drawn = batch.mask if batch.forced is None else batch.mask & ~batch.forced
    return jnp.where(drawn, logprobs.T, 0)
