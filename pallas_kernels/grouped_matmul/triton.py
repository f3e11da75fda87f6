"""The grouped product in Triton, for NVIDIA GPUs from Ampere on. Tiled as the Mosaic kernel is."""

import jax
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels import triton_launch
from pallas_kernels.grouped_matmul.tiling import Tiles


def grouped_matmul(
    rows: Float[Array, "tiles tile_rows features"],
    weights: Float[Array, "groups parts columns features"],
    tiles: Tiles,
) -> Float[Array, "tiles tile_rows columns"]:
    num_tiles, tile_rows, features = rows.shape
    _, parts, columns, _ = weights.shape
    width = 128 // parts
    return triton_launch.launch(
        _grouped_matmul,
        rows,
        weights,
        tiles,
        out=jax.ShapeDtypeStruct((num_tiles, tile_rows, columns), rows.dtype),
        grid=(num_tiles * -(-columns // width),),
        num_stages=3,  # With this depth, they fit the 99 KiB that consumer cards give a program.
        DEPTH=128 // rows.dtype.itemsize,
        WIDTH=width,
        ROWS=tile_rows,
        PARTS=parts,
        COLUMNS=columns,
        FEATURES=features,
    )


@triton.jit
def _grouped_matmul(
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    out_ptr: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    across = (COLUMNS + WIDTH - 1) // WIDTH
    tile = (tl.program_id(0) // across).to(tl.int64)
    group = tl.load(tiles_ptr + tile).to(tl.int64)
    if group >= 0:
        row = tl.arange(0, ROWS)[:, None]
        column = (tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH))[None, :]
        feature = tl.arange(0, DEPTH)
        rows_ptr += tile * (ROWS * FEATURES)
        weights_ptr += group * (PARTS * COLUMNS * FEATURES)
        left_offsets = row * FEATURES + feature[None, :]
        right_offsets = column % COLUMNS * FEATURES + feature[:, None]

        first, second = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
        for start in range(0, FEATURES, DEPTH):
            inside = start + feature < FEATURES
            left = tl.load(rows_ptr + start + left_offsets, mask=inside[None, :], other=0.0)
            right_ptr = weights_ptr + start + right_offsets
            right = tl.load(right_ptr, mask=inside[:, None], other=0.0)
            first = tl.dot(left, right, first, input_precision="ieee")
            if PARTS == 2:
                right = tl.load(right_ptr + COLUMNS * FEATURES, mask=inside[:, None], other=0.0)
                second = tl.dot(left, right, second, input_precision="ieee")
        if PARTS == 2:
            first = first / (1 + tl.exp(-first)) * second
        target_ptr = out_ptr + tile * (ROWS * COLUMNS) + row * COLUMNS + column
        tl.store(target_ptr, first.to(out_ptr.dtype.element_ty), mask=column < COLUMNS)
