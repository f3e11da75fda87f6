"""The grouped matmul in Triton, for NVIDIA GPUs from Ampere on. Tiled as the Mosaic kernel is."""

import jax
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels import triton_launch
from pallas_kernels.grouped_matmul.tiling import Tiles


def grouped_matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "groups parts columns features"],
    tiles: Tiles,
) -> Float[Array, "rows columns"]:
    _, parts, columns, features = weights.shape
    width = 128 // parts
    return triton_launch.launch(
        _grouped_matmul,
        rows,
        weights,
        tiles.table,
        out=jax.ShapeDtypeStruct((len(rows), columns), rows.dtype),
        grid=(len(tiles.table) * -(-columns // width),),
        num_stages=3,  # With this depth, they fit the 99 KiB that consumer cards give a program.
        DEPTH=128 // rows.dtype.itemsize,
        WIDTH=width,
        ROWS=tiles.size,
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
    tile_ptr = tiles_ptr + tl.program_id(0) // across * 3
    count = tl.load(tile_ptr + 2)
    if count > 0:
        group, first_row = tl.load(tile_ptr).to(tl.int64), tl.load(tile_ptr + 1).to(tl.int64)
        row = tl.arange(0, ROWS)[:, None]
        column = (tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH))[None, :]
        feature = tl.arange(0, DEPTH)
        rows_ptr += first_row * FEATURES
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
        target_ptr = out_ptr + first_row * COLUMNS + row * COLUMNS + column
        tl.store(
            target_ptr, first.to(out_ptr.dtype.element_ty), mask=(row < count) & (column < COLUMNS)
        )
