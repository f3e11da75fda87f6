"""Multiplies rows by a dense layer's weights, which have 16 bits or fewer on the kernels."""

from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, count_cores, implementation
from pallas_kernels.invariance import in_fixed_blocks
from pallas_kernels.matmul import reference
from pallas_kernels.matmul.activation import SILU, Activation
from pallas_kernels.matmul.packed import Packed
from pallas_kernels.matmul.tiling import (
    PIECE,
    can_tile,
    can_tile_packed,
    choose_splits,
    choose_tiling,
)
from pallas_kernels.slices import Vector, read

__all__ = ["Activation", "Packed", "matmul"]


def matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "parts columns features"] | Packed,
    scales: tuple[Float[Array, "rows"], Vector] | tuple[()] = (),
    *,
    dtype: DTypeLike,
    backend: Backend,
    split: bool = False,
    activation: Activation = SILU,
    stored: bool = False,
) -> Float[Array, "splits rows columns"]:
    """Multiplies `rows` by each part of `weights`. `activation` joins two parts into one.

    Float8 operands come with the `scales` of both. With `split`, a kernel may return several
    partial sums, which lets a narrow matmul fill the card. Their number depends only on the
    weights' shape, so on both kernel backends a row's bits do not depend on the other rows.
    Float32 operands are left to XLA, which makes no such promise.

    `stored` promises that `weights` is an input of the program, and not something that it computes.
    Mosaic then starts to read them before the kernels ahead of it have finished.
    """
    (parts, columns, features), itemsize = weights.shape, rows.dtype.itemsize
    split = split and parts == 1
    narrow = itemsize <= 2 and (isinstance(weights, Packed) or rows.dtype == weights.dtype)
    read_scales: Any = tuple(map(read, scales))
    if backend == "triton" and narrow:
        module = implementation(__name__, backend)
        return module.matmul(rows, weights, read_scales, dtype, split, activation)
    on_mosaic = backend == "mosaic" and narrow
    group_size = weights.group_size if isinstance(weights, Packed) else 0
    if isinstance(weights, Packed) and not (
        on_mosaic and can_tile_packed(columns, features, group_size)
    ):
        weights, group_size, stored = weights.dequantize(rows.dtype), 0, False
    plain: Any = weights
    if not on_mosaic:
        return reference.matmul(rows, plain, read_scales, dtype, activation)[None]
    if not can_tile(columns, features, itemsize):

        def multiply(block: Float[Array, "block features"], *row_scales: Any) -> Any:
            own_scales: Any = (*row_scales, *read_scales[1:])
            return reference.matmul(block, plain, own_scales, dtype, activation)

        return in_fixed_blocks(multiply, rows, *scales[:1])[None]

    count, padding, cores = len(rows), -len(rows) % PIECE, count_cores()
    rows = jnp.pad(rows, ((0, padding), (0, 0)))
    if scales:
        scales = (jnp.pad(scales[0], (0, padding)), scales[1])
    splits = choose_splits(columns, features, itemsize, cores, group_size) if split else 1
    tiling = choose_tiling(
        len(rows),
        parts,
        columns,
        features,
        itemsize,
        splits,
        cores,
        jnp.dtype(dtype).itemsize,
        group_size,
    )
    module = implementation(__name__, backend)
    return module.matmul(rows, weights, scales, dtype, tiling, activation, stored)[:, :count]
