"""`Outcome`: how a pass has changed a block, by an ordinary step or by speculation."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int32

MASKED = -1  # A masked position. It is not the mask's id, since a prompt may contain that id.


class Outcome(NamedTuple):
    """What a pass's steps did to some blocks.

    Tokens are listed from the start of the block. Under speculation they may run past its end.
    """

    tokens: Int32[Array, "*blocks width"]  # MASKED at positions that stay masked.
    logprobs: Float[Array, "*blocks width"]  # These two are 0 where nothing was sampled.
    entropies: Float[Array, "*blocks width"]
    steps: Int32[Array, "*blocks width"]  # The step of this pass that changed each token, or 0.
    rows: Int32[Array, "*blocks width"]  # The row of logits that each token was sampled from.
    num_steps: Any = 1  # Only speculation takes another number of steps, or sets the rest.
    num_speculative: Any = 0  # Tokens to run beside the block in the next pass.
    verifying: Any = 0  # Whether those tokens verify a draft.
    proposed: Any = 0  # Drafts or guesses that the pass checked.
    accepted: Any = 0
    crossed: Any = False  # Whether the last of the steps was the first of the next block.
    holds: Any = False  # Whether the sampler keeps the block going even if no mask is left.
