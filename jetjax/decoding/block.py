"""The sampler interface.

A sampler takes the `Block` of one sequence and returns a boolean array of the positions to reveal,
or that array and the tokens to put there. The engine vmaps and jits it, changes masked positions
only, and reveals the rest on the last step. Under a grammar, see `engine/features/cursor.py`.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Real

_LONGEST_UNSORTED = 64

type Positions = Bool[Array, "block_length"]
type Tokens = Int[Array, "block_length"]
type Choice = Positions | tuple[Positions, Tokens]


@struct.dataclass
class Block:
    """One sequence's block after a draw.

    Where a position is not masked, `tokens` and `top_token` hold its token and the figures are 0.
    """

    masked: Bool[Array, "block_length"]
    tokens: Int[Array, "block_length"]  # The drawn tokens.
    confidence: Float[Array, "block_length"]  # Their probabilities: see `cfg.confidence`.
    top_token: Int[Array, "block_length"]
    top_probability: Float[Array, "block_length"]
    second_probability: Float[Array, "block_length"]
    entropy: Float[Array, "block_length"]  # In nats, over the whole vocabulary.
    quota: Int[Array, ""]  # This step's even share of the block, or Dream's schedule.
    step: Int[Array, ""]  # Within the block, from 0.
    num_steps: Int[Array, ""]
    offset: Int[Array, ""]  # Tokens generated before the block.
    key: PRNGKeyArray  # Fixed by the seed, the sample, the block and the step.
    # The engine always fills in the rest. A block built by hand may leave them out.
    index: Int[Array, "block_length"] | None = None  # In the completion; negative in the prompt.
    temperature: Float[Array, ""] | None = None  # The request's own, so 0 if it is greedy.
    # After the repetition penalty, before temperature. Computed only for a sampler that reads them.
    logits: Float[Array, "block_length vocab"] | None = None
    # After top-k and top-p if `cfg.confidence` is "filtered", and else before them.
    uncertainty: Float[Array, "block_length"] | None = None  # The entropy.
    margin: Float[Array, "block_length"] | None = None  # Between the top two probabilities.


type Sampler = Callable[[Block], Choice]


def highest(
    block: Block, score: Real[Array, "block_length"], count: Int[Array, ""] | int
) -> Positions:
    """The `count` masked positions with the highest score. Ties go to the left."""
    if len(block.masked) > _LONGEST_UNSORTED:
        order = jnp.lexsort((-score, ~block.masked))
        return block.masked & (jnp.argsort(order) < count)
    # Comparing all pairs is one kernel on a GPU. As in a sort, NaN comes last.
    own, other, index = -score[:, None], -score[None], jnp.arange(len(block.masked))
    tied = (other == own) | (jnp.isnan(other) & jnp.isnan(own))
    ahead = jnp.where(tied, index[None] < index[:, None], (other < own) | jnp.isnan(own))
    return block.masked & ((ahead & block.masked[None]).sum(axis=1) < count)


def ask(sampler: Sampler, block: Block) -> tuple[Positions, Tokens | None]:
    """Runs a sampler and checks its answer. The tokens are None unless it chose them."""
    choice: Any = sampler(block)
    length = len(block.masked)
    if not isinstance(choice, tuple):
        return _checked(choice, length, "a bool", "b"), None
    if len(choice) != 2:
        raise TypeError(f"it must return positions or (positions, tokens), not {len(choice)} items")
    tokens = _checked(choice[1], length, "its tokens as an integer", "iu")
    return _checked(choice[0], length, "a bool", "b"), tokens.astype(jnp.int32)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Opaque:
    """A plain function, or another callable that is compiled as it stands, as a pytree."""

    function: Sampler = dataclasses.field(compare=False)
    identity: Hashable

    @classmethod
    def of(cls, function: Sampler) -> "Opaque":
        try:
            hash(function)
        except TypeError:  # Its == may then be unsafe too, as with arrays among its fields.
            return cls(function, id(function))
        return cls(function, function)

    def __call__(self, block: Block) -> Choice:
        return self.function(block)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def _checked(array: Any, length: int, what: str, kinds: str) -> Array:
    if not isinstance(array, Array | np.ndarray):
        got = type(array).__name__
    elif array.shape != (length,) or getattr(array.dtype, "kind", "?") not in kinds:
        got = f"{array.dtype} of shape {array.shape}"
    else:
        return jnp.asarray(array)
    raise TypeError(f"it must return {what} array of shape ({length},), not {got}")
