"""Products in which each row has its own choice among several matrices, as experts need."""

import jax
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, implementation
from pallas_kernels.grouped_matmul import reference
from pallas_kernels.grouped_matmul.tiling import Tiles, Tiling, sort_into_tiles

__all__ = ["Tiles", "Tiling", "grouped_matmul", "sort_into_tiles"]


def grouped_matmul(
    rows: Float[Array, "rows features"],
    weights: Float[Array, "groups parts columns features"],
    tiles: Tiles,
    scales: Float[Array, "groups parts columns"] | None = None,
    *,
    backend: Backend,
) -> Float[Array, "rows columns"]:
    """Each row times its group's matrix. The result of a spare row is unspecified.

    With two parts it returns `silu(first product) * second product`. The reference is
    differentiable. Float8 weights come with `scales`, and the rows stay as they are.
    """
    if backend == "xla":
        return reference.grouped_matmul(rows, weights, tiles, scales)
    if scales is not None:
        # The kernels read no float8. The barrier keeps XLA from widening many layers at once.
        rows, weights = jax.lax.optimization_barrier((rows, weights))
        weights = (weights.astype(scales.dtype) * scales[..., None]).astype(rows.dtype)
    return implementation(__name__, backend).grouped_matmul(rows, weights, tiles)
