"""Widens a step of a float8 cache in shared memory, so that attention runs on it as on any other.

It becomes float16, whatever the model's dtype: a Hopper GPU converts to that in one instruction.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.attention.layout import KEYS_PER_STEP
from pallas_kernels.attention.mosaic_keys import Keys
from pallas_kernels.mosaic_parts import Index, Ref, across, down, load

WIDE = jnp.float16
# Neighbouring threads take neighbouring rows, so neither loads nor stores conflict over banks.
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 32), (16, 32), (8, 32), (8,))),
    warp_dims=(-7,),
    lane_dims=(-2, -3),
    vector_dim=-1,
)
_TURN = 6.28125  # A part of 2 pi with so few bits that its multiples are exact.

type _Part = Float[Array, "keys columns"]


def read(source: Keys, stage: Index, plane: int) -> Callable[[Ref], None]:
    """Takes the keys (plane 0) or the values of `stage` into registers.

    The function that it returns writes them for the tensor cores, with their scales and biases.
    """
    stages, biases, width = source.stages, source.inputs.biases, source.inputs.columns
    narrow = (stages.keys, stages.values)[plane]
    places = [pl.ds(first, width) for first in range(0, narrow.shape[2], width)]
    scales = load(stages.scales.at[stage, plane], _LAYOUT.reduce(1)).astype(WIDE)
    parts = [load(narrow.at[stage, :, columns], _LAYOUT) for columns in places]

    def write(wide: Ref) -> None:
        for columns, part in zip(places, parts, strict=True):
            part = part.astype(WIDE) * across(scales, part)
            if biases is not None and plane == 0:
                part += _key_biases(source, stage)
            elif biases is not None:
                part += down(_columns(biases.values.at[source.head]).astype(WIDE), part)
            wide[:, columns] = part
        plgpu.commit_smem()

    return write


def _key_biases(source: Keys, stage: Index) -> _Part:
    """The keys' bias, rotated for each key's position."""
    biases, pairs = source.inputs.biases, source.inputs.biases.frequencies.shape[0]
    like = jax.ShapeDtypeStruct((KEYS_PER_STEP, pairs), jnp.float32)
    positions = load(source.stages.positions.at[stage, 0], _LAYOUT.reduce(1)).astype(jnp.float32)
    cos, sin = _cos_and_sin(across(positions, like) * down(_columns(biases.frequencies), like))
    first, second = (
        down(_columns(biases.keys.at[source.head, pl.ds(start, pairs)]), like)
        for start in (0, pairs)
    )
    halves = (first * cos - second * sin, second * cos + first * sin)
    return jnp.concatenate([half.astype(WIDE) for half in halves], axis=1)


def _columns(ref: Ref) -> Float[Array, "columns"]:
    return load(ref, _LAYOUT.reduce(0))


def _cos_and_sin(angles: _Part) -> tuple[_Part, _Part]:
    """A GPU's own are accurate only near 0, so whole turns are taken off first."""
    turns = lax.round(angles * (1 / math.tau), lax.RoundingMethod.TO_NEAREST_EVEN)
    rest = angles - turns * _TURN - turns * (math.tau - _TURN)
    return jnp.cos(rest), jnp.sin(rest)
