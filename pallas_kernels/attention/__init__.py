"""Attention of a flat batch of tokens over a paged cache."""

import importlib

from jaxtyping import Array, Float, Int

from pallas_kernels.attention.layout import HEADS_AT_ONCE, Layout, cut_tiles, spread
from pallas_kernels.attention.pages import Biases, Float8Pages, Pages, page_shapes, write_pages
from pallas_kernels.backends import Backend, implementation
from pallas_kernels.slices import Vector, read

__all__ = [
    "Biases",
    "Float8Pages",
    "Layout",
    "Pages",
    "can_prepare",
    "cut_tiles",
    "page_shapes",
    "paged_attention",
    "prepare_heads",
    "spread",
    "write_pages",
]

_MOST_VALUES = 34 * 128  # For one KV head, since a program holds them all in registers.


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Pages,
    layout: Layout,
    biases: Biases | None = None,
    *,
    backend: Backend,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    """Softmax attention with scores scaled by `head_dim ** -0.5`.

    Whole pages are read, so every value in `pages` must be finite. `write_pages` keeps it so.
    `biases` go with `Float8Pages`.
    """
    return implementation(__name__, backend).paged_attention(queries, pages, layout, biases)


def can_prepare(
    heads: Float[Array, "tokens kv_heads group_and_kv head_dim"],
    rope: Float[Array, "2 tokens pairs"],
    backend: Backend,
) -> bool:
    (_, kv_heads, size, head_dim), pairs = heads.shape, rope.shape[-1]
    if backend == "triton":
        return head_dim.bit_count() == 1 and size * head_dim <= _MOST_VALUES
    return (
        backend == "mosaic"
        and pairs >= 32  # A warp takes this many features at a time, and one or more for each lane.
        and head_dim % pairs == 0
        and kv_heads % HEADS_AT_ONCE == 0
        and size * max(head_dim, 128) <= _MOST_VALUES
    )


def prepare_heads(
    heads: Float[Array, "tokens kv_heads group_and_kv head_dim"],
    norms: tuple[Vector, ...],
    epsilon: float,
    rope: Float[Array, "2 tokens pairs"],
    pages: Pages,
    slots: Int[Array, "tokens"],
    positions: Int[Array, "tokens"] | None = None,
    *,
    backend: Backend,
) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pages]:
    """Norms and rotates, then does as `write_pages`. Returns the queries and the pages.

    Each KV head has its queries, its key and its value. `norms` is empty, or holds the scales of
    the RMS norm of the queries, the keys and perhaps the values. See `can_prepare` first.
    """
    module = importlib.import_module(f"{__name__}.{backend}_prepare")  # A CPU never needs either.
    norms = norms if backend == "mosaic" else tuple(map(read, norms))
    return module.prepare_heads(heads, norms, epsilon, rope, pages, slots, positions)
