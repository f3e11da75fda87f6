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
from pallas_kernels.attention.mosaic_inputs import Inputs, Tile
from pallas_kernels.attention.shared_prefixes import Turns
from pallas_kernels.mosaic_parts import EIGHT_ROWS, Index, Ref, div, down, load, operand, rem, store

_MOVED_AT_ONCE = 4  # Keys of a branch whose loads overlap.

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


def _selectable(values: Any) -> Any:
    """Mosaic cannot select among 8-bit values. They convert to float32 and back exactly."""
    return values.astype(jnp.float32) if values.dtype.itemsize == 1 else values


@dataclasses.dataclass(frozen=True)
class Keys:
    """Fetches the keys and values of one sequence and KV head."""

    inputs: Inputs
    stages: Stages
    page_size: int
    sequence: Index
    head: Index
    first_column: Index | int = 0  # Of the values.
    turns: Turns | None = None  # For a joined tile. Its turns then take the place of steps.

    def find(self, step: Index) -> Found:
        per_step = KEYS_PER_STEP // self.inputs.pieces.shape[1]
        step, member = self.turns.locate(step) if self.turns else (step, 0)
        return [self._find_piece(step * per_step + part, member) for part in range(per_step)]

    def _find_piece(self, index: Index, member: Index | int = 0) -> tuple[Index, Index]:
        """Where the cache holds the keys and the values of a sequence's piece."""
        table, kv_heads = self.inputs.page_table, self.inputs.rows.shape[0]
        per_page = self.page_size // self.inputs.pieces.shape[1]
        page = table[self.sequence + member, jnp.minimum(div(index, per_page), table.shape[1] - 1)]
        keys = (page * kv_heads + self.head) * (2 * per_page) + rem(index, per_page)
        return keys, keys + per_page

    def _positions_piece(self, keys: Index) -> Index:
        """The positions of a piece of keys. They have one plane where the cache has two."""
        per_page = self.page_size // self.inputs.pieces.shape[1]
        return div(keys, 2 * per_page) * per_page + rem(keys, per_page)

    def fetch(self, stage: Index, found: Found) -> None:
        inputs, stages, piece = self.inputs, self.stages, self.inputs.pieces.shape[1]

        def copy(source: Ref, target: Ref) -> None:
            plgpu.copy_gmem_to_smem(source, target, stages.arrived.at[stage])

        for part, (keys, values) in enumerate(found):
            rows, columns = pl.ds(part * piece, piece), pl.ds(self.first_column, inputs.columns)
            copy(inputs.pieces.at[keys], stages.keys.at[stage, rows])
            copy(inputs.pieces.at[values, :, columns], stages.values.at[stage, rows])
        if inputs.scales is not None:
            [(keys, values)] = found
            copy(inputs.scales.at[keys], stages.scales.at[stage, 0])
            copy(inputs.scales.at[values], stages.scales.at[stage, 1])
            if inputs.positions is not None:
                own = self._positions_piece(keys)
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

    def move_branch(self, tile: Tile, step: Index, stage: Index) -> None:
        """Copies the keys and values of a branch over those of its block, in a fetched stage."""
        inputs, stages, piece = self.inputs, self.stages, self.inputs.pieces.shape[1]
        base = step * KEYS_PER_STEP
        first = jnp.maximum(tile.own_start - base, 0)
        end = jnp.minimum(tile.key_end - base, KEYS_PER_STEP)

        def locate(lane: Index) -> tuple[tuple[Index, Index], Index]:
            """The pieces that hold the key and the value for a row of the stage, and their row."""
            stored = base + lane + tile.displacement
            return self._find_piece(div(stored, piece)), rem(stored, piece)

        def move_rows(turn: Index) -> None:
            """Moves a few rows. A swizzled buffer can only be accessed eight rows at a time."""
            lane = turn * _MOVED_AT_ONCE
            window = pl.multiple_of(div(lane, 8) * 8, 8)
            lanes = [jnp.clip(lane + n, first, end - 1) for n in range(_MOVED_AT_ONCE)]
            places = [locate(each) for each in lanes]
            for plane, buffer in enumerate((stages.keys, stages.values)):
                target = buffer.at[stage, pl.ds(window, 8)]
                columns = pl.ds(self.first_column if plane else 0, buffer.shape[2])
                index = window + plgpu.broadcasted_iota(
                    jnp.int32, target.shape, 0, layout=EIGHT_ROWS
                )
                rows = _selectable(load(target, EIGHT_ROWS))
                for own, (pieces, row) in zip(lanes, places, strict=True):
                    moved = load(
                        inputs.pieces.at[pieces[plane], row, columns], EIGHT_ROWS.reduce(0)
                    )
                    rows = jnp.where(index == own, down(_selectable(moved), rows), rows)
                store(target, rows.astype(target.dtype))

        def move_scales(lane: Index) -> None:
            pieces, row = locate(lane)
            for plane in (0, 1):
                stages.scales[stage, plane, lane] = inputs.scales[pieces[plane], row]
            if inputs.positions is not None:
                position = inputs.positions[self._positions_piece(pieces[0]), row]
                stages.positions[stage, 0, lane] = position

        @pl.when((tile.displacement > 0) & (first < end))
        def _() -> None:
            turns = div(end + (_MOVED_AT_ONCE - 1), _MOVED_AT_ONCE)
            pl.loop(div(first, _MOVED_AT_ONCE), turns)(move_rows)
            if inputs.scales is not None:
                pl.loop(first, end)(move_scales)
            plgpu.commit_smem()

    @property
    def _count(self) -> int:
        return self.stages.keys.shape[0]

    def _fetch_before(self, end: Index, step: Index, found: Found) -> None:
        pl.when(step < end)(lambda: self.fetch(rem(step, self._count), found))
