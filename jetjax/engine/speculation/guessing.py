"""How `Lookahead` guesses a block's next states. A wrong guess never changes a result.

A *state* is a block's tokens, with MASKED for a mask. The noise of every step is fixed by the seed,
so the only unknown is how the logits will *drift* as tokens are revealed. Each *rollout* assumes a
random drift, and runs the request's sampler on the drifted logits for a few steps. The states that
most rollouts reach become the branches.

FreeDave (arXiv 2510.00294) makes one such guess, without drift. Spiffy (arXiv 2510.04147) adds
other tokens and other orders of revealing them from a calibrated graph.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, UInt32

from jetjax.model.shards import Shards
from jetjax.sampling.outcome import MASKED
from jetjax.sampling.reveal import BlockState, Decide, reveal
from pallas_kernels.remask import Logits, Samples
from pallas_kernels.remask.chunk import UNDERFLOW, gumbel

ROLLOUTS = 64
CANDIDATES = 8
_GROUPS = 1024  # The vocabulary is dealt into groups, and each can supply one candidate.
_TWO_BLOCKS = 2  # The branches that a finished state takes: itself, and the next block's masks.

# Some rollouts have no drift. Theirs is the best guess when no other two agree, as when each step
# reveals many tokens.
_STILL_SHARE = 1 / 16
# The model of drift, fitted to SmolLM2-135M-Instruct after `examples/convert.py`. The strength of
# a position's drift is 1 right after a new token.
_NEARBY_STRENGTH = 0.4  # Within two positions of a new token.
_DISTANT_STRENGTH = 0.15
# If the top token leaves less probability than this, the strength falls in proportion.
_UNSURE = 0.25
_LEAST_SHARE = 0.05  # It falls to no less than this share.
# At a strength of 1, the logits are doubled, and these are added to them.
_NOISE_SCALES = (1.0, 3.0)  # Of Gumbel noise, from the first rollout to the last.
_REPEAT_BIAS = -3.0  # For a token that has just been revealed nearby.
_REST_BIAS = -1.5  # For the tokens that are not candidates.


class Candidates(NamedTuple):
    """The tokens that each masked position is most likely to sample in each of the coming steps."""

    tokens: Int32[Array, "*leading candidates"]
    logprobs: Float[Array, "*leading candidates"]  # After temperature, under the latest logits.
    noise: Float[Array, "*leading candidates"]  # What the step will add to them.


class Branches(NamedTuple):
    """States to run beside a block, the likeliest first."""

    tokens: Int32[Array, "*blocks branches block_length"]
    steps: Int32[Array, "*blocks branches"]  # As `DeviceSlots.branch_steps`.
    num_branches: Int32[Array, "*blocks"]  # The rest are padding.


def find_candidates(
    shards: Shards,
    logprobs: Logits,
    keys: UInt32[Array, "rows depth 2"],
    is_sampled: Bool[Array, "rows"],
) -> Candidates:
    """Each row's candidates under each key. `logprobs` is -inf where a token cannot be sampled.

    Sorting the vocabulary would be slow, so only the best token of each group is ranked. Frequent
    tokens have neighbouring ids, which fall into different groups.
    """
    (rows, width), depth = logprobs.shape, keys.shape[1]
    groups, first_token = min(_GROUPS, width), shards.index("tensor") * width

    def noise_of(tokens: Int32[Array, "#rows #depth n"]) -> Float[Array, "rows depth n"]:
        tokens = jnp.broadcast_to(tokens, (rows, depth, tokens.shape[2]))
        noise = jax.vmap(jax.vmap(gumbel))(tokens, (keys[..., 0], keys[..., 1]))
        return jnp.where(is_sampled[:, None, None], noise, 0)

    padded = jnp.pad(logprobs, ((0, 0), (0, -width % groups)), constant_values=-jnp.inf)
    scores = padded[:, None] + noise_of(first_token + jnp.arange(padded.shape[1])[None, None])
    scores = scores.reshape(rows * depth, -1, groups)
    tokens = first_token + scores.argmax(axis=1) * groups + jnp.arange(groups)[None]
    scores, tokens = shards.gather((scores.max(axis=1), tokens), "tensor", axis=1)
    scores, best = lax.top_k(scores, min(CANDIDATES, groups))
    tokens = jnp.take_along_axis(tokens, best, axis=1).reshape(rows, depth, -1)
    noise = noise_of(tokens)
    return Candidates(tokens, scores.reshape(noise.shape) - noise, noise)


def roll_out(
    decide: Decide,
    known: BlockState,
    newest: Bool[Array, "block_length"],
    candidates: Candidates,
    keys: UInt32[Array, "depth 2"],
    logits: Float[Array, "block_length vocab"],
    count: int,
) -> Int32[Array, "depth rollouts block_length"]:
    """The states that `count` rollouts reach from `known`. A finished state stays as it is.

    `newest` marks the tokens that were revealed after the logits were computed. `candidates` are
    `[block_length, depth, candidates]`, and `keys` are the sampler's own.
    """
    length, _, width = candidates.tokens.shape
    index, first = jnp.arange(length), jnp.where(known.row >= 0, MASKED, known.tokens)

    def one(
        drift: Float[Array, "block_length outcomes"], is_still: Bool[Array, ""]
    ) -> Int32[Array, "depth block_length"]:
        state, path = first, []
        for depth, key in enumerate(keys):
            unfinished = (state == MASKED).any()
            shown = jnp.where(unfinished, state, first)  # A sampler never sees a finished block.
            masked = shown == MASKED
            own = Candidates(*(field[:, depth] for field in candidates))
            new_tokens = jnp.where(newest | (shown != first), shown, MASKED)
            samples = _sample(own, _drifted_logits(own, new_tokens, drift, is_still))
            block = known._replace(
                tokens=jnp.where(masked, known.tokens, shown),
                row=jnp.where(masked, index, -1),
                step=jnp.minimum(known.step + depth, known.num_steps - 1),
                key=key,
            )
            decision = reveal(decide, block, samples, logits, jnp.zeros(length))
            chosen = decision.tokens
            tokens = samples.token if chosen is None else jnp.clip(chosen, 0, logits.shape[1] - 1)
            state = jnp.where(unfinished & decision.reveal, tokens, state)
            path.append(state)
        return jnp.stack(path)

    drifts = np.random.default_rng(0).gumbel(size=(count, length, width + 1))
    drifts *= np.linspace(*_NOISE_SCALES, count)[:, None, None]
    is_still = jnp.arange(count) < count * _STILL_SHARE
    return jax.vmap(one, out_axes=1)(jnp.asarray(drifts, jnp.float32), is_still)


def _drifted_logits(
    candidates: Candidates,
    new_tokens: Int32[Array, "block_length"],
    drift: Float[Array, "block_length outcomes"],
    is_still: Bool[Array, ""],
) -> Float[Array, "block_length outcomes"]:
    """What the logits might be once the model has seen `new_tokens`, which is MASKED elsewhere.

    The outcomes are the candidates, and then one that stands for all other tokens.
    """
    padded, length = jnp.pad(new_tokens, 2, constant_values=MASKED), len(new_tokens)
    neighbours = jnp.stack([padded[2 + offset :][:length] for offset in (-1, -2, 1, 2)], axis=1)
    is_new, probabilities = neighbours != MASKED, jnp.exp(candidates.logprobs)
    strength = jnp.where(is_new.any(axis=1), _NEARBY_STRENGTH, _DISTANT_STRENGTH)
    strength = jnp.where(is_new[:, 0], 1, strength) * ~is_still
    strength *= jnp.clip((1 - probabilities.max(axis=1)) / _UNSURE, _LEAST_SHARE, 1)

    rest = jnp.log(jnp.maximum(1 - probabilities.sum(axis=1, keepdims=True), 1e-12))
    logits = jnp.concatenate([candidates.logprobs, rest], axis=1)
    repeats = (candidates.tokens[..., None] == neighbours[:, None]).any(axis=2)
    bias = jnp.pad(_REPEAT_BIAS * repeats, ((0, 0), (0, 1)), constant_values=_REST_BIAS)
    return logits + strength[:, None] * (logits + bias + drift)


def _sample(candidates: Candidates, logits: Float[Array, "block_length outcomes"]) -> Samples:
    """What each position would sample. The last outcome is in the softmax, but is never sampled.

    Filters and temperature are taken to make no difference to the statistics.
    """
    logprobs = jnp.maximum(jax.nn.log_softmax(logits), UNDERFLOW)
    entropy, logprobs = -(jnp.exp(logprobs) * logprobs).sum(axis=1), logprobs[:, :-1]
    sampled, top = (logprobs + candidates.noise).argmax(axis=1), logprobs.argmax(axis=1)
    position = jnp.arange(len(logprobs))
    logprob, top_logprob = logprobs[position, sampled], logprobs.max(axis=1)
    is_top = jnp.arange(logprobs.shape[1])[None] == top[:, None]
    second_probability = jnp.where(is_top, 0, jnp.exp(logprobs)).max(axis=1)
    return Samples(
        token=candidates.tokens[position, sampled],
        logprob=logprob,
        entropy=entropy,
        top_token=candidates.tokens[position, top],
        top_logprob=top_logprob,
        top_probability=jnp.exp(top_logprob),
        second_probability=second_probability,
        filtered_probability=jnp.exp(logprob),
        untempered_probability=jnp.exp(logprob),
        filtered_entropy=entropy,
        filtered_margin=jnp.exp(top_logprob) - second_probability,
    )


def choose_branches(
    paths: Int32[Array, "depth rollouts block_length"],
    steps: Int32[Array, "depth"],
    usable: Bool[Array, "depth rollouts"],
    most: int,
) -> Branches:
    """Fills `most` branches with the `usable` states that most rollouts reach.

    A state ranks no higher than those on the way to it. A finished state is followed by the masks
    of the next block, and is the same state whichever step finished it.
    """
    depth, rollouts, length = paths.shape
    states, steps = paths.reshape(-1, length), steps.repeat(rollouts)
    finished = (states != MASKED).all(axis=1)
    is_new = jnp.concatenate([jnp.ones(rollouts, bool), ~finished[:-rollouts]])
    # Comparing hashes is cheaper than comparing states. A collision can only lose a guess.
    weights = np.random.default_rng(0).integers(2**32, size=length, dtype=np.uint32) | 1
    hashes = (states.astype(jnp.uint32) * weights[None]).sum(axis=1)
    hashes += (steps * ~finished).astype(jnp.uint32)
    same = (hashes[:, None] == hashes[None]) & is_new[None]

    cost = jnp.where(finished, _TWO_BLOCKS, 1)
    votes = lax.cummin(same.sum(axis=1).reshape(depth, rollouts)).ravel()
    # The votes for each branch that a state takes. Ties go to the state that is fewer steps away.
    rank = votes * _TWO_BLOCKS // cost * len(votes) - jnp.arange(len(votes))
    is_ahead = rank[None] > rank[:, None]
    cost *= usable.ravel() & is_new & ~(same & is_ahead).any(axis=1)
    start = (is_ahead * cost[None]).sum(axis=1)

    branch = jnp.arange(most)
    source = ((start[None] <= branch[:, None]) & (branch[:, None] < (start + cost)[None])).argmax(1)
    in_next_block = branch > start[source]
    return Branches(
        tokens=jnp.where(in_next_block[:, None], MASKED, states[source]),
        steps=jnp.where(in_next_block, 0, steps[source]),
        num_branches=(cost * (start + cost <= most)).sum(),
    )
