"""Paged attention in Triton, for NVIDIA GPUs from Ampere on. Tiled as the Mosaic kernel is."""

import math
from typing import Any

import jax
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels import triton_launch
from pallas_kernels.attention.layout import HIDDEN_SCORE, KEYS_PER_STEP, Layout
from pallas_kernels.attention.pages import Biases, Float8Pages, Pages
from pallas_kernels.backends import TILE_ROWS
from pallas_kernels.triton_parts import as_bytes, widen


def paged_attention(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Pages,
    layout: Layout,
    biases: Biases | None,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    _, kv_heads, group, head_dim = queries.shape
    wide, float8 = queries.dtype.itemsize == 4, isinstance(pages, Float8Pages)
    cache: list[Any] = [pages]
    if isinstance(pages, Float8Pages):
        cache = [
            as_bytes(pages.values),
            pages.scales,
            *((pages.positions, *biases) if biases else ()),
        ]
    return triton_launch.launch(
        _paged_attention,
        queries,
        *cache,
        *[queries] * (6 - len(cache)),  # In place of what this cache lacks. They are not read.
        *layout,
        out=jax.ShapeDtypeStruct(queries.shape, queries.dtype),
        grid=(len(layout.tiles), kv_heads),
        # Consumer cards give a program 99 KiB of shared memory, so float32 takes smaller steps.
        num_stages=2 if wide else 3,
        KEYS=KEYS_PER_STEP // 2 if wide else KEYS_PER_STEP,
        ROWS=TILE_ROWS,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        PAGE_SIZE=pages.shape[3],
        TABLE_WIDTH=layout.page_table.shape[1],
        SCALE=math.log2(math.e) / math.sqrt(head_dim),
        HIDDEN=HIDDEN_SCORE,
        FLOAT8=float8,
        BIASED=biases is not None,
    )


@triton.jit
def _paged_attention(
    queries_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    value_bias_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    table_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    prefix_end_ptr: tl.tensor,
    own_start_ptr: tl.tensor,
    own_end_ptr: tl.tensor,
    out_ptr: tl.tensor,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    HIDDEN: tl.constexpr,
    FLOAT8: tl.constexpr,
    BIASED: tl.constexpr,
) -> None:
    tile_ptr, head = tiles_ptr + 4 * tl.program_id(0), tl.program_id(1)
    page_ptr = table_ptr + tl.load(tile_ptr) * TABLE_WIDTH
    key_end = tl.load(tile_ptr + 3)

    row, feature = tl.arange(0, ROWS), tl.arange(0, HEAD_DIM)[None, :]
    token = (tl.load(tile_ptr + 1) + row // GROUP)[:, None]
    own = (row // GROUP < tl.load(tile_ptr + 2))[:, None]
    element = ((token * KV_HEADS + head) * GROUP + (row % GROUP)[:, None]) * HEAD_DIM + feature
    queries = tl.load(queries_ptr + element, mask=own, other=0.0)
    prefix_end = tl.load(prefix_end_ptr + token, mask=own, other=0)
    own_start = tl.load(own_start_ptr + token, mask=own, other=0)
    own_end = tl.load(own_end_ptr + token, mask=own, other=0)

    peak = tl.full([ROWS], HIDDEN, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, HEAD_DIM], tl.float32)
    # A sliding window has no prefix, so the keys before it are skipped.
    key_start = tl.min(tl.where(own, tl.where(prefix_end > 0, 0, own_start), key_end))
    for start in range(key_start // KEYS * KEYS, key_end, KEYS):
        key = start + tl.arange(0, KEYS)
        if PAGE_SIZE % KEYS == 0:
            page = tl.load(page_ptr + start // PAGE_SIZE)
        else:
            page = tl.load(page_ptr + key // PAGE_SIZE, mask=key < key_end, other=0)
        # A layer's cache can hold more than 2**31 elements.
        planes = page.to(tl.int64) * KV_HEADS + head
        slot = planes * (2 * PAGE_SIZE) + key % PAGE_SIZE
        key_ptr = pages_ptr + slot[:, None] * HEAD_DIM + feature
        keys, values = tl.load(key_ptr), tl.load(key_ptr + PAGE_SIZE * HEAD_DIM)
        if FLOAT8:
            keys = widen(keys).to(tl.float32) * tl.load(scales_ptr + slot)[:, None]
            values = widen(values).to(tl.float32) * tl.load(scales_ptr + slot + PAGE_SIZE)[:, None]
            if BIASED:
                positions = tl.load(positions_ptr + planes * PAGE_SIZE + key % PAGE_SIZE)
                keys += _turned(
                    key_bias_ptr + head * HEAD_DIM, positions, frequencies_ptr, HEAD_DIM
                )
                values += tl.load(value_bias_ptr + head * HEAD_DIM + feature).to(tl.float32)
            keys, values = keys.to(queries.dtype), values.to(queries.dtype)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        column = key[None, :]
        visible = (column < prefix_end) | ((own_start <= column) & (column < own_end))
        scores = tl.where(visible, scores, HIDDEN)
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, axis=1)
        out = tl.dot(weights.to(values.dtype), values, out * decay[:, None], input_precision="ieee")
        peak = new_peak

    out = out / tl.maximum(total, 1.0)[:, None]
    tl.store(out_ptr + element, out.to(out_ptr.dtype.element_ty), mask=own)


@triton.jit
def _turned(
    bias_ptr: tl.tensor, positions: tl.tensor, frequencies_ptr: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """A key's bias, rotated for each of `positions`."""
    feature, pairs = tl.arange(0, HEAD_DIM)[None, :], HEAD_DIM // 2
    angles = positions[:, None].to(tl.float32) * tl.load(frequencies_ptr + feature % pairs)
    partner = tl.load(bias_ptr + (feature + pairs) % HEAD_DIM)
    partner = tl.where(feature < pairs, -partner, partner)
    return tl.load(bias_ptr + feature) * tl.cos(angles) + partner * tl.sin(angles)
