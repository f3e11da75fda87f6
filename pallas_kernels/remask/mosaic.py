"""The passes over the vocabulary in Pallas Mosaic GPU: one warpgroup to a chunk of a row."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, UInt32

from pallas_kernels.remask import chunk
from pallas_kernels.remask.chunk import CHUNK, PIVOTS, Scalar, Summary
from pallas_kernels.remask.types import Allowed, Logits

_VECTOR = 4  # Neighbouring logits that one thread loads at once.
_LAYOUT = plgpu.Layout.WG_STRIDED((CHUNK,), vec_size=_VECTOR)


def summarise(
    logits: Logits,
    allowed: Allowed,
    mask: Int[Array, "rows"],
    scalars: Float[Array, "rows 3"],
    key: UInt32[Array, "rows 2"],
    first_token: Int[Array, ""],
) -> Float[Array, "rows chunks fields"]:
    def reduce(values: Any, column: Any, drawable: Any, *row: Any) -> Summary:
        inverse_temperature, noise_scale, cut, first, second, offset = row
        token, key = column + offset, (first.astype(jnp.uint32), second.astype(jnp.uint32))
        return chunk.summarise(values, token, drawable, inverse_temperature, noise_scale, cut, key)

    words = jnp.column_stack([mask, key.view(jnp.int32), jnp.full_like(mask, first_token)])
    return _over_chunks("remask", reduce, len(Summary._fields), logits, allowed, scalars, words)


def weigh(
    logits: Logits,
    allowed: Allowed,
    mask: Int[Array, "rows"],
    scalars: Float[Array, "rows 2+pivots"],
) -> Float[Array, "rows chunks 2*pivots"]:
    def reduce(values: Any, _: Any, drawable: Any, *row: Any) -> list[Scalar]:
        inverse_temperature, top, *pivots = row
        return chunk.weigh(values, drawable, inverse_temperature, top, pivots)

    return _over_chunks("remask_weigh", reduce, 2 * PIVOTS, logits, allowed, scalars, mask[:, None])


def _over_chunks(
    name: str,
    reduce: Callable[..., Sequence[Scalar]],
    fields: int,
    logits: Logits,
    allowed: Allowed,
    scalars: Float[Array, "rows scalars"],
    words: Int[Array, "rows words"],
) -> Float[Array, "rows chunks fields"]:
    """Calls `reduce(logits, their columns, allowed, *a row's scalars)` on every chunk of every row.

    A row's first word is its mask, and the others follow its scalars. Both arrays must be freshly
    computed: XLA passes a slice of a larger array as a bare offset, which Mosaic refuses unless it
    is a multiple of 256 bytes.
    """
    rows, vocab = logits.shape
    if padding := max(CHUNK - vocab, -vocab % _VECTOR):  # Real vocabularies need none.
        logits = jnp.pad(logits, ((0, 0), (0, padding)), constant_values=-jnp.inf)
        allowed = jnp.pad(allowed, ((0, 0), (0, padding)))
        vocab += padding
    chunks = pl.cdiv(vocab, CHUNK)

    def kernel(
        logits_ref: Any, allowed_ref: Any, scalars_ref: Any, words_ref: Any, out_ref: Any
    ) -> None:
        row, index = lax.axis_index("row"), lax.axis_index("chunk")
        mask_row = words_ref[row, 0]

        @pl.when(mask_row >= 0)
        def _() -> None:
            # The last chunk steps back to stay in bounds, and ignores what the one before it read.
            start = pl.multiple_of(jnp.minimum(index * CHUNK, vocab - CHUNK), _VECTOR)
            columns = pl.ds(start, CHUNK)
            values = plgpu.load(logits_ref.at[row, columns], layout=_LAYOUT, optimized=False)
            flags = plgpu.load(allowed_ref.at[mask_row, columns], layout=_LAYOUT, optimized=False)
            token = start + plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=_LAYOUT)
            values = jnp.where(token >= index * CHUNK, values.astype(jnp.float32), -jnp.inf)
            own = [scalars_ref[row, column] for column in range(scalars.shape[1])]
            own += [words_ref[row, column] for column in range(1, words.shape[1])]
            results = reduce(values, token, flags.astype(jnp.int32) != 0, *own)
            for field, result in enumerate(results):
                out_ref[row, index, field] = result

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((rows, chunks, fields), jnp.float32),
        grid=(rows, chunks),
        grid_names=("row", "chunk"),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(logits, allowed, scalars, words)
