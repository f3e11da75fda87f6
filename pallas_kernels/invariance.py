"""Sums and matmuls in plain XLA whose result for a row does not depend on the number of rows.

XLA, cuBLAS and NCCL choose how to tile an operation from its whole shape. The tiling sets the order
of a sum, and floating-point addition is not associative.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

# A program that must be invariant is compiled with these options. By default, depending on the
# shapes, XLA skips a rounding to 16 bits between two operations, and has Triton compile a softmax.
COMPILER_OPTIONS = {
    "xla_allow_excess_precision": False,
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
}

_FLOAT32_BITS = 24
_EXPONENT_MASK = 0x7F800000
_SMALLEST_UNIT = 2.0**-80
# A GPU multiplies this many rows in about the time that it takes to read the weights.
_BLOCK_ROWS = 256
_LATENCY_BOUND_BYTES = 256 * 1024  # Below this, a second collective costs more than it saves.


def row_sum(terms: Float[Array, "*rows n"]) -> Float[Array, "*rows 1"]:
    """Sums along the last axis, and keeps it. On an accelerator, the order does not matter."""
    if jax.default_backend() == "cpu":
        return terms.sum(axis=-1, keepdims=True)
    return fixed_point_sum(terms.astype(jnp.float32)).astype(terms.dtype)


@jax.custom_jvp
def fixed_point_sum(terms: Float[Array, "*rows n"]) -> Float[Array, "*rows 1"]:
    """Sums each row in integers, whose addition is associative.

    Each term is written as a few digits, in a base so small that a row's digits cannot overflow an
    int32. There are enough digits for the error to stay below float32's rounding of the largest
    term. NaN and infinities give what they give in a plain sum.
    """
    count_bits = terms.shape[-1].bit_length()
    digit_bits = min(30 - count_bits, _FLOAT32_BITS - 1)
    highest, lowest = terms.max(axis=-1, keepdims=True), terms.min(axis=-1, keepdims=True)
    largest = jnp.maximum(highest, -lowest)
    # The unit is a power of two, so every product below is exact, whether or not XLA fuses it.
    exponent = jnp.maximum(largest, _SMALLEST_UNIT).view(jnp.int32) & _EXPONENT_MASK
    unit = exponent.view(jnp.float32)
    rest = terms * (_EXPONENT_MASK - (1 << 23) - exponent).view(jnp.float32)  # Times 1 / unit.
    total = jnp.zeros_like(largest)
    for place in range(1, math.ceil((_FLOAT32_BITS + count_bits) / digit_bits) + 1):
        rest *= 2.0**digit_bits
        digits = jnp.rint(rest)
        rest -= digits
        digit_sum = digits.astype(jnp.int32).sum(axis=-1, keepdims=True)
        total += digit_sum.astype(jnp.float32) * 2.0 ** (-place * digit_bits)
    return jnp.where(largest < 2.0**127, total * unit, highest + lowest)


@fixed_point_sum.defjvp
def _differentiate_plain_sum(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Training does not need a fixed order, so it takes the cheaper sum."""
    return primals[0].sum(axis=-1, keepdims=True), tangents[0].sum(axis=-1, keepdims=True)


def rounded(array: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Keeps XLA from fusing the product that made `array` into a later sum, as a multiply-add.

    On an accelerator, whether it does so can depend on the number of rows.
    """
    return array if jax.default_backend() == "cpu" else lax.optimization_barrier(array)


def device_sum(array: Shaped[Array, "*shape"], axes: tuple[str, ...]) -> Shaped[Array, "*shape"]:
    """`lax.psum`. On an accelerator, every element adds the devices' terms in the same order."""
    exact = lax.axis_size(axes) <= 2 or not jnp.issubdtype(array.dtype, jnp.floating)
    if exact or jax.default_backend() == "cpu":
        return lax.psum(array, axes)
    return ordered_device_sum(array, axes)


def ordered_device_sum(
    array: Float[Array, "*shape"], axes: tuple[str, ...]
) -> Float[Array, "*shape"]:
    """Moves the terms between devices, and adds them locally in float32, first device first.

    An all-reduce would start each element's sum on a device that depends on its place in the array.
    """

    def add(terms: Float[Array, "devices ..."]) -> Float[Array, "..."]:
        return functools.reduce(jnp.add, terms.astype(jnp.float32)).astype(array.dtype)

    if array.size * array.dtype.itemsize <= _LATENCY_BOUND_BYTES:
        return add(lax.all_gather(array, axes))
    # Each device sums one share, so no more bytes move than in an all-reduce.
    devices = lax.axis_size(axes)
    shares = jnp.pad(array.ravel(), (0, -array.size % devices)).reshape(devices, -1)
    own = add(lax.all_to_all(shares, axes, 0, 0))
    return lax.all_gather(own, axes, tiled=True)[: array.size].reshape(array.shape)


def in_fixed_blocks(
    multiply: Callable[..., Float[Array, "block columns"]], *operands: Float[Array, "rows ..."]
) -> Float[Array, "rows columns"]:
    """Applies a matmul to blocks of a fixed number of rows, so cuBLAS always picks one kernel.

    The program must leave its matmuls to cuBLAS, untuned and unmerged. XLA's own matmul kernels
    take in the padding, and so differ with the number of rows. Under jax 0.12, a call gets more
    workspace if it is in a loop or reads a slice, which can change cuBLAS's choice. So the blocks
    are unrolled, and each is an array of its own.
    """
    if jax.default_backend() == "cpu":
        return multiply(*operands)
    rows = len(operands[0])

    def block(operand: Float[Array, "rows ..."], start: int) -> Float[Array, "block ..."]:
        own = operand[start : start + _BLOCK_ROWS]
        widths = [(0, _BLOCK_ROWS - len(own))] + [(0, 0)] * (own.ndim - 1)
        return lax.optimization_barrier(jnp.pad(own, widths))

    starts = range(0, rows, _BLOCK_ROWS)
    products = [multiply(*(block(each, start) for each in operands)) for start in starts]
    return jnp.concatenate(products)[:rows]
