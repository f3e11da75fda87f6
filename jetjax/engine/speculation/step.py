"""The programs that speculation adds to a step, after the draw. See `engine/step.py`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jetjax.decoding.guesses import Guess, furthest, guess_states
from jetjax.engine.bundle import Bundle
from jetjax.engine.step import TOKEN, BlockBatch, Draws, RowBatch, reveal_in, set_columns
from jetjax.model.shards import Shards
from pallas_kernels import rejection, remask
from pallas_kernels.backends import Backend
from pallas_kernels.remask import Allowed, Logits, RowSettings
from pallas_kernels.remask.merge import look_up


class GuessBatch(NamedTuple):
    """Requests with blocks of one length. The keys start at the step after their current one."""

    blocks: BlockBatch  # With an axis of states: the request's own, then its branches.
    mask: Int[Array, "requests block_length"]  # As in `RowSettings`.
    draw_keys: UInt32[Array, "requests steps block_length 2"]
    sampler_keys: UInt32[Array, "requests steps 2"]
    first_row: Int[Array, "requests"]  # That of its replica.
    first_column: Int[Array, "requests"]
    end_column: Int[Array, "requests"]


class RunBatch(NamedTuple):
    tokens: Int[Array, "rows"]  # These two are each replica's `Drafts`.
    offsets: Int[Array, "requests+1"]
    column: Int[Array, "requests"]  # Where the verdict goes, or -1 for padding.


def look_ahead(
    shards: Shards,
    draws: Draws,
    logits: Logits,
    allowed: Allowed,
    cut: Float[Array, "rows"],
    packed: Bundle[GuessBatch],
    sampler_structure: Any,
    order: tuple[Guess, ...],
    needs_logits: bool,
    backend: Backend,
) -> Draws:
    """Writes each request's furthest state to its columns, and after it the next guesses.

    Starting a program is what costs the host time, so this one does the reveal too, if it can.
    """
    batch, vocab_size = packed.open(), logits.shape[1] * shards.tensor
    if not needs_logits:
        states, leaves, real = batch.blocks
        flat = jax.tree.map(lambda array: lax.collapse(array, 0, 2), (states, leaves))
        blocks = BlockBatch._make((*flat, real.repeat(states.step.shape[1])))
        draws = reveal_in(draws, blocks, sampler_structure, vocab_size)
    batch = shards.own(batch, "data")
    states, (requests, length) = batch.blocks.state, batch.mask.shape
    before = jnp.where(states.row >= 0, -1, states.tokens)
    revealed = jnp.maximum(draws[TOKEN, states.row].astype(jnp.int32), -1)
    after = jnp.where(states.row >= 0, revealed, states.tokens)
    reached, each = jax.vmap(furthest)(before, after, states.step), jnp.arange(requests)
    last, leaves, known = jax.tree.map(
        lambda array: array[each, reached], (states, batch.blocks.sampler_leaves, after)
    )

    shape = (requests, max(order).depth, length)
    coming = (each[:, None], (last.step - states.step[:, 0])[:, None] + jnp.arange(shape[1])[None])
    row = jnp.clip(last.row - batch.first_row[:, None], 0, len(logits) - 1)
    source, temperature, mask = (
        jnp.broadcast_to(array[:, None], shape).ravel()
        for array in (row, last.temperature[:, None], batch.mask)
    )
    keys = batch.draw_keys[coming].reshape(-1, 2)
    settings = RowSettings(temperature, jnp.zeros_like(mask), jnp.ones(mask.shape), mask, keys)
    axes = shards.axes("tensor")
    drawn = remask.draw(logits[source], allowed, settings, cut[source], backend=backend, axes=axes)
    drawn = jax.tree.map(lambda field: field.reshape(shape), drawn)
    shown = jnp.zeros((requests, length, vocab_size))  # XLA never makes them.
    if needs_logits:
        shown = jnp.where(known[..., None] < 0, shards.gather(logits[row], "tensor", axis=2), 0)

    def one(own_leaves: tuple[Array, ...], *arguments: Any) -> Int[Array, "guesses block_length"]:
        return guess_states(sampler_structure.unflatten(own_leaves), order, *arguments)

    guesses = jax.vmap(one)(leaves, last, known, drawn, batch.sampler_keys[coming], shown)
    tokens = jnp.concatenate([known, guesses.reshape(requests, -1)], axis=1).astype(jnp.float32)
    column = batch.first_column[:, None] + jnp.arange(tokens.shape[1])[None]
    wanted = batch.blocks.real[:, None] & (column < batch.end_column[:, None])
    return set_columns(
        draws, TOKEN, *shards.gather((jnp.where(wanted, column, -1), tokens), "data")
    )


def verify(
    shards: Shards,
    draws: Draws,
    target_logits: Logits,
    target_cut: Float[Array, "rows"],
    draft_logits: Logits,
    draft_cut: Float[Array, "rows"],
    allowed: Allowed,
    rows: Bundle[RowBatch],
    packed: Bundle[RunBatch],
    backend: Backend,
) -> Draws:
    """Writes each run's verdict: the replacement, what it adds to the draft's log-probability, and
    how many tokens were accepted before it.
    """
    batch, axes = packed.open(), shards.axes("tensor")
    settings, tokens, offsets = shards.own((rows.open().settings, *batch[:2]), "data")
    kept = (allowed[settings.mask] != 0) & (draft_logits >= draft_cut[:, None])
    top = lax.pmax(jnp.where(kept, draft_logits, -jnp.inf).max(axis=1, keepdims=True), axes)
    scale = settings.inverse_temperature
    weights = jnp.where(kept, jnp.exp((draft_logits - top) * scale[:, None]), 0)
    probabilities = weights / shards.sum(weights.sum(axis=1, keepdims=True), "tensor")

    drafts = rejection.Drafts(tokens, offsets, probabilities)
    target = rejection.Target(target_logits, settings, target_cut)
    verdict = rejection.sample(drafts, target, None, allowed, backend=backend, axes=axes)
    row = jnp.minimum(offsets[:-1] + verdict.accepted, len(tokens) - 1)
    new, old = (look_up(draft_logits, ids, axes, row) for ids in (verdict.token, tokens[row]))
    change = jnp.where(verdict.finite, (new - old) * scale[row], jnp.nan)
    fields = jnp.stack([verdict.token, change, verdict.accepted], dtype=jnp.float32)
    return set_columns(draws, slice(3), batch.column, shards.gather(fields, "data", axis=1))
