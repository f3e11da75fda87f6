"""Joins the layers' small weights into one array, since each program argument costs host time.

These are the norms' gains and the dense matmuls' float8 scales, which Mosaic's kernels read in
place. They are joined only where Mosaic runs the norms.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jetjax.model.config import ModelConfig
from jetjax.model.quantization import formats_for, quantization_of, stored_shapes
from jetjax.model.sharding import is_replicated
from jetjax.model.shards import Shards
from jetjax.model.weights import PARTS, Weights, group_axis
from pallas_kernels.slices import ALIGNMENT, Slice


def join_vectors(weights: Weights, config: ModelConfig, shards: Shards) -> Weights:
    """The same weights in fewer leaves. The matrices are not copied."""
    joined = jax.tree.map(lambda leaf: leaf, weights)
    places = _joined_vectors(config, shards, quantization_of(weights))
    joined["vectors"] = _concatenate([joined[layer].pop(name) for layer, name, _ in places])
    return joined


def split_vectors(joined: Weights, config: ModelConfig, shards: Shards) -> Weights:
    """Undoes any `join_vectors` inside a program. Each vector comes back as a float32 `Slice`."""
    if "vectors" not in joined:
        return joined
    weights, start = jax.tree.map(lambda leaf: leaf, joined), 0
    vectors = weights.pop("vectors")
    for layer, name, shape in _joined_vectors(config, shards, quantization_of(weights)):
        size = math.prod(shape)
        weights[layer][name] = Slice(vectors, jnp.asarray(np.int32([start])), shape)
        start += size + -size % ALIGNMENT
    return weights


def _joined_vectors(
    config: ModelConfig, shards: Shards, quantize: str | None
) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The layer, name and shape of each such vector that is replicated on all devices."""
    shapes = stored_shapes(config, formats_for(config, "fp8") if quantize == "fp8" else ())
    for layer in (f"layer_{index}" for index in range(config.num_hidden_layers)):
        for name, leaf in sorted(shapes[layer].items()):
            is_dense_scale = name in PARTS and not group_axis(PARTS[name][0])
            if (name.endswith("_norm") or is_dense_scale) and is_replicated(name, shards):
                yield layer, name, leaf.shape


@jax.jit
def _concatenate(vectors: list[Float[Array, "..."]]) -> Float[Array, "values"]:
    flat = (vector.astype(jnp.float32).ravel() for vector in vectors)
    return jnp.concatenate([jnp.pad(each, (0, -each.size % ALIGNMENT)) for each in flat])
