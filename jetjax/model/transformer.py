"""The transformer that every family shares, as Linen modules over a plain dict of weights."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jetjax.model.attention import Attention, DenseAttention, PagedAttention
from jetjax.model.config import ModelConfig
from jetjax.model.experts import route, run_experts
from jetjax.model.rope import rotate
from jetjax.model.shards import WHOLE, Shards
from pallas_kernels.attention import Pages
from pallas_kernels.backends import Backend

type Weights = dict[str, Any]
type Hidden = Float[Array, "*tokens hidden"]
type Rotation = Float[Array, "2 *tokens pairs"]


def initializer(name: str, config: ModelConfig) -> jax.nn.initializers.Initializer:
    if name.endswith("norm"):
        return nn.initializers.ones
    if name.endswith("bias"):
        return nn.initializers.zeros
    return nn.initializers.normal(config.initializer_range)


class Output(NamedTuple):
    hidden: Hidden
    cache: list[Any]
    experts_hit: Int[Array, ""] | int  # Among this device's, summed over the layers.


class _Module(nn.Module):
    config: ModelConfig
    shards: Shards = WHOLE

    def weight(self, name: str, *shape: int) -> Float[Array, "..."]:
        """`shape` is that of the whole weight. Under `shard_map`, this returns a shard of it."""
        if not self.is_initializing():
            return self.get_variable("params", name)
        return self.param(name, initializer(name, self.config), shape)

    def norm(self, name: str, x: Float[Array, "*lead features"]) -> Float[Array, "*lead features"]:
        return _rms_norm(x, self.weight(name, x.shape[-1]), self.config.rms_norm_eps)

    def linear(
        self, name: str, x: Float[Array, "*tokens features"], *out_shape: int
    ) -> Float[Array, "..."]:
        return _project(x, self.weight(name, *out_shape, x.shape[-1]), x.dtype)


class DecoderLayer(_Module):
    """Projections that share an input are stored as one weight, and so run as one product.

    On a mesh, attention and the MLP each end in one all-reduce, and need no other exchange.
    """

    sparse: bool = False

    @nn.compact
    def __call__(
        self, x: Hidden, rotation: Rotation, attention: Attention, pages: Pages | None
    ) -> tuple[Hidden, Pages | None, Int[Array, ""] | int]:
        with jax.named_scope("attention"):
            update, pages = self._attend(self.norm("attention_norm", x), rotation, attention, pages)
            x += self.shards.sum(update, "tensor")
        with jax.named_scope("mlp"):
            normed = self.norm("mlp_norm", x)
            if not self.sparse:
                return x + self.shards.sum(self._mlp(normed), "tensor"), pages, 0
            update, hit = self._experts(normed, attention)
            return x + self.shards.sum(update, "expert", "tensor"), pages, hit

    def _attend(
        self, x: Hidden, rotation: Rotation, attention: Attention, pages: Pages | None
    ) -> tuple[Hidden, Pages | None]:
        config, group = self.config, self.config.group_size
        # Each KV head's query heads, then its key, then its value.
        shape = (config.num_key_value_heads, group + 2, config.head_dim)
        heads = self.linear("qkv", x, *shape)
        if config.family.qkv_bias:
            heads += jnp.broadcast_to(self.weight("qkv_bias", *shape), heads.shape).astype(x.dtype)
        queries, keys, values = jnp.split(heads, [group, group + 1], axis=-2)
        queries = self.shards.own(queries, "kv_copy", axis=-2)
        if config.family.qk_norm:
            queries, keys = self.norm("query_norm", queries), self.norm("key_norm", keys)
        queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        attended, pages = attention(queries, keys[..., 0, :], values[..., 0, :], pages)
        return self.linear("out", attended.reshape(*x.shape[:-1], -1), config.hidden_size), pages

    def _mlp(self, x: Hidden) -> Hidden:
        both = self.linear("gate_up", x, 2, self.config.intermediate_size)
        return self.linear("down", nn.silu(both[..., 0, :]) * both[..., 1, :], x.shape[-1])

    def _experts(self, x: Hidden, attention: Attention) -> tuple[Hidden, Int[Array, ""]]:
        settings, size = self.config.experts, self.config.hidden_size
        assert settings is not None
        count, width = settings.num_experts, settings.moe_intermediate_size
        backend: Backend = "xla"
        real = jnp.ones(1, bool)
        if isinstance(attention, PagedAttention):
            backend, real = attention.backend, attention.layout.prefix_end > 0
        tokens = x.reshape(-1, size)
        scores = _project(tokens, self.weight("router", count, size), jnp.float32)
        update, hit = run_experts(
            tokens,
            *route(scores, real, settings),
            self.weight("experts_gate_up", count, 2, width, size),
            self.weight("experts_down", count, size, width),
            self.shards,
            backend,
        )
        return update.reshape(x.shape), hit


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
    ) -> Output:
        config = self.config
        if self.is_initializing() and not config.tie_word_embeddings:
            self.weight("head", config.vocab_size, config.hidden_size)
        x = self._embed(tokens)
        rotation = config.rope.rotation(positions, config.head_dim)
        new_cache, hits, sparse_layers = [], [], config.sparse_layers
        for index in range(config.num_hidden_layers):
            name, kind = f"layer_{index}", (config, self.shards, index in sparse_layers)
            inputs = (x, rotation, attention, None if cache is None else cache[index])
            if self.is_initializing():
                x, pages, hit = DecoderLayer(*kind, name=name)(*inputs)
            else:
                apply = _recomputed_layer if self.recompute else _apply_layer
                x, pages, hit = apply(kind, self.get_variable("params", name), *inputs)
            new_cache.append(pages)
            hits.append(hit)
        return Output(self.norm("final_norm", x), new_cache, sum(hits))

    def _embed(self, tokens: Int[Array, "*tokens"]) -> Hidden:
        table = self.weight("embedding", self.config.vocab_size, self.config.hidden_size)
        if self.shards.tensor == 1:
            return jnp.take(table, tokens, axis=0, mode="fill")
        row = tokens - self.shards.index("tensor") * len(table)
        own = table.at[row].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return self.shards.sum(own, "tensor")


# Under its own jit a layer is traced and lowered once, and XLA still inlines every call.
@functools.partial(jax.jit, static_argnums=0)
def _apply_layer(kind: tuple[ModelConfig, Shards, bool], weights: Weights, *inputs: Any) -> Any:
    return DecoderLayer(*kind).apply({"params": weights}, *inputs)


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
    result: Any = Transformer(config, recompute=recompute).apply(
        {"params": weights}, tokens, positions, attention
    )
    return result.hidden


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
