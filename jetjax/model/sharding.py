"""Meshes, and the one table that says how each weight is spread over them."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jetjax import checks
from jetjax.model.config import ModelConfig
from jetjax.model.transformer import Weights, weight_shapes

_LOGICAL_AXES = {  # Norms are not listed, and are copied to every device.
    "embedding": ("vocab_size", "hidden_size"),
    "head": ("vocab_size", "hidden_size"),
    "qkv": ("num_key_value_heads", "group", "head_dim", "hidden_size"),
    "out": ("hidden_size", "attention_size"),
    "gate_up": ("pair", "intermediate_size", "hidden_size"),
    "down": ("hidden_size", "intermediate_size"),
}
_MESH_AXES = dict.fromkeys(
    ("vocab_size", "num_key_value_heads", "attention_size", "intermediate_size"), "tensor"
)


def make_mesh(data: int = 1, tensor: int = 1, expert: int = 1) -> Mesh:
    """A mesh over the first `data * tensor * expert` devices, for `load` and `init`."""
    given = {"data": data, "expert": expert, "tensor": tensor}  # Neighbours share a tensor.
    sizes = tuple(checks.whole_number(name, size, 1) for name, size in given.items())
    if (count := math.prod(sizes)) > jax.device_count():
        raise ValueError(
            f"data={data}, tensor={tensor} and expert={expert} need {count} devices, "
            f"and JAX sees {jax.device_count()}"
        )
    return Mesh(np.reshape(jax.devices()[:count], sizes), tuple(given))


def placed_shapes(config: ModelConfig, dtype: np.dtype, mesh: Mesh | None) -> Weights:
    """`weight_shapes`, with the dtype and the sharding that each weight is to have."""
    if mesh is not None and (not isinstance(mesh, Mesh) or "tensor" not in mesh.axis_names):
        raise ValueError(f"mesh must come from jetjax.make_mesh, not be {mesh!r:.80}")

    def place(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = _sharding(path[-1].key, leaf.shape, mesh)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)

    return jax.tree.map_with_path(place, weight_shapes(config))


def _sharding(name: str, shape: tuple[int, ...], mesh: Mesh | None) -> jax.sharding.Sharding | None:
    if mesh is None:
        return None
    axes = _LOGICAL_AXES.get(name, ())
    for axis, size in zip(axes, shape, strict=False):
        if axis in _MESH_AXES and size % (shards := mesh.shape[_MESH_AXES[axis]]):
            raise ValueError(
                f"the mesh does not fit the model: {_MESH_AXES[axis]}={shards} does not divide "
                f"{axis} ({size})"
            )
    return NamedSharding(mesh, PartitionSpec(*map(_MESH_AXES.get, axes)))
