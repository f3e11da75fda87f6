"""How a program of the Mosaic matmul computes one block, from weights of 16 bits or float8."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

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
    load,
    operand,
    store,
    vector_ref,
)

_MOST_SUMS_BESIDE_SCALES = 64 * 256  # In a warpgroup's registers.

type Sums = list[Float[Array, "height width"]]  # A warpgroup's accumulators, one for each part.


class Operands(NamedTuple):
    """Arrays outside the kernel, and their references inside."""

    rows: Ref  # [rows, features]
    weights: Any  # [matrices, columns, features], or `Packed`. A block's parts are neighbours.
    scales: tuple[Ref, ...]  # Of both, if they are in float8. Each is flat.
    table: Ref = None  # Whatever `EachBlock` needs.


class Block(NamedTuple):
    row: Index
    column: Index
    steps: Index
    first_step: Index | int = 0
    split: Index | int = 0
    matrix: Index | int = 0  # Of its first part.
    own_rows: Index | None = None  # If given, the rest belong to other blocks.


class Buffers(NamedTuple):
    """Shared memory. The first axis of the operands counts stages, and the result's warpgroups."""

    rows: Ref
    weights: Any
    result: Ref


@dataclasses.dataclass(frozen=True)
class Product:
    """A warpgroup's share of each block: some of its rows, and all of its columns."""

    operands: Operands
    out_ref: Ref
    buffers: Buffers
    tiling: Tiling
    parts: int
    group: Index  # The warpgroup.

    @staticmethod
    def buffer_types(operands: Operands, tiling: Tiling, parts: int, dtype: DTypeLike) -> Buffers:
        groups, height = tiling.warpgroups, max(tiling.rows, 64)  # One instruction takes 64 rows.
        narrow, features = operands.rows.dtype, operands.rows.shape[1]
        return Buffers(
            operand(narrow, tiling.stages, height, tiling.depth, features=features),
            operand(narrow, tiling.stages * parts, tiling.columns, tiling.depth, features=features),
            plgpu.SMEM((groups, height // groups, tiling.piece), dtype, transforms=()),
        )

    @staticmethod
    def count_fetches(operands: Operands, parts: int) -> int:
        """The copies that `fetch_weights` starts."""
        return parts

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of each accumulator."""
        return self.buffers.result.shape[1], self.tiling.columns

    @property
    def stages_ahead(self) -> int:
        """The stages whose weights may be fetched while earlier kernels still run."""
        return self.tiling.stages

    def fetch_weights(self, block: Block, step: Index, stage: Index, barrier: Ref) -> None:
        columns, depth = pl.ds(block.column, self.tiling.columns), self.tiling.depth
        along = pl.ds((block.first_step + step) * depth, depth)
        for part in range(self.parts):
            source = self.operands.weights.at[block.matrix + part, columns, along]
            target = self.buffers.weights.at[stage * self.parts + part]
            plgpu.copy_gmem_to_smem(source, target, barrier)

    def add_stage(self, stage: Index, accumulators: Sequence[Ref]) -> None:
        """Starts a stage's products. On return, the stage before is done with its buffers."""
        height = self.shape[0]
        own = self.buffers.rows.at[stage, pl.ds(self.group * height, height)]
        for part, accumulator in enumerate(accumulators):
            weights = self.buffers.weights.at[stage * self.parts + part]
            plgpu.wgmma(accumulator, own, weights.transpose((1, 0)))
        plgpu.wgmma_wait(self.parts)

    def scaling(self, block: Block) -> Callable[[Sums], Sums]:
        """A function that applies float8's scales to a block's sums. Call this before the sums."""
        if not self.operands.scales:
            return lambda sums: sums
        height, width = self.shape
        # Where registers have room for the scales, they come from memory beside the first fetch.
        has_room = height * self.parts * width <= _MOST_SUMS_BESIDE_SCALES
        early = self._load_scales(block) if has_room else None

        def scale(sums: Sums) -> Sums:
            of_rows, *of_parts = early or self._load_scales(block)
            per_row = across(_per_row(of_rows, height), sums[0])
            return [s * (per_row * down(own, s)) for s, own in zip(sums, of_parts, strict=True)]

        return scale

    def write(self, block: Block, product: Float[Array, "height width"]) -> None:
        (height, width), piece = self.shape, self.tiling.piece
        # Rows of a multiple of 32 values share banks, and only equal pieces can be swizzled.
        conflict_free = piece % 32 > 0 or width % piece == 0
        result = self.buffers.result.at[self.group]
        for start in piece_starts(width, piece):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            store(result, product[:, start : start + piece], optimized=conflict_free)
            self.send(block, self.group * height, min(height, self.tiling.rows), start)

    def send(self, block: Block, row: Index | int, count: int, column: Index | int) -> None:
        """Copies `count` rows of the warpgroup's result to this row and column of the block."""
        plgpu.commit_smem()
        result = self.buffers.result
        columns = pl.ds(block.column + column, result.shape[2])

        def copy(first: Index | int, count: int) -> None:
            rows = pl.ds(block.row + row + first, count)
            source = result.at[self.group, pl.ds(first, count)]
            plgpu.copy_smem_to_gmem(source, self.out_ref.at[block.split, rows, columns])

        if block.own_rows is None:
            copy(0, count)
        else:
            pieces = div(jnp.clip(block.own_rows - row, 0, count) + (PIECE - 1), PIECE)
            pl.loop(jnp.int32(0), pieces)(lambda index: copy(index * PIECE, PIECE))

    def _load_scales(self, block: Block) -> list[Float[Array, "..."]]:
        """The scales of a block's rows, and of each part's columns."""
        (of_rows, of_columns), (height, width) = self.operands.scales, self.shape
        rows = of_rows.at[pl.ds(block.row + self.group * height, min(height, self.tiling.rows))]
        of_columns, columns = vector_ref(of_columns), self.out_ref.shape[2]
        starts = ((block.matrix + part) * columns + block.column for part in range(self.parts))
        own = (of_columns.at[pl.ds(pl.multiple_of(start, PIECE), width)] for start in starts)
        # Mosaic loads per-row values only 64 at a time.
        layout = PER_ROW if self.tiling.rows >= height else PER_COLUMN
        return [load(rows, layout), *(load(each, PER_COLUMN) for each in own)]


def piece_starts(size: int, piece: int) -> list[int]:
    """Where the pieces that cover `size` start. The last one steps back to stay in bounds."""
    return [*range(0, size - piece, piece), size - piece]


def _per_row(values: Float[Array, "rows"], height: int) -> Float[Array, "height"]:
    """One value for each row of a block, and 0 for rows past the end of `values`.

    Fewer than `height` come laid out per column, and each row picks its own off the diagonal.
    """
    if len(values) == height:
        return values
    shape = (height, len(values))
    row, column = (plgpu.broadcasted_iota(jnp.int32, shape, n, layout=MATRIX) for n in (0, 1))
    return jnp.where(row == column, down(values, row), 0).sum(axis=1)
