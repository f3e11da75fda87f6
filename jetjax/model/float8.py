"""Float8 weights: each layer's matmuls, experts included, with a scale for each output channel."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jetjax import checks
from jetjax.model.config import ModelConfig
from jetjax.model.sharding import Placement, put
from jetjax.model.weights import WEIGHTS, Weights, weight_shapes
from pallas_kernels.norm import FLOAT8, to_float8

MATMULS = {name for name, weight in WEIGHTS.items() if weight.float8}


def check_quantize(quantize: str | None) -> bool:
    return quantize is not None and bool(checks.one_of("quantize", quantize, ("fp8",)))


def is_float8(weights: Weights) -> bool:
    """Takes any tree, since it helps to check one."""
    layer = weights.get("layer_0") if isinstance(weights, dict) else None
    if not isinstance(layer, dict):
        return False
    return "out_scale" in layer or getattr(layer.get("out"), "dtype", None) == FLOAT8


@functools.lru_cache(maxsize=32)
def float8_shapes(config: ModelConfig) -> Weights:
    """As `weight_shapes`. A dtype is `FLOAT8` where the weight's must be. Do not change it."""
    return as_float8_shapes(weight_shapes(config), Placement(None))


def as_float8_shapes(shapes: Weights, placement: Placement) -> Weights:
    """What `round_to_float8` makes of weights with these shapes."""
    shapes = jax.tree.map(lambda leaf: leaf, shapes)
    for layer, name in _matmuls(shapes):
        wide, scales = layer[name], f"{name}_scale"
        sharding = placement.mesh and placement.sharding(scales)
        layer[name] = wide.update(dtype=FLOAT8)
        layer[scales] = jax.ShapeDtypeStruct(wide.shape[:-1], jnp.float32, sharding=sharding)
    return shapes


def round_to_float8(weights: Weights, dtype: DTypeLike, placement: Placement) -> None:
    """Changes the tree in place, so each wide array that nothing else holds is freed at once.

    It takes a tree that is still being filled, and rounds the weights that are new.
    """
    for layer, name in _matmuls(weights):
        if (scales := f"{name}_scale") not in layer:
            shardings = (placement.sharding(name), placement.sharding(scales))
            run = jax.jit(_round, static_argnums=1, out_shardings=shardings)
            rounded = run(put(layer[name], placement.sharding(name)), dtype)
            layer[name], layer[scales] = jax.block_until_ready(rounded)


def _round(weight: Float[Array, "... features"], dtype: DTypeLike) -> tuple[Array, Array]:
    # Through the model's own dtype, so that a trainer's float32 copy rounds as a checkpoint does.
    info = jnp.finfo(dtype)
    narrow = jax.lax.reduce_precision(weight.astype(jnp.float32), info.nexp, info.nmant)
    values, scales = to_float8(narrow)
    return values, scales


def _matmuls(weights: Weights) -> list[tuple[Weights, str]]:
    layers = (layer for name, layer in weights.items() if name.startswith("layer_"))
    return [(layer, name) for layer in layers for name in sorted(MATMULS & layer.keys())]
