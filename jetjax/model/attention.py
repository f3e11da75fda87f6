"""The four ways to compute attention. A layer calls any of them alike.

`PagedAttention` uses the kernels and the paged cache, for generation and scoring. The other kinds
run on XLA, and can be differentiated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from jetjax.model import recompute
from jetjax.model.config import ModelConfig
from jetjax.model.masks import KeyRanges
from jetjax.model.rope import CosSin
from jetjax.model.shards import Shards
from jetjax.model.weights import Weights
from jetjax.runtime.devices import default_device
from pallas_kernels.attention import (
    Biases,
    Layout,
    Pages,
    can_prepare,
    cut_tiles,
    paged_attention,
    prepare_heads,
    write_pages,
)
from pallas_kernels.attention.layout import HIDDEN_SCORE
from pallas_kernels.backends import Backends
from pallas_kernels.slices import Vector
from pallas_kernels.triton_launch import compute_capability

# Scores are computed in one piece up to this many times the size of the queries, which is about the
# size of a layer's other arrays. Chunks would save little there, and a gradient recomputes them.
MAX_SCORES_PER_FEATURE = 8


class KeysAndValues(NamedTuple):
    """One layer of the cache that `DenseAttention` takes. Each sequence has a row of its own."""

    keys: Float[Array, "batch kv_heads max_length head_dim"]
    values: Float[Array, "batch kv_heads max_length head_dim"]


type LayerCache = Any  # One layer's `Pages` or `KeysAndValues`. A cache-free pass has None.
# A softmax's result over some keys, and the log of the sum of their weights.
type _Attended = tuple[
    Float[Array, "batch kv_heads queries group head_dim"],
    Float[Array, "batch kv_heads queries group 1"],
]


def paged_layout(
    ranges: KeyRanges,
    page_table: Int[Array, "sequences width"],
    span_lengths: Int[Array, "sequences"],
    group_size: int,
    displacement: Int[Array, "tokens"] | None = None,
    most_branches: int = 0,
) -> Layout:
    """Describes a flat batch to the kernels. It holds one span of tokens from each sequence."""
    ranges = KeyRanges(*jnp.broadcast_arrays(*ranges))
    key_ends = jnp.maximum(ranges.prefix_end, ranges.own_end)
    tiles = cut_tiles(span_lengths, key_ends, group_size, displacement, most_branches)
    return Layout(
        page_table, tiles, ranges.prefix_end, ranges.own_start, ranges.own_end, displacement
    )


@struct.dataclass
class PagedAttention:
    """Writes every token's keys and values to its slot, then reads what each token may see.

    A block that still holds masks is written too. Each later pass overwrites it, and the last of
    those, which commits it, comes before anything after the block reads it.
    """

    layout: Layout
    slots: Int[Array, "tokens"]
    backends: Backends = struct.field(pytree_node=False)
    positions: Int[Array, "tokens"] | None = None  # A float8 cache needs these two fields.
    biases: Biases | None = None

    def __call__(
        self,
        queries: Float[Array, "tokens kv_heads group head_dim"],
        keys: Float[Array, "tokens kv_heads head_dim"],
        values: Float[Array, "tokens kv_heads head_dim"],
        pages: LayerCache,
    ) -> tuple[Float[Array, "tokens kv_heads group head_dim"], LayerCache]:
        assert pages is not None
        return self._read(queries, write_pages(pages, keys, values, self.slots, self.positions))

    @property
    def real(self) -> Bool[Array, "tokens"]:
        """Whether each token is real. Padding sees no key."""
        return jnp.maximum(self.layout.prefix_end, self.layout.own_end) > 0

    def can_fuse(
        self,
        heads: Float[Array, "tokens kv_heads heads head_dim"],
        rope: CosSin,
        shards: Shards,
    ) -> bool:
        """Whether `fused` can run. Its kernels need all query heads of a KV head on one device."""
        return shards.kv_copy == 1 and can_prepare(heads, rope, self.backends.norm)

    def fused(
        self,
        heads: Float[Array, "tokens kv_heads heads head_dim"],
        gains: Sequence[Vector],
        epsilon: float,
        rope: CosSin,
        pages: LayerCache,
    ) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pages]:
        """Like a call, but one kernel also applies the norms and RoPE to the output of `qkv`."""
        assert pages is not None
        queries, pages = prepare_heads(
            heads,
            tuple(gains),
            epsilon,
            rope,
            pages,
            self.slots,
            self.positions,
            backend=self.backends.norm,
        )
        return self._read(queries, pages)

    def _read(
        self, queries: Float[Array, "tokens kv_heads group head_dim"], pages: Pages
    ) -> tuple[Float[Array, "tokens kv_heads group head_dim"], Pages]:
        backend = self.backends.attention
        return paged_attention(queries, pages, self.layout, self.biases, backend=backend), pages


class _OnXla:
    """Attention that runs on XLA, which can differentiate it. Every token counts as real."""

    backends: ClassVar[Backends] = Backends.all("xla")
    real: ClassVar[Any] = np.ones(1, bool)


@struct.dataclass
class DenseAttention(_OnXla):
    """Attention under any mask, among a batch's own tokens or over a cache of `KeysAndValues`.

    With `returns_map`, the cache that it returns is paired with the attention map.
    """

    visible: Bool[Array, "#batch queries keys"]
    returns_map: bool = struct.field(pytree_node=False, default=False)
    # Where the cache takes each token's key and value. A slot past its end is not written.
    slots: Int[Array, "batch length"] | None = None

    def __call__(
        self,
        queries: Float[Array, "batch length kv_heads group head_dim"],
        keys: Float[Array, "batch length kv_heads head_dim"],
        values: Float[Array, "batch length kv_heads head_dim"],
        cache: LayerCache,
    ) -> tuple[Float[Array, "batch length kv_heads group head_dim"], LayerCache]:
        queries, keys, values = map(_heads_first, (queries, keys, values))
        if self.slots is not None:
            keys = _write(cache.keys, keys, self.slots)
            values = _write(cache.values, values, self.slots)
            cache = KeysAndValues(keys, values)
        attended, _ = _attend(queries, keys, values, self.visible, lambda visible: visible)
        if self.returns_map:
            scores = _scores(queries.swapaxes(2, 3), keys[:, :, None], self.visible[:, None, None])
            cache = cache, jax.lax.collapse(jax.nn.softmax(scores), 1, 3)
        return _heads_first(attended), cache


@struct.dataclass
class FlashAttention(_OnXla):
    """Attention under any mask among a batch's own tokens, by cuDNN, which stores no scores."""

    visible: Bool[Array, "batch length length"]
    # The tokens from here on attend only to one another, so their other scores are skipped.
    apart_from: int = struct.field(pytree_node=False, default=0)

    @staticmethod
    def can_run(config: ModelConfig, weights: Weights, length: int) -> bool:
        """Whether cuDNN takes this model's heads. Weights on a mesh are left to XLA."""
        types = [jax.typeof(weight) for weight in jax.tree.leaves(weights)]
        return (
            compute_capability(default_device()) >= 80
            and all(each.sharding.mesh.empty for each in types)
            and weights["embedding"].dtype.itemsize == 2
            and config.head_dim <= 128
            and config.head_dim % 8 == length % 2 == 0
        )

    def __call__(
        self,
        queries: Float[Array, "batch length kv_heads group head_dim"],
        keys: Float[Array, "batch length kv_heads head_dim"],
        values: Float[Array, "batch length kv_heads head_dim"],
        cache: LayerCache,
    ) -> tuple[Float[Array, "batch length kv_heads group head_dim"], LayerCache]:
        def attend(own: slice, seen: slice) -> Array:
            heads, mask = jax.lax.collapse(queries[:, own], 2, 4), self.visible[:, None, own, seen]
            return jax.nn.dot_product_attention(
                heads, keys[:, seen], values[:, seen], mask=mask, implementation="cudnn"
            )

        attended = attend(rest := slice(self.apart_from, None), rest)
        if self.apart_from:
            attended = jnp.concatenate([attend(slice(self.apart_from), slice(None)), attended], 1)
        return attended.reshape(queries.shape), cache


@struct.dataclass
class BranchAttention(_OnXla):
    """Attention over a trunk of text, followed by branches of equal width.

    A branch sees the trunk up to its start, and itself. Its cost does not grow with other branches.
    """

    trunk_ends: Int[Array, "batch trunk"]  # The end of each trunk token's visible keys.
    branch_starts: Int[Array, "batch branches"]
    branch_lengths: Int[Array, "batch branches"]  # The rest of the width is padding.
    width: int = struct.field(pytree_node=False)

    def __call__(
        self,
        queries: Float[Array, "batch length kv_heads group head_dim"],
        keys: Float[Array, "batch length kv_heads head_dim"],
        values: Float[Array, "batch length kv_heads head_dim"],
        cache: LayerCache,
    ) -> tuple[Float[Array, "batch length kv_heads group head_dim"], LayerCache]:
        trunk, width = self.trunk_ends.shape[1], self.width
        queries, keys, values = map(_heads_first, (queries, keys, values))
        ends = jnp.concatenate([self.trunk_ends, self.branch_starts.repeat(width, axis=1)], axis=1)
        attended, log_sums = _attend_up_to(ends, queries, keys[:, :, :trunk], values[:, :, :trunk])
        if self.branch_starts.size:
            own, own_log_sums = self._within(
                *(each[:, :, trunk:] for each in (queries, keys, values))
            )
            share = jax.nn.sigmoid(own_log_sums - log_sums[:, :, trunk:])
            mixed = share * own + (1 - share) * attended[:, :, trunk:]
            attended = jnp.concatenate([attended[:, :, :trunk], mixed.astype(own.dtype)], axis=2)
        return _heads_first(attended), cache

    def _within(self, *heads: Float[Array, "batch kv_heads branch_tokens ..."]) -> _Attended:
        """Attention within each branch, as if it were a row of its own."""
        batch, kv_heads = heads[0].shape[:2]

        def apart(array: Array) -> Array:
            split = array.reshape(batch, kv_heads, -1, self.width, *array.shape[3:])
            return jax.lax.collapse(split.swapaxes(1, 2), 0, 2)

        def together(array: Array) -> Array:
            return jax.lax.collapse(array.reshape(batch, -1, *array.shape[1:]).swapaxes(1, 2), 2, 4)

        lengths = self.branch_lengths.reshape(-1, 1).repeat(self.width, axis=1)
        own, log_sums = _attend_up_to(lengths, *map(apart, heads))
        return together(own), together(log_sums)


type Attention = PagedAttention | DenseAttention | FlashAttention | BranchAttention


def _write(
    cached: Float[Array, "batch kv_heads max_length head_dim"],
    new: Float[Array, "batch kv_heads length head_dim"],
    slots: Int[Array, "batch length"],
) -> Float[Array, "batch kv_heads max_length head_dim"]:
    """Indexes all the leading axes, so that XLA writes in place and transposes nothing."""

    def write_head(cached: Array, new: Array, slots: Array) -> Array:
        return cached.at[slots].set(new, mode="drop", wrap_negative_indices=False)

    return jax.vmap(jax.vmap(write_head, in_axes=(0, 0, None)))(cached, new, slots)


def _attend_up_to(
    ends: Int[Array, "batch queries"],
    queries: Float[Array, "batch kv_heads queries group head_dim"],
    keys: Float[Array, "batch kv_heads keys head_dim"],
    values: Float[Array, "batch kv_heads keys head_dim"],
) -> _Attended:
    """Attention in which each query sees the keys before its end."""

    def visible(ends: Int[Array, "batch some"]) -> Bool[Array, "batch some keys"]:
        return jnp.arange(keys.shape[2])[None, None] < ends[..., None]

    return _attend(queries, keys, values, ends, visible)


def _attend(
    queries: Float[Array, "batch kv_heads queries group head_dim"],
    keys: Float[Array, "batch kv_heads keys head_dim"],
    values: Float[Array, "batch kv_heads keys head_dim"],
    bounds: Shaped[Array, "#batch queries ..."],
    visible: Callable[[Array], Bool[Array, "#batch some keys"]],
) -> _Attended:
    """Softmax attention, with the log of each query's sum of weights.

    `visible` makes a mask from some queries' part of `bounds`, so a long mask never exists whole.
    The scores are a gradient's largest arrays. So they are computed for a chunk of queries at a
    time, as plain matrices, which XLA has no reason to transpose.
    """
    batch, kv_heads, length, group, _ = queries.shape
    per_query = batch * kv_heads * group * keys.shape[2]
    most = max(recompute.MAX_CHUNK_VALUES, MAX_SCORES_PER_FEATURE * queries.size)
    count = min(-(-length * per_query // most), length)
    size = -(-length // count)

    def in_chunks(array: Array, axis: int) -> Array:
        padding = [(0, (count * size - length) * (n == axis)) for n in range(array.ndim)]
        shape = (*array.shape[:axis], count, size, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)

    def attend(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        mask = visible(chunk[1].repeat(group, axis=1))[:, None]
        scores = _scores(jax.lax.collapse(chunk[0], 2, 4), keys, mask)
        peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        total = weights.sum(axis=-1, keepdims=True)
        attended = _matmul(weights.astype(values.dtype), values) / total
        shape = (*chunk[0].shape[:4], -1)
        return attended.astype(values.dtype).reshape(shape), (peak + jnp.log(total)).reshape(shape)

    if count == 1:
        return attend((queries, bounds))
    results = jax.lax.map(jax.checkpoint(attend), (in_chunks(queries, 2), in_chunks(bounds, 1)))
    attended, log_sums = (
        jax.lax.collapse(jnp.moveaxis(each, 0, 2), 2, 4)[:, :, :length] for each in results
    )
    return attended, log_sums


def _scores(
    queries: Float[Array, "*lead queries head_dim"],
    keys: Float[Array, "*#lead keys head_dim"],
    visible: Bool[Array, "*#lead queries keys"],
) -> Float[Array, "*lead queries keys"]:
    products = _matmul(queries, keys.swapaxes(-1, -2)) * keys.shape[-1] ** -0.5
    return products + jnp.where(visible, 0, HIDDEN_SCORE)  # Adding is free in the gradient.


@jax.custom_jvp
def _matmul(left: Float[Array, "..."], right: Float[Array, "..."]) -> Float[Array, "..."]:
    """The product is in float32, but its gradient multiplies in the operands' dtype."""
    product = jnp.matmul(left, right, precision="highest", preferred_element_type=jnp.float32)
    # Without the barrier, XLA fuses adding the mask into the matmul, and materialises the mask.
    return jax.lax.optimization_barrier(product)


@_matmul.defjvp
def _matmul_jvp(operands: Any, tangents: Any) -> tuple[Array, Array]:
    (left, right), product = operands, functools.partial(jnp.matmul, precision="highest")
    tangent = product(tangents[0], right) + product(left, tangents[1])
    return _matmul(left, right), tangent.astype(jnp.float32)


def _heads_first(array: Float[Array, "batch length kv_heads ..."]) -> Float[Array, "batch ..."]:
    """Swaps the axes of length and heads, either way."""
    return array.swapaxes(1, 2)
