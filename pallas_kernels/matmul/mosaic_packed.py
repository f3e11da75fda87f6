"""How a program of the Mosaic matmul computes one block, from weights of four bits.

The weights are unpacked in registers, and the tensor cores take only their left operand from there.
So the block is computed transposed, and each warpgroup takes 64 of its columns.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import mosaic_registers
from pallas_kernels.matmul.mosaic_product import Block, Buffers, Operands, Product, piece_starts
from pallas_kernels.matmul.packed import Packed
from pallas_kernels.matmul.tiling import PACKED_COLUMNS, Tiling, groups_in_a_fetch
from pallas_kernels.mosaic_parts import (
    PER_ROW,
    Index,
    Ref,
    div,
    load,
    operand,
    store_transposed,
)


@dataclasses.dataclass(frozen=True)
class PackedProduct(Product):
    """A warpgroup's share of each block: all of its rows, and 64 of its columns.

    The weights' values are `[matrices, columns, bytes]`, and their scales and zeros are
    `[experts, groups, parts, columns]`.
    """

    @staticmethod
    def buffer_types(operands: Operands, tiling: Tiling, parts: int, dtype: DTypeLike) -> Buffers:
        (rows, weights, *_), stages = operands, tiling.stages
        values, (_, columns, features) = weights.values, weights.shape
        by_group = (stages, groups_in_a_fetch(tiling.depth, weights.group_size), parts)
        scales, zeros = jax.tree.map(
            lambda each: plgpu.SMEM((*by_group, tiling.columns), each.dtype, transforms=()),
            weights[1:],
        )
        shape = (stages * parts, tiling.columns, tiling.depth // 2)
        span = math.gcd(features, _run_length(tiling, parts))
        return Buffers(
            operand(rows.dtype, stages, tiling.rows, tiling.depth, features=span),
            Packed(operand(values.dtype, *shape, features=features // 2), scales, zeros),
            operand(dtype, tiling.warpgroups, tiling.piece, PACKED_COLUMNS, features=columns),
        )

    @staticmethod
    def count_fetches(operands: Operands, parts: int) -> int:
        return parts + 1 + (operands.weights.zeros is not None)

    @property
    def shape(self) -> tuple[int, int]:
        return PACKED_COLUMNS, self.tiling.rows

    @property
    def stages_ahead(self) -> int:
        """Unpacking is slower than fetching, and more stages would only delay the first rows."""
        return 2

    def fetch_weights(self, block: Block, step: Index, stage: Index, barrier: Ref) -> None:
        weights, buffers, depth = self.operands.weights, self.buffers.weights, self.tiling.depth
        columns, step = pl.ds(block.column, self.tiling.columns), block.first_step + step
        along = pl.ds(step * (depth // 2), depth // 2)
        for part in range(self.parts):
            source = weights.values.at[block.matrix + part, columns, along]
            plgpu.copy_gmem_to_smem(source, buffers.values.at[stage * self.parts + part], barrier)
        # Scales past the end arrive as zeros, which makes those weights zeros too.
        groups = pl.ds(div(step * depth, weights.group_size), buffers.scales.shape[1])
        expert = block.matrix // self.parts
        for source, target in zip(weights[1:], buffers[1:], strict=True):
            if source is not None:
                plgpu.copy_gmem_to_smem(
                    source.at[expert, groups, :, columns], target.at[stage], barrier
                )

    def add_stage(self, stage: Index, accumulators: Sequence[Ref]) -> None:
        run = _run_length(self.tiling, self.parts)
        for first in range(0, self.tiling.depth, run):
            rows = self.buffers.rows.at[stage, :, first : first + run].transpose((1, 0))
            for part, accumulator in enumerate(accumulators):
                self._add_product(accumulator, self._unpack(stage, part, first, run), rows)

    def write(self, block: Block, product: Float[Array, "columns rows"]) -> None:
        piece, result = self.tiling.piece, self.buffers.result.at[self.group]
        for start in piece_starts(self.tiling.rows, piece):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            store_transposed(result, product[:, start : start + piece], optimized=True)
            self.send(block, start, piece, self.group * PACKED_COLUMNS)

    def _add_product(self, accumulator: Ref, left: Float[Array, "64 run"], right: Ref) -> None:
        """Starts to add `left @ right`, and waits for the product before it.

        Mosaic's interpreter takes no operand in registers, so tests replace this method.
        """
        plgpu.wgmma(accumulator, left, right)
        plgpu.wgmma_wait(1)

    def _unpack(self, stage: Index, part: int, first: int, count: int) -> Float[Array, "64 count"]:
        """The warpgroup's weights for `count` of a stage's features."""
        buffers, size = self.buffers.weights, self.operands.weights.group_size
        own = pl.ds(self.group * PACKED_COLUMNS, PACKED_COLUMNS)
        # A swizzled row cannot be sliced. The compiler drops the loads that are not used.
        row = load(buffers.values.at[stage * self.parts + part, own], mosaic_registers.WHOLE_ROWS)
        groups = [start // size for start in range(first, first + count, math.gcd(count, size))]
        scales, zeros = jax.tree.map(
            lambda ref: [load(ref.at[stage, group, part, own], PER_ROW) for group in groups],
            buffers[1:],
        )
        return mosaic_registers.unpack(row[:, first // 2 : (first + count) // 2], scales, zeros)


def _run_length(tiling: Tiling, parts: int) -> int:
    """The features that are unpacked at once.

    A stage has at least two runs, so that one is unpacked while the tensor cores read the other.
    A tall block's sums leave registers only for short runs.
    """
    return min(tiling.depth * parts // 2, 128 if tiling.rows <= 64 else 64)
