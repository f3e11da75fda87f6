"""Joins the layers' small weights into one array, since each program argument costs host time.

`gains_from_joining` says where this is done.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jetjax.model.config import ModelConfig
from jetjax.model.quantization import formats_for, quantization_of, stored_shapes
from jetjax.model.sharding import is_replicated
from jetjax.model.shards import Shards
from jetjax.model.weights import PARTS, Weights
from pallas_kernels.backends import Backend

# XLA passes a slice to a kernel as a bare offset, which Mosaic needs aligned to 256 bytes.
_ALIGNMENT = 64


def gains_from_joining(norm_backend: Backend) -> bool:
    """Whether Mosaic runs the norms, under a jax whose CUDA graphs overlap no launches.

    A kernel that reads a slice becomes a graph of its own, and cannot overlap with its neighbours.
    XLA's own kernels have a slice's offset built in, so each layer's would be compiled separately.
    """
    return norm_backend == "mosaic" and jax.__version_info__ < (0, 12)


def join_vectors(weights: Weights, config: ModelConfig, shards: Shards) -> Weights:
    """The same weights in fewer leaves. The matrices are not copied."""
    joined = jax.tree.map(lambda leaf: leaf, weights)
    places = _joined_vectors(config, shards, quantization_of(weights))
    joined["vectors"] = _concatenate([joined[layer].pop(name) for layer, name, _ in places])
    return joined


def split_vectors(joined: Weights, config: ModelConfig, shards: Shards) -> Weights:
    """Undoes any `join_vectors` inside a program. Joined vectors come back in float32."""
    if "vectors" not in joined:
        return joined
    weights, start = jax.tree.map(lambda leaf: leaf, joined), 0
    vectors = weights.pop("vectors")
    for layer, name, shape in _joined_vectors(config, shards, quantization_of(weights)):
        size = math.prod(shape)
        weights[layer][name] = jax.lax.slice_in_dim(vectors, start, start + size).reshape(shape)
        start += size + -size % _ALIGNMENT
    return weights


def _joined_vectors(
    config: ModelConfig, shards: Shards, quantize: str | None
) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The layer, name and shape of each vector that is replicated on all devices."""
    # The parts of a 4-bit weight are too large to gain from this.
    shapes = stored_shapes(config, formats_for(config, "fp8") if quantize == "fp8" else ())
    for layer in (f"layer_{index}" for index in range(config.num_hidden_layers)):
        for name, leaf in sorted(shapes[layer].items()):
            if (len(leaf.shape) == 1 or name in PARTS) and is_replicated(name, shards):
                yield layer, name, leaf.shape


@jax.jit
def _concatenate(vectors: list[Float[Array, "..."]]) -> Float[Array, "values"]:
    flat = (vector.astype(jnp.float32).ravel() for vector in vectors)
    return jnp.concatenate([jnp.pad(each, (0, -each.size % _ALIGNMENT)) for each in flat])
