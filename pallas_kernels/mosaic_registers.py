"""Two operations on a Mosaic kernel's registers, for which Pallas would go through shared memory.

Mosaic's interpreter cannot run them, so tests replace each with its one line of NumPy.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels.mosaic_parts import LANES, MATRIX, WARPS


def any_above(array: Float[Array, "rows columns"], limit: float) -> Bool[Array, ""]:
    """`(array > limit).any()` for the layout `MATRIX`, by a vote of the warpgroup's threads."""

    def vote(_: Any, given: Any) -> Any:
        own = functools.reduce(arith.ori, (given > limit).registers.flat)
        own = vector.reduction(own.type.element_type, vector.CombiningKind.OR, own)
        ptx, barrier = "bar.red.or.pred $0, $1, 128, $2;", utils.warpgroup_barrier_idx(sync=False)
        found = utils.inline_ptx(
            ptx, barrier, own, result_types=own.type, has_side_effects=True, convergent=True
        )
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    result = plgpu.ShapeDtypeStruct((), np.dtype(bool), plgpu.Layout.WG_SPLAT(()))
    return plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)(vote)(array)


def reorder(
    array: Shaped[Array, "rows columns"], order: Callable[[Any], Any], before: Any, after: Any
) -> Shaped[Array, "other_rows other_columns"]:
    """`order(array)`, from the layout `before` to `after`. `order` may only reshape and transpose.

    Every thread must keep its own values, so this costs next to nothing.
    """
    numbers = np.arange(array.size).reshape(array.shape)
    old, new = _held(numbers, before.to_mgpu()), _held(order(numbers), layout := after.to_mgpu())
    sources = [old[0].tolist().index(number) for number in new[0]]
    assert (old[:, sources] == new).all(), "a value would have to change threads"
    shape = jax.eval_shape(order, array).shape

    def pick(_: Any, given: Any) -> Any:
        run, registers = given.layout.vector_length, given.registers.ravel()
        values = [vector.extract(registers[n // run], [], [n % run]) for n in sources]
        run, picked = layout.vector_length, np.empty(layout.registers_shape(shape), object)
        kind = ir.VectorType.get((run,), given.mlir_dtype)
        for index in range(picked.size):
            picked.flat[index] = vector.from_elements(kind, values[index * run : (index + 1) * run])
        return mgpu.FragmentedArray(_registers=picked, _layout=layout, _is_signed=None)

    result = plgpu.ShapeDtypeStruct(shape, array.dtype, after)
    return plgpu.inline_mgpu(arg_types=(before,), return_type=result)(pick)(array)


def _held(numbers: Int[np.ndarray, "rows columns"], layout: Any) -> Int[np.ndarray, "threads n"]:
    """The numbers that each thread holds, in the order of its registers."""
    for tile in layout.tiling.tiles:
        lead, rank = numbers.shape[: -len(tile)], len(tile)
        cut = [(size // own, own) for size, own in zip(numbers.shape[-rank:], tile, strict=True)]
        numbers = numbers.reshape(*lead, *np.ravel(cut))
        numbers = np.moveaxis(numbers, range(1 - 2 * rank, 0, 2), range(-rank, 0))
    threads = (*layout.warp_dims, *layout.lane_dims)
    numbers = np.moveaxis(numbers, (*threads, layout.vector_dim), (*range(len(threads)), -1))
    return numbers.reshape(WARPS * LANES, -1)
