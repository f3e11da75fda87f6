"""The Mosaic kernel behind the dense and the grouped matmul, which only choose its blocks.

Each program stays on its multiprocessor and takes one block of the result after another. Its last
warpgroup fetches, and the others multiply. Fetching runs ahead into the next block.

A program can start while earlier kernels still run, and fetch its first weights meanwhile. On an
H200, multicast and prefetching to L2 gain nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.tiling import PIECE, Tiling
from pallas_kernels.mosaic_parts import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    Index,
    Ref,
    across,
    div,
    down,
    finished,
    load,
    operand,
    release_next_kernel,
    rem,
    store,
    wait_for_earlier_kernels,
)

_MOST_SUMS_BESIDE_SCALES = 64 * 256  # In a warpgroup's registers.


class Operands(NamedTuple):
    """Arrays outside the kernel, and their references inside."""

    rows: Ref  # [rows, features]
    weights: Ref  # [matrices, columns, features]. A block's parts are neighbours.
    scales: tuple[Ref, ...]  # Of both, if they are in float8.
    table: Ref = None  # Whatever `EachBlock` needs.


class Block(NamedTuple):
    row: Index
    column: Index
    steps: Index
    first_step: Index | int = 0
    split: Index | int = 0
    matrix: Index | int = 0  # Of its first part.
    own_rows: Index | None = None  # If given, the rest belong to other blocks.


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
    groups, height = tiling.warpgroups, max(tiling.rows, 64)  # One instruction takes 64 rows.
    stages, rows = tiling.stages, operands.rows
    buffers = functools.partial(operand, rows.dtype, features=rows.shape[1])
    return plgpu.kernel(
        functools.partial(
            _kernel, each_block=each_block, tiling=tiling, activation=activation, stored=stored
        ),
        out_type=out,
        scratch_types={
            "left": buffers(stages, height, tiling.depth),
            "right": buffers(stages * parts, tiling.columns, tiling.depth),
            "result": plgpu.SMEM(
                (groups, height // groups, tiling.piece), out.dtype, transforms=()
            ),
            "filled": plgpu.Barrier(num_arrivals=1 + parts, num_barriers=stages),
            "freed": plgpu.Barrier(num_arrivals=groups, num_barriers=stages),
        },
        grid=(programs,),
        grid_names=("program",),
        num_threads=groups + 1,
        thread_name="warpgroup",
        kernel_name=f"gated_{name}" if parts == 2 else name,
        # No thread both reads and writes a buffer, so the barriers above are enough.
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
    )(operands)


def _kernel(
    operands: Operands,
    out_ref: Ref,
    *,
    left: Ref,
    right: Ref,
    result: Ref,
    filled: Ref,
    freed: Ref,
    each_block: EachBlock,
    tiling: Tiling,
    activation: Activation,
    stored: bool,
) -> None:
    stages, width, depth = tiling.stages, tiling.columns, tiling.depth
    parts, (groups, height, piece) = right.shape[0] // stages, result.shape
    program, group = lax.axis_index("program"), lax.axis_index("warpgroup")

    release_next_kernel()

    def fetch(block: Block, done: Index) -> None:
        def place(step: Index) -> tuple[Index, Any]:
            return rem(done + step, stages), pl.ds((block.first_step + step) * depth, depth)

        def fetch_weights(step: Index) -> None:
            stage, along = place(step)
            for part in range(parts):
                source = operands.weights.at[block.matrix + part, pl.ds(block.column, width), along]
                plgpu.copy_gmem_to_smem(source, right.at[stage * parts + part], filled.at[stage])

        ahead = jnp.where(stored & (done == 0), jnp.minimum(block.steps, stages), 0)
        if stored:
            pl.loop(jnp.int32(0), ahead)(fetch_weights)
            wait_for_earlier_kernels()

        @pl.loop(jnp.int32(0), block.steps)
        def _(step: Index) -> None:
            stage, along = place(step)
            pl.when(done + step >= stages)(lambda: plgpu.barrier_wait(freed.at[stage]))
            pl.when(step >= ahead)(lambda: fetch_weights(step))
            source = operands.rows.at[pl.ds(block.row, tiling.rows), along]
            plgpu.copy_gmem_to_smem(source, left.at[stage, : tiling.rows], filled.at[stage])

    def multiply(block: Block, done: Index) -> None:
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

            return [finished(accumulator[...]) for accumulator in accumulators]

        # Where registers have room for the scales, they come from memory beside the first fetch.
        early = operands.scales and height * parts * width <= _MOST_SUMS_BESIDE_SCALES
        scales = load_scales(block) if early else None
        sums = pl.run_scoped(accumulate, *[plgpu.ACC((height, width), jnp.float32)] * parts)
        free(block.steps - 1)
        if operands.scales:
            of_rows, *of_parts = scales or load_scales(block)
            per_row = across(_per_row(of_rows, height), sums[0])
            sums = [s * (per_row * down(own, s)) for s, own in zip(sums, of_parts, strict=True)]
        write(block, sums)

    def load_scales(block: Block) -> list[Float[Array, "..."]]:
        """The scales of a block's rows, and of each part's columns."""
        of_rows, of_columns = operands.scales
        rows = of_rows.at[pl.ds(block.row + group * height, min(height, tiling.rows))]
        own = (of_columns.at[block.matrix + n, pl.ds(block.column, width)] for n in range(parts))
        # Mosaic loads per-row values only 64 at a time.
        layout = PER_ROW if tiling.rows >= height else PER_COLUMN
        return [load(rows, layout), *(load(each, PER_COLUMN) for each in own)]

    def write(block: Block, sums: list[Float[Array, "height width"]]) -> None:
        product = activation.in_kernel(sums).astype(result.dtype)
        # Rows of a multiple of 32 values share banks, and only equal pieces can be swizzled.
        conflict_free = piece % 32 > 0 or width % piece == 0
        for start in (*range(0, width - piece, piece), width - piece):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            store(result.at[group], product[:, start : start + piece], optimized=conflict_free)
            plgpu.commit_smem()
            send(block, pl.ds(block.column + start, piece))

    def send(block: Block, columns: Any) -> None:
        def copy(first: Index | int, count: int) -> None:
            rows = pl.ds(block.row + group * height + first, count)
            source = result.at[group, pl.ds(first, count)]
            plgpu.copy_smem_to_gmem(source, out_ref.at[block.split, rows, columns])

        if block.own_rows is None:
            copy(0, min(height, tiling.rows))
        else:
            pieces = div(jnp.clip(block.own_rows - group * height, 0, height) + (PIECE - 1), PIECE)
            pl.loop(jnp.int32(0), pieces)(lambda index: copy(index * PIECE, PIECE))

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


def _per_row(values: Float[Array, "rows"], height: int) -> Float[Array, "height"]:
    """One value for each row of a block, and 0 for rows past the end of `values`.

    Fewer than `height` come laid out per column, and each row picks its own off the diagonal.
    """
    if len(values) == height:
        return values
    shape = (height, len(values))
    row, column = (plgpu.broadcasted_iota(jnp.int32, shape, n, layout=MATRIX) for n in (0, 1))
    return jnp.where(row == column, down(values, row), 0).sum(axis=1)
