"""The transformer that every family shares, as Linen modules over a plain dict of weights."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jetjax.model.attention import Attention, DenseAttention
from jetjax.model.config import ModelConfig
from jetjax.model.rope import rotate
from pallas_kernels.attention import Pages

type Weights = dict[str, Any]
type Hidden = Float[Array, "*tokens hidden"]
type Rotation = Float[Array, "2 *tokens pairs"]


def initializer(name: str, config: ModelConfig) -> jax.nn.initializers.Initializer:
    if name.endswith("norm"):
        return nn.initializers.ones
    return nn.initializers.normal(config.initializer_range)


class _Module(nn.Module):
    config: ModelConfig

    def weight(self, name: str, *shape: int) -> Float[Array, "..."]:
        return self.param(name, initializer(name, self.config), shape)

    def norm(self, name: str, x: Float[Array, "*lead features"]) -> Float[Array, "*lead features"]:
        return _rms_norm(x, self.weight(name, x.shape[-1]), self.config.rms_norm_eps)

    def linear(
        self, name: str, x: Float[Array, "*tokens features"], *out_shape: int
    ) -> Float[Array, "..."]:
        return _project(x, self.weight(name, *out_shape, x.shape[-1]), x.dtype)


class DecoderLayer(_Module):
    """Projections that share an input are stored as one weight, and so run as one product."""

    @nn.compact
    def __call__(
        self, x: Hidden, rotation: Rotation, attention: Attention, pages: Pages | None
    ) -> tuple[Hidden, Pages | None]:
        config, group = self.config, self.config.group_size
        with jax.named_scope("attention"):
            # Each KV head's query heads, then its key, then its value.
            shape = (config.num_key_value_heads, group + 2, config.head_dim)
            heads = self.linear("qkv", self.norm("attention_norm", x), *shape)
            queries, keys, values = jnp.split(heads, [group, group + 1], axis=-2)
            if config.family.qk_norm:
                queries, keys = self.norm("query_norm", queries), self.norm("key_norm", keys)
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
            attended, pages = attention(queries, keys[..., 0, :], values[..., 0, :], pages)
            x += self.linear("out", attended.reshape(*x.shape[:-1], -1), config.hidden_size)
        with jax.named_scope("mlp"):
            both = self.linear("gate_up", self.norm("mlp_norm", x), 2, config.intermediate_size)
            x += self.linear("down", nn.silu(both[..., 0, :]) * both[..., 1, :], config.hidden_size)
        return x, pages


class Transformer(_Module):
    """Takes the cache and returns it. `head` turns the hidden states into logits."""

    recompute: bool = False  # A gradient then keeps only each layer's input, and repeats its work.

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "*tokens"],
        positions: Int[Array, "*tokens"],
        attention: Attention,
        cache: Sequence[Pages] | None = None,
    ) -> tuple[Hidden, list[Any]]:
        config = self.config
        embedding = self.weight("embedding", config.vocab_size, config.hidden_size)
        if not config.tie_word_embeddings:
            self.weight("head", config.vocab_size, config.hidden_size)
        x = jnp.take(embedding, tokens, axis=0, mode="fill")
        rotation = config.rope.rotation(positions, config.head_dim)
        new_cache = []
        for index in range(config.num_hidden_layers):
            name, pages = f"layer_{index}", None if cache is None else cache[index]
            if self.is_initializing():
                x, pages = DecoderLayer(config, name=name)(x, rotation, attention, pages)
            else:
                weights: Weights = self.get_variable("params", name)
                apply = _recomputed_layer if self.recompute else _apply_layer
                x, pages = apply(config, weights, x, rotation, attention, pages)
            new_cache.append(pages)
        return self.norm("final_norm", x), new_cache


# Under its own jit a layer is traced and lowered once, and XLA still inlines every call.
@functools.partial(jax.jit, static_argnums=0)
def _apply_layer(config: ModelConfig, weights: Weights, *inputs: Any) -> Any:
    return DecoderLayer(config).apply({"params": weights}, *inputs)


_recomputed_layer = jax.checkpoint(_apply_layer, static_argnums=(0,))


def head_weight(weights: Weights) -> Float[Array, "vocab hidden"]:
    return weights["head" if "head" in weights else "embedding"]


def head(weight: Float[Array, "vocab hidden"], hidden: Hidden) -> Float[Array, "*tokens vocab"]:
    with jax.named_scope("head"):
        return _project(hidden, weight, jnp.float32)


def hidden_states(
    config: ModelConfig,
    weights: Weights,
    tokens: Int[Array, "batch length"],
    positions: Int[Array, "#batch length"],
    attention: Attention,
    *,
    recompute: bool = False,
) -> Float[Array, "batch length hidden"]:
    """The pass without a cache, which can be differentiated."""
    result: Any = Transformer(config, recompute).apply(
        {"params": weights}, tokens, positions, attention
    )
    return result[0]


@functools.partial(jax.jit, static_argnums=(0, 3))
def dense_logits(
    config: ModelConfig, weights: Weights, tokens: Int[Array, "batch length"], block_length: int
) -> Float[Array, "batch length vocab"]:
    positions = jnp.arange(tokens.shape[1], dtype=jnp.int32)
    block = positions // block_length
    attention = DenseAttention((block[None, :] <= block[:, None])[None])
    hidden = hidden_states(config, weights, tokens, positions[None], attention)
    return head(head_weight(weights), hidden)


@functools.lru_cache(maxsize=32)
def weight_shapes(config: ModelConfig) -> Weights:
    """The tree of weights, with a `jax.ShapeDtypeStruct` for each. Do not change the result."""

    def init() -> Weights:
        token = jnp.zeros((1, 1), jnp.int32)
        attention = DenseAttention(jnp.ones((1, 1, 1), bool))
        return Transformer(config).init(jax.random.key(0), token, token, attention)["params"]

    return jax.eval_shape(init)


def count_weights(config: ModelConfig) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(weight_shapes(config)))


def _rms_norm(
    x: Float[Array, "*lead features"], scale: Float[Array, "features"], epsilon: float
) -> Float[Array, "*lead features"]:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    return (wide * jnp.broadcast_to(scale.astype(jnp.float32), x.shape)).astype(x.dtype)


def _project(
    x: Float[Array, "*tokens features"], weight: Float[Array, "... features"], dtype: DTypeLike
) -> Float[Array, "..."]:
    # By default a GPU rounds float32 operands to 10 bits.
    precision = "highest" if x.dtype == jnp.float32 else None
    matrix = weight.reshape(-1, weight.shape[-1])
    out = jnp.einsum("...i,oi->...o", x, matrix, precision=precision, preferred_element_type=dtype)
    return out.reshape(*x.shape[:-1], *weight.shape[:-1])
