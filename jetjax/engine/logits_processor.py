"""What a request's settings do to its logits: biases, penalties, and the filters' thresholds.

Each has a program of its own, which is compiled and run only once a step needs it.
"""

import functools
import itertools
from collections import abc

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, UInt32

from jetjax.config import MOST_BIASES
from jetjax.engine.fields import as_float
from jetjax.engine.model_runner import MIN_MASK_ROWS, ModelRunner
from jetjax.engine.sequence import Sequence
from jetjax.engine.slots import SlotMask, SlotTable
from jetjax.engine.step.sample import Threshold
from jetjax.engine.step.state import DeviceSlots, LogitRows, RowTable, no_stop_mask, own_mask
from jetjax.model.sharding import put
from jetjax.model.shards import Shards
from jetjax.runtime.program import LOOPS_IN_GRAPH, program
from jetjax.sampling import logprobs
from jetjax.sampling.outcome import MASKED
from pallas_kernels import remask
from pallas_kernels.backends import Backend
from pallas_kernels.remask import Allowed, Logits


class LogitsProcessor:
    def __init__(self, runner: ModelRunner, table: SlotTable) -> None:
        self._runner = runner
        self._table = table
        self._biases: tuple[Array, ...] = ()  # On the device, while they are up to date.

    def admit(self, sequences: abc.Iterable[Sequence]) -> None:
        """Takes the biases and the allowed ids of sequences that have just got a slot."""
        self._biases = ()
        words = -(-self._runner.model.vocab_size // 32)
        masks: dict[int, UInt32[np.ndarray, "words"]] = {}  # By their row in the table of masks.
        for sequence in sequences:
            slot, config = self._table.slot_of(sequence), sequence.request.config
            if allowed := config.allowed_token_ids:
                masks[own_mask(slot)] = _packed_mask(allowed, frozenset(), words)
            if config.min_tokens:
                masks[no_stop_mask(slot)] = _packed_mask(allowed, sequence.request.stop_ids, words)
        for rows in itertools.batched(masks, MIN_MASK_ROWS):
            bits = np.zeros((MIN_MASK_ROWS, words), np.uint32)
            bits[: len(rows)] = [masks[row] for row in rows]
            self._runner.write_allowed(rows, bits)

    def adjust(self, sampling: SlotMask, logits: Logits, rows: RowTable) -> Logits:
        runner, fields, slots = self._runner, self._table.fields, self._runner.state.slots
        if (tempered := sampling & (fields.tempered != 0)).any():
            logits = runner.run(temper, logits, rows, runner.upload(self._temperatures(tempered)))
        if fields.biased[sampling].any():
            logits = runner.run(add_bias, logits, rows, *self._bias_tables())
        revising = bool(fields.samples_filled[sampling].any())
        if (as_float(fields.repetition_penalty)[sampling] != 1).any():
            logits = runner.run(penalise, logits, rows, slots, revising)
        if (fields.presence_penalty | fields.frequency_penalty)[sampling].any():
            logits = runner.run(penalise_counts, logits, rows, slots, revising)
        return logits

    def threshold(self, sampling: SlotMask, logits: Logits, rows: RowTable) -> Threshold:
        """The lowest logit that each row keeps. As in vLLM, min-p comes before top-k and top-p."""
        runner, fields = self._runner, self._table.fields
        allowed, slots, unfiltered = runner.state.allowed, runner.state.slots, logits
        top_k, top_p = fields.top_k[sampling], as_float(fields.top_p)[sampling]
        min_p = fields.min_p[sampling] != 0
        threshold = runner.upload(np.full(len(logits), -np.inf, np.float32), "rows")
        if (min_p & (top_p < 1)).any():
            floor = runner.run(raise_to_min_p, logits, allowed, rows, slots, threshold)
            logits = runner.run(drop_below, logits, floor)
        if top_k.any() or (top_p < 1).any():
            backend, top_p_first = runner.config.backends.sampling, runner.model.family.top_p_first
            if remask.suits_shortlist(top_k, top_p):
                threshold = runner.run(shortlist_threshold, logits, allowed, rows, top_p_first)
            else:
                threshold = runner.run(
                    search_threshold, logits, allowed, rows, backend, top_p_first
                )
                if remask.needs_shortlist(top_k, top_p).any():
                    short = runner.run(shortlist_threshold, logits, allowed, rows, top_p_first)
                    threshold = runner.run(choose_threshold, rows, short, threshold)
        if min_p.any():
            threshold = runner.run(raise_to_min_p, unfiltered, allowed, rows, slots, threshold)
        return threshold

    def _temperatures(self, tempered: SlotMask) -> Float[np.ndarray, "slots"]:
        """The `logit_temperature` of each slot's sampler in this step."""
        temperatures = np.ones(len(tempered), np.float32)
        for slot in np.flatnonzero(tempered):
            by_step = self._table.sequences[slot].request.logit_temperatures
            temperatures[slot] = by_step[min(self._table.fields.block_step[slot], len(by_step) - 1)]
        return temperatures

    def _bias_tables(self) -> tuple[Array, ...]:
        if not self._biases:
            ids = np.full((len(self._table.sequences), MOST_BIASES), -1, np.int32)
            values = np.zeros(ids.shape, np.float32)
            for slot in np.flatnonzero(self._table.fields.biased):
                own = self._table.sequences[slot].request.config.logit_bias
                ids[slot, : len(own)] = list(own)
                values[slot, : len(own)] = list(own.values())
            sharding = self._runner.config.placement.sharding()
            self._biases = (put(ids, sharding), put(values, sharding))
        return self._biases


@program("rows", "rows", "rows", gives="rows")
def choose_threshold(
    _: Shards, table: RowTable, shortlisted: Threshold, searched: Threshold
) -> Threshold:
    """Gives each row of a mixed batch the threshold that it would get alone."""
    settings = LogitRows.settings(table)
    return jnp.where(remask.needs_shortlist(settings.top_k, settings.top_p), shortlisted, searched)


@program("logits", "allowed", "rows", gives="rows", options=LOOPS_IN_GRAPH)
def search_threshold(
    shards: Shards,
    logits: Logits,
    allowed: Allowed,
    table: RowTable,
    backend: Backend,
    top_p_first: bool,
) -> Threshold:
    """Finds the threshold for any top-k and top-p. Its loop runs on the device, in a CUDA graph."""
    settings, axes = LogitRows.settings(table), shards.axes("tensor")
    return remask.find_threshold(
        logits, allowed, settings, backend=backend, axes=axes, top_p_first=top_p_first
    )


@program("logits", "allowed", "rows", gives="rows")
def shortlist_threshold(
    shards: Shards, logits: Logits, allowed: Allowed, table: RowTable, top_p_first: bool
) -> Threshold:
    """Finds the threshold for a small top-k, in fewer passes over the vocabulary."""
    settings, axes = LogitRows.settings(table), shards.axes("tensor")
    return remask.shortlist_threshold(logits, allowed, settings, axes=axes, top_p_first=top_p_first)


@program("logits", "rows", "", gives="logits", donate=(0,))
def temper(_: Shards, logits: Logits, table: RowTable, divisor: Float[Array, "slots"]) -> Logits:
    """A sampler's `logit_temperature`."""
    return logits / divisor[LogitRows(*table.T).slot][:, None]


@program("logits", "rows", "", "", gives="logits", donate=(0,))
def add_bias(
    shards: Shards,
    logits: Logits,
    table: RowTable,
    ids: Int32[Array, "slots biases"],
    values: Float[Array, "slots biases"],
) -> Logits:
    """An id of -1 is padding."""
    slot, row = LogitRows(*table.T).slot, jnp.arange(len(logits))[:, None]
    column = ids[slot] - shards.index("tensor") * logits.shape[1]
    return logits.at[row, column].add(values[slot], mode="drop", wrap_negative_indices=False)


@program("logits", "rows", "", gives="logits", donate=(0,))
def penalise(
    shards: Shards, logits: Logits, table: RowTable, slots: DeviceSlots, revising: bool
) -> Logits:
    """The repetition penalty, which counts the prompt too."""
    rows = LogitRows(*table.T)
    seen = _counts(shards, slots, rows, 0, logits.shape[1], jnp.bool, revising)
    strength = jnp.where(rows.row < 0, 1, as_float(slots.of(rows.slot).repetition_penalty))
    return logprobs.penalise(logits, seen, strength)


@program("logits", "rows", "", gives="logits", donate=(0,))
def penalise_counts(
    shards: Shards, logits: Logits, table: RowTable, slots: DeviceSlots, revising: bool
) -> Logits:
    """The presence and frequency penalties."""
    rows, starts = (
        LogitRows(*table.T),
        slots.of(jnp.arange(len(slots.tokens))).prompt_length[:, None],
    )
    counts = _counts(shards, slots, rows, starts, logits.shape[1], jnp.int32, revising)
    own = slots.of(rows.slot)
    presence, frequency = as_float(own.presence_penalty), as_float(own.frequency_penalty)
    return logprobs.penalise_counts(logits, counts, presence, frequency)


@program("logits", "allowed", "rows", "", "rows", gives="rows")
def raise_to_min_p(
    shards: Shards,
    logits: Logits,
    allowed: Allowed,
    table: RowTable,
    slots: DeviceSlots,
    threshold: Threshold,
) -> Threshold:
    settings, min_p = LogitRows.settings(table), as_float(slots.of(LogitRows(*table.T).slot).min_p)
    top = jnp.where(allowed[settings.mask] != 0, logits, -jnp.inf).max(axis=1)
    floor = lax.pmax(top, shards.axes("tensor")) + jnp.log(min_p) / settings.inverse_temperature
    return jnp.where(min_p > 0, jnp.maximum(threshold, floor), threshold)


@program("logits", "rows", gives="logits")
def drop_below(_: Shards, logits: Logits, threshold: Threshold) -> Logits:
    return jnp.where(logits < threshold[:, None], -jnp.inf, logits)


def _counts(
    shards: Shards,
    slots: DeviceSlots,
    rows: LogitRows,
    first: Array | int,
    width: int,
    dtype: DTypeLike,
    revising: bool,
) -> Array:
    """How often each row has seen each id: in its slot from `first` on, and in speculative tokens.

    `first` is 0, or a column with an entry for every slot. `revising` says that some rows may be
    those of filled positions. Such a row does not count the token that its own position holds.
    """

    def count(ids: Int32[Array, "lists n"], start: Array | int, end: Array) -> Array:
        index, column = jnp.arange(ids.shape[1])[None], ids - shards.index("tensor") * width
        column = jnp.where((index >= start) & (index < end) & (column >= 0), column, width)
        places = jnp.zeros((len(ids), width), dtype).at[jnp.arange(len(ids))[:, None], column]
        return (places.set if dtype is jnp.bool else places.add)(True, mode="drop")

    in_slots = count(
        slots.tokens, first, slots.of(jnp.arange(len(slots.tokens))).block_end[:, None]
    )
    # A branch repeats the tokens that its block already has.
    own, speculative = slots.of(rows.slot[:, None]), slots.speculative_tokens[rows.slot]
    position = own.block_start + jnp.arange(speculative.shape[1])[None] % jnp.maximum(
        own.block_length, 1
    )
    speculative = jnp.where(
        slots.tokens[rows.slot[:, None], position] == MASKED, speculative, MASKED
    )
    counts = in_slots[rows.slot] + count(
        speculative, rows.seen_from[:, None], rows.seen_to[:, None]
    )
    if not revising:
        return counts

    held = slots.tokens[rows.slot, rows.position][:, None]
    index = jnp.arange(slots.tokens.shape[1])[None]
    start = jnp.broadcast_to(first, (len(slots.tokens), 1))[rows.slot]
    others = (index >= start) & (index < own.block_end) & (index != rows.position[:, None])
    elsewhere = (others & (slots.tokens[rows.slot] == held)).sum(axis=1, keepdims=True)
    is_held = jnp.arange(width)[None] + shards.index("tensor") * width == held
    return jnp.where(is_held & (own.samples_filled != 0), elsewhere.astype(dtype), counts)


@functools.lru_cache(maxsize=8)  # The requests of a call mostly share one mask.
def _packed_mask(
    allowed: tuple[int, ...] | None, banned: frozenset[int], words: int
) -> UInt32[np.ndarray, "words"]:
    """A bit for each token id that is allowed and not banned. None allows all."""
    flags = np.zeros(32 * words, bool)
    flags[np.fromiter(allowed, np.int64) if allowed else slice(None)] = True
    flags[list(banned)] = False
    return np.packbits(flags, bitorder="little").view(np.uint32)
