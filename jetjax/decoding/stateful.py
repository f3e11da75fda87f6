"""The built-in samplers that remember earlier steps, or change their minds.

They use the public interface alone, so each is also an example.
"""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jetjax import checks
from jetjax.decoding.block import Decision, highest
from jetjax.decoding.samplers import check_count, check_setting

type Block = Any  # With all of its optional fields, as the engine makes it.


@struct.dataclass
class TokenEditing:
    """LLaDA2.1's: fills the sure masks, and replaces a token when the model is sure of another.

    A full block takes up to `max_post_steps` more steps, until one edits nothing.
    """

    threshold: float = 0.7
    editing_threshold: float = 0.5
    max_post_steps: int = 16
    num_to_transfer: int = 1  # The fewest masks that a step fills.
    revises = True

    def __post_init__(self) -> None:
        check_setting("threshold", self.threshold, 1)
        check_setting("editing_threshold", self.editing_threshold, 1)
        check_count("max_post_steps", self.max_post_steps, 0)
        check_count("num_to_transfer", self.num_to_transfer, 1)

    @property
    def extra_steps(self) -> int:
        return self.max_post_steps

    def init(self, block: Block) -> int:
        return 0  # Steps taken with the block full.

    def __call__(self, block: Block) -> Decision:
        fills = block.masked & (block.confidence > self.threshold)
        fills |= highest(block, block.confidence, self.num_to_transfer)
        differs = block.editable & (block.tokens != block.current)
        edits = differs & (block.confidence > self.editing_threshold)
        full = ~block.masked.any()
        post_steps = block.state + full
        done = full & ~edits.any() | (post_steps >= self.max_post_steps)
        return Decision(fills | edits, state=post_steps, done=done)


@struct.dataclass
class Remasking:
    """ReMDM (arXiv 2503.00307): each step reopens tokens by chance, and fills more masks for it.

    The share of filled positions rises evenly, and bounds the chance of reopening. That chance is
    at most `eta` under the schedule "cap", and `eta` times the bound under "rescale".
    """

    eta: float = 0.02
    schedule: Literal["cap", "rescale"] = struct.field(False, default="cap")
    revises = True

    def __post_init__(self) -> None:
        check_setting("eta", self.eta, 1)
        checks.one_of("schedule", self.schedule, ("cap", "rescale"))

    def __call__(self, block: Block) -> Decision:
        now, after = block.step / block.num_steps, (block.step + 1) / block.num_steps
        bound = (1 - after) / jnp.maximum(now, 1 - after)
        reopen = jnp.minimum(self.eta, bound) if self.schedule == "cap" else self.eta * bound
        fill = (after - (1 - reopen) * now) / (1 - now)
        chance = jax.random.uniform(block.key, block.masked.shape)
        last = block.step + 1 == block.num_steps
        return Decision(block.masked & (chance < fill), remask=chance < reopen, done=last)


@struct.dataclass
class Klass:
    """KLASS (arXiv 2511.05664): the masks that are both confident and stable, or else the quota.

    A position is stable once its distribution has moved by a KL divergence under `kl_threshold` in
    each of the last `history` steps. The authors' code also looks back into the previous block.
    """

    threshold: float = 0.9
    kl_threshold: float = 0.01
    history: int = 2

    def __post_init__(self) -> None:
        check_setting("threshold", self.threshold, 1)
        check_setting("kl_threshold", self.kl_threshold, math.inf)
        check_count("history", self.history, 1)

    def init(self, block: Block) -> tuple[Float[Array, "block vocab"], Int[Array, "block"]]:
        return jnp.zeros_like(block.logits), jnp.zeros_like(block.tokens)

    def __call__(self, block: Block) -> Decision:
        (before, stable_steps), now = block.state, jax.nn.log_softmax(block.logits)
        divergence = (jnp.exp(now) * (now - before)).sum(axis=1)
        stable = (block.step > 0) & (divergence < self.kl_threshold)
        stable_steps = jnp.where(stable, stable_steps + 1, 0)
        ready = block.masked & (stable_steps >= self.history) & (block.confidence > self.threshold)
        reveal = jnp.where(ready.any(), ready, highest(block, block.confidence, block.quota))
        return Decision(reveal, state=(now, stable_steps))


@struct.dataclass
class Credit:
    """dInfer's credit decoding (arXiv 2510.08666): a token that keeps coming top is boosted.

    Each step adds the top probability to the power `gamma` to that token's credit, which decays by
    `beta`, and adds `alpha * log(1 + credit)` to the logits. The rest is `ConfidenceThreshold`.
    """

    threshold: float = 0.9
    alpha: float = 0.7
    beta: float = 0.8
    gamma: float = 0.2

    def __post_init__(self) -> None:
        for name, high in (("threshold", 1), ("alpha", math.inf), ("beta", 1), ("gamma", math.inf)):
            check_setting(name, getattr(self, name), high)

    def init(self, block: Block) -> Float[Array, "block vocab"]:
        return jnp.zeros_like(block.logits)

    def __call__(self, block: Block) -> Decision:
        position = jnp.arange(len(block.masked))
        top = jax.nn.softmax(block.logits)[position, block.top_token]
        gain = block.masked * top**self.gamma
        credit = (self.beta * block.state).at[position, block.top_token].add(gain)
        boosted = block.logits + self.alpha * jnp.log1p(credit)
        noise = block.temperature * jax.random.gumbel(block.key, boosted.shape)
        tokens = (boosted + noise).argmax(axis=1)
        confidence = jax.nn.softmax(boosted)[position, tokens]
        reveal = (confidence >= self.threshold) | highest(block, confidence, 1)
        return Decision(reveal, tokens, state=credit)
