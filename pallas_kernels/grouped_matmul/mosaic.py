"""The grouped product in Pallas Mosaic GPU, for Hopper: one warpgroup to a block of the result.

A decoding step gives each matrix a few dozen rows, so its time goes into reading the weights. The
programs that share a tile run side by side, and find its rows in the L2 cache.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.grouped_matmul.tiling import Tiles

type _Ref = Any


class Blocks(NamedTuple):
    columns: int  # Of all parts together.
    stages: int  # Fetches in flight.


# By the rows in a tile. Each leaves room for several programs in a multiprocessor.
BLOCKS = {64: Blocks(columns=128, stages=4), 128: Blocks(columns=128, stages=3)}


def grouped_matmul(
    rows: Float[Array, "tiles tile_rows features"],
    weights: Float[Array, "groups parts columns features"],
    tiles: Tiles,
) -> Float[Array, "tiles tile_rows columns"]:
    """Columns and features must be multiples of 32."""
    num_tiles, tile_rows, features = rows.shape
    groups, parts, columns, _ = weights.shape
    blocks = BLOCKS[tile_rows]
    width = next(n for n in (256, 128, 64, 32) if n * parts <= blocks.columns and not columns % n)
    depth = 32 if features % 64 else 64
    stages = min(blocks.stages, features // depth)

    def buffer(*shape: int) -> Any:
        span = min(shape[-1], 64)
        swizzled = (plgpu.TilingTransform((8, span)), plgpu.SwizzleTransform(2 * span))  # type: ignore[abstract]
        return plgpu.SMEM(shape, rows.dtype, transforms=swizzled)

    return plgpu.kernel(
        functools.partial(_kernel, parts=parts),
        out_type=jax.ShapeDtypeStruct((num_tiles, tile_rows, columns), rows.dtype),
        scratch_types={
            "left": buffer(stages, tile_rows, depth),
            "right": buffer(stages * parts, width, depth),
            "result": buffer(tile_rows, width),
            "arrived": plgpu.Barrier(num_arrivals=1 + parts, num_barriers=stages),
        },
        grid=(num_tiles * (columns // width),),
        grid_names=("block",),
        kernel_name="grouped_matmul",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(rows, weights.reshape(groups * parts, columns, features), tiles)


def _kernel(
    rows_ref: _Ref,
    weights_ref: _Ref,
    tiles_ref: _Ref,
    out_ref: _Ref,
    *,
    left: _Ref,
    right: _Ref,
    result: _Ref,
    arrived: _Ref,
    parts: int,
) -> None:
    (stages, _, depth), width = left.shape, result.shape[1]
    block, across = lax.axis_index("block"), jnp.int32(out_ref.shape[2] // width)
    tile, columns = lax.div(block, across), pl.ds(lax.rem(block, across) * width, width)
    group, steps = tiles_ref[tile], rows_ref.shape[2] // depth

    def fetch(step: Int[Array, ""] | int, stage: Int[Array, ""] | int) -> None:
        features, barrier = pl.ds(step * depth, depth), arrived.at[stage]
        plgpu.copy_gmem_to_smem(rows_ref.at[tile, :, features], left.at[stage], barrier)
        for part in range(parts):
            source = weights_ref.at[group * parts + part, columns, features]
            plgpu.copy_gmem_to_smem(source, right.at[stage * parts + part], barrier)

    def multiply(*accumulators: _Ref) -> list[Float[Array, "tile_rows width"]]:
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

    @pl.when(group >= 0)
    def serve_block() -> None:
        for stage in range(stages):
            fetch(stage, stage)
        first, *second = pl.run_scoped(multiply, *[plgpu.ACC(result.shape, jnp.float32)] * parts)
        product = first / (1 + jnp.exp(-first)) * second[0] if second else first
        result[...] = product.astype(result.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(result, out_ref.at[tile, :, columns])
        plgpu.wait_smem_to_gmem(0)
