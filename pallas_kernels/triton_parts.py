"""What the Triton kernels share. They read float8 as bytes, since Ampere has no such type."""

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import lax
from jaxtyping import Array, Float, UInt8


def as_bytes(array: Float[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    return lax.bitcast_convert_type(array, jnp.uint8)


@triton.jit
def widen(byte: tl.tensor) -> tl.tensor:
    """Float8 as float16, whose exponent has one more bit and a bias that is larger by 8.

    NaN comes out finite, but its row's scale is not.
    """
    bits = byte.to(tl.uint16)
    bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    return (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(tl.float16)
