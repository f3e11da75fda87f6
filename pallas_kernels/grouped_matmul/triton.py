"""The grouped matmul in Triton, for NVIDIA GPUs from Ampere on. Tiled as the Mosaic kernel is."""

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import triton_launch
from pallas_kernels.grouped_matmul.reference import Scales
from pallas_kernels.grouped_matmul.tiling import Tiles
from pallas_kernels.matmul.activation import GELU_CUBIC, GELU_LINEAR, Activation
from pallas_kernels.triton_parts import as_bytes, widen


def grouped_matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "groups parts columns features"],
    tiles: Tiles,
    scales: Scales,
    dtype: DTypeLike,
    activation: Activation,
) -> Float[Array, "rows columns"]:
    _, parts, columns, features = weights.shape
    width = 128 // parts
    # Without scales, other arrays stand in for them, and are not read.
    operands = (as_bytes(rows), as_bytes(weights), *scales) if scales else (rows, weights) * 2
    return triton_launch.launch(
        _grouped_matmul,
        *operands,
        tiles.table,
        out=jax.ShapeDtypeStruct((len(rows), columns), dtype),
        grid=(len(tiles.table) * -(-columns // width),),
        num_stages=3,  # With this depth, they fit the 99 KiB that consumer cards give a program.
        DEPTH=128 // max(rows.dtype.itemsize, 2),
        WIDTH=width,
        ROWS=tiles.size,
        PARTS=parts,
        COLUMNS=columns,
        FEATURES=features,
        FLOAT8=bool(scales),
        LINEAR=GELU_LINEAR if activation.gelu else 1.0,
        CUBIC=GELU_CUBIC if activation.gelu else 0.0,
    )


@triton.jit
def _grouped_matmul(
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    column_scales_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    out_ptr: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
    FLOAT8: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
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
            left = _load(rows_ptr + start + left_offsets, inside[None, :], FLOAT8)
            right_ptr = weights_ptr + start + right_offsets
            right = _load(right_ptr, inside[:, None], FLOAT8)
            first = tl.dot(left, right, first, input_precision="ieee")
            if PARTS == 2:
                right = _load(right_ptr + COLUMNS * FEATURES, inside[:, None], FLOAT8)
                second = tl.dot(left, right, second, input_precision="ieee")
        if FLOAT8:
            per_row = tl.load(row_scales_ptr + first_row + row)
            column_ptr = column_scales_ptr + group * (PARTS * COLUMNS) + column % COLUMNS
            first *= per_row * tl.load(column_ptr)
            if PARTS == 2:
                second *= per_row * tl.load(column_ptr + COLUMNS)
        if PARTS == 2:
            first = first / (1 + tl.exp(-first * (LINEAR + CUBIC * first * first))) * second
        target_ptr = out_ptr + first_row * COLUMNS + row * COLUMNS + column
        tl.store(
            target_ptr, first.to(out_ptr.dtype.element_ty), mask=(row < count) & (column < COLUMNS)
        )


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor, FLOAT8: tl.constexpr) -> tl.tensor:
    values = tl.load(pointers, mask=inside, other=0)
    if FLOAT8:
        values = widen(values)
    return values
