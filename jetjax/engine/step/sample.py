"""From hidden states to a sampled token and its statistics, for each row of logits.

The head and the sampling are separate programs, so that a filter between them costs only the steps
that use it. Fusing them could save at most the sampling kernel: 2% of a large batch's step.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jetjax.engine.fields import as_float
from jetjax.engine.step.state import DeviceSlots, Hidden, LogitRows, RowTable, SampleTable
from jetjax.model import transformer
from jetjax.model.shards import Shards
from jetjax.runtime.program import CUBLAS, NO_GRAPH, program
from jetjax.sampling.logprobs import guide
from pallas_kernels import remask
from pallas_kernels.backends import Backend
from pallas_kernels.remask import Allowed, Logits, Samples
from pallas_kernels.remask.merge import look_up

type Threshold = Float[Array, "rows"]  # The lowest logit that top-k and top-p keep.

TOKEN, LOGPROB, ENTROPY = map(Samples._fields.index, ("token", "logprob", "entropy"))
TOP_TOKEN, TOP_LOGPROB = map(Samples._fields.index, ("top_token", "top_logprob"))
CURRENT = len(Samples._fields)


class ScoredRows(NamedTuple):
    """Some of a pass's rows of logits, ready for sampling."""

    logits: Logits
    rows: RowTable
    threshold: Threshold


SCORED = ScoredRows._make(["logits", "rows", "rows"])  # The sharding of `ScoredRows`.


@program("hidden", "rows", "", "", gives="hidden", donate=(0,))
def apply_guidance(
    _: Shards, hidden: Hidden, table: RowTable, slots: DeviceSlots, distances: Int32[Array, "slots"]
) -> Hidden:
    """Classifier-free guidance. The head is linear, so hidden states are mixed in place of logits.

    A token's unconditional branch follows it in the pass, at the distance of its span's length.
    """
    rows = LogitRows(*table.T)
    scale = as_float(slots.of(rows.slot).cfg_scale)
    guided = guide(hidden[rows.source], hidden[rows.source + distances[rows.slot]], scale)
    target = jnp.where((rows.row >= 0) & (scale > 0), rows.source, len(hidden))
    return hidden.at[target].set(guided, mode="drop")


@program("head", "hidden", "rows", "rows", gives=("logits", "rows"), options=CUBLAS | NO_GRAPH)
def head(
    _: Shards,
    weight: Float[Array, "vocab hidden"],
    hidden: Hidden,
    table: RowTable,
    index: Int32[Array, "rows"],
    cap: float | None,
    backend: Backend,
) -> tuple[Logits, RowTable]:
    """The logits of the rows at `index`, and those rows. -1 gives padding."""
    table = jnp.where(index[:, None] < 0, np.array(LogitRows(), np.int32)[None], table[index])
    rows = LogitRows(*table.T)
    states = jnp.where(rows.row[:, None] < 0, 0, hidden[rows.source])
    return transformer.head(weight, states, cap, backend), table


@program("", SCORED, "allowed", donate=(0,))
def sample_tokens(
    shards: Shards, samples: SampleTable, scored: ScoredRows, allowed: Allowed, backend: Backend
) -> SampleTable:
    """Samples a token for each scored row. Every device gets the samples of all replicas."""
    logits, table, threshold = scored
    settings, axes = LogitRows.settings(table), shards.axes("tensor")
    sampled = remask.sample(logits, allowed, settings, threshold, backend=backend, axes=axes)
    values = jnp.stack([field.astype(jnp.float32) for field in sampled])
    row = shards.gather(LogitRows(*table.T).row, "data")
    return set_rows(samples, slice(len(sampled)), row, shards.gather(values, "data", axis=1))


@program("", SCORED, "", donate=(0,))
def add_current_probability(
    shards: Shards, samples: SampleTable, scored: ScoredRows, slots: DeviceSlots
) -> SampleTable:
    """Adds the probability of the token that each row's position holds now."""
    rows = LogitRows(*scored.rows.T)
    current = look_up(scored.logits, slots.tokens[rows.slot, rows.position], shards.axes("tensor"))
    values = probabilities(shards, samples, scored, current[:, None])[:, 0]
    row, values = shards.gather((rows.row, values), "data")
    return set_rows(samples, CURRENT, row, values)


def probabilities(
    shards: Shards, samples: SampleTable, scored: ScoredRows, logits: Float[Array, "rows some"]
) -> Float[Array, "rows some"]:
    """The softmax's value for `logits`, which are some or all of each scored row's.

    The sampled token's log-probability is known, so no sum over the vocabulary is needed.
    """
    row = LogitRows(*scored.rows.T).row
    sampled = look_up(scored.logits, samples[TOKEN, row].astype(jnp.int32), shards.axes("tensor"))
    gaps = (logits - sampled[:, None]) * LogitRows.settings(scored.rows).inverse_temperature[
        :, None
    ]
    return jnp.exp(samples[LOGPROB, row][:, None] + gaps)


def set_rows(
    samples: SampleTable,
    field: int | slice,
    row: Int32[Array, "*rows"],
    values: Float[Array, "..."],
) -> SampleTable:
    """Writes `values` into a field of the samples. Where `row` is -1, nothing is written."""
    return samples.at[field, row].set(values, mode="drop", wrap_negative_indices=False)
