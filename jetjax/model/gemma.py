"""What DiffusionGemma has in place of the usual layer and embedding.

One stack of weights runs in two modes, which one pass can mix. The *encoder* reads text causally.
The *decoder* reads a canvas of noisy tokens, which sees the text and all of itself.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jetjax.model.attention import Attention, LayerCache
from jetjax.model.config import ModelConfig
from jetjax.model.experts import route, router_logits, run_experts
from jetjax.model.layer import LayerInputs, LayerOutput, Module, QueryHeads, Residual
from jetjax.model.linear import Linear, TokenRows
from jetjax.model.rope import CosSin, Rope
from pallas_kernels.backends import Backends
from pallas_kernels.matmul import Activation
from pallas_kernels.norm import Quantized
from pallas_kernels.slices import read

_GELU = Activation(gelu=True)
_VOCABULARY_SPLITS = 8


class CanvasInputs(NamedTuple):
    """Which tokens of a pass the decoder reads, and their self-conditioning."""

    in_canvas: Bool[Array, "*tokens"]  # False for the encoder's tokens.
    conditioning: Float[Array, "*tokens hidden"]  # From `soft_embeddings`, or 0 at a first step.


def soft_embeddings(
    probabilities: Float[Array, "*rows vocab"], embedding: Float[Array, "vocab hidden"]
) -> Float[Array, "*rows hidden"]:
    """The expected embedding. Where the vocabulary is sharded, this is one shard's partial sum."""
    narrow = probabilities.astype(embedding.dtype)
    # The product has few outputs and a long sum, so cuBLAS fills the card only if that is split.
    splits = math.gcd(len(embedding), _VOCABULARY_SPLITS) if narrow.dtype.itemsize == 2 else 1
    sums = jnp.einsum(
        "...sv,svh->s...h",
        narrow.reshape(*narrow.shape[:-1], splits, -1),
        embedding.reshape(splits, -1, embedding.shape[1]),
        precision="highest",
        preferred_element_type=jnp.float32,
    )
    return functools.reduce(jnp.add, sums)


def global_cos_sin(config: ModelConfig, positions: Int[Array, "*tokens"]) -> CosSin:
    """RoPE for a full-attention layer.

    Only the fastest pairs of features rotate, at the frequencies that they have in a whole head.
    """
    assert config.gemma is not None
    size, share = config.gemma.global_head_dim, config.gemma.global_partial_rotary_factor
    cos_sin = Rope(config.gemma.global_rope_theta).cos_sin(positions, size)
    rotating = int(size * share) // 2
    return cos_sin.at[0, ..., rotating:].set(1).at[1, ..., rotating:].set(0)


class _GemmaModule(Module):
    def norm(
        self, name: str | None, x: TokenRows, backends: Backends, plus: TokenRows | None = None
    ) -> TokenRows:
        """The RMS norm of `x` or of its sum with `plus`, with the weight `name` or with none."""
        stream = Residual(x, None if plus is None else plus[None])
        _, normed = self.add_and_norm(name, stream, backends)
        assert not isinstance(normed, Quantized)
        return normed

    def mlp(
        self,
        gate_up: Linear,
        down: Linear,
        x: TokenRows | Quantized,
        dtype: DTypeLike,
        backends: Backends,
    ) -> TokenRows:
        [inner] = gate_up(x, dtype=dtype, backends=backends, activation=_GELU)
        return self.project(down, inner, backends)

    def project(
        self, linear: Linear, x: Float[Array, "rows inner"], backends: Backends
    ) -> Float[Array, "rows hidden"]:
        """Projects to the hidden size, and sums the matmul's splits and the tensor shards."""
        updates = linear(x, dtype=x.dtype, backends=backends, split=True)
        return self.shards.sum(sum(updates[1:], updates[0]), "tensor")  # Unrolled, so XLA fuses it.


class GemmaEmbedding(_GemmaModule):
    """Scales the tokens' embeddings, and adds the self-conditioning to those of the canvas."""

    def __call__(self, rows: TokenRows, canvas: CanvasInputs, backends: Backends) -> TokenRows:
        # The scale is rounded to the model's dtype, as in transformers.
        scale = jnp.asarray(self.config.hidden_size**0.5, rows.dtype)
        signal = self.norm(
            "conditioning_norm", canvas.conditioning.reshape(rows.shape) * scale, backends
        )
        rows *= scale
        gate_up = self.linear("conditioning_gate_up")
        down = self.linear("conditioning_down")
        update = self.mlp(gate_up, down, signal, rows.dtype, backends)
        conditioned = self.norm(None, rows, backends, plus=update)
        return jnp.where(canvas.in_canvas.reshape(-1, 1), conditioned, rows)


class GemmaLayer(_GemmaModule):
    """Attention, and then a dense MLP and experts side by side. Each is normed before and after."""

    def __call__(self, stream: Residual, inputs: LayerInputs, cache: LayerCache) -> LayerOutput:
        assert inputs.in_canvas is not None
        x, weights = stream.rows, self.weights  # These layers leave no updates to add.
        backends = inputs.attention.backends
        with jax.named_scope("attention"):
            attended, cache = self._attention(x, inputs, cache, backends)
            update = self.project(self.linear("out"), attended.reshape(len(x), -1), backends)
            stream = Residual(x, self.norm("after_attention_norm", update, backends)[None])
        with jax.named_scope("mlp"):
            gate_up, down = self.linear("gate_up"), self.linear("down")
            x, normed = self.add_and_norm("mlp_norm", stream, backends, feeds=gate_up)
            dense = self.mlp(gate_up, down, normed, x.dtype, backends)
            dense = self.norm("after_mlp_norm", dense, backends)
            sparse, experts_hit = self._experts(x, inputs.attention)
            sparse = self.norm("after_experts_norm", sparse, backends)
            x += self.norm("after_both_norm", dense, backends, plus=sparse)
        in_canvas = inputs.in_canvas.reshape(-1, 1)
        gain = jnp.where(in_canvas, weights["decoder_gain"][0], weights["encoder_gain"][0])
        return LayerOutput(Residual((x * gain).astype(x.dtype)), cache, experts_hit)

    def _attention(
        self, x: TokenRows, inputs: LayerInputs, cache: LayerCache, backends: Backends
    ) -> tuple[QueryHeads, LayerCache]:
        weights, tokens, size = self.weights, inputs.rope.shape[1:-1], 2 * inputs.rope.shape[-1]
        # Gemma does not scale its scores, so this gain undoes the scale that attention applies.
        query_gain = read(weights["query_norm"]).astype(jnp.float32) * size**0.5
        gains = (query_gain, weights["key_norm"], jnp.ones(size))
        if "qkv" in weights:  # A sliding layer.
            qkv = self.linear("qkv")
            _, normed = self.add_and_norm("attention_norm", Residual(x), backends, feeds=qkv)
            heads = qkv(normed, dtype=x.dtype, backends=backends)
            heads = heads.reshape(*tokens, -1, self.config.group_size + 2, size)
            return self.attend(heads, gains, inputs, cache)

        # A full layer has one projection for both keys and values.
        key, query = self.linear("key"), self.linear("query")
        _, normed = self.add_and_norm("attention_norm", Residual(x), backends, feeds=key)
        keys = key(normed, dtype=x.dtype, backends=backends).reshape(*tokens, -1, 1, size)
        keys = self._own_kv_heads(keys)
        queries = query(normed, dtype=x.dtype, backends=backends)
        queries = queries.reshape(*keys.shape[:-2], -1, size)
        return self.attend_unfused(queries, keys, keys, gains, inputs, cache)

    def _own_kv_heads(
        self, heads: Float[Array, "*tokens kv_heads 1 size"]
    ) -> Float[Array, "*tokens own 1 size"]:
        """The KV heads that this device's query heads read."""
        copies = max(self.shards.tensor // heads.shape[-3], 1)
        return self.shards.own(heads.repeat(copies, axis=-3), "tensor", axis=-3)

    def _experts(self, x: TokenRows, attention: Attention) -> tuple[TokenRows, Int[Array, ""]]:
        config, weights, backend = self.config, self.weights, attention.backends.experts
        assert config.experts is not None
        router_input = self.norm("router_norm", x, attention.backends)
        logits = router_logits(router_input, weights["router"], attention.backends.matmul)
        logits *= config.hidden_size**-0.5
        chosen, shares = route(logits, None, attention.real, config.experts, backend)
        shares *= weights["expert_gain"][chosen].astype(jnp.float32)
        normed = self.norm("experts_norm", x, attention.backends)
        update, hit = run_experts(normed, chosen, shares, weights, self.shards, backend, _GELU)
        return self.shards.sum(update, "expert", "tensor"), hit
