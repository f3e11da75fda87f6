"""Exact top-k and top-p without a sort: a search for the lowest logit that is kept."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from pallas_kernels.backends import Backend, implementation
from pallas_kernels.invariance import device_sum, row_sum
from pallas_kernels.remask.chunk import LOWEST, PIVOTS
from pallas_kernels.remask.types import Allowed, Logits, RowSettings, VocabAxes

# Evenly spaced pivots part real logits in a few passes. After these, pivots are spaced evenly
# among the float32 values instead, which ends any search in twelve more.
_LINEAR_PASSES = 6
_MOST_PASSES = _LINEAR_PASSES + 12
_RANK_OF_ZERO = np.uint32(1 << 31)
_LAST_SUBNORMAL = np.uint32((1 << 23) - 1)


class _Bracket(NamedTuple):
    """The bounds of a row's search for its threshold.

    Keeping from `low` up is enough, and keeping from `high` up is not.
    """

    low: Float[Array, "rows"]
    low_count: Float[Array, "rows"]
    low_mass: Float[Array, "rows"]
    high: Float[Array, "rows"]
    high_count: Float[Array, "rows"]


type _PerPivot = Float[Array, "rows pivots"]
type _Weigh = Callable[[_PerPivot, Bool[Array, "rows"]], tuple[_PerPivot, _PerPivot]]


def find_threshold(
    logits: Logits,
    allowed: Allowed,
    settings: RowSettings,
    *,
    backend: Backend,
    axes: VocabAxes = (),
    top_p_first: bool = False,
    fixed_passes: bool = False,
) -> Float[Array, "rows"]:
    """The logit from which each row keeps its tokens: top-k first, then top-p over what is left.

    Top-p keeps the fewest tokens whose share reaches `top_p`. Tokens that tie with the last one
    kept are kept too. With `top_p_first`, that share is of all tokens and not of the top k.

    Unless loops are compiled into the CUDA graph, XLA asks the host after each pass whether the
    search is over. With `fixed_passes` it need not: it starts as many as any search could take, and
    the kernels skip the finished rows.
    """
    usable = (allowed[settings.mask] != 0) & (logits > -jnp.inf)
    top = lax.pmax(jnp.where(usable, logits.astype(jnp.float32), LOWEST).max(axis=1), axes)
    bottom = lax.pmin(jnp.where(usable, logits.astype(jnp.float32), -LOWEST).min(axis=1), axes)

    def weigh(pivots: _PerPivot, active: Bool[Array, "rows"]) -> tuple[_PerPivot, _PerPivot]:
        scalars = jnp.column_stack([settings.inverse_temperature, top, pivots])
        parts = implementation(__package__, backend).weigh(
            logits, allowed, jnp.where(active, settings.mask, -1), scalars
        )
        sums = device_sum(row_sum(parts.swapaxes(1, 2))[..., 0], axes)
        return sums[:, :PIVOTS], sums[:, PIVOTS:]

    by_count = (settings.top_k > 0) & jnp.isfinite(top)
    by_mass = (settings.top_p < 1) & jnp.isfinite(top)
    count, mass = weigh(jnp.repeat(bottom[:, None], PIVOTS, axis=1), by_count | by_mass)
    above_all = {"high": _unrank(_rank(top) + 1), "high_count": jnp.zeros_like(top)}
    bracket = _Bracket(bottom, count[:, 0], mass[:, 0], **above_all)

    top_k = settings.top_k.astype(jnp.float32)
    bracket = _narrow(
        bracket,
        weigh,
        enough=lambda count, _: count >= top_k[:, None],
        wanted=lambda bracket: by_count & (bracket.low_count > top_k),
        fixed_passes=fixed_passes,
    )
    # The top token alone weighs 1, so the floor changes nothing but guards against underflow.
    share = jnp.maximum(settings.top_p * (mass[:, 0] if top_p_first else bracket.low_mass), 0.5)
    bracket = _narrow(
        bracket._replace(**above_all),
        weigh,
        enough=lambda _, mass: mass >= share[:, None],
        wanted=lambda _: by_mass,
        fixed_passes=fixed_passes,
    )
    return jnp.where(by_count | by_mass, bracket.low, LOWEST)


def _narrow(
    bracket: _Bracket,
    weigh: _Weigh,
    enough: Callable[[_PerPivot, _PerPivot], Bool[Array, "rows pivots"]],
    wanted: Callable[[_Bracket], Bool[Array, "rows"]],
    fixed_passes: bool,
) -> _Bracket:
    """Shrinks each wanted row's bracket until it holds one token, or one value."""

    def unfinished(bracket: _Bracket) -> Bool[Array, "rows"]:
        several_values = _rank(bracket.high) > _rank(bracket.low) + 1
        return wanted(bracket) & several_values & (bracket.low_count - bracket.high_count > 1)

    def one_pass(state: tuple[Int[Array, ""], _Bracket]) -> tuple[Int[Array, ""], _Bracket]:
        passes, old = state
        active = unfinished(old)
        pivots = _pivots(old.low[:, None], old.high[:, None], passes < _LINEAR_PASSES)
        count, mass = weigh(pivots, active)
        passed = enough(count, mass).sum(axis=1, keepdims=True, dtype=jnp.int32)

        def pick(*columns: Float[Array, "rows ..."]) -> Float[Array, "rows"]:
            return jnp.take_along_axis(jnp.column_stack(columns), passed, axis=1)[:, 0]

        new = (
            *(pick(old.low, pivots), pick(old.low_count, count), pick(old.low_mass, mass)),
            *(pick(pivots, old.high), pick(count, old.high_count)),
        )
        return passes + 1, _Bracket(
            *(jnp.where(active, *pair) for pair in zip(new, old, strict=True))
        )

    start = (jnp.int32(0), bracket)
    if fixed_passes:
        return lax.fori_loop(0, _MOST_PASSES, lambda _, state: one_pass(state), start)[1]
    return lax.while_loop(lambda state: unfinished(state[1]).any(), one_pass, start)[1]


def _pivots(
    low: Float[Array, "rows 1"], high: Float[Array, "rows 1"], linear: Bool[Array, ""]
) -> _PerPivot:
    steps = jnp.arange(1, PIVOTS + 1, dtype=jnp.uint32)[None]
    spacing = high / (PIVOTS + 1) - low / (PIVOTS + 1)
    by_value = _rank(low + spacing * steps.astype(jnp.float32))
    by_rank = _rank(low) + jnp.maximum((_rank(high) - _rank(low)) // (PIVOTS + 1), 1) * steps
    return _unrank(jnp.clip(jnp.where(linear, by_value, by_rank), _rank(low), _rank(high)))


def _rank(value: Float[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """A float32's place among all of them, in rising order.

    Subnormals share the place of 0, since some hardware compares them as 0 and some does not.
    """
    magnitude = lax.bitcast_convert_type(jnp.abs(value), jnp.uint32)
    distance = jnp.maximum(magnitude, _LAST_SUBNORMAL) - _LAST_SUBNORMAL
    return jnp.where(value < 0, _RANK_OF_ZERO - distance, _RANK_OF_ZERO + distance)


def _unrank(rank: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    distance = jnp.maximum(rank, _RANK_OF_ZERO) - jnp.minimum(rank, _RANK_OF_ZERO)
    magnitude = lax.bitcast_convert_type(distance + _LAST_SUBNORMAL, jnp.float32)
    return jnp.select([rank < _RANK_OF_ZERO, rank > _RANK_OF_ZERO], [-magnitude, magnitude], 0.0)
