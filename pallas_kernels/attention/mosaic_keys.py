"""How keys and values get from the cache into shared memory, one step's worth at a time."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.attention.layout import KEYS_PER_STEP
from pallas_kernels.attention.mosaic_inputs import Inputs
from pallas_kernels.mosaic_parts import Index, Ref, div, operand, rem

type Found = list[tuple[Index, Index]]  # For each piece of a step: the keys', and the values'.


class Stages(NamedTuple):
    """Shared memory for several steps' keys and values, and a barrier for each step."""

    keys: Ref
    values: Ref
    arrived: Ref
    scales: Ref = None  # These two are as in `Float8Pages`.
    positions: Ref = None

    @classmethod
    def for_cache(cls, inputs: Inputs, count: int) -> "Stages":
        """The scratch types for `count` stages of this cache."""
        extras = [
            None
            if array is None
            else plgpu.SMEM((count, n, KEYS_PER_STEP), array.dtype, transforms=())
            for array, n in ((inputs.scales, 2), (inputs.positions, 1))
        ]
        copies = 2 * KEYS_PER_STEP // inputs.pieces.shape[1]
        copies += sum(each.shape[1] for each in extras if each is not None)
        arrived = plgpu.Barrier(num_arrivals=copies, num_barriers=count)
        return cls(*buffer_types(inputs, inputs.pieces.dtype, count), arrived, *extras)


def buffer_types(inputs: Inputs, dtype: DTypeLike, count: int) -> tuple[Any, Any]:
    """Shared memory for the keys of `count` steps, and for a program's columns of their values."""
    rows = (count, KEYS_PER_STEP)
    return operand(dtype, *rows, inputs.pieces.shape[2]), operand(dtype, *rows, inputs.columns)


@dataclasses.dataclass(frozen=True)
class Keys:
    """Fetches the keys and values of one sequence and KV head."""

    inputs: Inputs
    stages: Stages
    page_size: int
    sequence: Index
    head: Index
    first_column: Index | int = 0  # Of the values.

    def find(self, step: Index) -> Found:
        table, kv_heads = self.inputs.page_table, self.inputs.rows.shape[0]
        piece = self.inputs.pieces.shape[1]
        per_step, per_page = KEYS_PER_STEP // piece, self.page_size // piece
        found = []
        for index in (step * per_step + part for part in range(per_step)):
            page = table[self.sequence, jnp.minimum(div(index, per_page), table.shape[1] - 1)]
            keys = (page * kv_heads + self.head) * (2 * per_page) + rem(index, per_page)
            found.append((keys, keys + per_page))
        return found

    def fetch(self, stage: Index, found: Found) -> None:
        inputs, stages, piece = self.inputs, self.stages, self.inputs.pieces.shape[1]

        def copy(source: Ref, target: Ref) -> None:
            plgpu.copy_gmem_to_smem(source, target, stages.arrived.at[stage])

        for part, (keys, values) in enumerate(found):
            rows, columns = pl.ds(part * piece, piece), pl.ds(self.first_column, inputs.columns)
            copy(inputs.pieces.at[keys], stages.keys.at[stage, rows])
            copy(inputs.pieces.at[values, :, columns], stages.values.at[stage, rows])
        if inputs.scales is not None:
            [(keys, values)], per_page = found, self.page_size // piece
            copy(inputs.scales.at[keys], stages.scales.at[stage, 0])
            copy(inputs.scales.at[values], stages.scales.at[stage, 1])
            if inputs.positions is not None:  # They have one plane where the rest have two.
                own = div(keys, 2 * per_page) * per_page + rem(keys, per_page)
                copy(inputs.positions.at[own], stages.positions.at[stage, 0])

    def start(self, first: Index, end: Index) -> None:
        """Fills the stages, for a warpgroup that reads these steps itself."""
        for step, found in [(first + i, self.find(first + i)) for i in range(self._count)]:
            self._fetch_before(end, step, found)

    @contextlib.contextmanager
    def stage_of(self, step: Index, end: Index) -> Iterator[Index]:
        """Waits for a step's stage, and afterwards refills it. Call `start` first."""
        stage, later = rem(step, self._count), step + self._count
        found = self.find(later)  # Well before it is needed.
        plgpu.barrier_wait(self.stages.arrived.at[stage])
        yield stage
        self._fetch_before(end, later, found)

    @property
    def _count(self) -> int:
        return self.stages.keys.shape[0]

    def _fetch_before(self, end: Index, step: Index, found: Found) -> None:
        pl.when(step < end)(lambda: self.fetch(rem(step, self._count), found))
