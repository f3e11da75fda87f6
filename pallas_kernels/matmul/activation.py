"""What a matmul does to its sums before it stores them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

type Sums = Float[Array, "rows columns"]

# GELU's usual approximation is x * sigmoid(x * (linear + cubic * x**2)).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class Activation(NamedTuple):
    """What a matmul applies to its sums.

    Two parts give `silu(first) * second`, and one part stays as it is, unless a field is set.
    """

    gelu: bool = False  # In place of SiLU.
    cap: float | None = None  # Squashes one part, to lie within this on either side of 0.

    def in_xla(self, sums: Sequence[Sums]) -> Sums:
        first, *second = sums
        if not second:
            return self.cap * jnp.tanh(first / self.cap) if self.cap else first
        gate = jax.nn.gelu(first.astype(jnp.float32)) if self.gelu else jax.nn.silu(first)
        return gate * second[0]

    def in_kernel(self, sums: Sequence[Sums]) -> Sums:
        """As `in_xla`, by `exp` alone: a GPU's own `tanh` has only 11 good bits."""
        first, *second = sums
        if not second and (cap := self.cap):
            # The minimum changes no value, but keeps the quotient from being fused into the sum.
            return cap - jnp.minimum(2 * cap / (1 + jnp.exp(first * (2 / cap))), 2 * cap)
        if not second:
            return first
        gate = first * (GELU_LINEAR + GELU_CUBIC * first * first) if self.gelu else first
        return first / (1 + jnp.exp(-gate)) * second[0]


SILU = Activation()
