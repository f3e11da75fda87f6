"""Runs any sampler safely over a batch of blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jetjax.sampling.block import Block, Decision
from jetjax.sampling.samplers import time_share
from pallas_kernels.remask import Samples

CONFIDENCES = ("unfiltered", "filtered", "untempered")

# A sampler with its checks. The flag says whether this is the block's first step.
type Decide = Callable[[Block, Bool[Array, ""]], Decision]


class BlockState(NamedTuple):
    """A block at the start of a step."""

    tokens: Int[Array, "*blocks block_length"]
    row: Int[Array, "*blocks block_length"]  # Each masked or editable position's sample, or -1.
    editable: Bool[Array, "*blocks block_length"]
    step: Int[Array, "*blocks"]
    num_steps: Int[Array, "*blocks"]
    extra_steps: Int[Array, "*blocks"]
    shown_end: Int[Array, "*blocks"]  # The sampler sees no mask from this place in the block on.
    first_index: Int[Array, "*blocks"]  # The block's start, counted from the end of the prompt.
    outside_quota: Int[Array, "*blocks"]  # Positions that the steps' even shares leave out.
    confidence: Int[Array, "*blocks"]  # An index into CONFIDENCES.
    key: UInt32[Array, "*blocks 2"]
    temperature: Float[Array, "*blocks"]
    time_schedule: Bool[Array, "*blocks"]  # These two flags come from the `CacheMode`.
    first_alone: Bool[Array, "*blocks"]
    constrained: Bool[Array, "*blocks"]  # Under a grammar, a block may take more steps.
    sampler_state: Any = None
    context: Int[Array, "*blocks context"] | None = None


def even_share[N: (int, Array)](block_length: int | N, step: N, num_steps: N) -> N:
    """How many positions a step fills under an even schedule. Earlier steps take the remainder."""
    return block_length // num_steps + (step < block_length % num_steps)


def make_block(
    state: BlockState,
    samples: Samples,
    logits: Float[Array, "block_length vocab"],
    current_probability: Float[Array, "rows"],
) -> Block:
    """What a sampler is shown."""
    masks = (state.row >= 0) & ~state.editable
    sampled = masks & (jnp.arange(len(masks)) < state.shown_end) | state.editable
    own = Samples(*(jnp.where(sampled, field[state.row], 0) for field in samples))
    confidences = (jnp.exp(own.logprob), own.filtered_probability, own.untempered_probability)
    masked, filtered = sampled & ~state.editable, state.confidence == CONFIDENCES.index("filtered")
    step = jnp.minimum(state.step, state.num_steps + state.extra_steps - 1)
    share, of = time_share(step, state.num_steps)
    timed = (masked.sum(dtype=jnp.float32) * share // of).astype(jnp.int32)
    even = even_share(len(masked) - state.outside_quota, step, state.num_steps)
    quota = jnp.where(state.time_schedule, timed, even)
    return Block(
        masked=masked,
        tokens=jnp.where(sampled, own.token, state.tokens),
        confidence=jnp.where(sampled, jnp.stack(confidences)[state.confidence], 0),
        top_token=jnp.where(sampled, own.top_token, state.tokens),
        top_probability=own.top_probability,
        second_probability=own.second_probability,
        entropy=own.entropy,
        quota=jnp.where(step < state.num_steps, quota, 1),
        step=step,
        num_steps=state.num_steps,
        offset=jnp.maximum(state.first_index, 0),
        key=jax.random.wrap_key_data(state.key, impl="threefry2x32"),
        index=state.first_index + jnp.arange(len(masked), dtype=jnp.int32),
        temperature=state.temperature,
        logits=logits,
        uncertainty=jnp.where(filtered, own.filtered_entropy, own.entropy),
        margin=jnp.where(
            filtered, own.filtered_margin, own.top_probability - own.second_probability
        ),
        state=state.sampler_state,
        editable=state.editable,
        context=state.context,
        current=state.tokens,
        current_probability=jnp.where(state.editable, current_probability[state.row], 0),
    )


def reveal(
    decide: Decide,
    state: BlockState,
    samples: Samples,
    logits: Float[Array, "block_length vocab"],
    current_probability: Float[Array, "rows"],
) -> Decision:
    """One block's step: its sampler's decision, within the engine's rules."""
    block = make_block(state, samples, logits, current_probability)
    decision, masked = decide(block, state.step == 0), (state.row >= 0) & ~state.editable
    index = jnp.arange(len(masked))
    alone = state.first_alone & (state.step == 0) & masked[0]
    chosen = jnp.where(alone, index == 0, decision.reveal & (block.masked | state.editable))
    # Under a grammar: the first masked position, and the picks that follow it without a gap.
    skipped = masked & ~chosen & (index > masked.argmax())
    run = index < jnp.where(skipped, index, len(masked)).min()
    last = block.step == state.num_steps + state.extra_steps - 1
    revealed = masked & jnp.where(state.constrained, run, chosen | last) | state.editable & chosen
    remask, done = decision.remask, decision.done
    if remask is not None:
        remask &= state.editable & ~last
        revealed &= ~remask
    if done is not None:
        done |= last | state.first_alone & (len(masked) == 1)  # Then no position is left to sample.
    return Decision(revealed, decision.tokens, remask, decision.state, done, decision.record)


def reveal_blocks(
    bind: Callable[[tuple[Array, ...]], Decide],
    parameters: tuple[Array, ...],
    states: BlockState,
    table: Float[Array, "fields rows"],
    logits: Float[Array, "blocks block_length vocab"],
) -> Decision:
    """`reveal` for each block, under the sampler that `bind` makes of that block's parameters.

    `table` has the fields of `Samples`, and then the probability of each row's current token.
    """
    samples = Samples(*table[:-1])
    samples = samples._replace(
        token=samples.token.astype("int32"), top_token=samples.top_token.astype("int32")
    )

    def one(block: tuple[tuple[Array, ...], BlockState, Array]) -> Decision:
        own_parameters, state, own_logits = block
        return reveal(bind(own_parameters), state, samples, own_logits, table[-1])

    if jax.config.jax_disable_jit:  # A loop then shows the sampler plain arrays, for debugging.
        return jax.lax.map(one, (parameters, states, logits))
    return jax.vmap(one)((parameters, states, logits))
