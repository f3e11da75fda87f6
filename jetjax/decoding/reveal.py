"""Runs any sampler safely over a batch of blocks."""

import dataclasses
import functools
import traceback
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jetjax.decoding.block import Block, Opaque, Positions, Sampler, Tokens, ask
from jetjax.decoding.samplers import BY_NAME, time_share
from pallas_kernels.remask import Draw

CONFIDENCES = ("unfiltered", "filtered", "untempered")
_LEAF_DTYPES = {"b": np.bool_, "i": np.int32, "u": np.uint32}  # Any other becomes float32.
_KEEPS_AN_ARRAY = "it keeps an array from one call for the next, which jit does not allow"


class SplitSampler(NamedTuple):
    """A sampler as its code, which is compiled, and its numbers, which are not."""

    kind: Any  # The tree structure, with the shape and dtype of each leaf.
    leaves: tuple[Any, ...]
    reads_logits: bool
    chooses_tokens: bool

    @property
    def needs_logits(self) -> bool:
        """The log-probabilities of chosen tokens come from them too."""
        return self.reads_logits or self.chooses_tokens


class BlockState(NamedTuple):
    """A block before the draw."""

    tokens: Int[Array, "*blocks block_length"]
    row: Int[Array, "*blocks block_length"]  # Each masked position's row in the draw; else -1.
    step: Int[Array, "*blocks"]
    num_steps: Int[Array, "*blocks"]
    first_index: Int[Array, "*blocks"]  # Where it starts, counted from the end of the prompt.
    confidence: Int[Array, "*blocks"]  # An index into CONFIDENCES.
    key: UInt32[Array, "*blocks 2"]
    temperature: Float[Array, "*blocks"]
    time_schedule: Bool[Array, "*blocks"]  # These two are the `Policy`'s.
    first_alone: Bool[Array, "*blocks"]
    constrained: Bool[Array, "*blocks"]  # By a grammar. It may then outlast `num_steps`.


def even_share[N: (int, Array)](block_length: int, step: N, num_steps: N) -> N:
    """The earlier steps take the remainder."""
    return block_length // num_steps + (step < block_length % num_steps)


def reveal(
    sampler: Sampler, state: BlockState, draw: Draw, logits: Float[Array, "block_length vocab"]
) -> tuple[Positions, Tokens | None]:
    """The positions that one block reveals in this step, and their tokens if the sampler chose."""
    masked = state.row >= 0
    own = Draw(*(jnp.where(masked, field[state.row], 0) for field in draw))
    confidences = (jnp.exp(own.logprob), own.filtered_probability, own.untempered_probability)
    length, filtered = len(masked), state.confidence == CONFIDENCES.index("filtered")
    step = jnp.minimum(state.step, state.num_steps - 1)
    even = even_share(length, step, state.num_steps)
    share, of = time_share(step, state.num_steps)
    timed = (masked.sum(dtype=jnp.float32) * share // of).astype(jnp.int32)
    block = Block(
        masked=masked,
        tokens=jnp.where(masked, own.token, state.tokens),
        confidence=jnp.where(masked, jnp.stack(confidences)[state.confidence], 0),
        top_token=jnp.where(masked, own.top_token, state.tokens),
        top_probability=own.top_probability,
        second_probability=own.second_probability,
        entropy=own.entropy,
        quota=jnp.where(state.time_schedule, timed, even),
        step=step,
        num_steps=state.num_steps,
        offset=jnp.maximum(state.first_index, 0),
        key=jax.random.wrap_key_data(state.key, impl="threefry2x32"),
        index=state.first_index + jnp.arange(length, dtype=jnp.int32),
        temperature=state.temperature,
        logits=logits,
        uncertainty=jnp.where(filtered, own.filtered_entropy, own.entropy),
        margin=jnp.where(
            filtered, own.filtered_margin, own.top_probability - own.second_probability
        ),
    )
    chosen, tokens = ask(sampler, block)
    chosen = jnp.where(state.first_alone & (state.step == 0), jnp.arange(length) == 0, chosen)
    # Under a grammar: the first masked position, and the picks that follow it without a gap.
    index = jnp.arange(length)
    skipped = masked & ~chosen & (index > masked.argmax())
    run = index < jnp.where(skipped, index, length).min()
    last = step == state.num_steps - 1
    return masked & jnp.where(state.constrained, run, chosen | last), tokens


def reveal_blocks(
    structure: Any,
    leaves: tuple[Array, ...],
    states: BlockState,
    draws: Float[Array, "fields rows"],
    logits: Float[Array, "blocks block_length vocab"],
) -> tuple[Bool[Array, "blocks block_length"], Int[Array, "blocks block_length"] | None]:
    """`reveal` for each block, under the sampler that `structure` makes of that block's leaves."""
    draw = Draw(*draws)
    draw = draw._replace(token=draw.token.astype("int32"), top_token=draw.top_token.astype("int32"))

    def one(block: tuple[tuple[Array, ...], BlockState, Array]) -> Any:
        own_leaves, state, own_logits = block
        return reveal(structure.unflatten(own_leaves), state, draw, own_logits)

    if jax.config.jax_disable_jit:  # A loop then shows the sampler plain arrays, for debugging.
        return jax.lax.map(one, (leaves, states, logits))
    return jax.vmap(one)((leaves, states, logits))


def split_sampler(sampler: Sampler | str, block_length: int, vocab_size: int) -> SplitSampler:
    """Also traces it, so that a broken sampler fails before it can stop a shared batch."""
    if isinstance(sampler, str):
        sampler = BY_NAME[sampler]
    leaves, structure = jax.tree.flatten(sampler)
    if not all(isinstance(leaf, int | float | np.generic | np.ndarray | Array) for leaf in leaves):
        leaves, structure = jax.tree.flatten(Opaque.of(sampler))
    arrays = [np.asarray(leaf) for leaf in leaves]
    arrays = [a.astype(_LEAF_DTYPES.get(a.dtype.kind, np.float32), order="C") for a in arrays]
    # Samplers share a program only if their leaves can be stacked.
    kind = (structure, tuple((array.shape, array.dtype) for array in arrays))
    kind, *needs = _trace(kind, block_length, vocab_size)
    return SplitSampler(kind, tuple(arrays), *needs)


@functools.lru_cache(maxsize=256)
def _trace(kind: Any, block_length: int, vocab_size: int) -> tuple[Any, bool, bool]:
    """One object for all equal kinds, whether it reads logits, and whether it chooses tokens."""
    structure, leaves = kind

    def run(logits: Float[Array, "block_length vocab"]) -> tuple[Positions, Tokens | None]:
        positions, scalar = jnp.zeros(block_length, jnp.int32), jnp.int32(1)
        rest = (jnp.zeros(2, "uint32"), jnp.float32(1), *[jnp.bool(False)] * 3)
        state = BlockState(positions, positions, scalar, scalar, scalar, scalar, *rest)
        dtypes = ("int32" if name.endswith("token") else "float32" for name in Draw._fields)
        sampler = structure.unflatten([jnp.zeros(*leaf) for leaf in leaves])
        return reveal(sampler, state, Draw(*(jnp.zeros(1, dtype) for dtype in dtypes)), logits)

    shape = jax.ShapeDtypeStruct((block_length, vocab_size), jnp.float32)
    try:
        # Twice, as an engine will: a sampler that keeps an array fails only on meeting it again.
        _, traced = (jax.make_jaxpr(functools.partial(run))(shape) for _ in range(2))
        if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
            raise TypeError(_KEEPS_AN_ARRAY)
    except Exception as error:
        raise unusable_sampler(error) from error
    [logits] = traced.jaxpr.invars
    reads = any(operand is logits for operation in traced.eqns for operand in operation.invars)
    return kind, reads, len(traced.out_avals) == 2


def unusable_sampler(error: Any, prefix: str = "") -> ValueError:
    """The cause in a line or three. JAX's own account runs to twenty, and points at the engine."""
    message = str(error).partition("\n")[0]
    if isinstance(error, jax.errors.UnexpectedTracerError):
        message = _KEEPS_AN_ARRAY
    lines = [f"{type(error).__name__}: {message}"]
    own = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("jax", "jetjax", "numpy")
    ]
    for place in traceback.StackSummary.extract(iter(own[-1:])):
        lines.append(f"In {place.name}, line {place.lineno}: {place.line}")
    if isinstance(error, AttributeError) and isinstance(error.obj, Block):
        lines.append(f"A block has {', '.join(field.name for field in dataclasses.fields(Block))}.")
    elif "Tracer" in f"{type(error).__name__}{message}":
        lines.append("It runs under jit: use jnp for NumPy, jnp.where for if, highest for a slice.")
    explained = ValueError(f"{prefix}the sampler cannot be used: " + "\n".join(lines))
    explained.__cause__ = error
    return explained
