"""Paged attention in Pallas Mosaic GPU, for Hopper: which of its two kernels serves a batch.

In both, a warpgroup serves one tile of tokens for one KV head. Its 64 query rows are those tokens
times the query heads that share the KV head, so the cache is read once for all of them.
"""

from jaxtyping import Array, Float

from pallas_kernels.attention import mosaic_long_spans, mosaic_short_spans
from pallas_kernels.attention.layout import Layout, tokens_per_tile
from pallas_kernels.attention.mosaic_inputs import LARGEST_WHOLE_HEAD
from pallas_kernels.attention.pages import Biases, Pages
from pallas_kernels.backends import count_cores


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Pages,
    layout: Layout,
    biases: Biases | None,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    tokens, kv_heads, group, head_dim = queries.shape
    if head_dim > LARGEST_WHOLE_HEAD:  # Several programs share a tile already.
        return mosaic_short_spans.attend(queries, pages, layout, biases, 1)
    if has_long_spans(tokens // tokens_per_tile(group), kv_heads, len(layout.page_table)):
        return mosaic_long_spans.attend(queries, pages, layout, biases, count_cores())
    return mosaic_short_spans.attend(queries, pages, layout, biases, count_splits(tokens, kv_heads))


def has_long_spans(full_tiles: int, kv_heads: int, sequences: int) -> bool:
    """Two tiles or more to a sequence, and work for two turns of every multiprocessor."""
    turns = full_tiles * kv_heads // (mosaic_long_spans.READERS * count_cores())
    return full_tiles >= 2 * sequences and turns >= 2


def count_splits(tokens: int, kv_heads: int) -> int:
    """Aims at two programs a multiprocessor, if each sequence has four tokens."""
    return min(max(1024 // (tokens * kv_heads), 1), 8)
