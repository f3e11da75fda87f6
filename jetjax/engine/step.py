"""The compiled step: the model's pass, then the draw, then the reveal.

The programs hand device arrays to one another, and only the reveal's result goes to the host. They
are compiled apart so that a new sampler never recompiles the model. Each pads its result to one
fixed size, so that the next is compiled for its own bucket and not for every pair of buckets.

On a mesh, each function below sees one device's shards. Every device gets the host's whole bundle
and takes its replica's part, and every device ends up with all of the draws.
"""

import functools
import inspect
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
from jetjax.model.sharding import Placement, weight_names
from jetjax.model.shards import Shards
from pallas_kernels import remask
from pallas_kernels.attention import Pages
from pallas_kernels.backends import Backend
from pallas_kernels.remask import Allowed, Draw, Logits, RowSettings

Draws = Float[Array, "fields capacity"]  # A step's `Draw`. Float32 holds token ids exactly.
_TOKEN, _LOGPROB = map(Draw._fields.index, ("token", "logprob"))


class RowBatch(NamedTuple):
    """Up to `DRAW_ROWS` of each replica's masked positions."""

    source: Int[Array, "rows"]  # The token whose hidden state gives the logits.
    row: Int[Array, "rows"]  # Where it goes in the step's draws, or -1 for padding.
    settings: RowSettings


class Penalties(NamedTuple):
    strength: Float[Array, "rows"]
    owner: Int[Array, "rows"]  # Which row of `seen` applies.
    seen: UInt32[Array, "sequences words"]  # A bit for each token id.


class BlockBatch(NamedTuple):
    """Blocks of one length whose samplers differ only in their leaves."""

    state: BlockState
    sampler_leaves: tuple[Array, ...]
    real: Bool[Array, "blocks"]  # False for padding, whose result is dropped.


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
def programs(placement: Placement) -> Programs:
    """The jitted functions, shared by all engines that are placed alike."""

    def jit(
        function: Callable[..., Any],
        takes: tuple[str, ...],
        gives: Any,
        options: dict[str, Any],
        donate: int | None = None,
    ) -> Any:
        """`takes` and `gives` name the arrays' layouts. The arguments after those are static."""

        def run(*arguments: Any) -> Any:
            arrays, static = arguments[: len(takes)], arguments[len(takes) :]
            names = (weight_names(arrays[0]), *takes[1:]) if takes[0] == "weights" else takes
            return placement.per_device(
                lambda *own: function(placement.shards, *own, *static), names, gives
            )(*arrays)

        run.__name__ = function.__name__
        return jax.jit(
            run,
            static_argnums=range(len(takes), len(inspect.signature(function).parameters) - 1),
            donate_argnums=donate,
            compiler_options=options if placement.device.platform == "gpu" else None,
        )

    # XLA's own matrix kernels beat cuBLAS on a few tokens only, and are slow to tune.
    cublas = {"xla_gpu_enable_triton_gemm": False}
    # A short program's buffers move between calls, so its CUDA graph would be updated each time.
    no_graph = {"xla_gpu_enable_command_buffer": ""}
    model_pass = (_model_pass, ("weights", "cache", "", ""), ("hidden", "cache", ""))
    return Programs(
        small_pass=jit(*model_pass, {}, donate=1),
        large_pass=jit(*model_pass, cublas, donate=1),
        head=jit(_head, ("head", "hidden", ""), "logits", cublas | no_graph),
        penalise=jit(_penalise, ("logits", ""), "logits", no_graph, donate=0),
        find_cut=jit(_find_cut, ("logits", "allowed", ""), "cut", {}),
        draw=jit(_draw, ("", "logits", "allowed", "", "cut"), "", no_graph),
        reveal=jit(_reveal, ("", ""), "", no_graph),
        reveal_with_logits=jit(
            _reveal_with_logits, ("", "logits", "allowed", "", ""), "", no_graph
        ),
    )


def _model_pass(
    shards: Shards,
    weights: transformer.Weights,
    cache: list[Pages],
    packed: Bundle[SpanBatch],
    last_draws: Draws,
    config: ModelConfig,
    backend: Backend,
    capacity: int,
) -> tuple[Float[Array, "capacity hidden"], list[Pages], Int[Array, ""] | None]:
    """Also returns how many experts had a token, summed over the layers and the replicas."""
    num_pages, _, _, page_size, _ = cache[0].shape
    batch = lay_out(
        shards.own(packed.open(), "data"),
        last_draws[_TOKEN].astype(jnp.int32),
        *(config.mask_token_id or 0, config.group_size // shards.kv_copy, num_pages, page_size),
    )
    attention = PagedAttention(batch.layout, batch.slots, backend)
    result: Any = transformer.Transformer(config, shards).apply(
        {"params": weights}, batch.tokens, batch.positions, attention, cache
    )
    hidden, cache, hit = result
    hit = shards.sum(hit, "data", "expert") if config.sparse_layers else None
    return jnp.pad(hidden, ((0, capacity - len(hidden)), (0, 0))), cache, hit


def _head(
    shards: Shards,
    weight: Float[Array, "vocab hidden"],
    hidden: Float[Array, "capacity hidden"],
    rows: Bundle[RowBatch],
) -> Logits:
    return transformer.head(weight, hidden[shards.own(rows.open().source, "data")])


def _penalise(shards: Shards, logits: Logits, packed: Bundle[Penalties]) -> Logits:
    strength, owner, words = packed.open()
    strength, owner = shards.own((strength, owner), "data")
    token = shards.index("tensor") * logits.shape[1] + jnp.arange(logits.shape[1])[None]
    seen = (words[owner[:, None], token // 32] >> token.astype(jnp.uint32) % 32) & 1 == 1
    return penalise(logits, seen, strength)


def _find_cut(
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


def _draw(
    shards: Shards,
    draws: Draws,
    logits: Logits,
    allowed: Allowed,
    rows: Bundle[RowBatch],
    cut: Float[Array, "rows"],
    backend: Backend,
) -> Draws:
    batch = rows.open()
    settings, axes = shards.own(batch.settings, "data"), shards.axes("tensor")
    drawn = remask.draw(logits, allowed, settings, cut, backend=backend, axes=axes)
    stacked = jnp.stack([field.astype(jnp.float32) for field in drawn])
    return _set(draws, slice(None), batch.row, shards.gather(stacked, "data", axis=1))


def _reveal(
    _: Shards, draws: Draws, packed: Bundle[BlockBatch], sampler_structure: Any, vocab_size: int
) -> Draws:
    """Sets the token of every row that stays masked to -1. It is too little work to share out."""
    blocks = packed.open()
    unread = jnp.zeros((*blocks.state.row.shape, vocab_size))  # So XLA never makes them.
    revealed, _tokens = _run_samplers(draws, blocks, unread, sampler_structure)
    stays = blocks.real[:, None] & ~revealed
    return _set(draws, _TOKEN, jnp.where(stays, blocks.state.row, -1), -1)


def _reveal_with_logits(
    shards: Shards,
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
    blocks, settings = shards.own((packed.open(), rows.open().settings), "data")
    logits, allowed = shards.gather((logits, allowed), "tensor", axis=1)
    row = blocks.state.row

    def by_block(array: Shaped[Array, "rows ..."]) -> Shaped[Array, "blocks block_length ..."]:
        return array[: row.size].reshape(*row.shape, *array.shape[1:])

    logits = jnp.where(row[..., None] >= 0, by_block(logits), 0)
    revealed, chosen = _run_samplers(draws, blocks, logits, sampler_structure)
    tokens, logprobs = draws[_TOKEN, row], draws[_LOGPROB, row]
    if chosen is not None:
        in_range = jnp.clip(chosen, 0, logits.shape[-1] - 1)
        usable = (chosen == in_range) & (allowed[by_block(settings.mask), in_range] != 0)
        differs = usable & (chosen != tokens) & ~jnp.isnan(logprobs)
        own = token_logprobs(logits, in_range, by_block(settings.temperature))
        logprobs = jnp.where(differs, own, logprobs)
        tokens = jnp.where(differs, chosen.astype(jnp.float32), tokens)
    row = jnp.where(blocks.real[:, None], row, -1)
    row, tokens, logprobs = shards.gather((row, jnp.where(revealed, tokens, -1), logprobs), "data")
    return _set(_set(draws, _LOGPROB, row, logprobs), _TOKEN, row, tokens)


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


def _set(
    draws: Draws, field: int | slice, row: Int[Array, "*rows"], values: Float[Array, "..."] | int
) -> Draws:
    """Where `row` is -1, nothing is set."""
    return draws.at[field, row].set(values, mode="drop", wrap_negative_indices=False)
