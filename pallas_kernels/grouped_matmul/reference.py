"""The grouped product in plain XLA: the CPU path, and the one that gradients take."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.grouped_matmul.tiling import Tiles


def grouped_matmul(
    rows: Float[Array, "tiles tile_rows features"],
    weights: Float[Array, "groups parts columns features"],
    tiles: Tiles,
) -> Float[Array, "tiles tile_rows columns"]:
    """A loop over tiles. `lax.ragged_dot` would multiply every row by every matrix."""

    @jax.checkpoint  # Or a gradient would keep a copy of the matrix for each tile.
    def one_tile(tile: tuple[Float[Array, "tile_rows features"], Int[Array, ""]]) -> Array:
        own, group = tile
        # A gather, unlike a slice, has a gradient that XLA can add up in place.
        [matrices] = weights[jnp.maximum(group, 0)[None]]
        first, *second = jnp.einsum(
            "rf,pcf->prc", own, matrices, precision="highest", preferred_element_type=jnp.float32
        )
        return (jax.nn.silu(first) * second[0] if second else first).astype(rows.dtype)

    return lax.map(one_tile, (rows, tiles))
