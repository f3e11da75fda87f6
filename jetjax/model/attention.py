"""The ways in which the transformer's tokens can attend: to each other, or through a cache."""

import functools
import itertools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jetjax.model.chunks import map_in_chunks
from pallas_kernels.attention import (
    Layout,
    Pages,
    can_prepare,
    paged_attention,
    prepare_heads,
    write_pages,
)
from pallas_kernels.backends import Backend


class _CacheFree:
    """It runs on XLA, which can differentiate it, and counts no token as padding."""

    backend: ClassVar[Backend] = "xla"
    real: ClassVar[Any] = np.ones(1, bool)


@struct.dataclass
class DenseAttention(_CacheFree):
    """Differentiable and cache-free."""

    visible: Bool[Array, "#batch queries keys"]

    def __call__(
        self,
        queries: Float[Array, "batch length kv_heads group head_dim"],
        keys: Float[Array, "batch length kv_heads head_dim"],
        values: Float[Array, "batch length kv_heads head_dim"],
        pages: Pages | None,
    ) -> tuple[Float[Array, "batch length kv_heads group head_dim"], Pages | None]:
        return _attend(queries, (keys, values, self.visible)), pages


@struct.dataclass
class BranchAttention(_CacheFree):
    """Differentiable and cache-free, over a trunk of text followed by branches of equal width.

    A branch sees the trunk up to its start, and itself. Its cost does not grow with other branches.
    """

    trunk_ends: Int[Array, "batch trunk"]  # How far each token of the trunk sees.
    branch_starts: Int[Array, "batch branches"]
    in_branch: Bool[Array, "batch width"]  # False for the padding of a narrower branch.

    def __call__(
        self,
        queries: Float[Array, "batch length kv_heads group head_dim"],
        keys: Float[Array, "batch length kv_heads head_dim"],
        values: Float[Array, "batch length kv_heads head_dim"],
        pages: Pages | None,
    ) -> tuple[Float[Array, "batch length kv_heads group head_dim"], Pages | None]:
        (batch, trunk), width = self.trunk_ends.shape, self.in_branch.shape[1]
        scores_per_token = batch * queries.shape[2] * queries.shape[3] * trunk

        def in_pieces(array: Array, size: int) -> Array:
            return array.reshape(batch, -1, size, *array.shape[2:]).swapaxes(0, 1)

        def attend(piece: tuple[Any, ...]) -> Array:
            own_queries, end, *own = piece
            before = jnp.arange(trunk)[None, None] < end[:, None, None]
            parts = [(keys[:, :trunk], values[:, :trunk], before)]
            if own:
                parts.append((own[0], own[1], self.in_branch[:, None]))
            return _attend(own_queries, *parts)

        pieces: Any = (in_pieces(queries[:, :trunk], 1), self.trunk_ends.T)
        outputs = [map_in_chunks(attend, pieces, scores_per_token)]
        if self.branch_starts.size:
            first, *rest = (in_pieces(each[:, trunk:], width) for each in (queries, keys, values))
            pieces = (first, self.branch_starts.T, *rest)
            outputs.append(map_in_chunks(attend, pieces, scores_per_token * width))
        joined = [jax.lax.collapse(output.swapaxes(0, 1), 1, 3) for output in outputs]
        return jnp.concatenate(joined, axis=1), pages


class Selection(NamedTuple):
    """Some of a pass's tokens, as a smaller batch."""

    places: Int[Array, "rows"]  # Among the pass's tokens. Padding lies past their end.
    layout: Layout

    def take(self, array: Float[Array, "tokens ..."]) -> Float[Array, "rows ..."]:
        return array.at[self.places].get(mode="fill", fill_value=0)


@struct.dataclass
class PagedAttention:
    """Writes every token's keys and values to its slot, then reads what each token may see.

    A block that still holds masks is written too. Each later pass overwrites it, and the last of
    those, which commits it, comes before anything after the block reads it.
    """

    layout: Layout
    slots: Int[Array, "tokens"]
    backend: Backend = struct.field(pytree_node=False)
    readers: Selection | None = None  # If given, only these tokens read, and get a result.

    def __call__(
        self,
        queries: Float[Array, "tokens kv_heads group head_dim"],
        keys: Float[Array, "tokens kv_heads head_dim"],
        values: Float[Array, "tokens kv_heads head_dim"],
        pages: Pages | None,
    ) -> tuple[Float[Array, "rows kv_heads group head_dim"], Pages | None]:
        assert pages is not None
        return self._read(queries, write_pages(pages, keys, values, self.slots))

    @property
    def real(self) -> Bool[Array, "rows"]:
        """False for padding, which sees no key."""
        layout = (self.readers or self).layout
        return jnp.maximum(layout.prefix_end, layout.own_end) > 0

    def fuses(self, heads: Float[Array, "tokens kv_heads group+2 head_dim"]) -> bool:
        return can_prepare(heads, self.backend)

    def fused(
        self,
        heads: Float[Array, "tokens kv_heads group+2 head_dim"],
        norms: tuple[Float[Array, "head_dim"], ...],
        epsilon: float,
        rotation: Float[Array, "2 tokens pairs"],
        pages: Pages | None,
    ) -> tuple[Float[Array, "rows kv_heads group head_dim"], Pages]:
        """As a call, but from heads that have yet to be normed and rotated."""
        assert pages is not None
        return self._read(*prepare_heads(heads, norms, epsilon, rotation, pages, self.slots))

    def _read(
        self, queries: Float[Array, "tokens kv_heads group head_dim"], pages: Pages
    ) -> tuple[Float[Array, "rows kv_heads group head_dim"], Pages]:
        layout = self.layout
        if self.readers:
            queries, layout = self.readers.take(queries), self.readers.layout
        return paged_attention(queries, pages, layout, backend=self.backend), pages


type Attention = DenseAttention | BranchAttention | PagedAttention


def _attend(
    queries: Float[Array, "batch queries kv_heads group head_dim"],
    *parts: tuple[Array, Array, Bool[Array, "#batch #queries keys"]],
) -> Float[Array, "batch queries kv_heads group head_dim"]:
    """One softmax over all of `parts`: each has keys, values, and which of them are visible."""
    einsum = functools.partial(jnp.einsum, precision="highest")
    scores = []
    for keys, _, visible in parts:
        products = einsum("bqhgd,bkhd->bhgqk", queries, keys, preferred_element_type="float32")
        scores.append(
            jnp.where(visible[:, None, None], products * keys.shape[-1] ** -0.5, -jnp.inf)
        )
    weights = jax.nn.softmax(jnp.concatenate(scores, axis=-1)).astype(queries.dtype)
    ends = list(itertools.accumulate(keys.shape[1] for keys, _, _ in parts))
    shares = zip(jnp.split(weights, ends[:-1], axis=-1), parts, strict=True)
    outputs = (einsum("bhgqk,bkhd->bqhgd", share, values) for share, (_, values, _) in shares)
    return functools.reduce(jnp.add, outputs)
