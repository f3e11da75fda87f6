"""The compiled step: the model's pass, then the draw, then the reveal.

The programs hand device arrays to one another, and only the reveal's result goes to the host. They
are compiled apart so that a new sampler never recompiles the model. Each pads its result to one
fixed size, so that the next is compiled for its own bucket and not for every pair of buckets.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jetjax.decoding.logprobs import penalise, token_logprobs
from jetjax.decoding.reveal import BlockState, reveal
from jetjax.engine.bundle import Bundle
from jetjax.engine.plan import SpanBatch, lay_out
from jetjax.model import transformer
from jetjax.model.attention import PagedAttention
from jetjax.model.config import ModelConfig
from pallas_kernels import remask
from pallas_kernels.attention import Pages
from pallas_kernels.backends import Backend
from pallas_kernels.remask import Allowed, Draw, Logits, RowSettings

Draws = Float[Array, "fields capacity"]  # A step's `Draw`. Float32 holds token ids exactly.
_TOKEN, _LOGPROB = map(Draw._fields.index, ("token", "logprob"))


class RowBatch(NamedTuple):
    """Up to `DRAW_ROWS` of a step's masked positions."""

    source: Int[Array, "rows"]  # The token whose hidden state gives the logits.
    settings: RowSettings
    first_row: Int[Array, ""]  # Where these rows go in the step's draws.


class Penalties(NamedTuple):
    strength: Float[Array, "rows"]
    owner: Int[Array, "rows"]  # Which row of `seen` applies.
    seen: UInt32[Array, "sequences words"]  # A bit for each token id.


class BlockBatch(NamedTuple):
    """Blocks of one length whose samplers differ only in their leaves."""

    state: BlockState
    sampler_leaves: tuple[Array, ...]


class Programs(NamedTuple):
    small_pass: Callable[..., Any]
    large_pass: Callable[..., Any]
    head: Callable[..., Logits]
    penalise: Callable[..., Logits]
    find_cut: Callable[..., Float[Array, "rows"]]
    draw: Callable[..., Draws]
    reveal: Callable[..., Draws]
    reveal_with_logits: Callable[..., Draws]


@functools.cache
def programs(platform: str) -> Programs:
    """The jitted functions, shared by all engines."""

    def jit(function: Callable[..., Any], options: dict[str, Any], **arguments: Any) -> Any:
        return jax.jit(
            function, compiler_options=options if platform == "gpu" else None, **arguments
        )

    # XLA's own matrix kernels beat cuBLAS on a few tokens only, and are slow to tune.
    cublas = {"xla_gpu_enable_triton_gemm": False}
    # A short program's buffers move between calls, so its CUDA graph would be updated each time.
    no_graph = {"xla_gpu_enable_command_buffer": ""}
    model_pass = functools.partial(jit, _model_pass, static_argnums=(4, 5, 6), donate_argnums=1)
    return Programs(
        small_pass=model_pass({}),
        large_pass=model_pass(cublas),
        head=jit(_head, cublas | no_graph),
        penalise=jit(_penalise, no_graph, donate_argnums=0),
        find_cut=jit(_find_cut, {}, static_argnums=3),
        draw=jit(_draw, no_graph, static_argnums=5),
        reveal=jit(_reveal, no_graph, static_argnums=(2, 3)),
        reveal_with_logits=jit(_reveal_with_logits, no_graph, static_argnums=5),
    )


def _model_pass(
    weights: transformer.Weights,
    cache: list[Pages],
    packed: Bundle[SpanBatch],
    last_draws: Draws,
    config: ModelConfig,
    backend: Backend,
    capacity: int,
) -> tuple[Float[Array, "capacity hidden"], list[Pages]]:
    num_pages, _, _, page_size, _ = cache[0].shape
    revealed = last_draws[_TOKEN].astype(jnp.int32)
    batch = lay_out(packed.open(), revealed, config, num_pages, page_size)
    attention = PagedAttention(batch.layout, batch.slots, backend)
    result: Any = transformer.Transformer(config).apply(
        {"params": weights}, batch.tokens, batch.positions, attention, cache
    )
    hidden, cache = result
    return jnp.pad(hidden, ((0, capacity - len(hidden)), (0, 0))), cache


def _head(
    weight: Float[Array, "vocab hidden"],
    hidden: Float[Array, "capacity hidden"],
    rows: Bundle[RowBatch],
) -> Logits:
    return transformer.head(weight, hidden[rows.open().source])


def _penalise(logits: Logits, packed: Bundle[Penalties]) -> Logits:
    strength, owner, words = packed.open()
    token = jnp.arange(logits.shape[1], dtype=jnp.uint32)[None]
    seen = (words[owner[:, None], token // 32] >> token % 32) & 1 == 1
    return penalise(logits, seen, strength)


def _find_cut(
    logits: Logits, allowed: Allowed, rows: Bundle[RowBatch], backend: Backend
) -> Float[Array, "rows"]:
    return remask.find_cut(logits, allowed, rows.open().settings, backend=backend)


def _draw(
    draws: Draws,
    logits: Logits,
    allowed: Allowed,
    rows: Bundle[RowBatch],
    cut: Float[Array, "rows"],
    backend: Backend,
) -> Draws:
    batch = rows.open()
    drawn = remask.draw(logits, allowed, batch.settings, cut, backend=backend)
    stacked = jnp.stack([field.astype(jnp.float32) for field in drawn])
    return jax.lax.dynamic_update_slice_in_dim(draws, stacked, batch.first_row, axis=1)


def _reveal(
    draws: Draws, packed: Bundle[BlockBatch], sampler_structure: Any, vocab_size: int
) -> Draws:
    """Sets the token of every row that stays masked to -1."""
    blocks = packed.open()
    unread = jnp.zeros((*blocks.state.row.shape, vocab_size))  # So XLA never makes them.
    revealed, _ = _run_samplers(draws, blocks, unread, sampler_structure)
    return _set(draws, _TOKEN, blocks.state.row, ~revealed, -1)


def _reveal_with_logits(
    draws: Draws,
    logits: Logits,
    allowed: Allowed,
    rows: Bundle[RowBatch],
    packed: Bundle[BlockBatch],
    sampler_structure: Any,
) -> Draws:
    """As `_reveal`, with a row of `logits` for every position, and the tokens that samplers chose.

    A chosen token that could not have been drawn, such as the mask, gives way to the drawn one.
    """
    blocks = packed.open()
    row = blocks.state.row

    def by_block(array: Shaped[Array, "rows ..."]) -> Shaped[Array, "blocks block_length ..."]:
        return array[: row.size].reshape(*row.shape, *array.shape[1:])

    logits = jnp.where(row[..., None] >= 0, by_block(logits), 0)
    revealed, tokens = _run_samplers(draws, blocks, logits, sampler_structure)
    if tokens is not None:
        settings = rows.open().settings
        in_range = jnp.clip(tokens, 0, logits.shape[-1] - 1)
        usable = (tokens == in_range) & (allowed[by_block(settings.mask), in_range] != 0)
        differs = usable & (tokens != draws[_TOKEN, row]) & ~jnp.isnan(draws[_LOGPROB, row])
        logprobs = token_logprobs(logits, in_range, by_block(settings.temperature))
        draws = _set(draws, _LOGPROB, row, differs, logprobs)
        draws = _set(draws, _TOKEN, row, differs, tokens.astype(jnp.float32))
    return _set(draws, _TOKEN, row, ~revealed, -1)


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

    return jax.vmap(one)(*blocks, logits)


def _set(
    draws: Draws,
    field: int,
    row: Int[Array, "blocks block_length"],
    where: Bool[Array, "blocks block_length"],
    values: Float[Array, "blocks block_length"] | int,
) -> Draws:
    rows = jnp.where(where & (row >= 0), row, draws.shape[1])
    return draws.at[field, rows].set(values, mode="drop")
