"""Attention among a batch's own tokens, which needs no cache and can be differentiated."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from jetjax.model import chunks
from pallas_kernels.attention import Pages
from pallas_kernels.attention.layout import HIDDEN_SCORE
from pallas_kernels.backends import Backends

# Scores stay in one piece up to this many times the size of the queries, which is about that of a
# layer's other arrays. Pieces would save little memory there, and a gradient computes them again.
MOST_SCORES_PER_FEATURE = 8

# A softmax's result over some keys, and the log of the sum of their weights.
type _Attended = tuple[Float[Array, "batch kv_heads queries group head_dim"], Float[Array, "... 1"]]


class _CacheFree:
    """What both kinds share: they run on XLA, which can differentiate them, and have no padding."""

    backends: ClassVar[Backends] = Backends.all("xla")
    real: ClassVar[Any] = np.ones(1, bool)


@struct.dataclass
class DenseAttention(_CacheFree):
    """Attention under any mask. With `keeps_map`, it returns its attention map as pages."""

    visible: Bool[Array, "#batch queries keys"]
    keeps_map: bool = struct.field(pytree_node=False, default=False)

    def __call__(
        self,
        queries: Float[Array, "batch length kv_heads group head_dim"],
        keys: Float[Array, "batch length kv_heads head_dim"],
        values: Float[Array, "batch length kv_heads head_dim"],
        pages: Pages | None,
    ) -> tuple[Float[Array, "batch length kv_heads group head_dim"], Pages | None]:
        queries, keys, values = map(_heads_first, (queries, keys, values))
        attended, _ = _attend(queries, keys, values, self.visible, lambda visible: visible)
        if self.keeps_map:
            scores = _scores(queries.swapaxes(2, 3), keys[:, :, None], self.visible[:, None, None])
            pages = jax.lax.collapse(jax.nn.softmax(scores), 1, 3)
        return _heads_first(attended), pages


@struct.dataclass
class BranchAttention(_CacheFree):
    """Attention over a trunk of text, followed by branches of equal width.

    A branch sees the trunk up to its start, and itself. Its cost does not grow with other branches.
    """

    trunk_ends: Int[Array, "batch trunk"]  # How far each token of the trunk sees.
    branch_starts: Int[Array, "batch branches"]
    branch_lengths: Int[Array, "batch branches"]  # The rest of the width is padding.
    width: int = struct.field(pytree_node=False)

    def __call__(
        self,
        queries: Float[Array, "batch length kv_heads group head_dim"],
        keys: Float[Array, "batch length kv_heads head_dim"],
        values: Float[Array, "batch length kv_heads head_dim"],
        pages: Pages | None,
    ) -> tuple[Float[Array, "batch length kv_heads group head_dim"], Pages | None]:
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
        return _heads_first(attended), pages

    def _within(self, *heads: Float[Array, "batch kv_heads branches*width ..."]) -> _Attended:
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
    view: Shaped[Array, "#batch queries ..."],
    visible: Callable[[Array], Bool[Array, "#batch some keys"]],
) -> _Attended:
    """Softmax attention, with the log of each query's sum of weights.

    `visible` makes a mask from a part of `view`, so a long one need never exist whole. The scores
    are a gradient's largest arrays. So they are made for a piece of the queries at a time, as plain
    matrices, which XLA then has no cause to transpose.
    """
    batch, kv_heads, length, group, _ = queries.shape
    per_query = batch * kv_heads * group * keys.shape[2]
    most = max(chunks.MOST_VALUES, MOST_SCORES_PER_FEATURE * queries.size)
    count = min(-(-length * per_query // most), length)
    size = -(-length // count)

    def in_pieces(array: Array, axis: int) -> Array:
        padding = [(0, (count * size - length) * (n == axis)) for n in range(array.ndim)]
        shape = (*array.shape[:axis], count, size, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)

    def attend(piece: tuple[Array, Array]) -> tuple[Array, Array]:
        mask = visible(piece[1].repeat(group, axis=1))[:, None]
        scores = _scores(jax.lax.collapse(piece[0], 2, 4), keys, mask)
        peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        total = weights.sum(axis=-1, keepdims=True)
        attended = _matmul(weights.astype(values.dtype), values) / total
        shape = (*piece[0].shape[:4], -1)
        return attended.astype(values.dtype).reshape(shape), (peak + jnp.log(total)).reshape(shape)

    if count == 1:
        return attend((queries, view))
    results = jax.lax.map(jax.checkpoint(attend), (in_pieces(queries, 2), in_pieces(view, 1)))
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
    return products + jnp.where(visible, 0, HIDDEN_SCORE)  # A sum costs the gradient nothing.


@jax.custom_jvp
def _matmul(left: Float[Array, "..."], right: Float[Array, "..."]) -> Float[Array, "..."]:
    """The product is in float32, but its gradient multiplies in the operands' dtype."""
    product = jnp.matmul(left, right, precision="highest", preferred_element_type=jnp.float32)
    # Else XLA fuses the mask's sum into the matmul, and broadcasts the mask in memory to do so.
    return jax.lax.optimization_barrier(product)


@_matmul.defjvp
def _matmul_jvp(operands: Any, tangents: Any) -> tuple[Array, Array]:
    (left, right), product = operands, functools.partial(jnp.matmul, precision="highest")
    tangent = product(tangents[0], right) + product(left, tangents[1])
    return _matmul(left, right), tangent.astype(jnp.float32)


def _heads_first(array: Float[Array, "batch length kv_heads ..."]) -> Float[Array, "batch ..."]:
    """Swaps the axes of length and heads, either way."""
    return array.swapaxes(1, 2)
