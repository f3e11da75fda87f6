"""The dense matmul in Pallas Mosaic GPU, for Hopper: which blocks each program takes."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import count_cores
from pallas_kernels.matmul.activation import SILU, Activation
from pallas_kernels.matmul.mosaic_blocks import Serve, multiply_blocks
from pallas_kernels.matmul.mosaic_product import Block, Operands
from pallas_kernels.matmul.packed import Packed
from pallas_kernels.matmul.tiling import PIECE, Tiling
from pallas_kernels.mosaic_parts import Index, div, rem
from pallas_kernels.slices import Vector


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))  # So that each shape is lowered once.
def matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "parts columns features"] | Packed,
    scales: tuple[Float[Array, "rows"], Vector] | tuple[()],
    dtype: DTypeLike,
    tiling: Tiling,
    activation: Activation = SILU,
    stored: bool = False,
) -> Float[Array, "splits rows columns"]:
    parts, columns, _ = weights.shape
    programs = min(tiling.blocks(len(rows), columns), count_cores())
    scales = scales and (scales[0], scales[1].reshape(parts * columns))
    if isinstance(weights, Packed):  # The kernel takes its scales and zeros by expert.
        weights = Packed(weights.values, *jax.tree.map(lambda each: each[None], weights[1:]))
    return multiply_blocks(
        "matmul",
        Operands(rows, weights, scales),
        functools.partial(_each_block, tiling, programs),
        out=jax.ShapeDtypeStruct((tiling.splits, len(rows), columns), dtype),
        parts=parts,
        tiling=tiling,
        programs=programs,
        activation=activation,
        stored=stored,
    )


def _each_block(
    tiling: Tiling, programs: int, operands: Operands, program: Index, serve: Serve
) -> Index:
    """Serves a program's blocks in turn.

    Blocks that run side by side form a band of a few rows' height, and share what they read.
    """
    rows, (_, columns, features) = operands.rows.shape[0], operands.weights.shape
    high, wide = pl.cdiv(rows, tiling.rows), pl.cdiv(columns, tiling.columns)
    band = high if high <= 12 else math.gcd(high, 8)

    steps, unit = tiling.steps(features), tiling.steps_per_unit(operands.rows.dtype.itemsize)

    def first_step(split: Index) -> Index:
        """A split starts at the same feature whatever the depth of a fetch."""
        return jnp.minimum(div(split * pl.cdiv(steps, unit), tiling.splits) * unit, steps)

    def turn(index: Index, done: Index) -> Index:
        rest, places = program + index * programs, []
        for size in (band, wide, tiling.splits):
            places.append(rem(rest, size))
            rest = div(rest, size)
        row, column, split = places
        # The last block steps back to stay in bounds, and writes some values a second time.
        row = jnp.minimum((rest * band + row) * tiling.rows, rows - tiling.rows)
        column = jnp.minimum(column * tiling.columns, columns - tiling.columns)
        first, end = first_step(split), first_step(split + 1)
        corner = (pl.multiple_of(row, PIECE), pl.multiple_of(column, PIECE))
        serve(Block(*corner, steps=end - first, first_step=first, split=split), done)
        return done + end - first

    turns = div(tiling.blocks(rows, columns) + programs - 1 - program, programs)
    return lax.fori_loop(jnp.int32(0), turns, turn, jnp.int32(0))
