"""Attention of a flat batch of tokens over a paged cache."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.layout import HEADS_AT_ONCE, Layout, cut_tiles, spread
from pallas_kernels.backends import Backend, implementation

__all__ = [
    "Layout",
    "Pages",
    "can_prepare",
    "cut_tiles",
    "paged_attention",
    "prepare_heads",
    "spread",
    "write_pages",
]

Pages = Float[Array, "pages kv_heads 2 page_size head_dim"]  # Keys, then values.
_MOST_HEADS = 34  # For one KV head, since a warp holds them all in registers.


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Pages,
    layout: Layout,
    *,
    backend: Backend,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    """Softmax attention with scores scaled by `head_dim ** -0.5`.

    Whole pages are read, so every value in `pages` must be finite. `write_pages` keeps it so.
    """
    return implementation(__name__, backend).paged_attention(queries, pages, layout)


def write_pages(
    pages: Pages,
    keys: Float[Array, "tokens kv_heads head_dim"],
    values: Float[Array, "tokens kv_heads head_dim"],
    slots: Int[Array, "tokens"],
) -> Pages:
    """Stores each token at slot `page * page_size + offset`. Slots past the end are dropped."""
    _, kv_heads, _, page_size, head_dim = pages.shape
    # A hidden key is replaced, but a hidden value is multiplied by zero. Moving a non-finite value
    # into its key spoils the tokens that see it and spares the page's next owner.
    finite = jnp.isfinite(values)
    rows = jnp.stack([jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)], axis=2)
    # A scatter of rows into a matrix needs no change of layout, so XLA does it in place.
    first_row = slots // page_size * (2 * kv_heads * page_size) + slots % page_size
    row = first_row[:, None] + jnp.arange(2 * kv_heads, dtype=jnp.int32)[None] * page_size
    matrix = pages.reshape(-1, head_dim)
    matrix = matrix.at[row.reshape(-1)].set(rows.reshape(-1, head_dim), mode="drop")
    return matrix.reshape(pages.shape)


def can_prepare(heads: Float[Array, "tokens kv_heads group+2 head_dim"], backend: Backend) -> bool:
    _, kv_heads, size, _ = heads.shape
    return backend == "mosaic" and kv_heads % HEADS_AT_ONCE == 0 and size <= _MOST_HEADS


def prepare_heads(
    heads: Float[Array, "tokens kv_heads group+2 head_dim"],
    norms: tuple[Float[Array, "head_dim"], ...],
    epsilon: float,
    rotation: Float[Array, "2 tokens pairs"],
    pages: Pages,
    slots: Int[Array, "tokens"],
) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pages]:
    """Norms and rotates, then does as `write_pages`. Returns the queries and the pages.

    Each KV head has its queries, its key and its value. `norms` is empty, or holds the scales of
    the queries' and the keys' RMS norm. See `can_prepare` first.
    """
    from pallas_kernels.attention import mosaic_prepare  # A CPU never needs Mosaic.

    return mosaic_prepare.prepare_heads(heads, norms, epsilon, rotation, pages, slots)
