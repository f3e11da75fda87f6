"""The Triton kernel behind the dense and the grouped matmul.

It converts weights of four bits in registers, so each is read once. On a card without float8
arithmetic, it does the same with float8 weights.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import triton_launch
from pallas_kernels.backends import count_cores
from pallas_kernels.matmul.activation import GELU_CUBIC, GELU_LINEAR, Activation
from pallas_kernels.matmul.packed import Packed
from pallas_kernels.matmul.reference import Scales
from pallas_kernels.triton_parts import as_bytes, dequantize

_FEW_ROWS = 32  # Up to here, a tile's time goes into reading the weights.
# With fewer rows Triton would use other instructions on some cards, which round differently.
_LOWEST_TILE = 64
_MOST_SPLITS = 3
_MOST_STAGES = 6
_FETCH_BYTES = 128  # Of each row, in one stage.
_SHARED_BYTES = 96 * 1024  # Consumer cards give a program 99 KiB.
_WIDE_TILE = 256  # Columns. Its three stages take 144 KiB, which only the cards below have.
_LARGE_SHARED_MEMORY = (80, 90, 100, 103)  # By compute capability.
_BAND = tl.constexpr(8)  # Row tiles that run side by side, and so share the weights that they read.


def matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "parts columns features"] | Packed,
    scales: Scales,
    dtype: DTypeLike,
    split: bool,
    activation: Activation,
) -> Float[Array, "splits rows columns"]:
    """Takes the widest tiles that still fill the card evenly."""
    (parts, columns, features), cores = weights.shape, count_cores()
    splits = count_splits(columns, features) if split else 1
    height = min(max(triton.next_power_of_2(len(rows)), 16), 128)
    high, width = triton.cdiv(len(rows), height), 128 // parts
    fills_card_often = high * triton.cdiv(parts * columns, _WIDE_TILE) * splits >= 4 * cores
    has_room = triton_launch.target_capability() in _LARGE_SHARED_MEMORY
    if (
        height == 128
        and fills_card_often
        and has_room
        and not (scales or isinstance(weights, Packed))
    ):
        width = _WIDE_TILE // parts
    while parts * width > 64 and high * triton.cdiv(columns, width) * splits < cores:
        width //= 2
    return multiply_tiles(
        rows,
        jax.tree.map(lambda array: array[None], weights),
        scales,
        None,
        dtype,
        activation,
        height=height,
        width=width,
        splits=splits,
    )


def count_splits(columns: int, features: int) -> int:
    """Enough partial sums for a small pass to fill the card. It must not depend on the rows."""
    return max(min(triton.cdiv(64 * count_cores(), columns), features // 1024, _MOST_SPLITS), 1)


def multiply_tiles(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "groups parts columns features"] | Packed,
    scales: tuple[Float[Array, "..."], ...],
    table: Int[Array, "tiles 3"] | None,
    dtype: DTypeLike,
    activation: Activation,
    *,
    height: int,
    width: int,
    splits: int = 1,
) -> Float[Array, "splits rows columns"]:
    """`table` is that of `Tiles`. Without one, the tiles lie end to end and use group 0."""
    _, parts, columns, features = weights.shape
    packed, wide = isinstance(weights, Packed), parts * width >= _WIDE_TILE
    operands: Any = (rows, weights, None, None)
    if isinstance(weights, Packed):
        operands = (rows, *weights)
    elif scales and not triton_launch.multiplies_float8():
        # Many rows are converted once beforehand, since every program would convert them again.
        converted = rows.astype(jnp.float16) if height > _FEW_ROWS else as_bytes(rows)
        operands = (converted, as_bytes(weights), None, None)
    tiles = triton.cdiv(len(rows), height) if table is None else len(table)
    depth = unit = _FETCH_BYTES // operands[0].dtype.itemsize
    if packed:  # The weights are then the left operand, which is the one that must be tall.
        width, unit = _LOWEST_TILE if parts == 2 else max(width, _LOWEST_TILE), 2 * _FETCH_BYTES
        depth, stages = (unit, 3) if height <= _FEW_ROWS else (unit // 4, 4)
    else:
        height = max(height, _LOWEST_TILE)
        fitting = _SHARED_BYTES // ((height + parts * width) * _FETCH_BYTES)
        stages = 3 if table is not None or wide else fitting
    return triton_launch.launch(
        _multiply_tiles,
        *operands,
        *(scales or (None, None)),
        table,
        out=jax.ShapeDtypeStruct((splits, len(rows), columns), dtype),
        grid=(tiles * triton.cdiv(columns, width), splits),
        # A tall tile needs the registers of more warps. But with packed weights on a Hopper GPU,
        # Triton 3.6's pipeline has a race between two warpgroups, which gives wrong sums.
        num_warps=8 if height > 64 and not packed and (scales or wide or table is not None) else 4,
        num_stages=min(stages, _MOST_STAGES),
        DEPTH=depth,
        SPLIT_UNIT=unit,
        GROUP_SIZE=weights.group_size if isinstance(weights, Packed) else 0,
        HEIGHT=height,
        WIDTH=width,
        SPLITS=splits,
        num_rows=len(rows),
        PARTS=parts,
        COLUMNS=columns,
        FEATURES=features,
        LINEAR=GELU_LINEAR if activation.gelu else 1.0,
        CUBIC=GELU_CUBIC if activation.gelu else 0.0,
        CAP=activation.cap or None,
    )


@triton.jit
def _multiply_tiles(
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    group_scales_ptr: tl.tensor,
    group_zeros_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    column_scales_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    out_ptr: tl.tensor,
    DEPTH: tl.constexpr,
    SPLIT_UNIT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    num_rows: tl.tensor,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    across, units = (COLUMNS + WIDTH - 1) // WIDTH, (FEATURES + SPLIT_UNIT - 1) // SPLIT_UNIT
    program, split = tl.program_id(0), tl.program_id(1)
    tile, column_tile = program // across, program % across
    if tiles_ptr is None:
        first_tile, within = tile // _BAND * _BAND, program % (_BAND * across)
        band = tl.minimum(tl.cdiv(num_rows, HEIGHT) - first_tile, _BAND)
        tile, column_tile = first_tile + within % band, within // band
        group, first_row, count = 0, tile.to(tl.int64) * HEIGHT, num_rows - tile * HEIGHT
    else:
        group = tl.load(tiles_ptr + 3 * tile).to(tl.int64)
        first_row = tl.load(tiles_ptr + 3 * tile + 1).to(tl.int64)
        count = tl.load(tiles_ptr + 3 * tile + 2)
    if count <= 0:
        return
    row = tl.arange(0, HEIGHT)[:, None]
    column = (column_tile * WIDTH + tl.arange(0, WIDTH))[None, :]
    feature = tl.arange(0, DEPTH)
    rows_ptr += first_row * FEATURES + row * FEATURES + feature[None, :]
    # A split starts at the same feature whatever the depth of a step.
    first_step = split * units // SPLITS * (SPLIT_UNIT // DEPTH)
    end_step = (split + 1) * units // SPLITS * (SPLIT_UNIT // DEPTH)

    if group_scales_ptr is None:
        # The parts' columns alternate, so that one wide product serves both.
        joined = tl.arange(0, PARTS * WIDTH)[None, :]
        own = joined % PARTS * COLUMNS + (column_tile * WIDTH + joined // PARTS) % COLUMNS
        weights_ptr += group * (PARTS * COLUMNS * FEATURES) + own * FEATURES + feature[:, None]
        sums = tl.zeros([HEIGHT, PARTS * WIDTH], tl.float32)
        for step in range(first_step, end_step):
            start = step * DEPTH
            inside = (start + feature < FEATURES) | (FEATURES % DEPTH == 0)
            left = _load(rows_ptr + start, (row < count) & inside[None, :])
            right = _load(weights_ptr + start, inside[:, None])
            sums = tl.dot(left, right, sums, input_precision="ieee")
        if PARTS == 2:
            first, second = tl.split(tl.reshape(sums, [HEIGHT, WIDTH, 2]))
        else:
            first = sums
    else:
        # The tensor cores take only their left operand from registers, so the tile is transposed.
        own = (column_tile * WIDTH + tl.arange(0, WIDTH))[:, None] % COLUMNS
        weights_ptr += group * (PARTS * COLUMNS * FEATURES // 2) + own * (FEATURES // 2)
        place = group * (FEATURES // GROUP_SIZE * PARTS * COLUMNS) + own
        first, second = tl.zeros([WIDTH, HEIGHT], tl.float32), tl.zeros([WIDTH, HEIGHT], tl.float32)
        for step in range(first_step, end_step):
            start = step * DEPTH
            inside = (row < count) & (start + feature < FEATURES)[None, :]
            right = tl.trans(tl.load(rows_ptr + start, mask=inside, other=0.0))
            for part in tl.static_range(PARTS):
                left = _unpack(
                    weights_ptr + part * (COLUMNS * FEATURES // 2),
                    group_scales_ptr,
                    group_zeros_ptr,
                    place + part * COLUMNS,
                    start,
                    right.dtype,
                    WIDTH,
                    DEPTH,
                    GROUP_SIZE,
                    PARTS * COLUMNS,
                    FEATURES,
                )
                if part == 0:
                    first = tl.dot(left, right, first)
                else:
                    second = tl.dot(left, right, second)
        first, second = tl.trans(first), tl.trans(second)
    if row_scales_ptr is not None:
        per_row = tl.load(row_scales_ptr + first_row + row, mask=row < count, other=0.0)
        column_ptr = column_scales_ptr + group * (PARTS * COLUMNS) + column % COLUMNS
        first *= per_row * tl.load(column_ptr)
        if PARTS == 2:
            second *= per_row * tl.load(column_ptr + COLUMNS)
    if PARTS == 2:
        first = first / (1 + tl.exp(-first * (LINEAR + CUBIC * first * first))) * second
    elif CAP is not None:
        first = CAP - 2 * CAP / (1 + tl.exp(first * (2 / CAP)))
    out_ptr += (split * num_rows + first_row) * COLUMNS + row * COLUMNS + column
    tl.store(out_ptr, first.to(out_ptr.dtype.element_ty), mask=(row < count) & (column < COLUMNS))


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask=inside, other=0.0)
    if values.dtype == tl.uint8:
        values = dequantize(values)
    return values


@triton.jit
def _unpack(
    bytes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    place: tl.tensor,
    start: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """As `Packed.dequantize`, for `DEPTH` features from `start`. Those past the end are zeros.

    `bytes_ptr` points to each column's first byte, and `place` is the index of its first scale.
    """
    RUN: tl.constexpr = GROUP_SIZE if GROUP_SIZE < DEPTH else DEPTH
    byte = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
    packed = tl.load(bytes_ptr + byte, mask=byte < FEATURES // 2, other=0).to(tl.int16)
    nibbles = tl.reshape(tl.join(packed & 15, packed >> 4 & 15), [WIDTH, DEPTH // RUN, RUN])
    first = start + RUN * tl.arange(0, DEPTH // RUN)[None, :]
    place, inside = place + first // GROUP_SIZE * GROUP_STRIDE, first < FEATURES
    scales = tl.load(scales_ptr + place, mask=inside, other=0.0).to(DTYPE)
    if zeros_ptr is None:
        # An e2m1 float's bits, moved to a float16's places, are worth 2**-14 times as much.
        bits = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.int16)
        levels = (bits.to(tl.float16, bitcast=True) * 16384).to(DTYPE)
    else:
        # In these floats the last bit is worth 1, so a nibble needs no conversion, only an offset.
        OFFSET: tl.constexpr = 136 if tl.bfloat16 == DTYPE else 1032
        BITS: tl.constexpr = 0x4308 if tl.bfloat16 == DTYPE else 0x6408
        zeros = (tl.load(zeros_ptr + place, mask=inside, other=0).to(tl.int32) + OFFSET).to(DTYPE)
        levels = (nibbles ^ BITS).to(tl.int16).to(DTYPE, bitcast=True) - zeros[:, :, None]
    return tl.reshape((levels * scales[:, :, None]).to(DTYPE), [WIDTH, DEPTH])
