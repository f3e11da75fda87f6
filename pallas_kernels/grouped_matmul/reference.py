"""The grouped matmul in plain XLA: the CPU path, and the one that gradients take."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.grouped_matmul.tiling import Tiles


def grouped_matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "groups parts columns features"],
    tiles: Tiles,
    scales: Float[Array, "groups parts columns"] | None = None,
) -> Float[Array, "rows columns"]:
    """A loop over tiles. `lax.ragged_dot` would multiply every row by every matrix."""

    @jax.checkpoint  # Or a gradient would keep a copy of the matrix for each tile.
    def one_tile(tile: tuple[Float[Array, "tile_rows features"], Int[Array, ""]]) -> Array:
        own, group = tile
        # A gather, unlike a slice, has a gradient that XLA can add up in place.
        [matrices] = weights[group[None]]
        options: Any = {"precision": "highest", "preferred_element_type": jnp.float32}
        if scales is None:
            products = jnp.einsum("rf,pcf->prc", own, matrices, **options)
        else:
            products = jnp.einsum("rf,pcf->prc", own, matrices.astype(own.dtype), **options)
            products *= scales[group][:, None]
        first, *second = products
        return (jax.nn.silu(first) * second[0] if second else first).astype(rows.dtype)

    by_tile = rows.reshape(-1, tiles.size, rows.shape[1])
    return lax.collapse(lax.map(one_tile, (by_tile, tiles.table[:, 0])), 0, 2)
