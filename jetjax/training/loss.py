"""`diffusion_loss`: the training objective of the masked diffusion families."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jetjax import checks
from jetjax.model import masks, transformer
from jetjax.model.attention import Attention, DenseAttention, FlashAttention
from jetjax.model.config import ModelConfig
from jetjax.model.inputs import as_array, is_bad_mask, padded_rows
from jetjax.model.params import Params, check_weights
from jetjax.model.recompute import map_in_chunks, should_recompute
from jetjax.model.sharding import split_rows
from jetjax.model.weights import Weights
from jetjax.runtime import memory
from jetjax.runtime.compilations import releasable
from jetjax.runtime.jax_settings import own_settings

_WEIGHTINGS = ("bound", "bound_by_row", "complementary", "cart")
_CART_DECAY = 0.1  # As Dream's fine-tuning sets it.

type Flags = Bool[Array, "batch length"]
type Tokens = Int[Array, "batch length"]


class _Rows(NamedTuple):
    """A checked batch. A row that is not packed is a single segment."""

    tokens: Tokens
    real: Flags  # False for padding.
    answer: Flags
    positions: Int[Array, "batch length"]  # They restart in each segment.
    block_length: Int[Array, "batch 1"]

    @property
    def segment_starts(self) -> Int[Array, "batch length"]:
        """Where in its row each token's segment starts."""
        return jnp.arange(self.tokens.shape[1])[None] - self.positions

    @property
    def blocks(self) -> Int[Array, "batch length"]:
        """The number of each token's block in its row. Each segment starts a new block."""
        return jnp.cumsum(self.positions % self.block_length == 0, axis=1) - 1


@own_settings()
def diffusion_loss(
    params: Params,
    token_ids: Int[ArrayLike, "batch length"],
    answer_mask: Bool[ArrayLike, "batch length"] | Int[ArrayLike, "batch length"],
    key: PRNGKeyArray | None,
    *,
    lengths: Int[ArrayLike, "batch"] | None = None,
    block_length: int | Int[ArrayLike, "batch"] | None = None,
    weighting: str | None = None,
    segment_ids: Int[ArrayLike, "batch length"] | None = None,
    masked: Bool[ArrayLike, "batch length"] | Int[ArrayLike, "batch length"] | None = None,
    reduce: bool = True,
    targets: Float[ArrayLike, "batch length vocab"] | None = None,
    flash_attention: bool = True,
) -> Float[Array, ""] | Float[Array, "batch length"]:
    """Masks some of the answers' tokens, and returns the family's loss on them in nats per token.

    A bad value raises a `ValueError`. Under `jit`, where that is not possible, it makes the loss
    and its gradient NaN.

    Args:
        params: The model.
        token_ids: The tokens, as `[batch, length]`.
        answer_mask: True or 1 at the tokens to learn, as `[batch, length]`.
        key: The random key that chooses the masks. It may be None if `masked` is given.
        lengths: The number of real tokens in each row. The padding on the right is neither attended
            to nor scored.
        block_length: One block length, or an array with one for each row. Full attention ignores
            it.
        weighting: `"bound"`, `"bound_by_row"`, `"complementary"` or `"cart"`. docs/training.md
            describes them, and gives each family's default.
        segment_ids: Integers, as `[batch, length]`. Each run of equal ids is treated as a row of
            its own: it attends to no other run, and its positions and blocks start from 0.
        masked: Booleans, as `[batch, length]`, that say which of the answers' tokens to mask in
            place of the random choice. `"complementary"` then runs no second copy.
        reduce: If false, the result is `[batch, length]`, with the unweighted cross-entropy of each
            masked token and 0 elsewhere.
        targets: Probabilities, as `[batch, length, vocab]`, such as a teacher's. Each masked
            position's cross-entropy is then taken against its row of these, and not its token.
        flash_attention: Whether to use cuDNN's attention where it applies, which docs/training.md
            describes. Turn it off for forward-mode or second derivatives.
    """
    check_weights(params)
    config = params.config
    config.require_no_canvas("diffusion_loss", "it is not trained with masks")
    if config.causal:
        raise ValueError(
            "diffusion_loss needs a masked model. To adapt a causal one, load it with "
            'attention="block_causal" or "full", and add_mask_token=True'
        )
    tokens, real = padded_rows(config, token_ids, lengths)
    real = np.ones(tokens.shape, bool) if real is None else real
    answer = as_array("answer_mask", answer_mask, bool, tokens.shape)
    if np.ndim(block_length) or isinstance(block_length, jax.core.Tracer):  # type: ignore[arg-type]
        block_lengths = as_array("block_length", block_length, int, tokens.shape[:1], ())
        for each in block_lengths if isinstance(block_lengths, np.ndarray) else ():
            config.resolve_block_length(each)
    else:
        block_lengths = config.resolve_block_length(block_length)  # type: ignore[arg-type]
    weighting = checks.one_of("weighting", weighting or config.family.loss, _WEIGHTINGS)
    reduce = checks.flag("reduce", reduce)
    flash = checks.flag("flash_attention", flash_attention)
    segments = np.zeros(tokens.shape, np.int32)
    if segment_ids is not None:
        segments = as_array("segment_ids", segment_ids, int, tokens.shape)

    # The usual mistake is to pass labels, with -100 for the prompt, as either array.
    bad = is_bad_mask(answer_mask) | (real & (tokens == config.vocab_size)).any()
    bad |= jnp.any(block_lengths < 1)
    chosen = None
    if masked is not None:
        chosen = as_array("masked", masked, bool, tokens.shape) & real
        outside = chosen & ~answer
        if isinstance(outside, np.ndarray) and outside.any():
            row, column = np.argwhere(outside)[0]
            raise ValueError(f"masked is true at [{row}, {column}], where answer_mask is false")
        bad |= is_bad_mask(masked) | outside.any()
    elif key is None or not hasattr(key, "dtype") or key.shape not in ((), (2,)):
        raise ValueError(f"key must come from jax.random.key, not be {key!r:.80}")

    soft = None if targets is None else _checked_targets(targets, *tokens.shape, config.vocab_size)

    with memory.advising("Pass fewer or shorter rows of token_ids at a time"):
        rows = _rows(config, tokens, real, answer, segments, block_lengths)
        loss = _loss(config, weighting, reduce, flash, params.weights, rows, chosen, key, soft)
    return loss * jnp.where(bad, jnp.nan, 1)


def _checked_targets(targets: Any, *shape: int) -> Float[Array, "batch length vocab"]:
    array = jnp.asarray(targets)
    if array.shape != shape or not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(
            f"targets must be probabilities of shape {list(shape)}, "
            f"not {array.dtype} of shape {list(array.shape)}"
        )
    if not isinstance(array, jax.core.Tracer) and (array < 0).any():
        raise ValueError("targets has negative values. If they are logits, apply a softmax first")
    return array


@releasable
@functools.partial(jax.jit, static_argnums=0)
def _rows(
    config: ModelConfig,
    tokens: Tokens,
    real: Flags,
    answer: Flags,
    segment_ids: Int[Array, "batch length"],
    block_length: Int[Array, "*#batch"],
) -> _Rows:
    count, length = tokens.shape
    index = jnp.arange(length)[None]
    opens_segment = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    size = jnp.reshape(length if config.full_attention else block_length, (-1, 1))
    return _Rows(
        tokens=jnp.where(real, tokens, 0),
        real=real,
        answer=answer & real,
        positions=index - jax.lax.cummax(index * opens_segment, axis=1),
        block_length=jnp.broadcast_to(size, (count, 1)),
    )


@releasable
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _loss(
    config: ModelConfig,
    weighting: str,
    reduce: bool,
    flash: bool,
    weights: Weights,
    rows: _Rows,
    masked: Flags | None,
    key: PRNGKeyArray | None,
    targets: Float[Array, "batch length vocab"] | None,
) -> Float[Array, ""] | Float[Array, "batch length"]:
    two_copies = weighting == "complementary" and masked is None
    if masked is None:
        assert key is not None
        masked = _sample_masks(key, rows, fewest=0 if two_copies else 1)
    if two_copies:  # A second copy of each row masks the other tokens.
        masked = jnp.concatenate([masked, rows.answer & ~masked])
        rows, targets = jax.tree.map(lambda array: jnp.concatenate([array] * 2), (rows, targets))
    rows, masked, targets = split_rows((rows, masked, targets), weights)
    hidden = split_rows(_denoise(config, weights, rows, masked, flash), weights)
    if config.family.shifted:  # A segment's first token has none before it, and keeps its own.
        hidden = jnp.where(rows.positions[..., None] == 0, hidden, jnp.roll(hidden, 1, axis=1))

    def cross_entropy(column: tuple[Array, Array]) -> Float[Array, "batch"]:
        states, wanted = column
        logprobs = jax.nn.log_softmax(transformer.head(transformer.head_weight(weights), states))
        if targets is None:
            return -jnp.take_along_axis(logprobs, wanted[:, None], axis=1)[:, 0]
        return -(jnp.where(wanted < 0, jnp.nan, wanted) * logprobs).sum(axis=1)

    columns = (hidden.swapaxes(0, 1), (rows.tokens if targets is None else targets).swapaxes(0, 1))
    losses = map_in_chunks(cross_entropy, columns, len(hidden) * config.vocab_size).T
    if reduce:
        return jnp.where(masked, losses * _token_weights(weighting, rows, masked), 0).sum()
    losses = jnp.where(masked, losses, 0)
    return jnp.add(*jnp.split(losses, 2)) if two_copies else losses


def _same(groups: Int[Array, "batch length"]) -> Bool[Array, "batch length length"]:
    """Whether each two tokens of a row are in the same group."""
    return groups[:, :, None] == groups[:, None]


def _count_in(groups: Int[Array, "batch length"], flags: Flags) -> Int[Array, "batch length"]:
    """For each token, how many of its group have the flag. It is at least 1, to divide by."""
    return jnp.maximum((_same(groups) & flags[:, None]).sum(axis=2), 1)


def _sample_masks(key: PRNGKeyArray, rows: _Rows, fewest: int) -> Flags:
    """Which tokens to mask.

    Each block samples a number of masks instead of a masking rate. That gives the same ELBO with
    less variance (LLaDA, arXiv 2502.09992).
    """
    count_key, order_key = jax.random.split(key)
    answer, blocks = rows.answer, rows.blocks
    size = _count_in(blocks, answer)
    uniform = jnp.take_along_axis(jax.random.uniform(count_key, answer.shape), blocks, axis=1)
    count = jnp.minimum(fewest + (uniform * (size + 1 - fewest)).astype(jnp.int32), size)
    order = jax.random.uniform(order_key, answer.shape).argsort(axis=1)
    rank = (_same(blocks) & answer[:, None] & (order[:, None] < order[:, :, None])).sum(axis=2)
    return answer & (rank < count)


def _token_weights(weighting: str, rows: _Rows, masked: Flags) -> Float[Array, "batch length"]:
    """The weight of each masked token's cross-entropy."""
    if weighting == "complementary":
        return masked / jnp.maximum(masked.sum(), 1)
    if weighting == "cart":  # A mask weighs more when more of the tokens near it are known.
        index = jnp.arange(masked.shape[1])
        nearness = _CART_DECAY / 2 * (1 - _CART_DECAY) ** (abs(index[None] - index[:, None]) - 1)
        known = _same(rows.segment_starts) & (rows.real & ~masked)[:, None]
        return (known * nearness[None]).sum(axis=2) / jnp.maximum(masked.sum(), 1)
    share = _count_in(rows.blocks, masked) / _count_in(rows.blocks, rows.answer)
    total: Any = rows.answer.sum()
    if weighting == "bound_by_row":
        has_answer = (_same(rows.segment_starts) & rows.answer[:, None]).any(axis=2)
        segments = (has_answer & (rows.positions == 0)).sum()
        total = _count_in(rows.segment_starts, rows.answer) * segments
    return 1 / (share * jnp.maximum(total, 1))


def _denoise(
    config: ModelConfig, weights: Weights, rows: _Rows, masked: Flags, flash: bool
) -> Float[Array, "batch length hidden"]:
    """The hidden states of the rows with their masks.

    A noised block attends to itself and to the clean blocks before it, which run in the same pass.
    """
    length = masked.shape[1]
    index = jnp.arange(length)
    tokens = jnp.where(masked, config.mask_token_id or 0, rows.tokens)
    real, positions, segments = rows.real, rows.positions, rows.segment_starts
    text = masks.block_causal(index[None], rows.block_length, origin=segments)
    if config.full_attention:  # A segment is a single block, so the clean text is not needed.
        visible = text.dense(index)
    else:
        tokens = jnp.concatenate([tokens, rows.tokens], axis=1)
        real, positions, segments = (jnp.tile(a, (1, 2)) for a in (real, positions, segments))
        keys = jnp.concatenate([length + index, index])  # The clean text is numbered first.
        block_start = text.prefix_end - rows.block_length
        copies = masks.branch(block_start, length + block_start, rows.block_length)
        if config.seeded:  # Its clean text is causal.
            text = masks.block_causal(jnp.broadcast_to(index, masked.shape), 1)
        text = text._replace(prefix_end=jnp.minimum(text.prefix_end, length))
        visible = jnp.concatenate([copies.dense(keys), text.dense(keys)], axis=1)
    # Only padding attends to padding, since a token with no visible key gives NaN.
    visible &= _same(segments) & (real[:, None] | ~real[:, :, None])
    attention: Attention = DenseAttention(visible)
    if flash and FlashAttention.can_run(config, weights, length):
        attention = FlashAttention(visible, apart_from=tokens.shape[1] - length)
    inputs = transformer.ModelInputs(tokens, positions, attention)
    recompute = should_recompute(config, tokens.size, tokens.shape[1])
    return transformer.apply_model(config, weights, inputs, recompute=recompute).hidden[:, :length]
