"""`Slice`: a part of an array, which a Mosaic kernel can read in place.

If XLA took the slice, it would wrap the kernel in a CUDA graph of its own, whose launch could not
overlap with those of its neighbours. The start is an operand, so one kernel serves every slice.
"""

import math

import jax
from flax import struct
from jaxtyping import Array, Float, Int

ALIGNMENT = 64  # Every slice starts at a multiple of this.


@struct.dataclass
class Slice:
    whole: Float[Array, "values"]
    start: Int[Array, "1"]
    shape: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, *shape: int) -> "Slice":
        assert math.prod(shape) == self.size
        return Slice(self.whole, self.start, shape)


type Vector = Float[Array, "..."] | Slice


def read(vector: Vector) -> Float[Array, "..."]:
    """A vector's values, for XLA or for a kernel that takes no `Slice`."""
    if not isinstance(vector, Slice):
        return vector
    values = jax.lax.dynamic_slice_in_dim(vector.whole, vector.start[0], vector.size)
    return values.reshape(vector.shape)
