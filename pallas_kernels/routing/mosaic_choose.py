"""The choice of experts as one Mosaic kernel: a warp to a token, whose lanes share its scores."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.mosaic_parts import (
    LANES,
    WARPS,
    Index,
    Ref,
    across,
    column_numbers,
    down,
    load,
    overlap_launch,
    warp_rows,
)
from pallas_kernels.routing.reference import Rule

_LAYOUT = warp_rows(1)
_columns = functools.partial(column_numbers, _LAYOUT, WARPS)

type _Rows = Float[Array, "warps columns"]


@functools.partial(jax.jit, static_argnums=2)  # So that each shape is lowered once.
def choose_experts(
    scores: Float[Array, "tokens experts"], bias: Float[Array, "experts"] | None, rule: Rule
) -> tuple[Int[Array, "tokens choices"], Float[Array, "tokens choices"]]:
    tokens = len(scores)
    scores = jnp.pad(scores, ((0, -tokens % WARPS), (0, 0)))
    chosen, shares = plgpu.kernel(
        functools.partial(_kernel, rule=rule),
        out_type=[jax.ShapeDtypeStruct((len(scores), LANES), t) for t in ("int32", "float32")],
        grid=(len(scores) // WARPS,),
        grid_names=("program",),
        kernel_name="choose_experts",
        compiler_params=plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True),
    )(scores, bias)
    return chosen[:tokens, : rule.choices], shares[:tokens, : rule.choices]


def _kernel(scores_ref: Ref, bias_ref: Ref, chosen_ref: Ref, shares_ref: Ref, rule: Rule) -> None:
    overlap_launch()
    tokens = pl.ds(lax.axis_index("program") * WARPS, WARPS)
    scores = load(scores_ref.at[tokens], _LAYOUT)
    expert, lane = _columns(scores.shape[1]), _columns(LANES)
    if bias_ref is None:
        weights = jnp.exp(scores - across(scores.max(axis=1), scores))
        weights, ranks = weights * across(1 / weights.sum(axis=1), weights), scores
    else:
        weights = 1 / (1 + jnp.exp(-scores))
        ranks = _in_best_groups(weights + down(load(bias_ref, _LAYOUT.reduce(0)), weights), rule)

    def choose(turn: Index, state: tuple[_Rows, _Rows, _Rows]) -> tuple[_Rows, _Rows, _Rows]:
        """Lane `turn` keeps this choice."""
        ranks, chosen, shares = state
        best = _argmax(ranks)
        is_best, own = expert == across(best, ranks), lane == turn
        share = jnp.where(is_best, weights, 0).sum(axis=1)
        return (
            jnp.where(is_best, -jnp.inf, ranks),
            jnp.where(own, across(best, lane), chosen),
            jnp.where(own, across(share, lane), shares),
        )

    start = (ranks, 0 * lane, jnp.zeros(lane.shape, jnp.float32))
    _, chosen, shares = lax.fori_loop(jnp.int32(0), jnp.int32(rule.choices), choose, start)
    if rule.normalise:
        shares *= across(1 / (shares.sum(axis=1) + 1e-20), shares)
    chosen_ref[tokens], shares_ref[tokens] = chosen, shares


def _in_best_groups(ranks: _Rows, rule: Rule) -> _Rows:
    """Gives -inf to experts outside the best groups. A group is worth its two best."""
    expert, size = _columns(ranks.shape[1]), ranks.shape[1] // rule.groups

    def group_from(first: Int[Array, "..."]) -> Bool[Array, "warps experts"]:
        return (expert >= first) & (expert < first + size)

    def weigh(group: Index, worth: _Rows) -> _Rows:
        own = jnp.where(group_from(group * size), ranks, -jnp.inf)
        others = jnp.where(expert == across(_argmax(own), own), -jnp.inf, own)
        total = across(own.max(axis=1) + others.max(axis=1), own)
        return jnp.where(group_from(group * size), total, worth)

    def take(_: Index, worth: _Rows) -> _Rows:
        return jnp.where(group_from(across(_argmax(worth), worth)), -jnp.inf, worth)

    worth = lax.fori_loop(jnp.int32(0), jnp.int32(rule.groups), weigh, ranks)
    left = lax.fori_loop(jnp.int32(0), jnp.int32(rule.kept_groups), take, worth)
    return jnp.where(left == -jnp.inf, ranks, -jnp.inf)


def _argmax(values: _Rows) -> Int[Array, "warps"]:
    """The first of equals. A row of NaN gets one past the last."""
    size, is_max = values.shape[1], values == across(values.max(axis=1), values)
    return jnp.where(is_max, _columns(size), size).min(axis=1)
