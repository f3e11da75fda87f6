"""The dense matmul in plain XLA: the CPU path, and cuBLAS on a GPU."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matmul.activation import Activation

type Scales = tuple[Float[Array, "rows"], Float[Array, "parts columns"]] | tuple[()]


def matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "parts columns features"],
    scales: Scales,
    dtype: DTypeLike,
    activation: Activation,
) -> Float[Array, "rows columns"]:
    # By default a GPU rounds float32 operands to 10 bits.
    precision = "highest" if rows.dtype == jnp.float32 else None
    matrix = weights.reshape(-1, weights.shape[-1])
    wide = jnp.float32 if scales else dtype
    out = jnp.einsum("ri,oi->ro", rows, matrix, precision=precision, preferred_element_type=wide)
    out = out.reshape(len(rows), *weights.shape[:-1])
    if scales:
        out *= scales[0][:, None, None] * scales[1][None]
    return activation.in_xla(jnp.unstack(out, axis=1)).astype(dtype)
