"""The compiled step: the model's pass, then the draw, then the reveal.

The programs hand device arrays to one another, and only the reveal's result goes to the host. They
are compiled apart so that a new sampler never recompiles the model. Each pads its result to one
fixed size, so that the next is compiled for its own bucket and not for every pair of buckets.

On a mesh, each function below sees one device's shards. Every device gets the host's whole bundle
and takes its replica's part, and every device ends up with all of the draws.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jetjax.decoding.logprobs import penalise, token_logprobs
from jetjax.decoding.reveal import BlockState, reveal
from jetjax.engine.bundle import Bundle
from jetjax.engine.plan import SpanBatch, lay_out
from jetjax.engine.vectors import part_vectors
from jetjax.model import transformer
from jetjax.model.attention import PagedAttention
from jetjax.model.config import ModelConfig
from jetjax.model.shards import Shards
from pallas_kernels import remask
from pallas_kernels.attention import Pages
from pallas_kernels.backends import Backend
from pallas_kernels.remask import Allowed, Draw, Logits, RowSettings

Draws = Float[Array, "fields capacity"]  # A step's `Draw`. Float32 holds token ids exactly.
TOKEN, LOGPROB = map(Draw._fields.index, ("token", "logprob"))


class RowBatch(NamedTuple):
    """Up to `DRAW_ROWS` of each replica's masked positions."""

    source: Int[Array, "rows"]  # The token whose hidden state gives the logits.
    row: Int[Array, "rows"]  # Where it goes in the step's draws, or -1 for padding.
    settings: RowSettings

    @classmethod
    def empty(cls, rows: int) -> "RowBatch":
        whole: Any = np.zeros(rows, np.int32)
        real, key = whole.astype(np.float32), np.zeros((rows, 2), np.uint32)
        return cls(whole, whole - 1, RowSettings._make((real, whole, real, whole, key)))


class Penalties(NamedTuple):
    strength: Float[Array, "rows"]
    owner: Int[Array, "rows"]  # Which row of `seen` applies.
    seen: UInt32[Array, "sequences words"]  # A bit for each token id.


class BlockBatch(NamedTuple):
    """Blocks of one length whose samplers differ only in their leaves."""

    state: BlockState
    sampler_leaves: tuple[Array, ...]
    real: Bool[Array, "blocks"]  # False for padding, whose result is dropped.


def model_pass(
    shards: Shards,
    weights: transformer.Weights,
    cache: list[Pages],
    hidden: Float[Array, "capacity hidden"],
    packed: Bundle[SpanBatch],
    last_draws: Draws,
    config: ModelConfig,
    backend: Backend,
    last_rows: int | None,
) -> tuple[Float[Array, "capacity hidden"], list[Pages], Int[Array, ""] | None]:
    """Overwrites the start of `hidden`. Also counts the experts hit, over layers and replicas.

    With `last_rows`, only that many tokens finish the last layer. The others' states are infinite,
    so that a draw from one would fail. NaN would do that too, but would set off `jax_debug_nans`.
    """
    num_pages, _, _, page_size, _ = cache[0].shape
    batch = lay_out(
        shards.own(packed.open(), "data"),
        last_draws[TOKEN].astype(jnp.int32),
        *(config.mask_token_id or 0, config.group_size // shards.kv_copy, num_pages, page_size),
        last_rows,
    )
    attention = PagedAttention(batch.layout, batch.slots, backend)
    weights = part_vectors(weights, config, shards)
    result: Any = transformer.Transformer(config, shards).apply(
        {"params": weights}, batch.tokens, batch.positions, attention, cache, batch.wanted
    )
    states, cache, hit = result
    if batch.wanted:
        unfinished = jnp.full_like(hidden[: len(batch.tokens)], jnp.inf)
        states = unfinished.at[batch.wanted.places].set(states, mode="drop")
    hit = shards.sum(hit, "data", "expert") if config.sparse_layers else None
    return jax.lax.dynamic_update_slice_in_dim(hidden, states, 0, axis=0), cache, hit


def head(
    shards: Shards,
    weight: Float[Array, "vocab hidden"],
    hidden: Float[Array, "capacity hidden"],
    rows: Bundle[RowBatch],
) -> tuple[Logits, Bundle[RowBatch]]:
    """Also returns `rows`, now on the device, which spares later programs a transfer each."""
    source, row, _ = shards.own(rows.open(), "data")
    return transformer.head(weight, jnp.where(row[:, None] < 0, 0, hidden[source])), rows


def penalise_rows(shards: Shards, logits: Logits, packed: Bundle[Penalties]) -> Logits:
    strength, owner, words = packed.open()
    strength, owner = shards.own((strength, owner), "data")
    return penalise(logits, _own_bits(shards, words[owner], logits.shape[1]), strength)


def write_masks(
    shards: Shards, allowed: Allowed, words: UInt32[Array, "rows words"], first: Int[Array, ""]
) -> Allowed:
    """Each new row allows no more than row 0 does."""
    rows = allowed[:1] * _own_bits(shards, words, allowed.shape[1])
    return jax.lax.dynamic_update_slice_in_dim(allowed, rows, first, axis=0)


def _own_bits(
    shards: Shards, words: UInt32[Array, "rows words"], width: int
) -> Bool[Array, "rows width"]:
    """From a bit for each token id, those of this shard of the vocabulary."""
    token = shards.index("tensor") * width + jnp.arange(width)
    return (words[:, token // 32] >> token[None].astype(jnp.uint32) % 32) & 1 == 1


def find_cut(
    shards: Shards,
    logits: Logits,
    allowed: Allowed,
    rows: Bundle[RowBatch],
    backend: Backend,
    top_p_first: bool,
) -> Float[Array, "rows"]:
    settings, axes = shards.own(rows.open().settings, "data"), shards.axes("tensor")
    return remask.find_cut(
        logits, allowed, settings, backend=backend, axes=axes, top_p_first=top_p_first
    )


def shortlist_cut(
    shards: Shards, logits: Logits, allowed: Allowed, rows: Bundle[RowBatch], top_p_first: bool
) -> Float[Array, "rows"]:
    settings, axes = shards.own(rows.open().settings, "data"), shards.axes("tensor")
    return remask.shortlist_cut(logits, allowed, settings, axes=axes, top_p_first=top_p_first)


def draw(
    shards: Shards,
    draws: Draws,
    logits: Logits,
    allowed: Allowed,
    rows: Bundle[RowBatch],
    cut: Float[Array, "rows"],
    backend: Backend,
) -> Draws:
    batch = rows.open()
    settings = batch.settings._replace(mask=jnp.where(batch.row < 0, -1, batch.settings.mask))
    settings, axes = shards.own(settings, "data"), shards.axes("tensor")
    drawn = remask.draw(logits, allowed, settings, cut, backend=backend, axes=axes)
    stacked = jnp.stack([field.astype(jnp.float32) for field in drawn])
    return set_columns(draws, slice(None), batch.row, shards.gather(stacked, "data", axis=1))


def reveal_blocks(
    _: Shards, draws: Draws, packed: Bundle[BlockBatch], sampler_structure: Any, vocab_size: int
) -> Draws:
    """It is too little work to share out."""
    return reveal_in(draws, packed.open(), sampler_structure, vocab_size)


def reveal_in(draws: Draws, blocks: BlockBatch, sampler_structure: Any, vocab_size: int) -> Draws:
    """Turns the token of each row that stays masked into ~token."""
    unread = jnp.zeros((*blocks.state.row.shape, vocab_size))  # So XLA never makes them.
    revealed, _tokens = _run_samplers(draws, blocks, unread, sampler_structure)
    stays = jnp.where(blocks.real[:, None] & ~revealed, blocks.state.row, -1)
    return set_columns(draws, TOKEN, stays, -1 - draws[TOKEN, stays])


def reveal_with_logits(
    shards: Shards,
    draws: Draws,
    logits: Logits,
    allowed: Allowed,
    rows: Bundle[RowBatch],
    packed: Bundle[BlockBatch],
    sampler_structure: Any,
) -> Draws:
    """As `reveal_blocks`, with a row of `logits` for every position, and samplers' own tokens.

    A chosen token that could not have been drawn, such as the mask, gives way to the drawn one.
    """
    blocks, settings = shards.own((packed.open(), rows.open().settings), "data")
    logits, allowed = shards.gather((logits, allowed), "tensor", axis=1)
    row = blocks.state.row

    def by_block(array: Shaped[Array, "rows ..."]) -> Shaped[Array, "blocks block_length ..."]:
        return array[: row.size].reshape(*row.shape, *array.shape[1:])

    logits = jnp.where(row[..., None] >= 0, by_block(logits), 0)
    revealed, chosen = _run_samplers(draws, blocks, logits, sampler_structure)
    tokens, logprobs = draws[TOKEN, row], draws[LOGPROB, row]
    if chosen is not None:
        in_range = jnp.clip(chosen, 0, logits.shape[-1] - 1)
        usable = (chosen == in_range) & (allowed[by_block(settings.mask), in_range] != 0)
        differs = usable & (chosen != tokens) & ~jnp.isnan(logprobs)
        own = token_logprobs(logits, in_range, by_block(settings.temperature))
        logprobs = jnp.where(differs, own, logprobs)
        tokens = jnp.where(differs, chosen.astype(jnp.float32), tokens)
    row = jnp.where(blocks.real[:, None], row, -1)
    tokens = jnp.where(revealed, tokens, -1 - tokens)
    row, tokens, logprobs = shards.gather((row, tokens, logprobs), "data")
    return set_columns(set_columns(draws, LOGPROB, row, logprobs), TOKEN, row, tokens)


def _run_samplers(
    draws: Draws,
    blocks: BlockBatch,
    logits: Float[Array, "blocks block_length vocab"],
    structure: Any,
) -> tuple[Bool[Array, "blocks block_length"], Int[Array, "blocks block_length"] | None]:
    drawn = Draw(*draws)
    drawn = drawn._replace(
        token=drawn.token.astype(jnp.int32), top_token=drawn.top_token.astype(jnp.int32)
    )

    def one(state: BlockState, leaves: tuple[Array, ...], own_logits: Logits) -> Any:
        return reveal(structure.unflatten(leaves), state, drawn, own_logits)

    return jax.vmap(one)(blocks.state, blocks.sampler_leaves, logits)


def set_columns(
    draws: Draws, field: int | slice, row: Int[Array, "*rows"], values: Float[Array, "..."]
) -> Draws:
    """Where `row` is -1, nothing is set."""
    return draws.at[field, row].set(values, mode="drop", wrap_negative_indices=False)
