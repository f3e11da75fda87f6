"""The grouped matmul in Pallas Mosaic GPU, for Hopper: one warpgroup to a block of the result.

A decoding step gives each matrix a few dozen rows, so its time goes into reading the weights. The
programs that share a tile run side by side, and find its rows in the L2 cache.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.grouped_matmul.tiling import PIECE, Tiles
from pallas_kernels.mosaic_parts import Ref, operand


class Blocks(NamedTuple):
    columns: int  # Of all parts together.
    depth: int  # Features that one fetch brings.
    stages: int  # Fetches in flight.


# By the rows in a tile. The first was the fastest of seven tried for SDAR-30B-A3B on an H200.
BLOCKS = {64: Blocks(columns=256, depth=64, stages=4), 128: Blocks(columns=128, depth=64, stages=3)}


def grouped_matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "groups parts columns features"],
    tiles: Tiles,
) -> Float[Array, "rows columns"]:
    """Columns and features must be multiples of 32."""
    tile_rows, (groups, parts, columns, features) = tiles.size, weights.shape
    blocks = BLOCKS[tile_rows]
    width = math.gcd(columns, blocks.columns // parts)
    depth = math.gcd(features, blocks.depth)
    stages = min(blocks.stages, features // depth)

    return plgpu.kernel(
        functools.partial(_kernel, parts=parts),
        out_type=jax.ShapeDtypeStruct((len(rows), columns), rows.dtype),
        scratch_types={
            "left": operand(rows.dtype, stages, tile_rows, depth),
            "right": operand(rows.dtype, stages * parts, width, depth),
            "result": operand(rows.dtype, tile_rows, width),
            "arrived": plgpu.Barrier(num_arrivals=1 + parts, num_barriers=stages),
        },
        grid=(len(tiles.table) * (columns // width),),
        grid_names=("block",),
        kernel_name="grouped_matmul",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(rows, weights.reshape(groups * parts, columns, features), tiles.table)


def _kernel(
    rows_ref: Ref,
    weights_ref: Ref,
    tiles_ref: Ref,
    out_ref: Ref,
    *,
    left: Ref,
    right: Ref,
    result: Ref,
    arrived: Ref,
    parts: int,
) -> None:
    (stages, tile_rows, depth), width = left.shape, result.shape[1]
    block, across = lax.axis_index("block"), jnp.int32(out_ref.shape[1] // width)
    tile, columns = lax.div(block, across), pl.ds(lax.rem(block, across) * width, width)
    group, first_row, count = (tiles_ref[tile, field] for field in range(3))
    first_piece, steps = lax.div(first_row, jnp.int32(PIECE)), rows_ref.shape[1] // depth
    own_rows = pl.ds(first_piece * PIECE, tile_rows)

    def fetch(step: Int[Array, ""] | int, stage: Int[Array, ""] | int) -> None:
        features, barrier = pl.ds(step * depth, depth), arrived.at[stage]
        plgpu.copy_gmem_to_smem(rows_ref.at[own_rows, features], left.at[stage], barrier)
        for part in range(parts):
            source = weights_ref.at[group * parts + part, columns, features]
            plgpu.copy_gmem_to_smem(source, right.at[stage * parts + part], barrier)

    def multiply(*accumulators: Ref) -> list[Float[Array, "tile_rows width"]]:
        @pl.loop(0, steps)
        def _(step: Int[Array, ""]) -> None:
            stage = lax.rem(step, jnp.int32(stages))
            plgpu.barrier_wait(arrived.at[stage])
            for part, accumulator in enumerate(accumulators):
                matrix = right.at[stage * parts + part].transpose((1, 0))
                plgpu.wgmma(accumulator, left.at[stage], matrix)
            plgpu.wgmma_wait(parts)  # The step before this one is done with its buffers.

            @pl.when((step > 0) & (step - 1 + stages < steps))
            def _() -> None:
                fetch(step - 1 + stages, lax.rem(step - 1, jnp.int32(stages)))

        return [accumulator[...] for accumulator in accumulators]

    def store(piece: int) -> None:
        target = out_ref.at[pl.ds((first_piece + piece) * PIECE, PIECE), columns]
        plgpu.copy_smem_to_gmem(result.at[pl.ds(piece * PIECE, PIECE)], target)

    @pl.when(count > 0)
    def serve_block() -> None:
        for stage in range(stages):
            fetch(stage, stage)
        first, *second = pl.run_scoped(multiply, *[plgpu.ACC(result.shape, jnp.float32)] * parts)
        product = first / (1 + jnp.exp(-first)) * second[0] if second else first
        result[...] = product.astype(result.dtype)
        plgpu.commit_smem()

        # Piece by piece, since the rest of the tile's rows belong to other groups.
        for piece in range(tile_rows // PIECE):
            pl.when(piece * PIECE < count)(functools.partial(store, piece))
        plgpu.wait_smem_to_gmem(0)
