"""Samplers that wrap another one, to vary the order of reveals in RL rollouts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool

from jetjax import checks
from jetjax.decoding.block import Block, Choice, Opaque, Positions, Sampler, ask
from jetjax.decoding.samplers import BY_NAME, Random, Sequential, check_sampler, check_setting

_EXPLORATION_STREAM = 0x5EED  # Far from the small numbers that the wrapped sampler may fold in.


@struct.dataclass
class SequentialFirst:
    """Left to right until the completion's first `tokens` tokens are revealed, then `sampler`."""

    sampler: Sampler | str
    tokens: int = 100

    def __post_init__(self) -> None:
        object.__setattr__(self, "sampler", _as_pytree(self.sampler))
        if isinstance(self.tokens, int | float | str):
            checks.whole_number("tokens", self.tokens, 0, 2**31 - 1)

    def __call__(self, block: Block) -> Choice:
        assert block.index is not None
        early = jnp.any(block.masked & (block.index < self.tokens))
        return _override(self.sampler, block, early, Sequential()(block))


@struct.dataclass
class EpsilonRandom:
    """In each step, a random choice of masks with probability `epsilon`, and else `sampler`."""

    sampler: Sampler | str
    epsilon: float = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "sampler", _as_pytree(self.sampler))
        check_setting("epsilon", self.epsilon, 1)

    def __call__(self, block: Block) -> Choice:
        explore = jax.random.uniform(jax.random.fold_in(block.key, _EXPLORATION_STREAM))
        return _override(self.sampler, block, explore < self.epsilon, Random()(block))


def _as_pytree(sampler: Any) -> Sampler:
    """Left as a leaf, a function would make the wrapper's own number a compile-time constant."""
    sampler = check_sampler("sampler", sampler)
    if isinstance(sampler, str):
        return BY_NAME[sampler]
    return Opaque.of(sampler) if jax.tree_util.all_leaves([sampler]) else sampler


def _override(sampler: Any, block: Block, when: Bool[Array, ""], instead: Positions) -> Choice:
    positions, tokens = ask(sampler, block)
    positions = jnp.where(when, instead, positions)
    return positions if tokens is None else (positions, jnp.where(when, block.tokens, tokens))
