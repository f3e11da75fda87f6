"""The dense matmul in Pallas Mosaic GPU, for Hopper.

Each program stays on its multiprocessor and takes one block of the result after another. Its last
warpgroup fetches, and the others multiply. Fetching runs ahead into the next block.

On an H200, multicast, programmatic dependent launch and prefetching to L2 gain nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import count_cores
from pallas_kernels.matmul.reference import Scales
from pallas_kernels.matmul.tiling import Tiling
from pallas_kernels.mosaic_parts import (
    PER_COLUMN,
    PER_ROW,
    Index,
    Ref,
    across,
    div,
    down,
    load,
    operand,
    rem,
)


class _Block(NamedTuple):
    row: Index
    column: Index
    split: Index
    first_step: Index
    steps: Index


@functools.partial(jax.jit, static_argnums=(3, 4))  # So that each shape is lowered once.
def matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "parts columns features"],
    scales: Scales,
    dtype: DTypeLike,
    tiling: Tiling,
) -> Float[Array, "splits rows columns"]:
    (parts, columns, _), stages = weights.shape, tiling.stages
    groups, height = tiling.warpgroups, max(tiling.rows, 64)  # One instruction takes 64 rows.
    programs = min(tiling.blocks(len(rows), columns), count_cores())
    if scales:
        scales = (jnp.pad(scales[0], (0, height - tiling.rows)), scales[1])
    return plgpu.kernel(
        functools.partial(_kernel, tiling=tiling, programs=programs),
        out_type=jax.ShapeDtypeStruct((tiling.splits, len(rows), columns), dtype),
        scratch_types={
            "left": operand(rows.dtype, stages, height, tiling.depth),
            "right": operand(rows.dtype, stages * parts, tiling.columns, tiling.depth),
            "result": plgpu.SMEM((groups, height // groups, tiling.piece), dtype, transforms=()),
            "filled": plgpu.Barrier(num_arrivals=1 + parts, num_barriers=stages),
            "freed": plgpu.Barrier(num_arrivals=groups, num_barriers=stages),
        },
        grid=(programs,),
        grid_names=("program",),
        num_threads=groups + 1,
        thread_name="warpgroup",
        kernel_name="gated_matmul" if parts == 2 else "matmul",
        # No thread both reads and writes a buffer, so the barriers above are enough.
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
    )(rows, weights, *scales)


def _kernel(
    rows_ref: Ref,
    weights_ref: Ref,
    *refs: Ref,
    left: Ref,
    right: Ref,
    result: Ref,
    filled: Ref,
    freed: Ref,
    tiling: Tiling,
    programs: int,
) -> None:
    *scale_refs, out_ref = refs
    parts, (groups, height, piece) = weights_ref.shape[0], result.shape
    stages, width, depth = tiling.stages, tiling.columns, tiling.depth
    group = lax.axis_index("warpgroup")
    each_block = functools.partial(_each_block, rows_ref.shape[0], weights_ref, tiling, programs)

    def fetch(block: _Block, done: Index) -> None:
        @pl.loop(jnp.int32(0), block.steps)
        def _(step: Index) -> None:
            stage, along = rem(done + step, stages), pl.ds((block.first_step + step) * depth, depth)
            pl.when(done + step >= stages)(lambda: plgpu.barrier_wait(freed.at[stage]))
            for part in range(parts):
                source = weights_ref.at[part, pl.ds(block.column, width), along]
                plgpu.copy_gmem_to_smem(source, right.at[stage * parts + part], filled.at[stage])
            source = rows_ref.at[pl.ds(block.row, tiling.rows), along]
            plgpu.copy_gmem_to_smem(source, left.at[stage, : tiling.rows], filled.at[stage])

    def multiply(block: _Block, done: Index) -> None:
        def free(step: Index) -> None:
            plgpu.barrier_arrive(freed.at[rem(done + step, stages)])

        def accumulate(*accumulators: Ref) -> list[Float[Array, "height width"]]:
            @pl.loop(jnp.int32(0), block.steps)
            def _(step: Index) -> None:
                stage = rem(done + step, stages)
                plgpu.barrier_wait(filled.at[stage])
                own = left.at[stage, pl.ds(group * height, height)]
                for part, accumulator in enumerate(accumulators):
                    plgpu.wgmma(accumulator, own, right.at[stage * parts + part].transpose((1, 0)))
                plgpu.wgmma_wait(parts)  # The step before this one is done with its buffers.
                pl.when(step > 0)(lambda: free(step - 1))

            return [accumulator[...] for accumulator in accumulators]

        sums = pl.run_scoped(accumulate, *[plgpu.ACC((height, width), jnp.float32)] * parts)
        free(block.steps - 1)
        store(block, sums)

    def store(block: _Block, sums: list[Float[Array, "height width"]]) -> None:
        row, stored = block.row + group * height, min(height, tiling.rows)
        if scale_refs:
            per_row = across(load(scale_refs[0].at[pl.ds(row, height)], PER_ROW), sums[0])
            for part in range(parts):
                per_column = load(scale_refs[1].at[part, pl.ds(block.column, width)], PER_COLUMN)
                sums[part] *= per_row * down(per_column, per_row)
        product = sums[0] / (1 + jnp.exp(-sums[0])) * sums[1] if parts == 2 else sums[0]
        product = product.astype(result.dtype)
        for start in (*range(0, width - piece, piece), width - piece):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            result[group] = product[:, start : start + piece]
            plgpu.commit_smem()
            target = out_ref.at[block.split, pl.ds(row, stored), pl.ds(block.column + start, piece)]
            plgpu.copy_smem_to_gmem(result.at[group, :stored], target)

    @pl.when(group == groups)
    def fetcher() -> None:
        if groups > 1:
            plgpu.set_max_registers(40, action="decrease")
        done = each_block(fetch)

        @pl.loop(jnp.maximum(done - stages, 0), done)
        def _(step: Index) -> None:  # Every arrival must be waited for.
            plgpu.barrier_wait(freed.at[rem(step, stages)])

    @pl.when(group < groups)
    def multiplier() -> None:
        if groups > 1:
            plgpu.set_max_registers(232, action="increase")
        each_block(multiply)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _each_block(
    rows: int,
    weights_ref: Ref,
    tiling: Tiling,
    programs: int,
    serve: Callable[[_Block, Index], None],
) -> Index:
    """Calls `serve` with each of this program's blocks and the steps before it. Returns all steps.

    Blocks that run side by side form a band of a few rows' height, so they share what they read.
    """
    (_, columns, features), program = weights_ref.shape, lax.axis_index("program")
    high, wide = pl.cdiv(rows, tiling.rows), pl.cdiv(columns, tiling.columns)
    band = high if high <= 12 else math.gcd(high, 8)

    def turn(index: Index, done: Index) -> Index:
        rest, places = program + index * programs, []
        for size in (band, wide, tiling.splits):
            places.append(rem(rest, size))
            rest = div(rest, size)
        row, column, split = places
        # The last block steps back to stay in bounds, and writes some values a second time.
        row = jnp.minimum((rest * band + row) * tiling.rows, rows - tiling.rows)
        column = jnp.minimum(column * tiling.columns, columns - tiling.columns)
        first, end = (div((split + i) * (features // tiling.depth), tiling.splits) for i in (0, 1))
        corner = (pl.multiple_of(row, 8), pl.multiple_of(column, 8))
        serve(_Block(*corner, split, first, end - first), done)
        return done + end - first

    turns = div(tiling.blocks(rows, columns) + programs - 1 - program, programs)
    return lax.fori_loop(jnp.int32(0), turns, turn, jnp.int32(0))
