"""How a matmul is cut into blocks. For a dense one, a model of its time chooses."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

PIECE = 8  # Mosaic copies rows in runs of this many.
PACKED_COLUMNS = 64  # The columns of 4-bit weights that one warpgroup multiplies.
_SHARED_BYTES = 226 * 1024
_REDUCTION_BYTES = 2048  # Mosaic's scratch for the sum that spreads the scales of a few rows.
_SPAN_BYTES = 128  # Of a row, in one fetch: what the swizzle covers.
_MOST_SPLITS = 8
_TYPICAL_ROWS = (8, 128, 256, 512, 640, 1024, 8192)  # The passes that `choose_splits` weighs.
_MOST_STAGES = 8
_TALLEST_PACKED = {1: 256, 2: 160}  # The rows whose sums fit in registers, by the number of parts.
_WIDEST_LONG_FETCH = 192  # Columns. Three stages of two spans each then fit in shared memory.

# In microseconds on one multiprocessor, for 16-bit operands. Fitted to an H200 under sustained
# load, where power sets the clock: so fetches cost time even though they overlap the matmuls.
_PER_PRODUCT = 2.3e-7
_PER_FETCHED_VALUE = 1.25e-5
_PER_WEIGHT_FROM_MEMORY = 6.3e-5
_PER_UNPACKED_WEIGHT = {1: 2.2e-5, 2: 1.7e-5}  # By the number of warpgroups.
_PACKED_SIZE = 0.3  # Of 4-bit weights with their scales, relative to 16 bits.
_PER_RESULT = 4e-5
_PER_BLOCK = 0.5


class Tiling(NamedTuple):
    rows: int
    columns: int  # Of each part.
    splits: int  # Blocks that share out the features, and each give a partial sum.
    depth: int  # Features that one fetch brings.
    stages: int  # Fetches in flight.
    piece: int  # Columns that one store takes, or rows if the weights are packed.
    packed: bool = False  # Whether the weights have four bits.

    @property
    def warpgroups(self) -> int:
        """How many warpgroups multiply."""
        if self.packed:
            return self.columns // PACKED_COLUMNS
        return 2 if self.rows > 64 else 1

    def steps(self, features: int) -> int:
        """The fetches along a row. The last may reach past its end, and brings zeros from there."""
        return -(-features // self.depth)

    def steps_per_unit(self, itemsize: int) -> int:
        """The fetches between two places at which the features may be split."""
        return _split_unit(itemsize, self.packed) // self.depth

    def blocks(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns) * self.splits


def can_tile(columns: int, features: int, itemsize: int) -> bool:
    return columns % PIECE == features * itemsize % (_SPAN_BYTES // 2) == 0


def can_tile_packed(columns: int, features: int, group_size: int) -> bool:
    """Copies move multiples of 16 bytes, and a register holds weights from a run of 8 features."""
    aligned = columns % 16 == features % 32 == group_size % 8 == 0
    return aligned and min(columns, features) >= PACKED_COLUMNS and group_size.bit_count() == 1


def groups_in_a_fetch(depth: int, group_size: int) -> int:
    """The groups whose scales one fetch brings. It takes two to fill a copy of 128 bytes."""
    return max(depth // group_size, 2)


def _split_unit(itemsize: int, packed: bool) -> int:
    """The features are split only at multiples of this, which is the deepest fetch."""
    return 2 * _SPAN_BYTES if packed else 2 * _SPAN_BYTES // itemsize


@functools.cache
def choose_splits(
    columns: int, features: int, itemsize: int, cores: int, group_size: int = 0
) -> int:
    """The number of partial sums that suits a weight best over passes of all sizes.

    It must not depend on the number of rows, since it sets the order of each row's sum.
    """

    def times(splits: int) -> list[float]:
        shapes = [(rows, 1, columns, features, itemsize) for rows in _TYPICAL_ROWS]
        tilings = (choose_tiling(*s, splits, cores, group_size=group_size) for s in shapes)
        return [_microseconds(t, *s, cores) for t, s in zip(tilings, shapes, strict=True)]

    most = min(max(features // _split_unit(itemsize, group_size > 0), 1), _MOST_SPLITS)
    return min(range(1, most + 1), key=lambda splits: math.prod(times(splits)))


@functools.cache
def choose_tiling(
    rows: int,
    parts: int,
    columns: int,
    features: int,
    itemsize: int,
    splits: int,
    cores: int,
    out_itemsize: int = 2,
    group_size: int = 0,
) -> Tiling:
    """The fastest tiling with this number of splits. All such tilings give the same bits.

    A `group_size` says that the weights have four bits. `itemsize` is that of the rows.
    """
    fitting: Sequence[Tiling | None]
    if group_size:
        heights = [*range(PIECE, min(rows, _TALLEST_PACKED[parts]) + 1, PIECE)]
        fitting = [
            _fit_packed(height, width, splits, parts, features, group_size)
            for height, width in itertools.product(heights, _packed_widths(columns))
        ]
    else:
        heights = [height for height in (128, 256) if height <= rows] or [min(rows, 64)]
        if rows > 64 and -(-rows // 128) * columns < 16 * cores:  # As for a router.
            heights.append(64)
        fitting = [
            _fit(height, width, splits, parts, features, itemsize, out_itemsize)
            for height, width in itertools.product(heights, range(8, min(columns, 256) + 1, 8))
        ]
    return min(
        filter(None, fitting),
        key=lambda tiling: _microseconds(tiling, rows, parts, columns, features, itemsize, cores),
    )


def _microseconds(
    tiling: Tiling, rows: int, parts: int, columns: int, features: int, itemsize: int, cores: int
) -> float:
    height, width = max(tiling.rows, 32 if tiling.packed else 64), parts * tiling.columns
    fetched = width * (_PACKED_SIZE if tiling.packed else 1)
    compute = _PER_PRODUCT * height * width + _PER_FETCHED_VALUE * (tiling.rows + fetched)
    memory = _PER_WEIGHT_FROM_MEMORY * fetched * tiling.rows / rows
    compute += tiling.packed * _PER_UNPACKED_WEIGHT[tiling.warpgroups] * width
    steps = -(-features // (tiling.depth * tiling.splits))
    block = steps * tiling.depth * itemsize / 2 * (compute**4 + memory**4) ** 0.25
    # Each partial sum is read again by the kernel that adds them up.
    block += _PER_BLOCK + _PER_RESULT * tiling.rows * width * (2 if tiling.splits > 1 else 1)
    return math.ceil(tiling.blocks(rows, columns) / cores) * block + 0.02 * tiling.splits


def widest_tiling(
    rows: int, parts: int, columns: int, features: int, itemsize: int, group_size: int = 0
) -> Tiling:
    """A tiling with few blocks of equal width, since each fetches the rows again."""
    if group_size:
        return _fit_packed(rows, _packed_widths(columns)[-1], 1, parts, features, group_size)
    blocks = -(-parts * columns // (_WIDEST_LONG_FETCH if rows <= 64 else 256))
    tiling = _fit(rows, -(-columns // (8 * blocks)) * 8, 1, parts, features, itemsize, 2)
    assert tiling is not None
    return tiling


def _fit(
    rows: int,
    columns: int,
    splits: int,
    parts: int,
    features: int,
    itemsize: int,
    out_itemsize: int,
) -> Tiling | None:
    """A tiling with as many buffers as shared memory holds. None if registers cannot hold it."""
    height, width = max(rows, 64), parts * columns
    depth = math.gcd(features, _SPAN_BYTES // itemsize)
    if rows <= 64 and width <= _WIDEST_LONG_FETCH and features * itemsize >= 2 * _SPAN_BYTES:
        depth = 2 * _SPAN_BYTES // itemsize  # Longer reads get more of the memory's bandwidth.
    if width > (192 if rows == 256 else 304):
        return None
    stage_bytes, column_bytes = (height + width) * depth * itemsize, height * out_itemsize
    room = _SHARED_BYTES - _REDUCTION_BYTES * (itemsize == 1 and rows < 64)
    stages = min((room - 32 * column_bytes) // stage_bytes, _MOST_STAGES)
    widest = (room - stages * stage_bytes) // column_bytes // 16 * 16
    pieces = -(-columns // widest)
    return Tiling(rows, columns, splits, depth, stages, -(-columns // (8 * pieces)) * 8)


def _packed_widths(columns: int) -> list[int]:
    return [width for width in (PACKED_COLUMNS, 2 * PACKED_COLUMNS) if width <= columns]


def _fit_packed(
    rows: int, columns: int, splits: int, parts: int, features: int, group_size: int
) -> Tiling:
    """As `_fit`, for weights of four bits. The rows take most of a stage in a tall block."""
    depth = 256 if rows <= 64 else 128 if rows <= 128 else 64
    depth, piece = min(depth, 1 << features.bit_length() - 1), min(rows, 64)
    weight_bytes = depth // 2 + 3 * groups_in_a_fetch(depth, group_size)
    stage_bytes = 2 * rows * depth + parts * columns * weight_bytes
    stages = min((_SHARED_BYTES - 2 * piece * columns) // stage_bytes, _MOST_STAGES)
    return Tiling(rows, columns, splits, depth, stages, piece, packed=True)
