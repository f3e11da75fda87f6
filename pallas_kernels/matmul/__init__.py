"""Multiplies rows by a dense layer's weights, in 16 bits or in float8."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, count_cores, implementation
from pallas_kernels.matmul import reference
from pallas_kernels.matmul.activation import SILU, Activation
from pallas_kernels.matmul.reference import Scales
from pallas_kernels.matmul.tiling import can_tile, choose_tiling

__all__ = ["Activation", "Scales", "matmul"]

_MOST_SPLITS = 8


def matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "parts columns features"],
    scales: Scales = (),
    *,
    dtype: DTypeLike,
    backend: Backend,
    split: bool = False,
    activation: Activation = SILU,
) -> Float[Array, "splits rows columns"]:
    """Multiplies `rows` by each part of `weights`. `activation` joins two parts into one.

    Float8 operands come with the `scales` of both. With `split`, a kernel may return several
    partial sums, which lets a narrow matmul fill the card. Triton takes only float8 operands, and
    Mosaic only shapes that it can tile. XLA's own matmul takes the rest.
    """
    (parts, columns, features), itemsize = weights.shape, rows.dtype.itemsize
    splits = _MOST_SPLITS if split and parts == 1 else 1
    if backend == "triton" and scales:
        module = implementation(__name__, backend)
        return module.matmul(rows, weights, scales, dtype, splits, activation)
    suits = rows.dtype == weights.dtype and itemsize <= 2
    if backend != "mosaic" or not suits or not can_tile(len(rows), columns, features, itemsize):
        return reference.matmul(rows, weights, scales, dtype, activation)[None]
    shape = (len(rows), parts, columns, features, itemsize)
    tiling = choose_tiling(*shape, splits, count_cores(), jnp.dtype(dtype).itemsize)
    return implementation(__name__, backend).matmul(
        rows, weights, scales, dtype, tiling, activation
    )
