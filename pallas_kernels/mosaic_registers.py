"""Operations on a Mosaic kernel's registers, for which Pallas would move values between threads.

Mosaic's interpreter cannot run them, so tests replace each with its equivalent in NumPy.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxtyping import Array, Bool, Float, Int, Int8, Integer, Shaped

from pallas_kernels.mosaic_parts import LANES, MATRIX, PER_ROW, WARPS

# A layout for bytes. Each of the four threads that share a row of `MATRIX` holds all of that row.
WHOLE_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 16), (16, 16), (8, 16))),
    warp_dims=(-6,),
    lane_dims=(-2, plgpu.Replicated(4)),
    vector_dim=-1,
)
_PTX_PAIRS = {"bfloat16": "bf16x2", "float16": "f16x2"}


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


def unpack(
    values: Integer[Array, "64 bytes"],
    scales: Sequence[Float[Array, "64"]],
    zeros: Sequence[Int8[Array, "64"]] | None,
) -> Float[Array, "64 features"]:
    """`Packed.dequantize`, from `WHOLE_ROWS` to `MATRIX`. Each group has its scales and zeros.

    `MATRIX` gives a thread one pair of every eight features, which is one byte of every word.
    """
    dtype, shape = scales[0].dtype, (len(values), 2 * values.shape[1])
    words_in_group = shape[1] // 8 // len(scales)
    code = (_e2m1_code if zeros is None else _int4_code)(dtype)

    def convert(_: Any, values: Any, *by_group: Sequence[Any]) -> Any:
        i32, pair = (
            ir.IntegerType.get_signless(32),
            ir.VectorType.get((2,), by_group[0][0].mlir_dtype),
        )
        own_byte = arith.remui(utils.thread_idx(), utils.c(4, i32))
        runs = values.registers.reshape(-1, 2)  # By 16 bytes, and by the thread's two rows.
        pairs = np.empty((shape[1] // 8, 2), object)
        for word, row in np.ndindex(pairs.shape):
            words = utils.bitcast(runs[word // 4, row], ir.VectorType.get((4,), i32))
            scale, *zero = (
                vector.extract(each[word // words_in_group].registers.flat[row], [], [0])
                for each in by_group
            )
            arguments = [vector.extract(words, [], [word % 4]), own_byte]
            arguments += [utils.bitcast(scale, ir.IntegerType.get_signless(16))]
            arguments += [arith.extsi(i32, each) for each in zero]
            bits = utils.inline_ptx(code, *arguments, result_types=i32)
            pairs[word, row] = utils.bitcast(bits, pair)
        layout = MATRIX.to_mgpu()
        registers = pairs.reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    by_group = [list(each) for each in (scales, zeros) if each is not None]
    types = (WHOLE_ROWS, *([PER_ROW] * len(scales) for _ in by_group))
    result = plgpu.ShapeDtypeStruct(shape, dtype, MATRIX)
    return plgpu.inline_mgpu(arg_types=types, return_type=result)(convert)(values, *by_group)


def _int4_code(dtype: Any) -> str:
    """PTX that turns byte `$2` of the word `$1` into two weights, with scale `$3` and zero `$4`.

    The byte is copied to both halves of a register, and each half keeps one nibble where it is.
    Read as subnormal floats, the halves are then multiples of their nibbles. Only the last product
    rounds. The assembler computes what depends on the group alone once, which leaves four
    instructions for each pair.
    """
    kind, limits = _PTX_PAIRS[dtype.name], jnp.finfo(dtype)
    large = 2.0 ** (limits.maxexp - 1)
    unit = float(limits.smallest_subnormal) * large  # What a nibble of 1 becomes.
    return f"""{{
        .reg .b32 selector, pair, factors, offset, scales;
        mad.lo.u32 selector, $2, 0x0101, 0x4040;
        mad.lo.s32 offset, $4, 0x10001, 0x80008;
        mov.b32 factors, {_as_pair(dtype, -large, -large)};
        mul.rn.{kind} offset, offset, factors;
        mov.b32 scales, {{$3, $3}};
        mov.b32 factors, {_as_pair(dtype, 1 / unit, 1 / unit)};
        mul.rn.{kind} scales, scales, factors;

        prmt.b32 pair, $1, 0, selector;
        lop3.b32 pair, pair, 0x00F0000F, 0x00800008, 0x6A;  // (pair & mask) ^ signs
        mov.b32 factors, {_as_pair(dtype, large, large / 16)};
        fma.rn.{kind} pair, pair, factors, offset;
        mul.rn.{kind} $0, pair, scales;
    }}"""


def _e2m1_code(dtype: Any) -> str:
    """As `_int4_code`, without a zero. Multiplying shifts each nibble's bits to their places."""
    kind, limits = _PTX_PAIRS[dtype.name], jnp.finfo(dtype)
    shift, bias = limits.nmant - 1, 2.0**-limits.minexp
    return f"""{{
        .reg .b32 selector, byte, pair, signs, factors;
        add.u32 selector, $2, 0x4440;
        prmt.b32 byte, $1, 0, selector;
        mul.lo.u32 pair, byte, {0x1001 << shift};
        and.b32 pair, pair, {0x70007 << shift};
        mul.lo.u32 signs, byte, 0x1001000;
        lop3.b32 pair, signs, 0x80008000, pair, 0xEA;  // (signs & mask) | pair
        mov.b32 factors, {_as_pair(dtype, bias, bias)};
        mul.rn.{kind} pair, pair, factors;
        mov.b32 factors, {{$3, $3}};
        mul.rn.{kind} $0, pair, factors;
    }}"""


def _as_pair(dtype: Any, low: float, high: float) -> str:
    return hex(np.array([low, high], dtype).view(np.uint32)[0])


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
