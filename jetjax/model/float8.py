"""Float8 weights: the four products of each layer, with a scale for each output channel."""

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

PRODUCTS = [name for name, weight in WEIGHTS.items() if weight.float8]


def check_quantize(quantize: str | None, config: ModelConfig) -> bool:
    if quantize is not None:
        checks.one_of("quantize", quantize, ("fp8",))
        if config.experts:
            raise ValueError(f"quantize='fp8' takes dense models, and not {config.model_type!r}")
    return quantize is not None


def is_float8(weights: Weights) -> bool:
    """Takes any tree, since it helps to check one."""
    layer = weights.get("layer_0") if isinstance(weights, dict) else None
    if not isinstance(layer, dict):
        return False
    return "qkv_scale" in layer or getattr(layer.get("qkv"), "dtype", None) == FLOAT8


@functools.lru_cache(maxsize=32)
def float8_shapes(config: ModelConfig) -> Weights:
    """As `weight_shapes`. A dtype is `FLOAT8` where the weight's must be. Do not change it."""
    shapes = jax.tree.map(lambda leaf: leaf, weight_shapes(config))
    for layer in _layers(shapes):
        for name in PRODUCTS:
            shape = layer[name].shape
            layer[name] = jax.ShapeDtypeStruct(shape, FLOAT8)
            layer[f"{name}_scale"] = jax.ShapeDtypeStruct(shape[:-1], jnp.float32)
    return shapes


def round_to_float8(weights: Weights, dtype: DTypeLike, placement: Placement) -> None:
    """Changes the tree in place, so each wide array that nothing else holds is freed at once."""
    for layer in _layers(weights):
        for name in PRODUCTS:
            wide, scales = put(layer[name], placement.sharding(name)), f"{name}_scale"
            shardings = (placement.sharding(name), placement.sharding(scales))
            run = jax.jit(_round, static_argnums=1, out_shardings=shardings)
            layer[name], layer[scales] = jax.block_until_ready(run(wide, dtype))


def _round(weight: Float[Array, "... features"], dtype: DTypeLike) -> tuple[Array, Array]:
    # Through the model's own dtype, so that a trainer's float32 copy rounds as a checkpoint does.
    info = jnp.finfo(dtype)
    narrow = jax.lax.reduce_precision(weight.astype(jnp.float32), info.nexp, info.nmant)
    values, scales = to_float8(narrow)
    return values, scales


def _layers(weights: Weights) -> list[Weights]:
    return [layer for name, layer in weights.items() if name.startswith("layer_")]
