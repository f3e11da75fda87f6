"""One layer of the transformer, and the operations that every kind of layer is built from."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jetjax.model.attention import Attention, LayerCache, PagedAttention
from jetjax.model.config import ModelConfig
from jetjax.model.experts import route, router_logits, run_experts
from jetjax.model.linear import Linear, TokenRows
from jetjax.model.rope import CosSin, apply_rope
from jetjax.model.shards import WHOLE, Shards
from jetjax.model.weights import Weights
from pallas_kernels.attention import Biases, Float8Pages
from pallas_kernels.backends import Backends
from pallas_kernels.norm import Quantized, add_and_norm, rms_norm
from pallas_kernels.slices import Vector, read

type Updates = Float[Array, "splits rows features"]  # Partial sums.
type QueryHeads = Float[Array, "*tokens kv_heads group head_dim"]
type Gains = Sequence[Vector]


class Residual(NamedTuple):
    """The residual stream, which is the sum of both fields. The next norm's kernel adds them."""

    rows: TokenRows
    updates: Updates | None = None


class LayerInputs(NamedTuple):
    """What a layer needs to know about the tokens of a pass. Layers of one kind share it."""

    rope: CosSin
    attention: Attention
    in_canvas: Bool[Array, "*tokens"] | None  # Only DiffusionGemma has a canvas.
    query_scale: Float[Array, "*tokens"] | None = None
    adapted: Bool[Array, "*tokens"] | None = None  # The tokens that the draft-only LoRA applies to.


class LayerOutput(NamedTuple):
    x: Residual
    cache: LayerCache
    experts_hit: Int[Array, ""] | int


class Module(nn.Module):
    """A Linen module over a plain dict of weights. Under `shard_map`, each weight is a shard."""

    config: ModelConfig
    shards: Shards = WHOLE

    @property
    def weights(self) -> Weights:
        """The module's weights, as `weights.py` declares them."""
        return self.variables["params"]  # type: ignore[return-value]

    def linear(self, name: str) -> Linear:
        return Linear.of(self.weights, name, self.shards)

    def add_and_norm(
        self, name: str | None, x: Residual, backends: Backends, *, feeds: Linear | None = None
    ) -> tuple[TokenRows, TokenRows | Quantized]:
        """Sums the residual stream, and returns the sum and its RMS norm.

        The norm has the weight `name`, or no weight for None. It comes out quantized if `feeds`,
        the matmul that reads it, takes quantized rows.
        """
        return add_and_norm(
            x.rows,
            x.updates,
            jnp.ones(x.rows.shape[-1]) if name is None else self.weights[name],
            self.config.rms_norm_eps,
            float8=feeds is not None and feeds.quantizes_inputs,
            backend=backends.norm,
        )

    def attend(
        self,
        heads: Float[Array, "*tokens kv_heads heads head_dim"],
        gains: Gains,
        inputs: LayerInputs,
        cache: LayerCache,
    ) -> tuple[QueryHeads, LayerCache]:
        """Attention over the output of `qkv`: each KV head's query heads, its key and its value.

        `gains` holds the weights of the RMS norms of the queries, the keys and the values, as far
        as the model has such norms.
        """
        attention, group = inputs.attention, self.config.group_size
        if isinstance(attention, PagedAttention) and attention.can_fuse(
            heads, inputs.rope, self.shards
        ):
            return attention.fused(heads, gains, self.config.rms_norm_eps, inputs.rope, cache)
        queries, keys, values = jnp.split(heads, [group, group + 1], axis=-2)
        queries = self.shards.own(queries, "kv_copy", axis=-2)
        return self.attend_unfused(queries, keys, values, gains, inputs, cache)

    def attend_unfused(
        self,
        queries: QueryHeads,
        keys: Float[Array, "*tokens kv_heads 1 head_dim"],
        values: Float[Array, "*tokens kv_heads 1 head_dim"],
        gains: Gains,
        inputs: LayerInputs,
        cache: LayerCache,
    ) -> tuple[QueryHeads, LayerCache]:
        """Like `attend`, for separate heads. XLA applies the norms and RoPE."""
        heads = [queries, keys, values]
        for index, gain in enumerate(gains):
            heads[index] = rms_norm(heads[index], read(gain), self.config.rms_norm_eps)
        queries = apply_rope(heads[0], inputs.rope)
        keys = apply_rope(heads[1], inputs.rope)
        return inputs.attention(queries, keys[..., 0, :], heads[2][..., 0, :], cache)


class DecoderLayer(Module):
    """Attention, and then an MLP or a mixture of experts.

    Projections that share an input are stored as one weight, and so run as one matmul. On a mesh,
    attention and the MLP each end in one all-reduce, and need no other exchange.
    """

    def __call__(self, x: Residual, inputs: LayerInputs, cache: LayerCache) -> LayerOutput:
        backends = inputs.attention.backends
        with jax.named_scope("attention"):
            x, cache = self._attention(x, inputs, cache, backends)
        with jax.named_scope("mlp"):
            if "router" not in self.weights:
                return LayerOutput(self._mlp(x, backends), cache, 0)
            x, experts_hit = self._experts(x, inputs.attention, backends)
            return LayerOutput(x, cache, experts_hit)

    def _attention(
        self, x: Residual, inputs: LayerInputs, cache: LayerCache, backends: Backends
    ) -> tuple[Residual, LayerCache]:
        config, weights = self.config, self.weights
        qkv, out = self.linear("qkv"), self.linear("out")
        rows, normed = self.add_and_norm("attention_norm", x, backends, feeds=qkv)
        shape = (*inputs.rope.shape[1:-1], -1, config.group_size + 2, config.head_dim)
        heads = qkv(normed, dtype=rows.dtype, backends=backends).reshape(shape)
        if config.family.qkv_bias:
            bias = weights["qkv_bias"].astype(heads.dtype)
            if isinstance(cache, Float8Pages):
                inputs, bias = self._defer_kv_biases(inputs, bias)
            heads += jnp.broadcast_to(bias, heads.shape)
        if inputs.query_scale is not None:  # RoPE is linear, so the scale can come before it.
            is_query = (jnp.arange(shape[-2]) < config.group_size).reshape(
                *[1] * (heads.ndim - 2), -1, 1
            )
            scale = jnp.where(is_query, inputs.query_scale[..., None, None, None], 1)
            heads = (heads.astype(jnp.float32) * scale).astype(heads.dtype)
        gains = (weights["query_norm"], weights["key_norm"]) if config.family.qk_norm else ()
        attended, cache = self.attend(heads, gains, inputs, cache)
        attended = attended.reshape(len(rows), -1)
        updates = out(attended, dtype=rows.dtype, backends=backends, split=True)
        if inputs.adapted is not None:  # On a mesh these are partial sums, as `updates` are.
            [inner] = self.linear("draft_down")(attended, dtype=rows.dtype, backends=backends)
            [change] = self.linear("draft_up")(inner, dtype=rows.dtype, backends=backends)
            first = (jnp.arange(len(updates)) == 0)[:, None, None]
            updates += jnp.where(first & inputs.adapted.reshape(1, -1, 1), change[None], 0)
        return self._add(rows, updates, backends, "tensor"), cache

    def _defer_kv_biases(
        self, inputs: LayerInputs, bias: Float[Array, "kv_heads heads head_dim"]
    ) -> tuple[LayerInputs, Float[Array, "kv_heads heads head_dim"]]:
        """Leaves the biases of keys and values to attention, which adds them as it reads the cache.

        Qwen2's keys have biases in the hundreds, beside which float8 would lose the rest.
        """
        assert isinstance(inputs.attention, PagedAttention)
        rope = self.config.rope
        frequencies = jnp.asarray(rope.frequencies(self.config.head_dim), jnp.float32)
        keys = bias[:, -2].astype(jnp.float32) * rope.attention_factor
        biases = Biases(keys, bias[:, -1], frequencies)
        attention = dataclasses.replace(inputs.attention, biases=biases)
        return inputs._replace(attention=attention), bias.at[:, -2:].set(0)

    def _mlp(self, x: Residual, backends: Backends) -> Residual:
        gate_up, down = self.linear("gate_up"), self.linear("down")
        rows, normed = self.add_and_norm("mlp_norm", x, backends, feeds=gate_up)
        [inner] = gate_up(normed, dtype=rows.dtype, backends=backends)
        updates = down(inner, dtype=rows.dtype, backends=backends, split=True)
        return self._add(rows, updates, backends, "tensor")

    def _experts(
        self, x: Residual, attention: Attention, backends: Backends
    ) -> tuple[Residual, Int[Array, ""]]:
        settings, weights = self.config.experts, self.weights
        assert settings is not None
        rows, normed = self.add_and_norm("mlp_norm", x, backends)
        assert not isinstance(normed, Quantized)
        logits = router_logits(normed, weights["router"], backends.matmul)
        bias = weights["expert_bias"] if settings.sigmoid else None
        chosen, shares = route(logits, bias, attention.real, settings, backends.experts)
        update, hit = run_experts(normed, chosen, shares, weights, self.shards, backends.experts)
        if settings.num_shared_experts:
            gate_up, down = self.linear("shared_gate_up"), self.linear("shared_down")
            [inner] = gate_up(normed, dtype=rows.dtype, backends=backends)
            [shared] = down(inner, dtype=rows.dtype, backends=backends)
            # Every expert shard computes the shared experts, and the shards' updates are summed.
            update += jnp.where(self.shards.index("expert") == 0, shared, 0)
        return self._add(rows, update[None], backends, "expert", "tensor"), hit

    def _add(self, rows: TokenRows, updates: Updates, backends: Backends, *ways: str) -> Residual:
        """Adds `updates` to the residual stream, after summing them over the shards of `ways`."""
        if self.shards.axes(*ways):
            updates = self.shards.sum(updates.sum(axis=0, keepdims=True), *ways)
        return Residual(rows, updates) if backends.norm != "xla" else Residual(rows + updates[0])
