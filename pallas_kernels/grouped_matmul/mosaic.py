"""The grouped matmul in Pallas Mosaic GPU, for Hopper: which blocks each program takes.

A decoding step gives each matrix a few dozen rows, so its time goes into reading the weights. The
programs that share a tile run side by side, and find its rows in the L2 cache.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import count_cores
from pallas_kernels.grouped_matmul.reference import Scales
from pallas_kernels.grouped_matmul.tiling import Tiles
from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.mosaic_blocks import Serve, multiply_blocks
from pallas_kernels.matmul.mosaic_product import Block, Operands
from pallas_kernels.matmul.packed import Packed
from pallas_kernels.matmul.tiling import PIECE, Tiling, can_tile_packed, widest_tiling
from pallas_kernels.mosaic_parts import Index, div, rem


@functools.partial(jax.jit, static_argnums=(4, 5))  # So that each shape is lowered once.
def grouped_matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "groups parts columns features"] | Packed,
    tiles: Tiles,
    scales: Scales,
    dtype: DTypeLike,
    activation: Activation,
) -> Float[Array, "rows columns"]:
    """Columns and features must be multiples of 32."""
    _, parts, columns, features = weights.shape
    if isinstance(weights, Packed) and not can_tile_packed(columns, features, weights.group_size):
        weights = weights.dequantize(rows.dtype)
    if isinstance(weights, Packed):
        group_size = weights.group_size
        weights = weights._replace(values=lax.collapse(weights.values, 0, 2))
    else:
        weights, group_size = lax.collapse(weights, 0, 2), 0
    tiling = widest_tiling(tiles.size, parts, columns, features, rows.dtype.itemsize, group_size)
    programs = min(len(tiles.table) * pl.cdiv(columns, tiling.columns), count_cores())
    scales = scales and (scales[0], scales[1].ravel())
    return multiply_blocks(
        "grouped_matmul",
        Operands(rows, weights, scales, tiles.table),
        functools.partial(_each_block, parts, tiling, programs),
        out=jax.ShapeDtypeStruct((1, len(rows), columns), dtype),
        parts=parts,
        tiling=tiling,
        programs=programs,
        activation=activation,
    )[0]


def _each_block(
    parts: int, tiling: Tiling, programs: int, operands: Operands, program: Index, serve: Serve
) -> Index:
    """Serves a program's blocks tile by tile, up to the first tile that has no rows."""
    table, (_, columns, features) = operands.table, operands.weights.shape
    wide, steps = pl.cdiv(columns, tiling.columns), jnp.int32(tiling.steps(features))

    def has_rows(state: tuple[Index, Index]) -> Index:
        tile, last = div(state[0], wide), table.shape[0] - 1
        return (tile <= last) & (table[jnp.minimum(tile, last), 2] > 0)

    def turn(state: tuple[Index, Index]) -> tuple[Index, Index]:
        place, done = state
        group, row, count = (table[div(place, wide), field] for field in range(3))
        # The last block steps back to stay in bounds, and writes some values a second time.
        column = jnp.minimum(rem(place, wide) * tiling.columns, columns - tiling.columns)
        corner = (pl.multiple_of(row, PIECE), pl.multiple_of(column, PIECE))
        serve(Block(*corner, steps, matrix=group * parts, own_rows=count), done)
        return place + programs, done + steps

    return lax.while_loop(has_rows, turn, (program, jnp.int32(0)))[1]
