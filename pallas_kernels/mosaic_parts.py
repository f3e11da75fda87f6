"""What the Mosaic kernels share."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.slices import ALIGNMENT, Slice

type Ref = Any
type Index = Int[Array, ""]

MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
# A layout for shapes with fewer than 64 rows. Each thread holds only a few values of a row.
EIGHT_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (2, 64), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
WARPS, LANES = 4, 32
RefUnion: Any = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in jax 0.12.2.


def warp_rows(run: int) -> Any:
    """A layout that gives each row to one warp, whose lanes take `run` neighbours in turn."""
    tiling = plgpu.Tiling(((WARPS, LANES * run), (run,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def operand(dtype: DTypeLike, *shape: int, features: int = 0) -> Any:
    """Shared memory as the tensor cores read it. `features` is the width of its source."""
    itemsize = jnp.dtype(dtype).itemsize
    span = math.gcd(shape[-1], features, 128 // itemsize)
    transforms: list[Any] = [plgpu.TilingTransform((8, span))]  # type: ignore[abstract]
    if span * itemsize > 16:  # Narrower rows have no bank conflicts.
        transforms.append(plgpu.SwizzleTransform(span * itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def limit_registers(programs: int) -> None:
    """Limits the registers of a one-warpgroup program, so that this many share a multiprocessor."""
    # The assembler takes this instruction as a limit for the whole kernel.
    plgpu.set_max_registers(512 // programs // 8 * 8, action="increase")


def release_next_kernel() -> None:
    """Lets the next kernel start while this one runs (programmatic dependent launch).

    A kernel that calls this must call `wait_for_earlier_kernels` in every program.
    """
    plgpu.griddepcontrol_launch_dependents()


def wait_for_earlier_kernels() -> None:
    """Waits for their results. Until then, a thread may read only stored weights, and not write."""
    plgpu.griddepcontrol_wait()


def overlap_launch() -> None:
    """Both of the above, for a kernel that has nothing to do until its inputs are there."""
    release_next_kernel()
    wait_for_earlier_kernels()


def load(ref: Ref, layout: Any = MATRIX) -> Any:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, values: Shaped[Array, "..."], *, optimized: bool = False) -> None:
    """`ref[...] = values`, for a store that may be narrow or have bank conflicts.

    From 0.12 on, jax refuses those unless it is told to accept them. Pass `optimized` where the
    store is known to be neither, so that it gets the fastest instructions.
    """
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=optimized)
    else:
        ref[...] = values


def store_transposed(ref: Ref, values: Float[Array, "columns rows"], *, optimized: bool) -> None:
    values = plgpu.layout_cast(values.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    store(ref.transpose((1, 0)), values, optimized=optimized)


def finished(sums: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Keeps the compiler from using an accumulator's value early. Use it on every such read.

    Reading one waits for the tensor cores. But in jax 0.11.2 nothing ties the value to that wait,
    and the compiler may use it earlier, without its last products.
    """
    return lax.optimization_barrier(sums)


def vector_ref(vector: Any) -> Ref:
    """The flat reference to a kernel's `Vector` operand.

    A slice's start is a constant, so a kernel may call this before `wait_for_earlier_kernels`.
    """
    if not isinstance(vector, Slice):
        return vector
    return vector.whole.at[pl.ds(pl.multiple_of(vector.start[0], ALIGNMENT), vector.size)]


def load_row(ref: Ref) -> Float[Array, "features"]:
    """Loads a row in float32, spread over all of a warpgroup's threads."""
    layout = plgpu.Layout.WG_STRIDED(ref.shape, vec_size=math.gcd(ref.shape[0] // 128, 8))
    return load(ref, layout).astype(jnp.float32)


def filled(value: float, layout: Any, *shape: int) -> Float[Array, "..."]:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def column_numbers(layout: Any, rows: int, columns: int) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, (rows, columns), 1, layout=layout)


def across(per_row: Shaped[Array, "rows"], like: Any) -> Shaped[Array, "rows columns"]:
    return lax.broadcast_in_dim(per_row, like.shape, [0])


def down(per_column: Shaped[Array, "columns"], like: Any) -> Shaped[Array, "rows columns"]:
    return lax.broadcast_in_dim(per_column, like.shape, [1])


def div(number: Index, by: int) -> Index:
    """Divides a number that is not negative. `//` and `%` cost more, as they mind the signs."""
    return lax.div(number, jnp.int32(by))


def rem(number: Index, by: int) -> Index:
    return lax.rem(number, jnp.int32(by))
