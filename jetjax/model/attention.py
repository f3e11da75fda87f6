"""The ways in which the transformer's tokens can attend: to each other, or through a cache."""

import functools
import itertools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Shaped

from jetjax.model.chunks import map_in_chunks
from pallas_kernels.attention import (
    Biases,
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
    """Differentiable and cache-free. With `keeps_map`, it returns that in the place of pages."""

    visible: Bool[Array, "#batch queries keys"]
    keeps_map: bool = struct.field(pytree_node=False, default=False)

    def __call__(
        self,
        queries: Float[Array, "batch length kv_heads group head_dim"],
        keys: Float[Array, "batch length kv_heads head_dim"],
        values: Float[Array, "batch length kv_heads head_dim"],
        pages: Pages | None,
    ) -> tuple[Float[Array, "batch length kv_heads group head_dim"], Pages | None]:
        def attend(piece: tuple[Array, Array]) -> Array:
            return _attend(piece[0], (keys, values, piece[1]))

        pieces = (_in_pieces(queries, 1), _in_pieces(self.visible, 1))
        attended = _joined(map_in_chunks(attend, pieces, queries[..., 0].size))
        if self.keeps_map:
            return attended, jax.lax.collapse(_shares(queries, (keys, values, self.visible)), 1, 3)
        return attended, pages


@struct.dataclass
class BranchAttention(_CacheFree):
    """Differentiable and cache-free, over a trunk of text followed by branches of equal width.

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
        (batch, trunk), width = self.trunk_ends.shape, self.width
        scores_per_token = batch * queries.shape[2] * queries.shape[3] * trunk

        def attend(piece: tuple[Any, ...]) -> Array:
            own_queries, end, *own = piece
            before = jnp.arange(trunk)[None, None] < end[:, None, None]
            parts = [(keys[:, :trunk], values[:, :trunk], before)]
            if own:
                real = jnp.arange(width)[None, None] < own[2][:, None, None]
                parts.append((own[0], own[1], real))
            return _attend(own_queries, *parts)

        pieces: Any = (_in_pieces(queries[:, :trunk], 1), self.trunk_ends.T)
        outputs = [map_in_chunks(attend, pieces, scores_per_token)]
        if self.branch_starts.size:
            first, *rest = (_in_pieces(each[:, trunk:], width) for each in (queries, keys, values))
            pieces = (first, self.branch_starts.T, *rest, self.branch_lengths.T)
            outputs.append(map_in_chunks(attend, pieces, scores_per_token * width))
        return jnp.concatenate(list(map(_joined, outputs)), axis=1), pages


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
    positions: Int[Array, "tokens"] | None = None  # These two are for a float8 cache.
    biases: Biases | None = None

    def __call__(
        self,
        queries: Float[Array, "tokens kv_heads group head_dim"],
        keys: Float[Array, "tokens kv_heads head_dim"],
        values: Float[Array, "tokens kv_heads head_dim"],
        pages: Pages | None,
    ) -> tuple[Float[Array, "rows kv_heads group head_dim"], Pages | None]:
        assert pages is not None
        return self._read(queries, write_pages(pages, keys, values, self.slots, self.positions))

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
        return paged_attention(queries, pages, layout, self.biases, backend=self.backend), pages


type Attention = DenseAttention | BranchAttention | PagedAttention


type _Part = tuple[Array, Array, Bool[Array, "#batch #queries keys"]]  # Keys, values, and the mask.


def _attend(
    queries: Float[Array, "batch queries kv_heads group head_dim"], *parts: _Part
) -> Float[Array, "batch queries kv_heads group head_dim"]:
    ends = list(itertools.accumulate(keys.shape[1] for keys, _, _ in parts))
    shares = jnp.split(_shares(queries, *parts).astype(queries.dtype), ends[:-1], axis=-1)
    outputs = (
        jnp.einsum("bhgqk,bkhd->bqhgd", share, values, precision="highest")
        for share, (_, values, _) in zip(shares, parts, strict=True)
    )
    return functools.reduce(jnp.add, outputs)


def _shares(
    queries: Float[Array, "batch queries kv_heads group head_dim"], *parts: _Part
) -> Float[Array, "batch kv_heads group queries keys"]:
    """One softmax over all of `parts`."""
    einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type="float32")
    scores = []
    for keys, _, visible in parts:
        products = einsum("bqhgd,bkhd->bhgqk", queries, keys) * keys.shape[-1] ** -0.5
        scores.append(jnp.where(visible[:, None, None], products, -jnp.inf))
    return jax.nn.softmax(jnp.concatenate(scores, axis=-1))


def _in_pieces(array: Shaped[Array, "batch length ..."], size: int) -> Shaped[Array, "pieces ..."]:
    return array.reshape(len(array), -1, size, *array.shape[2:]).swapaxes(0, 1)


def _joined(pieces: Float[Array, "pieces batch size ..."]) -> Float[Array, "batch length ..."]:
    return jax.lax.collapse(pieces.swapaxes(0, 1), 1, 3)
