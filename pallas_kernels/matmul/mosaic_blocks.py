"""The Mosaic kernel behind the dense and the grouped matmul, which only choose its blocks.

Each program stays on its multiprocessor and takes one block of the result after another. Its last
warpgroup fetches, and the others multiply. Fetching runs ahead into the next block.

A program can start while earlier kernels still run, and fetch its first weights meanwhile. On an
H200, multicast and prefetching to L2 gain nothing.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.mosaic_packed import PackedProduct
from pallas_kernels.matmul.mosaic_product import Block, Buffers, Operands, Product, Sums
from pallas_kernels.matmul.tiling import Tiling
from pallas_kernels.mosaic_parts import (
    Index,
    Ref,
    finished,
    release_next_kernel,
    rem,
    wait_for_earlier_kernels,
)

type Serve = Callable[[Block, Index], None]  # Takes a block, and the program's steps before it.
# Serves each of a program's blocks, and returns all their steps.
type EachBlock = Callable[[Operands, Index, Serve], Index]


def multiply_blocks(
    name: str,
    operands: Operands,
    each_block: EachBlock,
    *,
    out: jax.ShapeDtypeStruct,
    parts: int,
    tiling: Tiling,
    programs: int,
    activation: Activation,
    stored: bool = False,
) -> Float[Array, "splits rows columns"]:
    """`stored` is as for `matmul`. `each_block` may then read nothing from memory."""
    kind, stages = PackedProduct if tiling.packed else Product, tiling.stages

    def kernel(operands: Operands, out_ref: Ref, buffers: Buffers, filled: Ref, freed: Ref) -> None:
        product = kind(operands, out_ref, buffers, tiling, parts, lax.axis_index("warpgroup"))
        _run_program(product, filled, freed, each_block, activation, stored)

    fetches = 1 + kind.count_fetches(operands, parts)
    return plgpu.kernel(
        kernel,
        out_type=out,
        scratch_types={
            "buffers": kind.buffer_types(operands, tiling, parts, out.dtype),
            "filled": plgpu.Barrier(num_arrivals=fetches, num_barriers=stages),
            "freed": plgpu.Barrier(num_arrivals=tiling.warpgroups, num_barriers=stages),
        },
        grid=(programs,),
        grid_names=("program",),
        num_threads=tiling.warpgroups + 1,
        thread_name="warpgroup",
        kernel_name=f"gated_{name}" if parts == 2 else name,
        # No thread both reads and writes a buffer, so the barriers above are enough.
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
    )(operands)


def _run_program(
    product: Product,
    filled: Ref,
    freed: Ref,
    each_block: EachBlock,
    activation: Activation,
    stored: bool,
) -> None:
    operands, tiling, group = product.operands, product.tiling, product.group
    stages, groups, program = tiling.stages, tiling.warpgroups, lax.axis_index("program")

    release_next_kernel()

    def fetch(block: Block, done: Index) -> None:
        def fetch_weights(step: Index) -> None:
            stage = rem(done + step, stages)
            product.fetch_weights(block, step, stage, filled.at[stage])

        ahead = jnp.where(stored & (done == 0), jnp.minimum(block.steps, product.stages_ahead), 0)
        if stored:
            pl.loop(jnp.int32(0), ahead)(fetch_weights)
            wait_for_earlier_kernels()

        @pl.loop(jnp.int32(0), block.steps)
        def _(step: Index) -> None:
            stage = rem(done + step, stages)
            pl.when(done + step >= stages)(lambda: plgpu.barrier_wait(freed.at[stage]))
            pl.when(step >= ahead)(lambda: fetch_weights(step))
            along = pl.ds((block.first_step + step) * tiling.depth, tiling.depth)
            source = operands.rows.at[pl.ds(block.row, tiling.rows), along]
            target = product.buffers.rows.at[stage, : tiling.rows]
            plgpu.copy_gmem_to_smem(source, target, filled.at[stage])

    def multiply(block: Block, done: Index) -> None:
        def free(step: Index) -> None:
            plgpu.barrier_arrive(freed.at[rem(done + step, stages)])

        def accumulate(*accumulators: Ref) -> Sums:
            @pl.loop(jnp.int32(0), block.steps)
            def _(step: Index) -> None:
                stage = rem(done + step, stages)
                plgpu.barrier_wait(filled.at[stage])
                product.add_stage(stage, accumulators)
                pl.when(step > 0)(lambda: free(step - 1))

            return [finished(accumulator[...]) for accumulator in accumulators]

        scale = product.scaling(block)
        sums = pl.run_scoped(accumulate, *[plgpu.ACC(product.shape, jnp.float32)] * product.parts)
        free(block.steps - 1)
        product.write(block, activation.in_kernel(scale(sums)).astype(product.out_ref.dtype))

    @pl.when(group == groups)
    def fetcher() -> None:
        if groups > 1:
            plgpu.set_max_registers(40, action="decrease")
        if not stored:
            wait_for_earlier_kernels()
        done = each_block(operands, program, fetch)

        @pl.loop(jnp.maximum(done - stages, 0), done)
        def _(step: Index) -> None:  # Every arrival must be waited for.
            plgpu.barrier_wait(freed.at[rem(step, stages)])

    @pl.when(group < groups)
    def multiplier() -> None:
        if groups > 1:
            plgpu.set_max_registers(232, action="increase")
        wait_for_earlier_kernels()
        each_block(operands, program, multiply)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
