"""Paged attention in plain XLA, for the CPU and for accelerators that have no kernel."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.attention.layout import HIDDEN_SCORE, KEYS_PER_STEP, Layout, tokens_per_tile
from pallas_kernels.attention.pages import Biases, Float8Pages, Pages

_MOST_GATHERED = 2**25  # Values of the cache in one turn.
_FEWEST_KEYS, _MOST_KEYS = 128, 512

type _Running = tuple[Float[Array, "..."], Float[Array, "..."], Float[Array, "..."]]


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Pages,
    layout: Layout,
    biases: Biases | None,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    """Loops over the tiles and keys in use, so time and memory follow the work, not the shapes."""
    at_once, keys = choose_steps(queries.shape, layout.page_table.shape[1] * pages.shape[3])
    at_once = min(at_once, len(layout.tiles))
    tiles = jnp.pad(layout.tiles, ((0, -len(layout.tiles) % at_once), (0, 0)))
    in_use = jnp.where(tiles[:, 3] > 0, jnp.arange(len(tiles), dtype=jnp.int32) + 1, 0).max()
    offsets = jnp.arange(tokens_per_tile(queries.shape[2]), dtype=jnp.int32)[None]

    def serve(index: Int[Array, ""], out: Float[Array, "..."]) -> Float[Array, "..."]:
        sequence, first, count, key_end = lax.dynamic_slice_in_dim(
            tiles, index * at_once, at_once
        ).T
        token = first[:, None] + offsets
        attended = _attend(queries, pages, layout, biases, sequence, token, key_end.max(), keys)
        served = (offsets < count[:, None]) & (key_end[:, None] > 0)
        return out.at[jnp.where(served, token, len(out))].set(attended, mode="drop")

    return lax.fori_loop(0, -(-in_use // at_once), serve, jnp.zeros_like(queries))


def choose_steps(shape: tuple[int, ...], longest: int) -> tuple[int, int]:
    """How many tiles and how many keys one turn of the loops takes, for queries of this shape.

    A CPU wants little padding. An accelerator wants few turns, since each has a fixed cost.
    """
    if jax.default_backend() == "cpu":
        return 2, KEYS_PER_STEP
    tokens, kv_heads, group, head_dim = shape
    most_keys = _MOST_GATHERED // (2 * kv_heads * head_dim)
    tiles = min(max(tokens // tokens_per_tile(group), 4), max(most_keys // _FEWEST_KEYS, 1))
    keys = 1 << max(most_keys // (2 * tiles), _FEWEST_KEYS).bit_length() - 1
    return tiles, min(keys, _MOST_KEYS, longest)


def _attend(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Pages,
    layout: Layout,
    biases: Biases | None,
    sequence: Int[Array, "tiles"],
    token: Int[Array, "tiles tile_tokens"],
    key_end: Int[Array, ""],
    keys_per_step: int,
) -> Float[Array, "tiles tile_tokens kv_heads group head_dim"]:
    page_size, head_dim = pages.shape[-2:]
    table = layout.page_table.at[sequence].get(mode="clip")
    tile_queries = queries.at[token].get(mode="clip").transpose(0, 2, 1, 3, 4)
    prefix_end, own_start, own_end = (
        bound.at[token].get(mode="clip")[:, None, :, None, None]
        for bound in (layout.prefix_end, layout.own_start, layout.own_end)
    )

    def product(spec: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
        precision = "highest" if b.dtype == jnp.float32 else None
        return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)

    def step(index: Int[Array, ""], running: _Running) -> _Running:
        peak, total, out = running
        key = index * keys_per_step + jnp.arange(keys_per_step, dtype=jnp.int32)
        page = table.at[:, key // page_size].get(mode="clip")
        keys, values = _fetch(pages, biases, page, key % page_size)
        scores = product("thqgd,thkd->thqgk", tile_queries, keys) * head_dim**-0.5
        key = key[None, None, None, None]
        visible = (key < prefix_end) | ((own_start <= key) & (key < own_end))
        scores = jnp.where(visible, scores, HIDDEN_SCORE)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        update = product("thqgk,thkd->thqgd", weights.astype(values.dtype), values)
        return new_peak, total * decay + weights.sum(axis=-1, keepdims=True), out * decay + update

    zeros = jnp.zeros(tile_queries.shape, jnp.float32)
    start = (zeros[..., :1] + HIDDEN_SCORE, zeros[..., :1], zeros)
    # A sliding window has no prefix, so the keys before it are skipped.
    first_key = jnp.where(prefix_end > 0, 0, jnp.where(own_end > 0, own_start, key_end)).min()
    steps = (first_key // keys_per_step, -(-key_end // keys_per_step))
    _, total, out = lax.fori_loop(*steps, step, start)
    return (out / jnp.maximum(total, 1)).astype(queries.dtype).transpose(0, 2, 1, 3, 4)


def _fetch(
    pages: Pages, biases: Biases | None, page: Int[Array, "tiles keys"], offset: Int[Array, "keys"]
) -> tuple[
    Float[Array, "tiles kv_heads keys head_dim"], Float[Array, "tiles kv_heads keys head_dim"]
]:
    """Keys and values. From float8 they come in float32."""

    def gather(array: Shaped[Array, "pages kv_heads planes page_size n"]) -> Array:
        # Rows of a matrix can be gathered without a change of layout, which would copy the cache.
        _, heads, planes, page_size, size = array.shape
        plane = jnp.arange(heads * planes, dtype=jnp.int32).reshape(1, heads, planes, 1)
        first_row = (page[:, None, None] * (heads * planes) + plane) * page_size
        return array.reshape(-1, size)[first_row + offset[None, None, None]]

    fetched = jax.tree.map(gather, pages)
    if not isinstance(pages, Float8Pages):
        return fetched[:, :, 0], fetched[:, :, 1]
    keys, values = jnp.unstack(fetched.values.astype(jnp.float32) * fetched.scales, axis=2)
    if biases is None:
        return keys, values
    angles = fetched.positions[:, :, 0] * biases.frequencies[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(biases.keys[None, :, None], 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return keys + turned, values + biases.values[None, :, None]
